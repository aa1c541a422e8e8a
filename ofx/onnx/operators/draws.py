"""Random operators. The standard fixes their distributions, and leaves the stream to each runtime."""

from typing import Any

import numpy as np
from onnx import TensorProto

from ofx import Array, random
from ofx import numpy as jnp
from ofx.onnx.operators.registry import operator
from ofx.onnx.tensors import code_of, dtype_of
from ofx.onnx.values import Stream, Value, dynamic, known, widened


def _wide(dtype: np.dtype) -> np.dtype:
    return jnp.promote_types(dtype, jnp.float32)


@operator("RandomNormal", folds=False)
def normal(
    *,
    stream: Stream,
    shape: Any,
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0,
) -> Array:
    return (mean + scale * random.normal(stream.key(seed), shape, _wide(dtype_of(dtype)))).astype(dtype_of(dtype))


@operator("RandomUniform", folds=False)
def uniform(
    *, stream: Stream, shape: Any, dtype: int = TensorProto.FLOAT, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> Array:
    return random.uniform(stream.key(seed), shape, dtype_of(dtype), low, high)


@operator("RandomNormalLike", folds=False, reads_types_only=True)
def normal_like(
    x: Value, *, stream: Stream, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0
) -> Array:
    return normal(stream=stream, shape=x.shape, dtype=dtype or code_of(x.dtype), mean=mean, scale=scale, seed=seed)


@operator("RandomUniformLike", folds=False, reads_types_only=True)
def uniform_like(
    x: Value, *, stream: Stream, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0
) -> Array:
    return uniform(stream=stream, shape=x.shape, dtype=dtype or code_of(x.dtype), low=low, high=high, seed=seed)


@operator("Bernoulli", folds=False)
def bernoulli(p: Array, *, stream: Stream, dtype: int = 0, seed: float = 0) -> Array:
    return random.bernoulli(stream.key(seed), widened(p)).astype(dtype_of(dtype) if dtype else p.dtype)


@operator("Multinomial", folds=False)
def multinomial(
    logits: Array, *, stream: Stream, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float = 0
) -> Array:
    drawn = random.categorical(stream.key(seed), widened(logits), shape=(sample_size, len(logits)))
    return drawn.T.astype(dtype_of(dtype))


@operator("Dropout", folds=False, fixed=[1])
def dropout(
    x: Value,
    ratio: Value = None,
    training_mode: Value = None,
    *,
    stream: Stream,
    opset: int,
    seed: int = 0,
    is_test: int = 0,
) -> tuple[Value, Array]:
    is_training = (opset < 7 and not is_test) if training_mode is None else training_mode
    mask_dtype = bool if opset >= 10 else x.dtype
    if (mode := known(is_training)) is not None and not mode:
        return x, jnp.ones(x.shape, mask_dtype)
    rate = jnp.where(is_training, jnp.asarray(0.5 if ratio is None else ratio, jnp.float32), 0).reshape(())
    is_kept = random.bernoulli(stream.key(seed), 1 - rate, x.shape)
    return jnp.where(is_kept, dynamic(x) / (1 - rate), 0).astype(x.dtype), is_kept.astype(mask_dtype)
