"""Keys, and the bits that they give. Each element depends on the key and its own position alone, as sharding needs."""

import math
from typing import Any

import numpy as np

from ofx import lax
from ofx.core.debug.errors import DTypeError, ShapeError
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType, uint32, uint64
from ofx.core.ir.types import Shape
from ofx.core.runtime.config import config
from ofx.core.tracing.array import Array, ArrayLike, as_array, constant
from ofx.core.tracing.basics import convert
from ofx.lax.out_sharding import with_out_sharding
from ofx.lax.primitives.bits import bitcast
from ofx.random.arguments import as_shape
from ofx.random.threefry import threefry_p
from ofx.transforms.jit.deferred import deferred_jit
from ofx.transforms.jit.jitted import jit


def _require_threefry(impl: Any, dtype: Any = None) -> None:
    """Either argument may give the generator's name or the dtype of its keys."""
    if not (impl is None or dtype is None):
        raise ValueError("The kind of a key is given by impl or by dtype, but not by both.")
    kind = dtype if impl is None else impl
    if not (kind is None or (kind == "threefry2x32" if isinstance(kind, str) else kind == dtypes.key)):
        raise ValueError(f"The only kind of key is 'threefry2x32', not {kind!r}.")


def key_dtype(impl_spec: str | None = None) -> DType:
    """The dtype of typed keys."""
    _require_threefry(impl_spec)
    return dtypes.key


def key_impl(keys: ArrayLike) -> str:
    """The name of the generator that `keys` are for."""
    _typed(as_array(keys), "key_impl")
    return "threefry2x32"


def clone(key: ArrayLike) -> Array:
    """The same key, to say that it is used again on purpose."""
    return as_array(key)


def key(seed: ArrayLike, *, impl: str | None = None, dtype: Any = None) -> Array:
    """The key for an integer seed. Unless x64 is on, only the low 32 bits of a Python integer count, as in JAX.

    A key always gives the same numbers, so use each once, and get more from `split` or `fold_in`.

    >>> first, second = ofx.random.split(ofx.random.key(0))
    >>> ofx.random.normal(first, (2, 3)).shape
    (2, 3)
    """
    _require_threefry(impl, dtype)
    if isinstance(seed, int):
        word = np.array(seed, np.int64).astype(uint64 if config.enable_x64 else uint32)
        return constant(word.astype(uint64).view(dtypes.key), dtypes.key)
    seed = as_array(seed)
    if seed.shape or not dtypes.is_integer(seed.dtype):
        raise DTypeError(f"A seed is an integer scalar, not {seed.type}. For many keys, use split or vmap.")
    return bitcast(convert(seed if seed.itemsize == 8 else convert(seed, uint32), uint64), dtypes.key)


def PRNGKey(seed: ArrayLike, *, impl: str | None = None) -> Array:
    """As `key`, in the older form of two uint32 words.

    >>> ofx.random.PRNGKey(7)
    Array([0, 7], dtype=uint32)
    """
    return key_data(key(seed, impl=impl))


@jit
def key_data(keys: ArrayLike) -> Array:
    """The uint32 words of `keys`, along a new last axis of size 2.

    >>> ofx.random.key_data(ofx.random.key(7))
    Array([0, 7], dtype=uint32)
    """
    whole = bitcast(_typed(as_array(keys), "key_data"), uint64)
    return lax.stack([convert(word, uint32) for word in (lax.shift_right_logical(whole, 32), whole)], -1)


def wrap_key_data(key_bits_array: ArrayLike, *, impl: str | None = None, dtype: Any = None) -> Array:
    """The inverse of `key_data`.

    It takes uint32 words along a last axis of size 2.

    >>> bool(ofx.random.wrap_key_data(jnp.array([0, 7], "uint32")) == ofx.random.key(7))
    True
    """
    _require_threefry(impl, dtype)
    words = as_array(key_bits_array)
    if words.dtype != uint32 or words.shape[-1:] != (2,):
        raise DTypeError(f"The data of keys is uint32 with a last axis of size 2, not {words.type}.")
    return _join(words)


@jit
def _join(words: Array) -> Array:
    high, low = (convert(lax.index_in_dim(words, i, words.ndim - 1, keepdims=False), uint64) for i in (0, 1))
    return bitcast(lax.bitwise_or(lax.shift_left(high, 32), low), dtypes.key)


def _typed(keys: Array, name: str) -> Array:
    if keys.dtype == dtypes.key:
        return keys
    if keys.dtype != uint32 or keys.shape[-1:] != (2,):
        raise DTypeError(f"{name} takes a key from ofx.random.key or PRNGKey, not {keys.type}.")
    return _join(keys)


def one_key(key: ArrayLike, name: str) -> Array:
    """A key of either form as a typed one. `name` is the function that takes it."""
    typed = _typed(as_array(key), name)
    if typed.shape:
        raise ShapeError(f"{name} accepts a single key, but got keys of shape {typed.shape}. Use vmap for many.")
    return typed


def _blocks(key: Array, shape: Shape, dtype: DType) -> Array:
    size = math.prod(shape)
    return threefry_p.bind(key, lax.reshape(lax.iota(uint32 if size < 2**32 else uint64, size), shape), dtype=dtype)


def _in_form_of(original: Array, keys: Array) -> Array:
    return keys if original.dtype == dtypes.key else key_data(keys)


def split(key: ArrayLike, num: int | Shape = 2) -> Array:
    """`num` independent keys, or an array of them of that shape.

    Use `key` for nothing else afterwards.

    >>> key, subkey = ofx.random.split(ofx.random.key(0))
    >>> ofx.random.split(subkey, (2, 3)).shape
    (2, 3)
    """
    return _split(key, as_shape(num))


@deferred_jit(static_argnums=1)
def _split(key: Array, shape: Shape) -> Array:
    return _in_form_of(key, _blocks(one_key(key, "split"), shape, dtypes.key))


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key from a key and a 32-bit integer, such as a step's number.

    Each value of `data` gives an independent key, so a loop need not carry one along.

    >>> keys = [ofx.random.fold_in(ofx.random.key(0), step) for step in range(3)]
    >>> [int(ofx.random.randint(key, (), 0, 100)) for key in keys]
    [91, 22, 59]
    """
    return _fold_in(key, np.uint32(data) if isinstance(data, int) else data)


@jit
def _fold_in(key: Array, data: Array) -> Array:
    if data.shape:
        raise ShapeError(f"fold_in takes a scalar, not {data.type}. Use vmap for many.")
    return _in_form_of(key, threefry_p.bind(one_key(key, "fold_in"), convert(data, uint32), dtype=dtypes.key))


@with_out_sharding
def bits(key: ArrayLike, shape: Any = (), dtype: Any = None) -> Array:
    """Unsigned integers in which every bit is random."""
    dtype = dtypes.by_default(uint64) if dtype is None else dtypes.named(dtype)
    if dtypes.kind(dtype) != "u":
        raise DTypeError(f"bits gives unsigned integers, not {dtype}.")
    return _bits(key, as_shape(shape), dtype)


@deferred_jit(static_argnums=(1, 2))
def _bits(key: Array, shape: Shape, dtype: DType) -> Array:
    return convert(_blocks(one_key(key, "bits"), shape, uint64 if dtype == uint64 else uint32), dtype)
