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


def in_chunks(
    program: Program,
    dimensions: Dimensions,
    dimension: Dimension,
    count: int,
    keep: Callable[[Array], Array] = lambda x: x,
) -> Program:
    """`program`, which has no control flow, as a loop of `count` steps. Each result is made in chunks or summed over
    them. `keep` is applied to each chunk of an argument, and to each sum.
    """
    position: list[Array] = []
    cutting = Cutting(dimensions, {dimension: count}, lambda _: position[-1])
    is_cut = [dimension in dimensions.of(x) for x in program.outputs]

    def corner(value: Value) -> list[Array]:
        axes, sizes = dimensions.of(value), cutting.shape(value)
        starts = [mul_p.bind(position[-1], constant(size, dtypes.int32)) for size in sizes]
        return [start if axis is dimension else constant(0, dtypes.int32) for start, axis in zip(starts, axes)]

    def step(arguments: Sequence[Array], totals: Sequence[Array], number: Array) -> tuple[list[Array], None]:
        position.append(number)
        pieces = [
            keep(dynamic_slice_p.bind(x, *corner(var), sizes=cutting.shape(var)))
            if dimension in dimensions.of(var)
            else x
            for var, x in zip(program.inputs, arguments)
        ]
        results = zip(program.outputs, is_cut, totals, cutting.run(program, list(map(Piece, pieces))))
        return [
            dynamic_update_slice_p.bind(total, result.value, *corner(var))
            if cut
            else basics.add(total, cutting.as_partial(result).value)
            for var, cut, total, result in results
        ], None

    def loop(*arguments: Array) -> list[Array]:
        starts = [
            uninitialized_p.bind(type=x.type) if cut else basics.zeros(ArrayType(*cutting.type(x, True)[:2]))
            for x, cut in zip(program.outputs, is_cut)
        ]
        totals = scan_tree(step, list(arguments), starts, iota(dtypes.int32, count), count, False)[0]
        return [
            total if cut else keep(basics.convert(total, x.type.dtype))
            for x, cut, total in zip(program.outputs, is_cut, totals)
        ]

    staged = stage_closed(loop, program.input_types)
    # The loop is the compiler's own, so it is reported at the line whose array it cuts.
    line = max(program.equations, key=lambda equation: sum(x.type.nbytes for x in equation.outputs)).line
    return Program(staged.inputs, [equation._replace(line=line) for equation in staged.equations], staged.outputs)
