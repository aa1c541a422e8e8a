"""Making a compiled sampler from a function of a key, parameters of one shape and dtype, and nothing else."""

import functools
from collections.abc import Callable
from typing import Any

from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import broadcast_to, convert
from ofx.random.arguments import float_dtype, optional_shape, result_shape, working_dtype
from ofx.random.keys import one_key
from ofx.transforms.jit.deferred import deferred_jit


def sampler(draw: Callable[..., Array]) -> Callable[..., Array]:
    """From `draw(key, shape, dtype, *parameters)`, the function of the same arguments as users give them."""
    name = draw.__name__.lstrip("_")

    @deferred_jit(static_argnums=(1, 2))
    @functools.wraps(draw)
    def compiled(key: Array, shape: Shape | None, dtype: DType, *parameters: Array) -> Array:
        shape = result_shape(name, shape, *[x.shape for x in parameters])
        wide = working_dtype(dtype)
        given = [broadcast_to(convert(x, wide), shape) for x in parameters]
        return convert(draw(one_key(key, name), shape, wide, *given), dtype)

    def checked(key: Any, shape: Any, dtype: Any, *parameters: Any) -> Array:
        return compiled(key, optional_shape(shape), float_dtype(name, dtype), *parameters)

    return checked
