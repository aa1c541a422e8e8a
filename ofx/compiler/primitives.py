"""Primitives that exist only inside the compiler, each close to a step of a plan."""

from collections.abc import Sequence

import numpy as np

from ofx.core.ir import dtypes, scalar
from ofx.core.ir.dtypes import DType
from ofx.core.ir.index import Axis, Index, Point
from ofx.core.ir.program import Program
from ofx.core.ir.scalar import Operand, Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.primitive import Primitive, Role
from ofx.kernel.loop_ir import Nest
from ofx.lax.primitives.operation import Operation
from ofx.lax.primitives.products import DotGeneral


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


class Keep(Spill):
    """A copy that is always stored. In a block program, that brings an array into shared memory."""


class BlockNumber(Primitive):
    """`index`, an expression of the axis that numbers the blocks of a block program."""

    role = Role.MOVEMENT

    def infer(self, *, index: Index) -> ArrayType:
        return ArrayType((), dtypes.int32)

    def lower(self, at: Point, *, index: Index) -> Scalar:
        return scalar.from_index(index, dtypes.int32)


class ReadyKernel(Primitive):
    """Launches `nest`, whose slots are the operands and then the results. It comes from the user's `lines`."""

    multiple_results = True
    is_routine = True

    def infer(
        self, *operands: ArrayType, nest: Nest, types: tuple[ArrayType, ...], lines: tuple[str, ...]
    ) -> Sequence[ArrayType]:
        return types


class Matmul(Primitive):
    """`[batch, m, k] @ [batch, k, n]`, by the target's library unless it is routed to a generated kernel.

    With `codings`, the operands are the bytes of 8-bit floats of those two dtypes. One that is `ordered` becomes an
    `OrderedDot`.
    """

    is_contraction = True
    is_opaque = True

    def infer(self, left: ArrayType, right: ArrayType, *, dtype: DType, **_: object) -> ArrayType:
        return ArrayType((*left.shape[:2], right.shape[2]), dtype)


class CodedDot(DotGeneral):
    """A `dot_general` of the bytes of 8-bit floats, whose two dtypes are its `codings`."""


class GeneratedProduct(Primitive):
    """A `Matmul` that is a fusion root, whose operands are read from the arrays `stored`, and may be `staged`.

    With several `splits`, the result has a first axis more, for the sum over each part of the depth.
    One that `is_gate` gives a run of the columns of a wider product, and one that `is_alone` shares no kernel.
    Its tiling is chosen for a launch with so many `peers`. One that `is_triangular` gives nothing above its diagonal.
    """

    is_contraction = True

    def infer(self, left: ArrayType, right: ArrayType, *, dtype: DType, splits: int, **_: object) -> ArrayType:
        shape = (*left.shape[:2], right.shape[2])
        return ArrayType((splits, *shape) if splits > 1 else shape, dtype)


class IndexedProduct(Primitive):
    """A fusion root that is the staged contraction `nest`, such as a convolution. It reads its operands as they lie.

    Its slots are the operands and then the result, which has the type `type`.
    """

    is_contraction = True

    def infer(self, *operands: ArrayType, type: ArrayType, **_: object) -> ArrayType:
        return type


class PartialSums(Primitive):
    """Column sums over each of `splits` splits of the rows, the operand being taken as a matrix of `rows` rows."""

    def infer(self, x: ArrayType, *, rows: int, splits: int) -> ArrayType:
        return x.with_shape((splits, x.size // rows))


class Place(Primitive):
    """A *part* of an array of `type`, which has only the operand's elements, each at the `offset` of its `element`."""

    def infer(self, x: ArrayType, *, type: ArrayType, element: Axis, offset: Index) -> ArrayType:
        return type


class Join(Primitive):
    """The array that its operands are the parts of. They are all made in its memory, so this takes no step."""

    is_opaque = True

    def infer(self, *parts: ArrayType) -> ArrayType:
        return parts[0]


class Repeat(Primitive):
    """A loop, on operands `(*consts, *carries)`, that gives the last carries.

    With a `count`, `body` takes `(*consts, iteration, *carries)`, and its last `stacked` carries are only
    written, a slice each iteration. Without, it takes the operands, and runs while the first carry, an int32, is 1.
    `reason` says why it does not run in blocks, if the target has them.
    """

    multiple_results = True
    holds_programs = True
    is_loop = True

    def infer(
        self, *operands: ArrayType, body: Program, count: int | None, num_consts: int, stacked: int, reason: str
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
keep_p = Keep("keep")
quick_exp_p = Operation("quick_exp", "f", np.exp)
block_number_p = BlockNumber("block_number")
ready_kernel_p = ReadyKernel("ready_kernel")
matmul_p = Matmul("matmul")
coded_dot_p = CodedDot("coded_dot")
contraction_p = GeneratedProduct("contraction")
indexed_product_p = IndexedProduct("indexed_product")
partial_sums_p = PartialSums("partial_sums")
place_p = Place("place")
join_p = Join("join")
repeat_p = Repeat("repeat")
switch_p = Switch("switch")
