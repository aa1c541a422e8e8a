"""Whether stored values survive the dtype that they are loaded into."""

from typing import Any

import numpy as np

from ofx import numpy as jnp
from ofx.errors import ConcretizationTypeError


def fits(values: Any, dtype: Any) -> bool:
    """Whether a NumPy or ofx array is within the range of `dtype`. Traced values are taken on trust."""
    if not values.size or values.dtype in (dtype, bool) or not jnp.issubdtype(dtype, jnp.number):
        return True
    if jnp.iscomplexobj(values):
        return fits(values.real, dtype) and fits(values.imag, dtype)
    (low, high), (own_low, own_high) = _range(dtype), _range(values.dtype)
    if low <= own_low and own_high <= high:
        return True
    try:
        with np.errstate(all="ignore"):
            if low <= values.min().item() and values.max().item() <= high:
                return True
            if jnp.issubdtype(dtype, jnp.integer):
                return False
            # NaN stays what it is, and so does infinity if the dtype has it.
            values = np.asarray(values, np.float64)
            return bool((~(abs(values) > high) | (values.astype(dtype) == values)).all())
    except ConcretizationTypeError:
        return True


def _range(dtype: Any) -> tuple[float, float]:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max)
