"""Object code for many functions, generated on several threads."""

from functools import partial

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import Function, module
from ofx.backends.cpu.runtime.pool import thread_count
from ofx.core.runtime.threads import in_threads

# Fewer lines of IR than this are compiled sooner than a thread could be given them.
_LINES_PER_THREAD = 100
# This many take so long that Ctrl-C must not wait for them.
_MANY_LINES = 1000


def compile_functions(functions: dict[str, Function]) -> tuple[bytes, ...]:
    """Deals the functions into modules of about equal size, one for each thread."""
    lines = {name: len(code.entry.lines) for name, code in functions.items()}
    count = min(thread_count(), len(functions), 1 + sum(lines.values()) // _LINES_PER_THREAD)
    groups: list[dict[str, Function]] = [{} for _ in range(count)]
    sizes = [0] * count
    for name in sorted(lines, key=lines.__getitem__, reverse=True):
        smallest = sizes.index(min(sizes))
        groups[smallest][name] = functions[name]
        sizes[smallest] += lines[name]
    sources = [module(group) for group in groups]
    if count < 2 and sum(sizes) < _MANY_LINES:
        return tuple(map(llvm.compile_module, sources))
    return tuple(in_threads([partial(llvm.compile_module, source) for source in sources]))
