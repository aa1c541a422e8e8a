"""A plan's routines on a card: calls to the vendor's FFT and LAPACK, to Python, and to the user's own kernels."""

from collections.abc import Callable, Sequence

from ofx.backends.gpu.driver import Stream
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.replay import Addresses, Work
from ofx.backends.gpu.runtime.routines import fft, foreign, solver
from ofx.compiler.planning.plan import Buffer, Routine
from ofx.compiler.planning.routines import as_written

# Each gives a function that takes the address of every operand and then of every result.
_PREPARERS: dict[str, Callable[[Routine, Context], Callable[..., None]]] = {
    "fft": fft.prepare,
    "pure_callback": foreign.prepare_callback,
    "io_callback": foreign.prepare_callback,
    "hip_kernel": foreign.prepare_kernel,
    **dict.fromkeys(("potrf", "getrf", "geqrf", "syevd", "gesvd", "geev", "trsm"), solver.prepare),
}
_DESCRIPTIONS = {"gees": "the Schur decomposition", "geqp3": "QR with pivoting"}


def link(step: Routine, context: Context, locate: Callable[[Buffer], tuple[int, int]]) -> list[Work]:
    step = as_written(step)
    if step.name not in _PREPARERS:
        raise solver.lacking(_DESCRIPTIONS.get(step.name, step.name))
    pointers = [locate(array.buffer) for array in (*step.operands, *step.results)]
    return [_Routine(_PREPARERS[step.name](step, context), pointers)]


class _Routine(Work):
    """Queued on the context's own stream. The libraries may allocate, or wait for the card, so none is captured."""

    capturable = False

    def __init__(self, function: Callable[..., None], pointers: Sequence[tuple[int, int]]) -> None:
        self._function, self._pointers = function, pointers
        self.places = frozenset(place for place, _ in pointers)

    def run(self, addresses: Addresses, stream: Stream) -> None:
        self._function(*[addresses[place] + offset for place, offset in self._pointers])
