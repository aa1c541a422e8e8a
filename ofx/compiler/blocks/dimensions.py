"""Finding the dimensions along which a program falls into pieces that do not meet, from each primitive's factors."""

import math
from collections.abc import Hashable, Iterator, Sequence

from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program, Value
from ofx.core.sharding.factors import Factors


class Dimension:
    """The axes of a program's arrays that must be cut alike. Any number of pieces that divides `size` will do."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.can_be_cut = size > 1
        # Whether floats are summed along it, which leaves each piece with a partial sum.
        self.is_summed = False
        self._joined: Dimension | None = None

    @property
    def root(self) -> "Dimension":
        root = self
        while root._joined:
            root = root._joined
        if root is not self:
            self._joined = root
        return root

    def join(self, other: "Dimension") -> None:
        kept, other = self.root, other.root
        if kept is not other:
            kept.size = math.gcd(kept.size, other.size)
            kept.can_be_cut &= other.can_be_cut and kept.size > 1
            kept.is_summed |= other.is_summed
            other._joined = kept


def divisors(size: int) -> list[int]:
    small = [count for count in range(1, math.isqrt(size) + 1) if size % count == 0]
    return sorted({*small, *(size // count for count in small)})


def factors_of(equation: Equation) -> Factors:
    return equation.primitive.factors(*[x.type for x in equation.inputs], **equation.params)


def inner_operands(equation: Equation) -> Iterator[tuple[Program, Sequence[Value]]]:
    """Each program of a control-flow equation, with the operands that its inputs start from."""
    for program in equation.subprograms():
        yield program, equation.inputs[len(equation.inputs) - len(program.inputs) :]


class Dimensions:
    def __init__(self, program: Program) -> None:
        self._axes: dict[Value, list[Dimension]] = {}
        self._visit(program)
        for axes in self._axes.values():
            roots = [axis.root for axis in axes]
            for root in roots:
                root.can_be_cut &= roots.count(root) == 1

    def of(self, value: Value) -> list[Dimension]:
        if value not in self._axes:
            self._axes[value] = list(map(Dimension, value.type.shape))
        return [axis.root for axis in self._axes[value]]

    def cuttable(self) -> list[Dimension]:
        """Those that most bytes have come first."""
        weights: dict[Dimension, int] = {}
        for value in self._axes:
            for dimension in self.of(value):
                if dimension.can_be_cut:
                    weights[dimension] = weights.get(dimension, 0) + value.type.nbytes
        heaviest = max(weights.values(), default=0)
        total = sum(value.type.nbytes for value in self._axes)
        found = sorted(weights, key=lambda dimension: -weights[dimension])
        return [dimension for dimension in found if 4 * weights[dimension] >= max(heaviest, total / 2)]

    def _visit(self, program: Program) -> None:
        for equation in program.equations:
            if equation.primitive.holds_programs:
                self._visit_control_flow(equation)
            elif equation.primitive.is_barrier:
                for pair in zip(equation.inputs, equation.outputs):
                    self._align(*pair)
            else:
                self._visit_operation(equation)

    def _align(self, outer: Value, inner: Value) -> None:
        """`inner` is `outer`, or one step's slice of it."""
        axes = self.of(outer)
        for step in axes[: len(axes) - inner.type.ndim]:
            step.can_be_cut = False
        for pair in zip(reversed(axes), reversed(self.of(inner))):
            Dimension.join(*pair)

    def _visit_control_flow(self, equation: Equation) -> None:
        for program, operands in inner_operands(equation):
            self._visit(program)
            for pair in zip(operands, program.inputs):
                self._align(*pair)
            if program is not equation.params.get("condition"):
                for result, output in zip(equation.outputs, program.outputs):
                    self._align(result, output)
        if equation.primitive.is_loop:
            carried = equation.outputs[: equation.params.get("num_carry")]
            for pair in zip(equation.inputs[equation.params["num_consts"] :], carried):
                self._align(*pair)

    def _visit_operation(self, equation: Equation) -> None:
        factors, result = factors_of(equation), equation.outputs[0]
        labelled: dict[Hashable, Dimension] = {}
        all_labels = *factors.operands, *[factors.result] * len(equation.outputs)
        for value, labels in zip((*equation.inputs, *equation.outputs), all_labels):
            for dimension, label in zip(self.of(value), labels):
                if label is None:
                    dimension.root.can_be_cut = False
                else:
                    labelled.setdefault(label, dimension).join(dimension)
        sums = equation.primitive.is_reduction or equation.primitive.is_contraction
        sums &= factors.combine == "add" and dtypes.is_inexact(result.type.dtype)
        for label, dimension in labelled.items():
            if factors.pieces_meet(label) or not (sums or label in factors.result):
                dimension.root.can_be_cut = False
            dimension.root.is_summed |= label not in factors.result
