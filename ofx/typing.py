"""Names for annotating code that uses ofx."""

from typing import Any

import numpy as np

from ofx.core.tracing.array import ArrayLike

__all__ = ["ArrayLike", "DTypeLike"]

DTypeLike = str | type[Any] | np.dtype[Any]
