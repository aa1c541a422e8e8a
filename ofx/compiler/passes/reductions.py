"""Dividing a reduction into stages that each keep the device busy."""

import math
from typing import TYPE_CHECKING

from ofx.compiler.passes.movement import reshape, stack_last, unstack_last
from ofx.compiler.primitives import partial_sums_p, quick_exp_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.types import Axes
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import Reduction
from ofx.core.tracing.primitive import Role
from ofx.lax.operands import other_axes
from ofx.lax.primitives.elementwise import exp_p, mul_p, sub_p
from ofx.lax.primitives.movement import pad_p
from ofx.lax.primitives.reductions import reduce_max_p
from ofx.lax.primitives.windows import windows_p

if TYPE_CHECKING:
    from ofx.compiler.passes.legalize import Legalizer

# An axis up to this long is written out element by element instead of being looped over.
UNROLLED_EXTENT = 4
# A split of a column sum is worth having once it has this many rows, and the first stage of a row this many columns.
_ROWS_PER_SPLIT = 16
_SHORTEST_CHUNK = 256
# Once each processor has a split, more are worth their sums only with this many rows.
_ROWS_PER_FURTHER_SPLIT = 60
_MAX_SPLIT_OPERATIONS = 32
# Sums of windows share a kernel with nothing else, so they may have this many times the columns.
_WINDOWED_COLUMNS = 16
_COLUMNS_IN_A_BLOCK = 8
# The longest columns that a CPU keeps in its cache from one pass to the next.
_LONGEST_WALK = 512


