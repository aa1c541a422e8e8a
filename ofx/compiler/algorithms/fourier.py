"""Fourier transforms on a GPU, as kernels that each take one axis or several."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from ofx.compiler import cost
from ofx.compiler.algorithms import stockham, stockham_cost
from ofx.compiler.algorithms.formulas import elements_of
from ofx.compiler.algorithms.fourier_kernel import Boundary, Transform, fourier_p, transformed
from ofx.compiler.passes.movement import reshape, unstack_last
from ofx.compiler.passes.simplify import Simplifier
from ofx.compiler.target import Machine, Target
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Dynamic, Index, flatten
from ofx.core.ir.scalar import TRUE, Scalar
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Primitive, Role
from ofx.kernel.loop_ir import Store, extents, position
from ofx.kernel.sizes import prime_factors
from ofx.lax.primitives import elementwise, movement
from ofx.lax.primitives.fourier import FftType, halved, is_own_mirror

# A shorter axis is never worth two kernels. For a longer one their blocks hold too few lines, and the library wins.
_SHORTEST_SPLIT, _LONGEST = 1024, 2**21
# How much longer two kernels take than they would without twiddle factors between them.
_TWIDDLING = 1.15


class PlanarFft(Primitive):
    """As `fft_p`, with two arrays in place of a complex one."""

    is_routine = True
    multiple_results = True

    def infer(self, x: ArrayType, *_: ArrayType, kind: FftType, lengths: Shape) -> list[ArrayType]:
        result = x.with_shape(x.shape[: -len(lengths)] + (halved(lengths) if kind == FftType.RFFT else lengths))
        return [result] * (1 if kind == FftType.IRFFT else 2)


planar_fft_p = PlanarFft("planar_fft")


def has_kernels(target: Target, part: ArrayType, kind: FftType, lengths: Shape) -> bool:
    """The library serves large primes and huge lengths, and eager calls, since a kernel has one shape."""
    if not (target.has_algorithms and target.machine and part.size) or target.any_size:
        return False
    steps = [*[kind.complex] * (len(lengths) - 1), kind]
    return all(
        _quickest(target.machine, step, (part.size // size, length, 1), part.dtype)[0] < math.inf
        for step, length, size in zip(steps, lengths, part.shape[-len(lengths) :])
    )


def hermitian_part(parts: Sequence[Array], lengths: Shape) -> tuple[Array, ...]:
    """NumPy ignores the part of a spectrum that no real signal has. It would make a library's result undefined."""
    results = []
    for x, sign in zip(parts, (0.5, -0.5)):
        mirrored = x
        for axis in range(x.ndim - len(lengths), x.ndim - 1):
            first, rest = (movement.slice_in_dim(mirrored, i, j, axis=axis) for i, j in ((0, 1), (1, None)))
            mirrored = movement.concatenate([first, movement.rev(rest, (axis,))], axis)
        on_edge = basics.broadcast_to(is_own_mirror(lengths[-1]), x.shape)
        results.append(basics.select(on_edge, x * 0.5 + mirrored * sign, x))
    return tuple(results)


def lower_fft(
    trace: Simplifier, target: Target, parts: Sequence[Array], *, kind: FftType, lengths: Shape
) -> list[Array]:
    """The arrays keep the order that their axes have in memory, so a transform along any axis needs no transpose."""
    assert target.machine
    ndim, order = parts[0].ndim, _memory_order(trace, parts)
    parts = [basics.transpose(x, order) for x in parts]
    axes = [order.index(axis) for axis in range(ndim - len(lengths), ndim)]
    shape = [dict(zip(axes, lengths)).get(axis, size) for axis, size in enumerate(parts[0].shape)]
    groups = _passes(target.machine, kind, shape, axes, parts[0].dtype)
    for group in groups:
        step, given = kind if axes[-1] in group else kind.complex, parts[0].shape
        before, after, along = given[: group[0]], given[group[-1] + 1 :], tuple(shape[axis] for axis in group)
        sizes, interleaves = (math.prod(before), *along, math.prod(after)), group is not groups[-1]
        if first := _quickest(target.machine, step, sizes, parts[0].dtype)[1]:
            parts = _two_passes(trace, parts, step, sizes, first, interleaves)
        else:
            parts = _pass(trace, parts, step, sizes, interleaves)
        parts = [reshape(x, (*before, *(halved(along) if step == FftType.RFFT else along), *after)) for x in parts]
    return [basics.transpose(x, tuple(map(order.index, range(ndim)))) for x in parts]


