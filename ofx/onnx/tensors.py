"""Reading element types and stored tensors, those in files beside the model included."""

import math
import os
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

_SUPPORTED_NAMES = (
    "BOOL INT2 INT4 INT8 INT16 INT32 INT64 UINT2 UINT4 UINT8 UINT16 UINT32 UINT64 FLOAT4E2M1 FLOAT8E4M3FN "
    "FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ BFLOAT16 FLOAT16 FLOAT DOUBLE COMPLEX64 COMPLEX128"
)
SUPPORTED_TYPES = frozenset(code for name, code in TensorProto.DataType.items() if name in _SUPPORTED_NAMES.split())


def dtype_of(code: int) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(code)


def code_of(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def read_tensor(tensor: TensorProto, model: Path | None) -> np.ndarray:
    """The elements of `tensor`. `model` is the path of the model, if it came from a file."""
    if tensor.data_location == TensorProto.EXTERNAL:
        data, dtype = _external_bytes(tensor, model), dtype_of(tensor.data_type)
        if len(data) == math.prod(tensor.dims) * dtype.itemsize > 1:
            return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
        tensor = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ValueError(f"The data of tensor {tensor.name!r} does not fill {list(tensor.dims)}: {error}") from None


def read_sparse(tensor: SparseTensorProto, model: Path | None) -> np.ndarray:
    values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _homes(model: Path) -> list[Path]:
    """The folders that may hold a model's data: its own, and if it is itself a link into a download cache, that.

    Hugging Face's cache keeps contents in `blobs`: one for each repository, and above those, one that they share.
    """
    folder = model.parent.resolve()
    repository = next((parent for parent in folder.parents if (parent / "blobs").is_dir()), None)
    stores = [repository / "blobs", repository.parent / "blobs"] if repository else []
    return [folder, *stores] if model.is_symlink() and any(map(model.resolve().is_relative_to, stores)) else [folder]


def _external_bytes(tensor: TensorProto, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"Tensor {tensor.name!r} keeps its data in {location!r}"
    if model is None:
        raise ValueError(f"{subject}, so the model must be loaded by its path.")
    folder = model.parent
    path, written = (folder / location).resolve(), PureWindowsPath(location)  # It reads both kinds of slash.
    if written.anchor or ".." in written.parts or not any(map(path.is_relative_to, _homes(model))):
        raise ValueError(
            f"{subject}, which is outside the model's folder {folder} and its download cache. "
            "Absolute paths, '..' and links that lead out are not followed: copy the file into the folder."
        )
    if not path.is_file():
        raise FileNotFoundError(f"{subject}, but {folder} has no such file.")
    size, offset = os.path.getsize(path), int(entries.get("offset") or 0)
    length = int(entries.get("length") or size - offset)
    if min(offset, length) < 0 or offset + length > size:
        raise ValueError(f"{subject}, at bytes {offset} to {offset + length}, but that file has {size}.")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
