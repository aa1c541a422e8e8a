"""Routing products on a CPU: to the library or to a generated kernel, which way round, and from which arrays.

A generated kernel takes single elements of its left operand and vectors of its right one. It reads either where it
lies if it can, so that windows, transposes, slices and narrow weights need no copy.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from ofx.compiler.fusion.expressions import Expressions, Slots
from ofx.compiler.fusion.readings import only_moves, upstream
from ofx.compiler.graph import Graph
from ofx.compiler.passes.matrices import find_view
from ofx.compiler.passes.products import FEW_ROWS, UNCACHED_MATRIX, is_thin, streams
from ofx.compiler.primitives import contraction_p, matmul_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import in_order
from ofx.core.ir.program import Equation, Program, Var
from ofx.core.ir.scalar import Load, Scalar
from ofx.core.tracing.basics import convert_p, select_p, transpose_p
from ofx.kernel.factors import is_separable, neighbours, runs_along
from ofx.kernel.sizes import ceil_div
from ofx.lax.primitives.indexing import gather_p
from ofx.lax.primitives.movement import reshape_p
from ofx.lax.primitives.windows import windows_p

# The library is as quick or quicker once every side is this long. It counts in 32 bits.
_LIBRARY_SIDE, _LIBRARY_SIZE = 768, 2**31
# With wider vectors than these, generated kernels keep up with it, and it may have been set to use only half of each.
_LIBRARY_VECTOR_BYTES = 32
# The cycles that an element takes to be packed from along the depth, to be stored, and to be read across its lines.
_TRANSPOSING, _COPYING, _CROSSING = 0.3, 1.0, 2.0


def route_host_products(program: Program, target: Target) -> Program:
    if not target.vector_bytes or not any(equation.primitive is matmul_p for equation in program.equations):
        return program
    graph = Graph(program)
    for old in program.equations:
        if old.primitive is matmul_p and (new := _routed(graph, target, old)):
            graph.redefine([*old.outputs, *new[-1].outputs], new)
    return graph.rewritten()


class _Reading(NamedTuple):
    """An operand as it is read from the arrays `stored`. Unless it `is_copy`, those are there in any case."""

    stored: tuple[Var, ...]
    is_copy: bool
    is_separable: bool
    neighbours: int
    runs_across: bool
    runs_along_depth: bool

    @property
    def runs(self) -> bool:
        return self.runs_across or self.runs_along_depth

    @property
    def is_narrow(self) -> bool:
        return any(var.type.dtype.itemsize < 4 for var in self.stored)


class _Operand:
    """One that `dwarfs` the other is read about once, so any work on it is as well done on the way."""

    def __init__(self, graph: Graph, product: Equation, side: int, lanes: int, dwarfs: bool) -> None:
        var = product.inputs[side]
        assert isinstance(var, Var)
        self.graph, self.var, self.lanes, self.dwarfs = graph, var, lanes, dwarfs
        self.axes = list(map(Axis, ("batch", "first", "second"), var.type.shape))
        self.line, self.depth = self.axes[1 + side], self.axes[2 - side]
        self.is_wide = var.type.dtype == product.params["dtype"]

    @cached_property
    def readings(self) -> list[_Reading]:
        """Those from the earliest arrays first, as far as one that leaves nothing to wish for."""
        found: dict[tuple[Var, ...], _Reading] = {}
        for inlined, leaves, is_copy in self._sources():
            if tuple(leaves) not in found:
                found[tuple(leaves)] = reading = self._read(inlined, leaves, is_copy)
                if reading.runs and (reading.is_separable or not self.is_wide):
                    break
        return list(found.values())

    @cached_property
    def is_masked_gather(self) -> bool:
        """Whether it is rows of a table, some of them filled in, which cost no more to pack than a copy of them."""
        equations = upstream(self.graph, self.var, computes=True)[0].values()
        large = [x for x in equations if x.outputs[0].type.size >= self.var.type.size]
        picks_rows = any(
            x.primitive is gather_p and x.outputs[0].type.size >= self.lanes * x.inputs[1].type.size for x in large
        )
        return picks_rows and {x.primitive for x in large if not only_moves(x)} == {select_p}

    def _sources(self) -> Iterator[tuple[Mapping[Var, Equation], list[Var], bool]]:
        moved, leaves = upstream(self.graph, self.var, computes=False)
        # Windows read each element many times, so it is computed, padded and put with its channels beforehand.
        if not any(equation.primitive is windows_p for equation in moved.values()):
            computed, sources = upstream(self.graph, self.var, computes=True)
            is_narrow = all(source.type.dtype.itemsize < self.var.type.dtype.itemsize for source in sources)
            is_worth_it = self.dwarfs or is_narrow or self.is_masked_gather
            if is_worth_it and all(x.primitive is not windows_p for x in computed.values()):
                yield computed, sources, False
            yield moved, leaves, False
        chain: dict[Var, Equation] = {}
        var, is_under_windows = self.var, False
        while (equation := moved.get(var)) and len(equation.inputs) == 1 and isinstance(equation.inputs[0], Var):
            if is_under_windows and equation.primitive is transpose_p:
                break
            is_under_windows |= equation.primitive is windows_p
            chain[var], var = equation, equation.inputs[0]
        while True:
            yield chain, [var], var in moved
            if not chain:
                return
            var = chain.popitem()[0]

    def _read(self, inlined: Mapping[Var, Equation], leaves: list[Var], is_copy: bool) -> _Reading:
        slots = Slots()
        element = Expressions(inlined, slots.load).element(self.var, tuple(axis.as_index() for axis in self.axes))
        large = tuple([var in leaves for var in slots.variables])
        return _Reading(
            tuple(leaves), is_copy, *_layout(element, large, self.line, self.depth, self.lanes, self.is_wide)
        )

    @cached_property
    def in_vectors(self) -> _Reading:
        return next((reading for reading in self.readings if reading.runs), self.readings[-1])

    @cached_property
    def in_elements(self) -> _Reading:
        """Packing an operand costs as much as storing it, unless that also widens it. Windows of it cost more."""
        direct = next((reading for reading in self.readings if reading.is_separable), None)
        if direct and (not direct.is_copy or _size(direct) < self.var.type.size):
            is_narrow = self.in_vectors.stored and self.in_vectors.stored[0].type.dtype.itemsize < 4
            return self.in_vectors if is_narrow or self.is_masked_gather else direct
        return self.in_vectors

    @property
    def is_plain(self) -> bool:
        """Whether the library could read it with no copy that a generated kernel would not need too."""
        holder = find_view(self.var, self.graph.definitions).holder
        return self.is_wide and _size(self.in_elements) == holder.type.size and holder.type.size < _LIBRARY_SIZE


@lru_cache(maxsize=256)
def _layout(
    element: Scalar, large: tuple[bool, ...], line: Axis, depth: Axis, lanes: int, is_wide: bool
) -> tuple[bool, int, bool, bool]:
    """The last fields of a `_Reading`. `large` says which slots count."""
    loads = [x for x in in_order([element]) if isinstance(x, Load) and large[x.slot]]
    across, along = (all(runs_along(x.offset, axis, lanes) for x in loads) for axis in (line, depth))
    if not (isinstance(element, Load) and is_wide and is_separable(element, line, depth)):
        return False, 1, across, along
    steps = [abs(step) for atom, step in element.offset.terms if atom.axes & {line, depth}]
    if min(steps, default=0) > 2:  # Each element would have a cache line to itself.
        return False, 1, across, along
    return True, max(neighbours(element.offset, axis, 4) for axis in (line, depth)), across, along


def _size(reading: _Reading) -> int:
    return sum(var.type.size for var in reading.stored)


def _routed(graph: Graph, target: Target, equation: Equation) -> list[Equation]:
    """What takes the product's place, and that of any narrowing of its result. Nothing, if the library has it."""
    (result,), k = equation.outputs, equation.inputs[0].type.shape[2]
    (batch, m, n), lanes = result.type.shape, target.vector_bytes // result.type.dtype.itemsize
    thin = is_thin(target, m, n, k)
    left, right = (_Operand(graph, equation, side, lanes, thin and side == (m <= n)) for side in (0, 1))
    is_large = min(m, n, k) >= _LIBRARY_SIDE and max(x.type.size for x in (result, *equation.inputs)) < _LIBRARY_SIZE
    has_library = result.type.dtype in target.product_dtypes and target.vector_bytes <= _LIBRARY_VECTOR_BYTES
    if is_large and has_library and left.is_plain and right.is_plain and not equation.params.get("ordered"):
        return []

    def cycles(elements: _Operand, vectors: _Operand) -> float:
        rows, columns, reading = elements.line.extent, vectors.line.extent, vectors.in_vectors
        copied = sum(_size(each) for each in (elements.in_elements, reading) if each.is_copy) / batch
        turned = columns * k * (not reading.runs_across)
        # A tile of one vector waits for its loads. Few columns fill more by meeting neighbouring elements at once.
        group = elements.in_elements.neighbours
        groups = [each for each in (1, 2, 4) if each == 1 or (each <= group and columns * each <= 4 * lanes)]
        work = min(max(ceil_div(columns * each, lanes), 1.8) / each for each in groups)
        return rows * k * work / 2 + copied * _COPYING + turned * _TRANSPOSING

    many = right if m <= n else left
    has_windows = many.in_elements.is_separable and _size(many.in_elements) < many.var.type.size
    along_depth, is_narrow, sides = many.in_vectors.runs_along_depth, many.in_vectors.is_narrow, (min(m, n), max(m, n))
    is_streamed = thin and streams(target, batch, *sides, k, along_depth=along_depth, is_narrow=is_narrow)
    # Turned round, a product loses its epilogue.
    may_turn = m <= n or n <= FEW_ROWS or m * k * (4 if n <= lanes else 1) >= UNCACHED_MATRIX
    if is_streamed and may_turn and not (many.in_vectors.is_copy or has_windows):
        swaps = m > n
    else:
        swaps = cycles(right, left) + m * n * _CROSSING < cycles(left, right)
    first, second = (right, left) if swaps else (left, right)
    operands = [_transposed(x.var, equation) for x in (first, second)] if swaps else []
    inputs, stored = tuple(each.outputs[0] for each in operands) or (left.var, right.var), first.in_elements.stored
    if is_streamed and second is many:  # Its few rows are packed again for every block of columns.
        stored = first.in_vectors.stored if first.in_vectors.runs_along_depth else inputs[:1]
    stored += second.in_vectors.stored
    params = {**equation.params, "splits": 1, "stored": stored, "staged": False, "is_alone": True, "lanes": lanes}
    final = _narrowed(graph, result) or result
    sums = Var(final.type.with_shape((batch, n, m) if swaps else (batch, m, n)))
    new = [*operands, Equation(contraction_p, inputs, params | {"dtype": sums.type.dtype}, (sums,), equation.line)]
    if swaps:
        new.append(_transposed(sums, equation))
    if final.type.shape != result.type.shape:
        return [*new, Equation(reshape_p, new[-1].outputs, {"shape": final.type.shape}, (final,), equation.line)]
    return [*new[:-1], new[-1]._replace(outputs=(final,))]


def _narrowed(graph: Graph, sums: Var) -> Var | None:
    """The narrower array that is all that becomes of `sums`, and which the epilogue can store in their place."""
    user = graph.only_user(sums)
    if user and user.primitive is reshape_p:
        return _narrowed(graph, user.outputs[0])
    is_narrowed = user and user.primitive is convert_p and user.params["dtype"] in dtypes.NARROW_FLOATS
    return user.outputs[0] if user and is_narrowed else None


def _transposed(matrices: Var, product: Equation) -> Equation:
    result = Var(transpose_p.infer(matrices.type, permutation=(0, 2, 1)))
    return Equation(transpose_p, (matrices,), {"permutation": (0, 2, 1)}, (result,), product.line)
