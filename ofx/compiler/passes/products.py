"""Turning `dot_general` into a stack of matrix products, or into a multiplication and a sum that can be fused."""

import math
from collections.abc import Container
from typing import Any

from ofx.compiler import cost
from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.simplify import Simplifier
from ofx.compiler.primitives import matmul_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Role
from ofx.kernel.tile_ir import VECTOR_BYTES
from ofx.lax.primitives.elementwise import mul_p
from ofx.lax.primitives.movement import pad_p, reshape_p, slice_p
from ofx.lax.primitives.products import Pairs, dot_general_p
from ofx.lax.primitives.windows import windows_p

# Up to these, a library call costs more than it saves: multiplications in one product, and its depth.
_TINY_PRODUCT = 256
SHALLOW = 4
# In a loop, a product with a matrix of this many elements is fused, so that the loop may run within one kernel.
_LANE_MATRIX = 64
# Fewer lines than this would leave most lanes of a matrix instruction idle.
_FEW_LINES = 8
# From these on, a sum over broadcasts is worth taking out of its kernel: each side, and the multiplications.
_HIDDEN_SIDE, _HIDDEN_PRODUCT = 16, 2**22
# From these on, aligning an operand saves more than its copy costs: the shortest side, and the multiplications.
_PADDED_SIDE = 128
_PADDED_PRODUCT = 2**30
# The multiplications from which 8-bit floats are best multiplied as they are, and the widest head of fused attention.
_CODED_PRODUCT, _WIDEST_HEAD = 2**25, 256
# From these on, a product with few rows is worth a kernel of its own: the sides of its large operand, and its size.
_THIN_SIDE, _THIN_MATRIX = 64, 2**16
# Rows that are few and some, and the elements of a line that is long and of a matrix that no nearby cache holds.
FEW_ROWS, _SOME_ROWS, _LONG_LINE, UNCACHED_MATRIX = 12, 32, 256, 2**21
# With several rows, panels leave memory idle while they multiply: those rows, and the elements that no cache holds.
_SEVERAL_ROWS, _IN_MEMORY = range(5, 17), 2**23
_LONGEST_SEARCH = 32


def is_thin(target: Target, m: int, n: int, k: int) -> bool:
    few, many = sorted((m, n))
    return few <= target.thin_rows and min(many, k) >= _THIN_SIDE and many * k >= _THIN_MATRIX


def streams(target: Target, batch: int, m: int, n: int, k: int, *, along_depth: bool, is_narrow: bool) -> bool:
    """Whether a CPU does best to read the right operand once, line by line, and not in panels.

    Panels would widen a copy of one that `is_narrow`.
    """
    if m > n or not is_thin(target, m, n, k):
        return False
    has_long_lines = (k if along_depth else n) >= _LONG_LINE
    is_worth_it = has_long_lines and (m <= _SOME_ROWS or n * k >= UNCACHED_MATRIX)
    is_worth_it |= m in _SEVERAL_ROWS and batch * n * k >= _IN_MEMORY
    return is_worth_it or m <= (FEW_ROWS if along_depth or is_narrow else 1)


