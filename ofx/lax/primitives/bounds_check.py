"""The check that `config.debug_indices` puts on the user's traced indices."""

import sys
from typing import Any

from ofx.core.debug.errors import OutOfBoundsError
from ofx.core.debug.source import at_line, is_own, user_line
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.config import config
from ofx.core.tracing.array import as_array
from ofx.lax.primitives import reductions

# A module through which an index of the user's passes says so, with the prefixes of the functions that pass it on.
PASSES_INDICES_ON = ("",)
# The packages whose indices are the user's too.
_FOR_THE_USER = ("ofx.nn.layers", "ofx.models")


def _is_users_index() -> bool:
    """ofx's own functions rely on clamping."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name.startswith(frame.f_globals.get("PASSES_INDICES_ON", ())):
        frame = frame.f_back
    return not is_own(frame.f_code.co_filename) or frame.f_globals["__name__"].startswith(_FOR_THE_USER)


def check_index(index: Any, lowest: int, highest: int, what: str) -> None:
    """Makes the program raise if any of `index`, an index into `what`, is not from `lowest` to `highest`."""
    if not (config.debug_indices and (index := as_array(index)).size and _is_users_index()):
        return
    from ofx.lax.primitives.callback import HostFunction, io_callback_p  # It needs scan, which needs indexing.

    line, axes = user_line(), tuple(range(index.ndim))

    def check(*extremes: Any) -> list[Any]:
        for value in map(int, extremes):
            if not lowest <= value <= highest:
                with at_line(line):
                    raise OutOfBoundsError(f"index {value} is out of bounds for {what}.")
        return [dtypes.bool_.type(True)]

    extremes = reductions.reduce_min(index, axes), reductions.reduce_max(index, axes)
    types = (ArrayType((), dtypes.bool_),)
    io_callback_p.bind(*extremes, function=HostFunction(check, "check_index"), types=types, vmap_method="sequential")
