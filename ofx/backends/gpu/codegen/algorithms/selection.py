"""The launches of selection.h."""

from typing import Any

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.algorithms.sorting import key_type
from ofx.backends.gpu.codegen.algorithms.templates import calling
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.algorithms.sorting import DIGITS
from ofx.compiler.planning.plan import Routine

_THREADS = 2 * DIGITS
_SEARCHES = "(const sorting::Search*)b1"


def render_count_candidates(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    keys, searches = (array.type for array in step.operands)
    rows, chunks, counted, _ = step.results[0].type.shape
    sizes = {"length": keys.shape[1], "chunk": step.params["chunk"], "count": searches.shape[1]}
    call = f"<{key_type(keys.dtype)}, {_THREADS}, {counted}>(b0, {_SEARCHES}, b2"
    return _entry(step, call, sizes | {"shift": step.params["shift"]}, blocks=rows * chunks, threads=_THREADS)


def render_choose_digit(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    (rows, chunks, counted, _), (_, count, _) = (array.type.shape for array in step.operands)
    sizes = {"chunks": chunks, "count": count, "counted": counted, "shift": step.params["shift"]}
    call = f"<{_THREADS}>(b0, {_SEARCHES}, (sorting::Search*)b2"
    return _entry(step, call, sizes, blocks=rows * count, threads=_THREADS)


def render_locate(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    keys, searches, table = (array.type for array in step.operands)
    rows, count, _ = searches.shape
    sizes = {"length": keys.shape[1], "chunk": step.params["chunk"], "count": count, "counted": table.shape[2]}
    return _entry(step, f"<{key_type(keys.dtype)}>(b0, {_SEARCHES}, b2, b3", sizes, blocks=rows * count, threads=DIGITS)


def _entry(step: Routine, call: str, sizes: dict[str, int], **shape: Any) -> Entry:
    body = f"sorting::{step.name}{call}, {', '.join(sizes)});"
    return calling(["sorting.h", "selection.h"], step, body, syntax.bits_name, numbers=sizes, **shape)
