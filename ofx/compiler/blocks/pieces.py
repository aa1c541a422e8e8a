"""The program of one piece, written with the rules by which primitives run on one device of a mesh."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ofx.compiler.blocks.dimensions import Dimension, Dimensions, factors_of
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Value, with_programs
from ofx.core.ir.types import ArrayType, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.primitive import Role
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.elementwise import add_p, div_p, eq_p, mul_p, neg_p, sub_p


class PiecesMeet(Exception):
    """A piece needs the whole of a sum of which it has only a part."""


class Piece(NamedTuple):
    """A partial one is one term of a sum over all the pieces, and is kept in float32 or wider."""

    value: Array
    is_partial: bool = False


class Cutting:
    """Cuts each dimension of `counts` into that many pieces. `position` says which of those the current piece is.

    At most one of them is summed along, and then it is the only one. `keep` is applied to what a loop reads from
    outside in each step.
    """

    def __init__(
        self,
        dimensions: Dimensions,
        counts: Mapping[Dimension, int],
        position: Callable[[Dimension], Array],
        keep: Callable[[Array], Array] = lambda x: x,
    ) -> None:
        self.dimensions, self.counts, self.position, self.keep = dimensions, counts, position, keep
        self.summed = next((dimension for dimension in counts if dimension.is_summed), None)

    def extent(self, dimension: Dimension, size: int) -> int:
        """How much the current piece has of an axis of that `size` along a dimension that is cut."""
        return size // self.counts[dimension]

    def start(self, dimension: Dimension, size: int) -> Array:
        return mul_p.bind(self.position(dimension), constant(self.extent(dimension, size), dtypes.int32))

    def shape(self, value: Value) -> Shape:
        axes = zip(self.dimensions.of(value), value.type.shape)
        return tuple(self.extent(axis, size) if axis in self.counts else size for axis, size in axes)

    def type(self, value: Value, is_partial: bool = False) -> ArrayType:
        dtype = dtypes.accumulator(value.type.dtype) if is_partial else value.type.dtype
        return ArrayType(self.shape(value), dtype, value.type.weak_type)

    def run(self, program: Program, arguments: Sequence[Piece]) -> list[Piece]:
        return program.run(arguments, self._apply, lambda literal: Piece(literal.as_array()))

    def as_partial(self, piece: Piece) -> Piece:
        """The first piece takes the whole of a value that they all have."""
        if piece.is_partial:
            return piece
        assert self.summed
        x = basics.convert(piece.value, dtypes.accumulator(piece.value.dtype))
        is_first = eq_p.bind(self.position(self.summed), constant(0, dtypes.int32))
        return Piece(basics.select(is_first, x, basics.zero_like(x)), True)

    def _apply(self, equation: Equation, pieces: list[Piece]) -> Any:
        primitive, params, result = equation.primitive, equation.params, equation.outputs[0]
        if primitive.holds_programs:
            return self._control_flow(equation, pieces)
        if primitive.is_barrier:
            return pieces
        if any(piece.is_partial for piece in pieces):
            pieces = self._linear_operands(equation, pieces)
            if primitive is basics.convert_p:
                return Piece(basics.convert(pieces[0].value, dtypes.accumulator(result.type.dtype)), True)
        values, shard = [piece.value for piece in pieces], _Shard(self, equation)
        is_summed = any(label not in shard.factors.result for label in shard.cut)
        if is_summed and primitive.is_contraction:
            params = {**params, "dtype": dtypes.accumulator(params["dtype"])}
        elif is_summed:
            values = [basics.convert(values[0], dtypes.accumulator(values[0].dtype))]
        value = primitive.on_shard(shard, *values, **params) if shard.cut else primitive.bind(*values, **params)
        if primitive.multiple_results:
            return list(map(Piece, value))
        return Piece(value, is_summed or any(piece.is_partial for piece in pieces))

    def _linear_operands(self, equation: Equation, pieces: list[Piece]) -> list[Piece]:
        """The operands, for an operation that gives the same whether the terms are added before it or after."""
        primitive, result = equation.primitive, equation.outputs[0]
        if self.summed not in self.dimensions.of(result) and dtypes.is_inexact(result.type.dtype):
            if primitive in (add_p, sub_p):
                return list(map(self.as_partial, pieces))
            moves = primitive.role is Role.MOVEMENT and len(pieces) == 1
            if moves or primitive in (neg_p, basics.convert_p, basics.reduce_sum_p):
                return pieces
            # A factor that is not known could be infinite, and a term zero. A large one could overflow.
            factor = equation.inputs[-1]
            size = abs(float(factor.value)) if isinstance(factor, Literal) else 0
            if (primitive is mul_p and 0 < size <= 1) or (primitive is div_p and 1 <= size < math.inf):
                return [pieces[0], Piece(basics.convert(pieces[1].value, pieces[0].value.dtype))]
        raise PiecesMeet

    def _control_flow(self, equation: Equation, pieces: list[Piece]) -> list[Piece]:
        params = equation.params
        if "length" not in params:
            if any(piece.is_partial for piece in pieces):
                raise PiecesMeet
            params = with_programs(params, self._without_partials)
            return list(map(Piece, equation.primitive.bind(*[piece.value for piece in pieces], **params)))
        first, count, body = params["num_consts"], params["num_carry"], params["body"]
        while True:
            cut, partials = self._staged(body, pieces, first, count)
            growing = [first + at for at in range(count) if partials[at] and not pieces[first + at].is_partial]
            if not growing:
                results = equation.primitive.bind(*[piece.value for piece in pieces], **{**params, "body": cut})
                return list(map(Piece, results, partials))
            pieces = [self.as_partial(piece) if at in growing else piece for at, piece in enumerate(pieces)]

    def _without_partials(self, program: Program) -> Program:
        def run(*values: Array) -> list[Array]:
            results = self.run(program, list(map(Piece, values)))
            if any(result.is_partial for result in results):
                raise PiecesMeet
            return [result.value for result in results]

        return stage_closed(run, list(map(self.type, program.inputs)))

    def _staged(self, body: Program, pieces: list[Piece], first: int, count: int) -> tuple[Program, list[bool]]:
        """A scan's body, and which of its results are partial. A carry that comes in partial goes out so."""
        flags, partials = [piece.is_partial for piece in pieces], list[bool]()

        def step(*values: Array) -> list[Array]:
            values = (*values[: first + count], *map(self.keep, values[first + count :]))
            results = self.run(body, list(map(Piece, values, flags)))
            results[:count] = [self.as_partial(x) if flag else x for x, flag in zip(results[:count], flags[first:])]
            partials.extend(result.is_partial for result in results)
            return [result.value for result in results]

        return stage_closed(step, list(map(self.type, body.inputs, flags))), partials


