"""Vector quantization."""

import ofx.numpy as jnp
from ofx.core.debug.errors import ShapeError
from ofx.core.tracing.array import Array, ArrayLike
from ofx.numpy.promotion import inexact

__all__ = ["vq"]


def vq(obs: ArrayLike, code_book: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """For each row of `obs`, the number of the nearest row of `code_book` and its distance, finite or not."""
    x, codes = inexact(obs), inexact(code_book)
    if x.ndim not in (1, 2) or x.ndim != codes.ndim or x.shape[1:] != codes.shape[1:]:
        raise ShapeError(f"vq needs two vectors, or two matrices of one width, but got {x.type} and {codes.type}.")
    differences = x[:, None] - codes
    distances = abs(differences) if x.ndim == 1 else jnp.linalg.norm(differences, axis=-1)
    return distances.argmin(1), distances.min(1)