def _memory_order(trace: Simplifier, arrays: Sequence[Array]) -> Axes:
    """The axes from slowest to fastest, in the first array in memory that `arrays` are computed from."""
    ndim = arrays[0].ndim
    pending, seen = [(x, tuple(range(ndim))) for x in reversed(arrays)], set()
    while pending:
        x, order = pending.pop()
        equation = trace.producer(x)
        if (
            x.ndim != ndim
            or trace.value_of(x) in seen
            or (equation and equation.primitive is basics.broadcast_in_dim_p)
        ):
            continue
        seen.add(trace.value_of(x))
        if not equation or equation.primitive.role is Role.OTHER or equation.primitive is movement.reshape_p:
            return order
        if equation.primitive is basics.transpose_p:
            order = tuple(order[equation.params["permutation"].index(axis)] for axis in range(ndim))
        pending += [(operand, order) for operand in reversed(trace.operands_of(equation))]
    return tuple(range(ndim))


def _passes(machine: Machine, kind: FftType, shape: Sequence[int], axes: Sequence[int], dtype: DType) -> list[Axes]:
    """The axes of each kernel in turn. Neighbours share one if that is quicker.

    An inverse goes in the opposite order, so that it starts where a forward transform ends.
    """
    groups: list[Axes] = []

    def seconds(group: Axes) -> float:
        is_real = axes[-1] in group
        sizes = [n // 2 + 1 if kind.is_real and axis == axes[-1] and not is_real else n for axis, n in enumerate(shape)]
        around = math.prod(sizes[: group[0]]), *sizes[group[0] : group[-1] + 1], math.prod(sizes[group[-1] + 1 :])
        return _quickest(machine, kind if is_real else kind.complex, around, dtype)[0]

    for axis in reversed(axes):
        last = groups[-1] if groups else ()
        if last and last[0] == axis + 1 and seconds((axis, *last)) < seconds(last) + seconds((axis,)):
            groups[-1] = (axis, *last)
        else:
            groups.append((axis,))
    return groups[:: -1 if kind.is_inverse else 1]


def _quickest(machine: Machine, kind: FftType, sizes: Shape, dtype: DType) -> tuple[float, int]:
    """The seconds for an array [outer, *lengths, inner], and the length of the first pass if it takes two."""
    options, (outer, length, *_, inner) = [(_seconds(machine, kind, sizes, dtype), 0)], sizes
    copying = cost.streaming(machine, math.prod(sizes) * dtype.itemsize * (2 if kind.is_real else 4))
    is_slow = options[0][0] > 2 * copying
    if is_slow and len(sizes) == 3 and _SHORTEST_SPLIT <= length <= _LONGEST:
        low = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        for first, second in {(low, length // low), (length // low, low)}:
            rows = outer * (first // 2 + 1 if kind.is_real else first)
            seconds = cost.streaming(machine, 2 * length * dtype.itemsize)
            seconds += _seconds(machine, kind, (outer, first, second * inner), dtype)
            seconds += _seconds(machine, kind.complex, (rows, second, inner), dtype, True)
            options.append((_TWIDDLING * seconds, first))
    return min(options)


def _seconds(machine: Machine, kind: FftType, sizes: Shape, dtype: DType, is_turned: bool = False) -> float:
    """Of one kernel that does nothing else."""
    (outer, *lengths, inner), itemsize = sizes, dtype.itemsize
    if math.prod(lengths) * itemsize > machine.shared_bytes:
        return math.inf
    if any(prime > stockham_cost.LARGEST_PRIME[itemsize] for n in lengths for prime in prime_factors(n)):
        return math.inf
    parts, is_backwards = 1 if kind.is_real else 2, kind == FftType.IRFFT
    samples = stockham.End(parts * (not is_backwards), parts * is_backwards, parts * itemsize, itemsize, 0)
    spectrum = stockham.End(2 * is_backwards, 2 * (not is_backwards), 2 * itemsize, itemsize, 0)
    problem = stockham.Problem(outer, tuple(lengths), inner, itemsize, kind.is_real, is_turned, 1, samples, spectrum)
    chosen = stockham_cost.best_schedule(machine, problem)
    return chosen.seconds if chosen else math.inf


def _two_passes(
    trace: Simplifier, parts: Sequence[Array], kind: FftType, sizes: Shape, first: int, interleaves: bool
) -> list[Array]:
    """Bailey's four steps: with the samples as a matrix of `first` rows, its columns are transformed, then its rows."""
    outer, length, inner = sizes
    whole = _Whole(outer, first, length, kind.is_real)
    columns, rows = (outer, first, length // first * inner), (outer * whole.rows, length // first, inner)
    if kind.is_inverse:
        parts = _pass(trace, parts, kind.complex, rows, True, whole)
    else:
        parts = _pass(trace, parts, kind, columns, True)
    re, im = (reshape(x, (outer, whole.rows, length // first, inner)) for x in parts)
    cos, sin = (basics.broadcast_in_dim(x, re.shape, (1, 2)) for x in _twiddles(re.shape[1:3], length, re.dtype))
    if kind.is_inverse:
        return _pass(trace, [re * cos - im * sin, im * cos + re * sin], kind, columns, interleaves)
    return _pass(trace, [re * cos + im * sin, im * cos - re * sin], kind.complex, rows, interleaves, whole)


def _twiddles(shape: Shape, length: int, dtype: DType) -> tuple[Array, Array]:
    """The cosine and sine of `2 pi row column / length`. Quarter turns are taken out first, which keeps the digits."""
    steps = movement.iota(dtypes.int32, shape[0])[:, None] * movement.iota(dtypes.int32, shape[1]) * 4
    quarters = (steps + length // 2) // length
    angle = basics.convert(steps - quarters * length, dtype) * (math.pi / 2 / length)
    x, y = elementwise.cos(angle), elementwise.sin(angle)
    x, y = basics.select(quarters & 1 == 0, x, -y), basics.select(quarters & 1 == 0, y, x)
    return basics.select(quarters & 2 == 0, x, -x), basics.select(quarters & 2 == 0, y, -y)


class _Whole(NamedTuple):
    """The spectrum of an axis of `length`, which the second of two passes takes by `rows`."""

    outer: int
    first: int
    length: int
    is_real: bool

    @property
    def rows(self) -> int:
        """The others mirror these, if the samples are real."""
        return self.first // 2 + 1 if self.is_real else self.first

    def shape(self, inner: int) -> Shape:
        return self.outer, self.length // 2 + 1 if self.is_real else self.length, inner

    def offset(self, over: tuple[Axis, ...]) -> Index:
        frequency = self._frequency(over)
        if self.is_real:
            both = [scalar.from_index(each, dtypes.int32) for each in (frequency, self.length - frequency)]
            frequency = Dynamic(scalar.apply("min", *both), self.length // 2 + 1).as_index()
        at = over[0].as_index() // self.rows, frequency, over[2].as_index()
        return flatten(at, self.shape(over[2].extent))

    def mirrored(self, over: tuple[Axis, ...], re: Scalar, im: Scalar) -> tuple[Scalar, Scalar]:
        """An element as it is at its `offset`, or the other way round."""
        if not self.is_real:
            return re, im
        im = scalar.select(self._is_kept(over), im, scalar.apply("neg", im))
        return re, scalar.select(scalar.in_range(self._frequency(over) * 2 % self.length, 1), scalar.zero(im.dtype), im)

    def is_own(self, over: tuple[Axis, ...]) -> Scalar:
        """A row that is its own mirror image has each frequency twice."""
        is_between = scalar.in_range(over[0].as_index() % self.rows - 1, (self.first - 1) // 2)
        return scalar.apply("or", is_between, self._is_kept(over)) if self.is_real else TRUE

    def _frequency(self, over: tuple[Axis, ...]) -> Index:
        return over[0].as_index() % self.rows + over[1].as_index() * self.first

    def _is_kept(self, over: tuple[Axis, ...]) -> Scalar:
        return scalar.in_range(self._frequency(over), self.length // 2 + 1)


def _pass(
    trace: Simplifier,
    parts: Sequence[Array],
    kind: FftType,
    sizes: Shape,
    interleaves: bool,
    whole: _Whole | None = None,
) -> list[Array]:
    """One kernel. A result that only the next reads is interleaved, which doubles the runs of neighbouring bytes."""
    lengths, dtype = sizes[1:-1], parts[0].dtype
    names = "outer", *(f"position{place}" for place in range(len(lengths))), "inner"
    before, after = (
        tuple(map(Axis, names, (sizes[0], *halved(lengths), sizes[-1]) if kind == halving else sizes))
        for halving in (FftType.IRFFT, FftType.RFFT)
    )
    elements, operands = elements_of(trace, parts, before, whole.offset(before) if whole and kind.is_inverse else None)
    given, values = elements.values, transformed(dtype)[: 1 if kind == FftType.IRFFT else 2]
    shape, offset, is_own = extents(after), position(after), cast(Scalar, TRUE)
    if whole and kind.is_inverse:
        given = whole.mirrored(before, *given)
    elif whole:
        shape, offset, is_own = whole.shape(sizes[-1]), whole.offset(after), whole.is_own(after)
        values = whole.mirrored(after, *values)
    stores = [
        Store(0, offset * 2 + part, value, None, None) if interleaves else Store(part, offset, value, None, None)
        for part, value in enumerate(values)
    ]
    types = (ArrayType((*shape, 2), dtype),) if interleaves else (ArrayType(shape, dtype),) * len(values)
    boundaries = Boundary(before, given, (), TRUE), Boundary(after, (), tuple(stores), is_own)
    transform = Transform((kind,), lengths, dtype, bool(whole), boundaries)
    results = fourier_p.bind(*operands, transform=transform, types=types)
    return unstack_last(results[0]) if interleaves else results
