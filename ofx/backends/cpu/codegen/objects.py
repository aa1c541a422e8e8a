"""Object code for many functions, generated on several threads."""

from collections.abc import Callable
from functools import partial

from ofx.backends.cpu.codegen import helpers, llvm
from ofx.backends.cpu.codegen.builder import Function, module
from ofx.backends.cpu.runtime.pool import thread_count
from ofx.core.runtime.threads import in_threads

# Fewer lines of IR than this are compiled sooner than a thread could be given them.
_LINES_PER_THREAD = 100
# This many take so long that Ctrl-C must not wait for them.
_MANY_LINES = 1000


def compile_functions(functions: dict[str, Function]) -> tuple[bytes, ...]:
    """Deals the functions into modules of about equal size, one for each thread. Their helpers follow."""
    lines = {name: len(code.entry.lines) for name, code in functions.items()}
    count = min(thread_count(), len(functions), 1 + sum(lines.values()) // _LINES_PER_THREAD)
    groups: list[dict[str, Function]] = [{} for _ in range(count)]
    sizes = [0] * count
    for name in sorted(lines, key=lines.__getitem__, reverse=True):
        smallest = sizes.index(min(sizes))
        groups[smallest][name] = functions[name]
        sizes[smallest] += lines[name]
    tasks: list[Callable[[], bytes]] = [partial(llvm.compile_module, module(group)) for group in groups]
    tasks += helpers.compilers_for(functions.values())
    if count < 2 and sum(sizes) < _MANY_LINES:
        return tuple(task() for task in tasks)
    return tuple(in_threads(tasks))