def lower_product(
    trace: Simplifier,
    target: Target,
    left: Array,
    right: Array,
    *,
    contracting: tuple[Axes, Axes],
    batch: tuple[Axes, Axes],
    dtype: DType,
    exact: bool,
    in_loop: bool,
    ordered: bool = False,
) -> Array:
    free, shape = _free_axes(left, right, contracting, batch)
    if 0 in left.shape:
        return basics.zeros(ArrayType(shape, dtype))
    m, n, k = _extent(left, free[0]), _extent(right, free[1]), _extent(left, contracting[0])
    wide = dtypes.accumulator(dtypes.promote((left.dtype, False), (dtype, False))[0])
    is_on_vectors = bool(target.vector_bytes) and wide == cost.sum_dtype(left.dtype)
    is_on_vectors &= dtypes.kind(wide) == "f" or left.dtype == dtypes.int8
    is_small = k <= SHALLOW or m * n * k <= _TINY_PRODUCT or (in_loop and min(m, n) * k <= _LANE_MATRIX)
    if ordered:
        is_on_vectors &= k > SHALLOW
    elif is_on_vectors and is_thin(target, m, n, k):
        # With one row and nothing to widen, a sum is as quick, and can share its pass over the matrix with other work.
        is_on_vectors = min(m, n) > 1 or _is_stored_narrow(trace, right if m <= n else left)
    else:
        is_on_vectors &= min(m, n) > 1 and not is_small
    if is_on_vectors and left.dtype in dtypes.NARROW_FLOATS:
        early = [_widened_before_windows(trace, x, wide) for x in (left, right)]
        if any(x is not None for x in early):
            left, right = (basics.convert(x, wide) if new is None else new for x, new in zip((left, right), early))
    if is_on_vectors:
        params = {"dtype": wide, "exact": exact, "ordered": ordered}
        return basics.convert(_matmul(left, right, contracting, batch, (0, 0, 0), params), dtype)
    has_library = bool(target.product_dtypes) and (left.dtype.name, wide.name) not in target.library_lacks
    is_generated = target.generates_products_of(left.dtype) and not (target.any_size and has_library)
    if is_generated and left.dtype == dtypes.int8 and wide.itemsize < 4:  # Narrower sums are the low bits of these.
        wide = dtypes.int32
    is_generated &= cost.sum_dtype(left.dtype) == wide
    # A product with a vector is bound by memory, so float32 factors gain nothing from being rounded.
    has_vector = 1 in (m, n) and not (is_generated and left.dtype.itemsize < 4 and max(m, n) >= _FEW_LINES)
    has_vector |= left.dtype == dtypes.int8 and max(m, n) < _FEW_LINES // 2
    if not (is_generated or wide in target.product_dtypes) or has_vector or is_small:
        left, right = basics.convert(left, wide), basics.convert(right, wide)
        return basics.convert(reshape(_multiply_and_sum(left, right, batch, free, contracting), shape), dtype)
    if not (is_generated or target.has_library_for(left.dtype, wide)):
        left, right = basics.convert(left, wide), basics.convert(right, wide)
    more_m = more_n = more_k = 0
    if min(m, n, k) >= _PADDED_SIDE and left.size * n >= _PADDED_PRODUCT and not target.any_size:
        multiple = target.product_alignment // left.dtype.itemsize
        more_m, more_n, more_k = (_shortfall(size, multiple) for size in (m, n, k))
        # Only what runs along a line of an operand or of the result matters.
        more_m *= left.ndim - 1 in free[0]
        more_k *= left.ndim - 1 in contracting[0] or right.ndim - 1 in contracting[1] or left.itemsize == 1
    params = {"dtype": dtype if dtype == left.dtype else wide, "exact": exact}
    return basics.convert(_matmul(left, right, contracting, batch, (more_m, more_n, more_k), params), dtype)


def suits_coded_dot(
    left: Array, right: Array, contracting: Pairs, batch: Pairs, *, is_generated: bool, earlier: Container[int]
) -> bool:
    """One of attention is better fused, and may take a table of the size of an `earlier` product.

    The library loses on a thin product to a kernel that widens its factors as it reads them.
    """
    free = _free_axes(left, right, contracting, batch)[0]
    (few, many), k = sorted(map(_extent, (left, right), free)), _extent(left, contracting[0])
    if not is_generated:
        is_wide = few > (_WIDEST_HEAD if batch[0] else _HIDDEN_SIDE)
        return k > _WIDEST_HEAD and is_wide and few * many * k >= _CODED_PRODUCT
    gives_scores = k <= _WIDEST_HEAD and few >= 4 * k
    takes_scores = few <= _WIDEST_HEAD and min(many, k) >= 4 * few and max(left.size, right.size) in earlier
    return left.size * right.size > 0 and min(many, k) >= _HIDDEN_SIDE and not (gives_scores or takes_scores)