def lower_reduction(trace: "Legalizer", primitive: Reduction, x: Array, *, axes: Axes) -> Array:
    target = trace.target
    type = primitive.infer(x.type, axes=axes)
    if x.size == 0:
        return basics.broadcast_to(_identity(primitive, x), type.shape)
    if x.size == type.size:
        return reshape(x, type.shape)
    if (repeated := _of_distinct_rows(trace, primitive, x, axes)) is not None:
        return repeated
    if x.dtype in dtypes.NARROW_FLOATS:
        return basics.convert(primitive.bind(basics.convert(x, dtypes.float32), axes=axes), x.dtype)

    def reduce(y: Array, *axes: int) -> Array:
        return trace.record(primitive, [y], {"axes": axes})

    length = x.size // type.size
    last_reduced = max(axis for axis in axes if x.shape[axis] > 1)
    trailing = math.prod(x.shape[last_reduced + 1 :])
    has_components = 1 < x.shape[-1] <= min(trailing, UNROLLED_EXTENT) and length >= _SHORTEST_CHUNK
    has_components = has_components and not (target.machine and _has_windows(trace, x))
    # Reduce x[..., 0], x[..., 1] and so on separately: a last axis of 3 would waste most of a vector.
    if has_components and not target.any_size and (parts := _components(trace, x, trailing > x.shape[-1])):
        return stack_last([primitive.bind(part, axes=axes) for part in parts])
    is_float_sum = primitive.operation == "add" and dtypes.kind(x.dtype) == "f"
    most_columns = target.max_total_columns * (_WINDOWED_COLUMNS if target.machine and _has_windows(trace, x) else 1)
    # What counts as a column is decided by how the terms lie in memory, which a transpose may hide.
    inner = contiguous_axis(trace, x) if is_float_sum else None
    is_hidden = inner not in axes and inner is not None and trailing == 1 and x.shape[inner] == type.size
    sums_columns = is_float_sum and inner not in axes and (is_hidden or trailing == type.size)
    # Where a peak has taken a pass over each column, its sum is made in that same pass.
    walks = (
        type.size >= target.busy_rows
        if target.machine
        else length <= _LONGEST_WALK and trailing >= 16 * target.busy_rows
    )
    sums_columns &= not (walks and _follows_peak(trace, x, axes))
    if sums_columns and UNROLLED_EXTENT < type.size <= most_columns and length >= 2 * _ROWS_PER_SPLIT:
        x, trailing = basics.move_axis(x, inner, x.ndim - 1) if is_hidden and inner is not None else x, type.size
        splits = min(
            target.max_splits, length // _ROWS_PER_SPLIT, target.max_splits * target.max_total_columns // trailing
        )
        if target.machine and splits > (processors := target.machine.processors):
            splits = min(splits, max(length // _ROWS_PER_FURTHER_SPLIT // processors, 1) * processors)
        return reshape(reduce(partial_sums_p.bind(x, rows=length, splits=splits), 0), type.shape)
    # On a card, a block takes neighbouring columns together.
    blocks = type.size // (min(trailing, _COLUMNS_IN_A_BLOCK) if target.machine else 1)
    if blocks >= target.busy_rows or length <= target.short_row:
        return reduce(x, *axes)
    row = _row_before_flattening(trace, x) if trailing == 1 else None
    chunks = _in_chunks(primitive, x, axes, last_reduced, row or x.shape[last_reduced], target)
    return reshape(primitive.bind(reduce(chunks, 2), axes=(1,)), type.shape)


def _of_distinct_rows(trace: "Legalizer", primitive: Reduction, x: Array, axes: Axes) -> Array | None:
    """Where a broadcast only repeats rows, reduces each once and repeats the results."""
    if not (equation := trace.producer(x, basics.broadcast_in_dim_p)):
        return None
    (small,), given, kept = trace.operands_of(equation), equation.params["axes"], other_axes(x.ndim, axes)
    sizes = dict(zip(given, small.shape))
    shape = tuple(size if axis in axes else sizes.get(axis, 1) for axis, size in enumerate(x.shape))
    if shape == x.shape:
        return None
    once = primitive.bind(basics.broadcast_in_dim(small, shape, given), axes=axes)
    return basics.broadcast_to(once, tuple(x.shape[axis] for axis in kept))


def contiguous_axis(trace: "Legalizer", x: Array) -> int | None:
    """The axis of `x` along which all the arrays of its size that it is made from run, if they agree."""
    found, pending = set[int](), [(x, tuple(range(x.ndim)))]
    for _ in range(_MAX_SPLIT_OPERATIONS):
        if not pending:
            return found.pop() if len(found) == 1 else None
        y, axes = pending.pop()
        long = [axis for axis, size in zip(axes, y.shape) if size > 1]
        equation = trace.producer(y)
        operands = [z for z in trace.operands_of(equation) if z.size == x.size] if equation else []
        if equation and equation.primitive.role is Role.ELEMENTWISE:
            pending += [(z, axes) for z in operands]
        elif equation and equation.primitive is basics.transpose_p:
            pending.append((operands[0], tuple(axes[at] for at in basics.inverse(equation.params["permutation"]))))
        elif equation and equation.primitive is basics.broadcast_in_dim_p:
            pending += [(z, tuple(axes[at] for at in equation.params["axes"])) for z in operands]
        elif equation and equation.primitive.keeps_bytes and _long_sizes(operands[0]) == _long_sizes(y):
            rest = iter(long)
            pending.append((operands[0], tuple(next(rest) if size > 1 else 0 for size in operands[0].shape)))
        else:
            found.add(long[-1])
    return None


def _long_sizes(x: Array) -> list[int]:
    return [size for size in x.shape if size > 1]


def _follows_peak(trace: "Legalizer", x: Array, axes: Axes) -> bool:
    """Whether `x` is made of exponentials, whose arguments have had their maximum along `axes` taken away."""
    product = trace.producer(x, mul_p)
    makers = map(trace.producer, trace.operands_of(product) if product else [x])
    if not (equation := next((y for y in makers if y and y.primitive in (exp_p, quick_exp_p)), None)):
        return False
    difference = trace.producer(trace.operands_of(equation)[0], sub_p)
    pending = [trace.operands_of(difference)[1]] if difference else []
    for _ in range(_MAX_SPLIT_OPERATIONS):
        if pending and (equation := trace.producer(pending.pop(0))):
            if equation.primitive is reduce_max_p:
                return equation.params["axes"] == axes and equation.inputs[0].type.shape == x.shape
            pending += trace.operands_of(equation)
    return False


def _has_windows(trace: "Legalizer", x: Array) -> bool:
    """Whether `x` is made of the overlapping windows of a smaller array, as a convolution's terms are."""
    pending = [x]
    for _ in range(_MAX_SPLIT_OPERATIONS):
        if pending and (equation := trace.producer(pending.pop())):
            if equation.primitive is windows_p:
                return True
            if equation.primitive.role is not Role.OTHER:
                pending += [y for y in trace.operands_of(equation) if 4 * y.size > x.size or y.ndim > 2]
    return False


def _identity(primitive: Reduction, x: Array) -> Array:
    return constant(dtypes.identity(primitive.operation, x.dtype), x.dtype)


def _components(trace: "Legalizer", x: Array, only_if_computed: bool) -> list[Array] | None:
    """The slices of `x` along its last axis, each computed from the slices of its operands.

    If `only_if_computed`, None unless `x` comes from broadcasts alone, as pairwise differences do.
    """
    found: dict[int, list[Array]] = {}
    whole_arrays = []

    def split(y: Array) -> list[Array]:
        equation = trace.producer(y)
        if not y.shape:
            return [y] * x.shape[-1]
        if id(y) in found:
            return found[id(y)]
        if equation and equation.primitive.role is Role.ELEMENTWISE and len(found) < _MAX_SPLIT_OPERATIONS:
            found[id(y)] = []
            operands = zip(*map(split, trace.operands_of(equation)))
            found[id(y)] = [equation.primitive.bind(*parts, **equation.params) for parts in operands]
        elif equation and equation.primitive is basics.broadcast_in_dim_p:
            (small,), axes = trace.operands_of(equation), equation.params["axes"]
            parts = unstack_last(small) if axes[-1:] == (y.ndim - 1,) else [small]
            outer = tuple(axis for axis in axes if axis < y.ndim - 1)
            found[id(y)] = [basics.broadcast_in_dim(part, y.shape[:-1], outer) for part in parts]
            found[id(y)] *= x.shape[-1] // len(parts)
        else:
            whole_arrays.append(y)
            found[id(y)] = unstack_last(y)
        return found[id(y)]

    parts = split(x)
    if whole_arrays:
        return None if only_if_computed else unstack_last(x)
    return parts


def _row_before_flattening(trace: "Legalizer", x: Array) -> int | None:
    """The length of the rows in which `x` is computed, if a reshape has since joined them, as in `vdot`."""
    pending = [x]
    for _ in range(_MAX_SPLIT_OPERATIONS):
        if not pending:
            break
        y = pending.pop()
        if y.size == x.size and (equation := trace.producer(y)):
            if 1 < y.shape[-1] < x.shape[-1] and x.shape[-1] % y.shape[-1] == 0:
                return y.shape[-1]
            if equation.primitive.role is Role.ELEMENTWISE or equation.primitive.keeps_bytes:
                pending += trace.operands_of(equation)
    return None


def _in_chunks(primitive: Reduction, x: Array, axes: Axes, last_reduced: int, row: int, target: Target) -> Array:
    """`x` as [kept, chunk, element of the chunk, kept]."""
    before = tuple(axis for axis in range(last_reduced) if axis not in axes)
    reduced = tuple(axis for axis in axes if axis <= last_reduced)
    after = tuple(range(last_reduced + 1, x.ndim))
    outer, length, inner = (math.prod(x.shape[axis] for axis in group) for group in (before, reduced, after))
    wanted = min(target.short_row, max(_SHORTEST_CHUNK, x.size // target.busy_rows))
    # Chunks that are whole rows let this stage share a kernel with other work on those rows.
    if _SHORTEST_CHUNK <= row < length and (row <= target.short_row or x.size // row >= target.busy_rows):
        chunk = row
    else:
        # In a chunk that cuts rows, a stencil would have to find each element's row by dividing.
        sizes = [size for size in range(wanted, wanted // 4, -1) if length % size == 0]
        chunk = min(sizes, key=lambda size: size % row != 0, default=wanted)
        if chunk % row and target.vector_bytes and target.vector_bytes // 2 <= row < _SHORTEST_CHUNK:
            chunk = row
    x = reshape(basics.transpose(x, before + reduced + after), (outer, length, inner))
    if missing := -length % chunk:
        x = pad_p.bind(x, _identity(primitive, x), config=((0, 0, 0), (0, missing, 0), (0, 0, 0)))
    return reshape(x, (outer, (length + missing) // chunk, chunk, inner))
