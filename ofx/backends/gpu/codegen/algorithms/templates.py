"""A kernel that calls a template of one of this folder's headers, on the arrays of a routine."""

from collections.abc import Callable, Mapping, Sequence

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.entry import Entry, KernelLaunch, kernel_source, named, read_header
from ofx.compiler.planning.plan import Routine
from ofx.core.ir.dtypes import DType
from ofx.core.ir.scalar import storage_dtype


def calling(
    headers: Sequence[str],
    routine: Routine,
    body: str,
    spell: Callable[[DType], str],
    *,
    blocks: int,
    threads: int,
    residents: int = 1,
    numbers: Mapping[str, int] | None = None,
    declarations: str = "",
    dynamic_shared_bytes: int = 0,
) -> Entry:
    """`body` may use the `numbers`, which are given at launch, and the operands and results as b0, b1 and so on."""
    arrays, numbers = (*routine.operands, *routine.results), numbers or {}
    pointers = [f"{spell(array.type.dtype)}* __restrict__ b{slot}" for slot, array in enumerate(arrays)]
    inputs = len(routine.operands)
    parameters = [*(f"const {each}" for each in pointers[:inputs]), *pointers[inputs:], *(f"i64 {n}" for n in numbers)]
    included = "".join(read_header(f"algorithms/{header}") for header in headers)
    text = f"{included}\n{declarations}{kernel_source(threads, parameters, [body], residents)}"
    name, source = named(routine.name, text)
    buffers = tuple(array.buffer for array in arrays)
    return Entry(KernelLaunch(name, blocks, threads, dynamic_shared_bytes, buffers, tuple(numbers.values())), source)


def stored_element(dtype: DType) -> str:
    return syntax.element_name(storage_dtype(dtype))
