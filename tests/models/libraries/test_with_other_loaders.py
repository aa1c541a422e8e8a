"""`nn.batches` and `nn.prefetch` on other libraries' datasets, and the hub's cache without a network."""

import json
import os
import subprocess
import sys

import datasets
import grain
import numpy as np
import pyarrow
import pytest
import torch

import ofx
from ofx import nn

ROWS = [{"ids": np.array([n, n + 1]), "text": f"row {n}"} for n in range(6)]
TABLE = datasets.Dataset(pyarrow.Table.from_pylist(ROWS), fingerprint="rows")
SOURCES = {
    "DataLoader": lambda: torch.utils.data.DataLoader(ROWS, 2),
    "Grain": lambda: grain.MapDataset.source(ROWS).batch(2).to_iter_dataset(),
    "datasets": lambda: TABLE.iter(2),
    "streamed datasets": lambda: TABLE.to_iterable_dataset().batch(2),
    "batches of datasets": lambda: nn.batches(TABLE, 2),
    "batches of Grain": lambda: nn.batches(grain.MapDataset.source(ROWS), 2),
}


@pytest.mark.parametrize("name", SOURCES)
def test_numbers_arrive_as_arrays_and_strings_as_they_are(name):
    *_, last = nn.prefetch(SOURCES[name]())
    assert isinstance(last["ids"], ofx.Array) and last["ids"].tolist() == [[4, 5], [5, 6]]
    assert list(last["text"]) == ["row 4", "row 5"]


def test_tensors_keep_their_dtypes():
    data = torch.utils.data.TensorDataset(torch.ones(4, 3, dtype=torch.bfloat16), torch.arange(4))
    for source in torch.utils.data.DataLoader(data, 2), nn.batches(data, 2):
        assert [str(x.type) for x in next(nn.prefetch(source))] == ["bf16[2,3]", "i32[2]"]


def test_a_sharded_model_in_the_hubs_cache_loads_offline(tmp_path):
    repository = tmp_path / "models--someone--sharded"
    folder = repository / "snapshots" / ("0" * 40)
    ofx.models.GPT2(ofx.models.GPT2.Config(5, 3, 4, 0, 1), key=ofx.random.key(0)).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    names = ofx.load((folder / "model.safetensors").rename(folder / "part.safetensors"))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(names, "part.safetensors")})
    )
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    script = "import ofx; print(ofx.models.from_pretrained('someone/sharded').tokens.weight.shape)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=offline, text=True) == "(5, 4)\n"
