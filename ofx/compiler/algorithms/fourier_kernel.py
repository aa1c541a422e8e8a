"""What one kernel of a Fourier transform does."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ofx.compiler import cost
from ofx.compiler.algorithms import stockham
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import Node
from ofx.core.ir.program import Equation
from ofx.core.ir.scalar import Load, Scalar
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing.primitive import Primitive
from ofx.kernel.loop_ir import Carry, Nest, Store, extents
from ofx.lax.primitives.fourier import FftType


class Boundary(Nest):
    """The work on each element before a sweep of stages, or after one, whose results are `transformed`.

    It does `stores`, whose slots count the results alone, and gives the next sweep the parts `values`.
    Where several points stand for one element, only the one that `is_own` stores it.
    """

    over: tuple[Axis, ...]
    values: tuple[Scalar, ...]
    stores: tuple[Store, ...]
    is_own: Scalar

    def find_inputs(self) -> tuple[Node, ...]:
        return (*self.values, *self.stores, self.is_own)

    @cached_property
    def accesses(self) -> list[tuple[Any, ...]]:
        """The loads and stores, each alone or in an aligned pair, as the parts of a complex number are."""
        found = [node for node in self.nodes if isinstance(node, Load | Store)]
        places = {(type(node), node.slot, node.offset, node.guard): node for node in found}
        pairs = {}
        for node in found:
            is_even = all(n % 2 == 0 for n in (node.offset.offset, *(weight for _, weight in node.offset.terms)))
            is_wide = (node.value if isinstance(node, Store) else node).dtype.itemsize >= 4
            if is_even and is_wide and (second := places.get((type(node), node.slot, node.offset + 1, node.guard))):
                pairs[node] = second
        return [(node, pairs[node]) if node in pairs else (node,) for node in found if node not in pairs.values()]


class Transform(Nest):
    """One kernel: a sweep of each of `kinds` over the axes between the first and the last, and `boundaries` around.

    If it `is_turned`, its spectrum lies in memory with neighbouring rows, not frequencies, side by side.
    """

    kinds: tuple[FftType, ...]
    lengths: Shape
    dtype: DType
    is_turned: bool
    boundaries: tuple[Boundary, ...]

    def find_inputs(self) -> tuple[Node, ...]:
        return self.boundaries

    def with_boundaries(self, *boundaries: Boundary, more: tuple[FftType, ...] = ()) -> "Transform":
        return Transform(self.kinds + more, self.lengths, self.dtype, self.is_turned, boundaries)

    @property
    def counted_points(self) -> int:
        return max(math.prod(extents(boundary.over)) for boundary in self.boundaries)

    @property
    def starts_from_spectrum(self) -> bool:
        """Whether the first sweep takes the stages backwards. Complex numbers can go either way, with either sign."""
        return self.kinds[0] == FftType.IRFFT or (self.kinds[0] == FftType.IFFT and self.is_turned)

    @cached_property
    def problem(self) -> stockham.Problem:
        ends = [_end(self.boundaries[start::2], self.dtype) for start in (0, 1)]
        outer, *_, inner = extents(self.boundaries[0].over)
        sizes = outer, self.lengths, inner, self.dtype.itemsize, self.kinds[0].is_real, self.is_turned, len(self.kinds)
        return stockham.Problem(*sizes, *ends[:: -1 if self.starts_from_spectrum else 1])


def transformed(dtype: DType) -> tuple[Scalar, ...]:
    """The real and imaginary parts that a sweep gives."""
    return tuple(Carry(dtype, Axis("sweep", 2), part, frozenset()) for part in range(2))


class Fourier(Primitive):
    """Launches a `transform`, whose results have the `types`."""

    is_routine = True
    multiple_results = True

    def infer(self, *operands: ArrayType, types: tuple[ArrayType, ...], **_: Any) -> list[ArrayType]:
        return list(types)

    def prune(self, equation: Equation, used: Sequence[bool]) -> Equation:
        if all(used):
            return equation
        slots = dict(zip(itertools.compress(itertools.count(), used), itertools.count()))

        def pruned(boundary: Boundary) -> Boundary:
            stores = [Store(slots[x.slot], x.offset, x.value, x.guard, None) for x in boundary.stores if used[x.slot]]
            return Boundary(boundary.over, boundary.values, tuple(stores), boundary.is_own)

        old, outputs = equation.params["transform"], tuple(itertools.compress(equation.outputs, used))
        transform = old.with_boundaries(*map(pruned, old.boundaries))
        return launching(equation, transform, equation.inputs, outputs)


fourier_p = Fourier("fourier")


def launching(equation: Equation, transform: Transform, inputs: Sequence[Any], outputs: Sequence[Any]) -> Equation:
    params = {"transform": transform, "types": tuple(var.type for var in outputs)}
    return equation._replace(inputs=tuple(inputs), params=params, outputs=tuple(outputs))


def _end(boundaries: Sequence[Boundary], dtype: DType) -> stockham.End:
    points, large, operations = math.prod(extents(boundaries[0].over)), [], 0
    for boundary in boundaries:
        operations += cost.arithmetic(boundary.nodes)
        for access, *second in boundary.accesses:
            offset = access.offset
            if 4 * min(math.prod(axis.extent for axis in offset.axes), offset.high - offset.low + 1) > points:
                itemsize = (access.value if isinstance(access, Store) else access).dtype.itemsize
                large.append((isinstance(access, Store), itemsize * (1 + len(second))))
            else:
                operations += 2
    stores, sizes = sum(is_store for is_store, _ in large), [nbytes for _, nbytes in large]
    return stockham.End(len(large) - stores, stores, sum(sizes), max(min(sizes, default=0), dtype.itemsize), operations)