def lower_coded_dot(
    target: Target, left: Array, right: Array, *, contracting: Pairs, batch: Pairs, **params: Any
) -> Array:
    columns = _free_axes(left, right, contracting, batch)[0][1]
    multiple = 1 if target.generates_products_of(params["codings"][0]) else VECTOR_BYTES
    zeros = 0, -_extent(right, columns) % multiple, -_extent(left, contracting[0]) % multiple
    return _matmul(left, right, contracting, batch, zeros, params)


def _free_axes(left: Array, right: Array, contracting: Pairs, batch: Pairs) -> tuple[list[Axes], Shape]:
    """Those of each operand, and the result's shape."""
    free = [
        tuple(axis for axis in range(x.ndim) if axis not in (*summed, *shared))
        for x, summed, shared in zip((left, right), contracting, batch)
    ]
    return free, tuple(x.shape[axis] for x, axes in ((left, batch[0] + free[0]), (right, free[1])) for axis in axes)


def _matmul(left: Array, right: Array, contracting: Pairs, batch: Pairs, zeros: Shape, params: Params) -> Array:
    """The product as one of matrices, whose m, n and k are that many `zeros` longer."""
    (free, shape), (more_m, more_n, more_k) = _free_axes(left, right, contracting, batch), zeros
    left = _as_matrices(left, batch[0], free[0], contracting[0], (more_m, more_k))
    right = _as_matrices(right, batch[1], contracting[1], free[1], (more_k, more_n))
    product = matmul_p.bind(left, right, **params)
    if more_m or more_n:
        limits = len(product), left.shape[1] - more_m, right.shape[2] - more_n
        product = slice_p.bind(product, starts=(0, 0, 0), limits=limits, strides=(1, 1, 1))
    return reshape(product, shape)


def _widened_before_windows(trace: Simplifier, x: Array, wide: DType) -> Array | None:
    """`x`, if it is made of windows, from a wide copy of their source, which a CPU's kernel can read where it lies."""
    equation = trace.producer(x)
    if not equation or equation.primitive.role is not Role.MOVEMENT or len(equation.inputs) != 1:
        return None
    (source,) = trace.operands_of(equation)
    early = _widened_before_windows(trace, source, wide)
    if early is None and equation.primitive is windows_p and x.size > source.size:
        early = basics.convert(source, wide)
    return None if early is None else equation.primitive.bind(early, **equation.params)


def _is_stored_narrow(trace: Simplifier, x: Array) -> bool:
    """Whether `x` has fewer than 32 bits, or is computed from a large array that has."""
    pending = [x]
    for _ in range(_LONGEST_SEARCH):
        if not pending:
            break
        if (y := pending.pop()).dtype.itemsize < 4:
            return True
        if (equation := trace.producer(y)) and equation.primitive.role is not Role.OTHER:
            pending += [z for z in trace.operands_of(equation) if 4 * z.size >= x.size and z.dtype != dtypes.bool_]
    return False


