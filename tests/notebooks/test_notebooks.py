"""The notebooks, and what only a real Jupyter kernel shows."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
DRAWINGS = {"language-model": "image/png", "parallelism": "text/html", "tour": "text/html", "training": "image/png"}


def outputs_of(notebook, **options):
    NotebookClient(notebook, timeout=300, **options).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("OFX_CPU_DEVICES")
    assert any(DRAWINGS[path.stem] in output.get("data", ()) for output in outputs_of(nbformat.read(path, 4)))


def test_an_error_shows_the_cell_and_none_of_ofx():
    source = "import ofx\n\ndef branch(x):\n    return x if x else 0\n\nofx.jit(ofx.grad(branch))(1.0)"
    (error,) = outputs_of(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), allow_errors=True)
    shown = "\n".join(error.traceback)
    assert "return x if x else 0" in shown and "line 6" in shown and "lax.cond" in shown
    assert "In[1]:4" in shown and ".py" not in shown
