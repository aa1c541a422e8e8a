"""Primitives that exist only inside the compiler, each close to a step of a plan."""

from collections.abc import Sequence

from ofx.core.ir import scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Point
from ofx.core.ir.program import Program
from ofx.core.ir.scalar import Operand, Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.primitive import Primitive


class Uninitialized(Primitive):
    """An array that is empty, or that will be overwritten before it is read."""

    allows_cse = False  # It is made to be overwritten.
    is_opaque = True

    def infer(self, *, type: ArrayType) -> ArrayType:
        return type

    def lower(self, at: Point, *, type: ArrayType) -> Scalar:
        return scalar.zero(type.dtype)


class Spill(Primitive):
    """A literal as a variable, for steps that need their operands in memory."""

    allows_cse = False  # It is made to be overwritten.

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def lower(self, at: Point, x: Operand) -> Scalar:
        return x[at]


class Matmul(Primitive):
    """`[batch, m, k] @ [batch, k, n]`, by the target's library."""

    is_contraction = True
    is_opaque = True

    def infer(self, left: ArrayType, right: ArrayType, *, dtype: DType, exact: bool) -> ArrayType:
        return ArrayType((*left.shape[:2], right.shape[2]), dtype)


class PartialSums(Primitive):
    """Column sums over each of `shares` shares of the rows, the operand being taken as a matrix of `rows` rows."""

    def infer(self, x: ArrayType, *, rows: int, shares: int) -> ArrayType:
        return x.with_shape((shares, x.size // rows))


class Repeat(Primitive):
    """A loop, on operands `(*consts, *carries)`, that gives the last carries.

    With a `count`, `body` takes `(*consts, iteration, *carries)`, and its last `stacked` carries are only
    written, a slice each iteration. Without, it takes the operands, and runs while the first carry is true.
    """

    multiple_results = True
    holds_programs = True
    is_loop = True

    def infer(
        self, *operands: ArrayType, body: Program, count: int | None, num_consts: int, stacked: int
    ) -> Sequence[ArrayType]:
        return operands[num_consts:]


class Switch(Primitive):
    """Applies the branch that the first operand names, which is in range, to the other operands."""

    multiple_results = True
    holds_programs = True

    def infer(self, *operands: ArrayType, branches: tuple[Program, ...]) -> Sequence[ArrayType]:
        return branches[0].output_types


uninitialized_p = Uninitialized("uninitialized")
spill_p = Spill("spill")
matmul_p = Matmul("matmul")
partial_sums_p = PartialSums("partial_sums")
repeat_p = Repeat("repeat")
switch_p = Switch("switch")
