"""The launches of sorting.h."""

from collections.abc import Collection

import numpy as np

from ofx.backends.gpu.codegen import syntax
from ofx.backends.gpu.codegen.algorithms.templates import calling
from ofx.backends.gpu.codegen.entry import Entry
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.algorithms.sorting import DIGITS
from ofx.compiler.planning.plan import Routine
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.kernel.sizes import ceil_div

# The bytes of elements that a thread holds, and the lanes that every card's wavefronts have.
_THREAD_BYTES, _LANES = 64, 32
# A radix pass waits at many barriers, so it gives up registers to have this many threads on a processor.
_RESIDENT_THREADS = 1024


def render_count_digits(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    rows, tiles, _ = step.results[0].type.shape
    call = f"{DIGITS}, {step.params['tile'] // DIGITS}>(b0, b1, length, shift)"
    return _entry(step, call, *_sizes_of_pass(step, any_size), blocks=rows * tiles, threads=DIGITS)


def render_move_by_digit(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    tile, gives, has_values = step.params["tile"], step.params["gives"], len(step.operands) > 2
    threads = 2 * DIGITS if tile > DIGITS * _items(step) else DIGITS
    payload = "NOTHING" if "payload" not in gives else "VALUES" if has_values else "POSITIONS"
    options = f"{int(step.params['summed'])}, {int('keys' in gives)}, sorting::{payload}"
    moved = {"keys": "nullptr", "payload": "nullptr"}
    moved |= {name: f"b{slot}" for slot, name in enumerate(gives, len(step.operands))}
    arrays = f"b0, b1, {'b2' if has_values else 'nullptr'}, {moved['keys']}, {moved['payload']}"
    value = syntax.bits_name(step.results[-1].type.dtype)
    call = f"{value}, {threads}, {tile // threads}, {options}>({arrays}, length, shift)"
    blocks, residents = step.operands[1].type.size // DIGITS, _RESIDENT_THREADS // threads
    return _entry(step, call, *_sizes_of_pass(step, any_size), blocks=blocks, threads=threads, residents=residents)


def render_order_in_block(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    rows, length = step.operands[0].type.shape
    # With too few rows to fill the card, more threads shorten each one's chain of steps.
    is_wide = length > DIGITS * (_items(step) if rows > hardware.processors else 4)
    threads = 2 * DIGITS if is_wide else DIGITS
    call = f"{threads}, {ceil_div(_power_of_two(length) if any_size else length, threads)}>(b0, b1, length)"
    sizes = {"length": length}
    return _entry(step, call, sizes, sizes, blocks=rows, threads=threads, residents=_RESIDENT_THREADS // threads)


def render_order_in_lanes(step: Routine, hardware: Hardware, any_size: bool) -> Entry:
    outer, length, inner = step.operands[0].type.shape
    rows, span = outer * inner, _power_of_two(length)
    is_busy = rows * span >= hardware.processors * DIGITS * _items(step)
    team = min(max(span // (_items(step) if is_busy else 2), 1), _LANES)
    call = f"{DIGITS}, {team}, {span // team}>(b0, b1, rows, length, inner)"
    sizes = {"rows": rows, "length": length, "inner": inner}
    varying = [name for name, size in sizes.items() if any_size and (name, size) != ("inner", 1)]
    return _entry(step, call, sizes, varying, blocks=ceil_div(rows * team, DIGITS), threads=DIGITS)


def _items(step: Routine) -> int:
    return _THREAD_BYTES // max(array.type.dtype.itemsize for array in (*step.operands, *step.results))


def _sizes_of_pass(step: Routine, any_size: bool) -> tuple[dict[str, int], list[str]]:
    """The passes of one sort share their code."""
    sizes = {"length": step.operands[0].type.shape[1], "shift": step.params["shift"]}
    return sizes, list(sizes) if any_size else ["shift"]


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def key_type(dtype: DType) -> str:
    bits = syntax.bits_name(dtype)
    if dtypes.is_inexact(dtype):
        return f"sorting::Floating<{bits}, {int(np.array(np.inf, dtype).view(f'u{dtype.itemsize}')):#x}>"
    return f"sorting::{'Signed' if dtype in dtypes.SIGNED else 'Unsigned'}<{bits}>"


def _entry(
    step: Routine,
    call: str,
    sizes: dict[str, int],
    varying: Collection[str],
    *,
    blocks: int,
    threads: int,
    residents: int = 1,
) -> Entry:
    """Calls the template of the step's name on its kind of key. Of the `sizes`, the `varying` are given at launch."""
    lines = [f"const i64 {name} = {size};" for name, size in sizes.items() if name not in varying]
    body = "\n".join([*lines, f"sorting::{step.name}<{key_type(step.operands[0].type.dtype)}, {call};"])
    numbers = {name: sizes[name] for name in varying}
    return calling(
        ["sorting.h"],
        step,
        body,
        syntax.bits_name,
        blocks=blocks,
        threads=threads,
        residents=residents,
        numbers=numbers,
    )
