"""JAX's rule that a scalar which is made while tracing is a tracer.

Libraries count on it when they trace a closure twice, and expect it to close over as many arrays each time.
"""

import functools
from typing import Any

import ofx
from ofx.core.ir.program import Literal
from ofx.core.tracing.array import Array, ConcreteArray
from ofx.core.tracing.primitive import EAGER, current_trace
from ofx.core.tracing.staging import StagedTracer, StagingTrace
from ofx.transforms.scopes import EagerWherePossible

PASSES_CALLS_ON = True  # See `is_called_by_user`.
_NAMES = "array asarray full full_like ones ones_like zeros zeros_like"
_MAKERS = [getattr(ofx.numpy, name) for name in _NAMES.split()]


def _traced(x: Array) -> Array:
    trace = current_trace()
    while not (trace is EAGER or type(trace) in (StagingTrace, EagerWherePossible)):
        trace = trace.parent
    if not isinstance(trace, StagingTrace):
        return x
    # In the program that is being recorded, it stays a literal.
    value = trace.value_of(x)
    return StagedTracer(trace, value) if isinstance(value, Literal) else x  # type: ignore[arg-type]


def tracing_scalars(function: Any) -> Any:
    """`function` under the rule, if it is one that makes arrays."""
    if not any(function is maker for maker in _MAKERS):
        return function
    converts = function in (ofx.numpy.array, ofx.numpy.asarray)

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        is_new = not (converts and args and isinstance(args[0], Array))
        return _traced(result) if is_new and type(result) is ConcreteArray and not result.shape else result

    return make