def sum_as_product(trace: Simplifier, target: Target, terms: Array, axes: Axes) -> Array | None:
    """A large matrix product that was written as a sum over two broadcasts, at the precision that it then has."""
    product = trace.producer(terms, mul_p)
    if (
        not product
        or terms.dtype not in target.product_dtypes
        or terms.dtype.itemsize < 4
        or terms.size < _HIDDEN_PRODUCT
    ):
        return None
    spreads = [trace.producer(x, basics.broadcast_in_dim_p) for x in trace.operands_of(product)]
    if not (spreads[0] and spreads[1]):
        return None
    factors, owns = [], []
    wide = [trace.operands_of(spread)[0] for spread in filter(None, spreads)]
    narrow = [_before_widening(trace, x) for x in wide]
    # Products of narrow floats are exact on the matrix cores.
    for spread, x in zip(filter(None, spreads), narrow if narrow[0].dtype == narrow[1].dtype else wide):
        owns.append([axis for axis, size in zip(spread.params["axes"], x.shape) if size > 1])
        factors.append(reshape(x, [size for size in x.shape if size > 1]))
    # The factor that has the result's last axis goes on the right.
    if max(set(owns[0]) - set(axes), default=-1) > max(set(owns[1]) - set(axes), default=-1):
        factors, owns = factors[::-1], owns[::-1]
    shared = [axis for axis in owns[0] if axis in owns[1]]
    summed, batch = [axis for axis in shared if axis in axes], [axis for axis in shared if axis not in axes]
    free = [[axis for axis in own if axis not in shared] for own in owns]
    kept = batch + free[0] + free[1]
    sizes = [_extent(terms, tuple(group)) for group in (*free, summed)]
    if min(sizes) < _HIDDEN_SIDE or set(kept) & set(axes) or _extent(terms, (*kept, *summed)) != terms.size:
        return None
    contracting, batched = (tuple(tuple(map(own.index, group)) for own in owns) for group in (summed, batch))
    result = dot_general_p.bind(*factors, contracting=contracting, batch=batched, dtype=terms.dtype, exact=True)
    result = basics.transpose(result, tuple(map(kept.index, sorted(kept))))
    return reshape(result, [size for axis, size in enumerate(terms.shape) if axis not in axes])


def _before_widening(trace: Simplifier, x: Array) -> Array:
    if equation := trace.producer(x, reshape_p):
        return reshape(_before_widening(trace, trace.operands_of(equation)[0]), x.shape)
    equation = trace.producer(x, basics.convert_p)
    is_widened = equation and equation.inputs[0].type.dtype in dtypes.NARROW_FLOATS and x.dtype == dtypes.float32
    return trace.operands_of(equation)[0] if equation and is_widened else x


def _extent(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _shortfall(size: int, multiple: int) -> int:
    """What `size` lacks to be aligned. A long line may as well be filled to whole cache lines."""
    if multiple <= 1 or size % multiple == 0:
        return 0
    return -size % (8 * multiple if size > 256 * multiple else multiple)


def _as_matrices(x: Array, batch: Axes, rows: Axes, columns: Axes, zeros: tuple[int, int] = (0, 0)) -> Array:
    """`x` as [batch, rows, columns], with that many more rows and columns of `zeros`.

    The last axis stays last until the end, in case a copy must be made.
    """
    if x.ndim - 1 in rows:
        return basics.transpose(_as_matrices(x, batch, columns, rows, (zeros[1], zeros[0])), (0, 2, 1))
    x = reshape(basics.transpose(x, batch + rows + columns), [_extent(x, axes) for axes in (batch, rows, columns)])
    config = tuple((0, count, 0) for count in (0, *zeros))
    return pad_p.bind(x, basics.zero_like(x), config=config) if any(zeros) else x


def _multiply_and_sum(
    left: Array, right: Array, batch: tuple[Axes, Axes], free: list[Axes], contracting: tuple[Axes, Axes]
) -> Array:
    # Put the summed axes where the larger operand has them, so that its neighbours can share the kernel.
    side = int(right.size > left.size)
    summed_first = bool(free[side]) and max(contracting[side], default=0) < min(free[side])
    m, n, k = _extent(left, free[0]), _extent(right, free[1]), _extent(left, contracting[0])
    count = _extent(left, batch[0])
    if summed_first:
        shape, summed, places = (count, k, m, n), 1, [(0, 1, 2), (0, 1, 3)]
    else:
        shape, summed, places = (count, m, n, k), 3, [(0, 1, 3), (0, 2, 3)]
    factors = []
    for x, shared, kept, inner, axes in zip((left, right), batch, free, contracting, places):
        matrices = _as_matrices(x, shared, *((inner, kept) if summed_first else (kept, inner)))
        factors.append(basics.broadcast_in_dim(matrices, shape, axes))
    return basics.reduce_sum(mul_p.bind(*factors), (summed,))
