"""`jit` for ofx's own functions that users call eagerly with ever new shapes, such as the samplers."""

from collections.abc import Callable, Sequence
from typing import Any

from ofx.core.tracing.array import ConcreteArray, placement
from ofx.core.tracing.call import inline_calls
from ofx.core.tracing.python_floats import as_passed
from ofx.core.tracing.subprograms import Staged, cached
from ofx.parallel.launch import is_on_mesh
from ofx.transforms.arguments import Chosen, Numbers
from ofx.transforms.jit.jitted import Jitted, Signature

# Compiling for a GPU takes about as long as this many calls that go an operation at a time.
_CALLS_BEFORE_COMPILING = 1000
# For a larger result, the temporaries would take too much memory.
_MOST_BYTES = 2**28

_inlined = cached(inline_calls)


class _Deferred(Jitted):
    """On a GPU it starts with eager operations, whose kernels serve every shape. They give the same bits."""

    def _run(
        self, staged: Staged, leaves: Sequence[Any], donated: tuple[int, ...], to_dispatch: Signature | None
    ) -> Any:
        program, operands = staged.program, [*staged.captured, *leaves]
        calls = program.derived["calls"] = program.derived.get("calls", 0) + 1
        if (
            calls <= _CALLS_BEFORE_COMPILING
            and to_dispatch is not None
            and placement([x for x in operands if type(x) is ConcreteArray])[0].platform == "gpu"
            and sum(type.nbytes for type in program.output_types) <= _MOST_BYTES
            and not (is_on_mesh(program, operands) or any(e.subprograms() for e in _inlined(program).equations))
        ):
            return staged.result_tree.unflatten(_inlined(program)(*map(as_passed, operands)))
        return super()._run(staged, leaves, donated, to_dispatch)


def deferred_jit(static_argnums: Numbers) -> Callable[[Callable[..., Any]], Any]:
    return lambda f: _Deferred(f, Chosen(f, "static", static_argnums, None), Chosen(f, "donate", None, None))
