"""Running a program a chunk at a time along one dimension, so that its large intermediates are never whole."""

from collections.abc import Callable, Sequence

from ofx.compiler.blocks.dimensions import Dimension, Dimensions
from ofx.compiler.blocks.pieces import Cutting, Piece
from ofx.compiler.primitives import uninitialized_p
from ofx.core.ir import dtypes
from ofx.core.ir.program import Program, Value
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.staging import stage_closed
from ofx.lax.control.scan import scan_tree
from ofx.lax.primitives.elementwise import mul_p
from ofx.lax.primitives.indexing import dynamic_slice_p, dynamic_update_slice_p
from ofx.lax.primitives.movement import iota


class _Chunk(Cutting):
    """The one of that `number` among chunks of `length`, which has `own` of that."""

    def __init__(self, dimensions: Dimensions, dimension: Dimension, length: int, number: Array, own: int) -> None:
        super().__init__(dimensions, {dimension: -(-dimension.size // length)}, lambda _: number)
        self.length, self.own = length, own

    def extent(self, dimension: Dimension, size: int) -> int:
        return size // dimension.size * self.own

    def start(self, dimension: Dimension, size: int) -> Array:
        return mul_p.bind(self.position(dimension), constant(size // dimension.size * self.length, dtypes.int32))

    def corner(self, value: Value) -> list[Array]:
        axes = zip(self.dimensions.of(value), value.type.shape)
        return [self.start(axis, size) if axis in self.counts else constant(0, dtypes.int32) for axis, size in axes]


def in_chunks(
    program: Program,
    dimensions: Dimensions,
    dimension: Dimension,
    length: int,
    keep: Callable[[Array], Array] = lambda x: x,
) -> Program:
    """`program`, which has no control flow, as a loop over chunks of `length`, and then once more for any rest.

    Each result is made in chunks or summed over them. `keep` is applied to each chunk of an argument, and to each sum.
    """
    count, rest = divmod(dimension.size, length)
    is_cut = [dimension in dimensions.of(x) for x in program.outputs]

    def step(
        arguments: Sequence[Array], totals: Sequence[Array], number: Array, own: int = length
    ) -> tuple[list[Array], None]:
        chunk = _Chunk(dimensions, dimension, length, number, own)
        pieces = [
            keep(dynamic_slice_p.bind(x, *chunk.corner(var), sizes=chunk.shape(var)))
            if dimension in dimensions.of(var)
            else x
            for var, x in zip(program.inputs, arguments)
        ]
        results = zip(program.outputs, is_cut, totals, chunk.run(program, list(map(Piece, pieces))))
        return [
            dynamic_update_slice_p.bind(total, result.value, *chunk.corner(var))
            if cut
            else basics.add(total, chunk.as_partial(result).value)
            for var, cut, total, result in results
        ], None

    def loop(*arguments: Array) -> list[Array]:
        starts = [
            uninitialized_p.bind(type=type)
            if cut
            else basics.zeros(ArrayType(type.shape, dtypes.accumulator(type.dtype)))
            for type, cut in zip(program.output_types, is_cut)
        ]
        totals = scan_tree(step, list(arguments), starts, iota(dtypes.int32, count), count, False)[0]
        if rest:
            totals = step(arguments, totals, constant(count, dtypes.int32), rest)[0]
        return [
            total if cut else keep(basics.convert(total, x.type.dtype))
            for x, cut, total in zip(program.outputs, is_cut, totals)
        ]

    staged = stage_closed(loop, program.input_types)
    # The loop is the compiler's own, so it is reported at the line whose array it cuts.
    line = max(program.equations, key=lambda equation: sum(x.type.nbytes for x in equation.outputs)).line
    return Program(staged.inputs, [equation._replace(line=line) for equation in staged.equations], staged.outputs)