class _Shard:
    """`Shard` for an equation whose pieces do not meet."""

    is_routed = False

    def __init__(self, cutting: Cutting, equation: Equation) -> None:
        self.cutting, self.equation, self.factors = cutting, equation, factors_of(equation)
        self.shape = cutting.shape(equation.outputs[0])
        self.sizes: dict[Hashable, int] = {}
        self.cut: dict[Hashable, Dimension] = {}
        for value, labels in zip((*equation.inputs, *equation.outputs), (*self.factors.operands, self.factors.result)):
            for dimension, label, size in zip(cutting.dimensions.of(value), labels, value.type.shape):
                self.sizes[label] = size
                if dimension in cutting.counts:
                    self.cut[label] = dimension

    def whole_shape(self, operand: int) -> Shape:
        return self.equation.inputs[operand].type.shape

    def size(self, label: Hashable) -> int:
        return self.sizes[label]

    def is_split(self, label: Hashable) -> bool:
        return label in self.cut

    def count(self, label: Hashable) -> int:
        return self.cutting.counts[self.cut[label]] if label in self.cut else 1

    def shift(self, x: Array, operand: int, offsets: Mapping[int, Any], outside: Array | None = None) -> Array:
        if offsets:
            raise PiecesMeet
        return x

    def start(self, label: Hashable) -> Array | None:
        return self.cutting.start(self.cut[label], self.sizes[label]) if label in self.cut else None
