"""Choosing which chains of products run in chunks, along which dimension, and in how many passes."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ofx.compiler.blocks.chunk_cost import ChainCost, Estimate, in_turn
from ofx.compiler.blocks.chunks import in_chunks
from ofx.compiler.blocks.diagonals import with_rows_apart
from ofx.compiler.blocks.dimensions import Dimension, Dimensions, divisors
from ofx.compiler.blocks.pieces import PiecesMeet
from ofx.compiler.blocks.regions import Chain
from ofx.compiler.blocks.seeds import (
    DWARFS,
    bulk,
    called,
    chains_from,
    compares_with_itself,
    products_of,
    with_chains_changed,
)
from ofx.compiler.graph import Graph
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Value, Var, with_programs
from ofx.kernel.sizes import ceil_div, round_up
from ofx.lax.primitives.indexing import gather_p

# The gain that is worth the longer compile, and the most times that a square is computed.
_LEAST_GAIN, _MOST_PASSES = 1.05, 3
# Chunks of a multiple of this many lines keep the tiles of a card's products whole.
_TILE_LINES = 128


def chunk_chains(program: Program, target: Target) -> Program:
    equations = [
        x._replace(params=with_programs(x.params, partial(chunk_chains, target=target))) if x.primitive.is_loop else x
        for x in program.equations
    ]
    program = Program(program.inputs, equations, program.outputs)
    if target.cache_bytes:
        return _by_estimate(program, target)
    seeds = [x for x in products_of(program) if bulk(x) >= target.largest_intermediate]
    return with_chains_changed(program, seeds, lambda *_: True, partial(_to_save_memory, target=target), rereads=True)


def _cuttable(program: Program, dimensions: Dimensions) -> Iterator[Dimension]:
    """Those along which each result is made in chunks or summed."""
    for dimension in dimensions.cuttable():
        if dimension.is_summed or all(dimension in dimensions.of(x) for x in program.outputs):
            yield dimension


# On a card, whose launches are too long for its cache to hold a chunk, chunks only save memory.


def _to_save_memory(chain: Chain, target: Target) -> Program | None:
    program, widest = chain.program, max(chain.products, key=bulk)
    ends, largest = (*program.inputs, *program.outputs), bulk(widest)
    if DWARFS * sum(x.type.nbytes for x in ends) > largest:
        return None
    dimensions, options = Dimensions(program), []
    tables = {equation.inputs[0] for equation in program.equations if equation.primitive is gather_p}
    batch = [dimensions.of(widest.inputs[0])[axis] for axis in widest.params.get("batch", [()])[0]]
    for dimension in _cuttable(program, dimensions):
        # Each chunk reads again the arguments that are not cut, and adds to the sums.
        again = sum(x.type.nbytes for x in ends if dimension not in dimensions.of(x) and x not in tables)
        if (most := 2 * largest // max(again, 1)) < 2:
            continue
        length = _length(dimension.size, max(ceil_div(largest, target.chunk_bytes), 2), most)
        is_strided = dimension not in dimensions.of(max(ends, key=lambda x: x.type.nbytes))[:1]
        chunk = max(largest * length // dimension.size, target.chunk_bytes)
        options.append(((dimension not in batch, chunk, dimension.size % length > 0, is_strided), length, dimension))
    for _, length, dimension in sorted(options, key=lambda option: option[0]):
        with contextlib.suppress(PiecesMeet):
            chunked = in_chunks(program, dimensions, dimension, length)
            # One entry of a batch may still be too large.
            return chunk_chains(simplify(chunked), target) if dimension in batch else chunked
    return None


def _length(size: int, wanted: int, most: int) -> int:
    """That of about the `wanted` count of chunks, and no more than the `most`. A divisor, if one comes near."""
    counts, wanted = [count for count in divisors(size) if 1 < count <= most], min(wanted, most, size)
    count = next((count for count in counts if count >= wanted), max(counts, default=1))
    if count > 1 and wanted <= 2 * count and count <= 4 * wanted:
        return size // count
    length = ceil_div(size, wanted)
    return round_up(length, _TILE_LINES) if length > 4 * _TILE_LINES else length


# On a CPU they may save time too.


def _by_estimate(program: Program, target: Target) -> Program:
    def seeds(program: Program) -> list[Equation]:
        least = min(target.cache_bytes // 2, target.largest_intermediate // 16)
        return [x for x in products_of(program) if bulk(x) >= max(least, 2 * sum(y.type.nbytes for y in x.inputs))]

    if not (found := seeds(program)):
        return program
    apart = with_rows_apart(program, min(seed.outputs[0].type.size for seed in found))
    graph, planner = Graph(apart), _Planner(target)
    for seed in seeds(apart):
        if seed.outputs[0] in graph.definitions and seed.outputs[0] not in planner.tried:
            graph = planner.in_passes(graph, seed) or graph
    return program if graph.program is apart else graph.program


class _Cut(NamedTuple):
    """A chain's estimates, whole and in its best chunks, and the loop over those."""

    whole: Estimate
    chunked: Estimate
    loop: Program


class _Pass(NamedTuple):
    """A chain that gives no square. Later passes make those that they need by the `recipe`."""

    chain: Chain
    recipe: Program
    cut: _Cut


class _Planner:
    def __init__(self, target: Target) -> None:
        self.target, self.tried = target, set[Value]()
        self._cuts: dict[tuple[str, str], _Cut | None] = {}
        self._bodies: dict[int, Program] = {}

    def in_passes(self, graph: Graph, seed: Equation) -> Graph | None:
        """The program with the chains from `seed` in chunks, if that is cheaper.

        What needs the square only after all of it has been seen, such as a gradient, or a reduction along its other
        axis, gets it computed again in another pass.
        """
        passes: list[_Pass] = []
        while seed.outputs[0] in graph.definitions:
            if len(passes) == _MOST_PASSES or not (new := self._next_pass(graph, seed, passes)):
                return None
            passes.append(new)
            changed = Graph(graph.program)
            for x in new.chain.copies:
                if graph.definitions[x].primitive.is_contraction:
                    changed.redefine([x], [_in_order(graph.definitions[x])])
            changed.redefine(new.chain.members, [called(new.chain, new.cut.loop, seed), *new.recipe.equations])
            if (rewritten := changed.rewritten()) is graph.program:
                return None
            graph = Graph(rewritten)
        whole, chunked = in_turn(x.cut.whole for x in passes), in_turn(x.cut.chunked for x in passes)
        once = whole.cycles - sum(ChainCost(x.recipe, self.target).whole().cycles for x in passes if x.recipe.outputs)
        if _LEAST_GAIN * chunked.price(self.target) >= whole._replace(cycles=once).price(self.target):
            return None
        for chain, _, cut in passes:
            # A chunk may gain from being cut along another dimension.
            if id(cut) not in self._bodies:
                self._bodies[id(cut)] = chunk_chains(simplify(cut.loop), self.target)
            if chain.program.outputs[0] in graph.definitions:
                call = called(chain, self._bodies[id(cut)], seed)
                graph.redefine(call.outputs, [call])
        return Graph(graph.rewritten())

    def _next_pass(self, graph: Graph, seed: Equation, before: list[_Pass]) -> _Pass | None:
        def is_square(x: Value) -> bool:
            return 2 * x.type.size > seed.outputs[0].type.size

        def admits(equation: Equation, _: float) -> bool:
            return not equation.primitive.is_contraction or any(map(is_square, (*equation.inputs, *equation.outputs)))

        def worth(option: _Pass) -> tuple[bool, int, float]:
            gain = option.cut.whole.price(self.target) - option.cut.chunked.price(self.target)
            return not option.recipe.outputs, len(option.chain.products), gain

        earlier = [x for each in before for x in each.chain.program.outputs if isinstance(x, Var)]
        options = []
        for chain in chains_from(
            graph, seed, (), admits, graph.ancestors_among(seed.outputs).__getitem__, rereads=True
        ):
            self.tried.update(equation.outputs[0] for equation in chain.products)
            if compares_with_itself(graph, chain, earlier):
                continue
            program, recipe = _without_squares(graph, chain, is_square)
            if before or recipe.outputs or any(graph.definitions[x].primitive.is_contraction for x in chain.copies):
                results = [product.outputs[0] for product in chain.products]
                repeated = [x for x in results if is_square(x) or x not in chain.members]
                program, recipe = (_with_order(x, repeated) for x in (program, recipe))
            if products_of(program) and all(_can_be_chunked(graph, x) for x in recipe.outputs):
                if (key := (program.fingerprint, seed.line)) not in self._cuts:
                    self._cuts[key] = _best_cut(program, self.target)
                if cut := self._cuts[key]:
                    options.append(_Pass(chain._replace(program=program), recipe, cut))
        return max(options, key=worth, default=None)


def _in_order(product: Equation) -> Equation:
    """One that is computed twice must have the same bits twice, or `exp(score - largest)` could be 0 or infinite."""
    return product._replace(params=product.params | {"ordered": True})


def _with_order(program: Program, products: list[Var]) -> Program:
    equations = [_in_order(x) if x.outputs[0] in products else x for x in program.equations]
    return Program(program.inputs, equations, program.outputs)


def _can_be_chunked(graph: Graph, x: Value) -> bool:
    users = [graph.program.equations[place].primitive for place in graph.users[x]]
    return x not in graph.outputs and not any(user.holds_programs for user in users)


def _without_squares(graph: Graph, chain: Chain, is_square: Callable[[Value], bool]) -> tuple[Program, Program]:
    """The chain without its results that are squares, and a recipe for those, whose small arrays it gives too."""
    program = chain.program
    squares = [x for x in program.outputs if is_square(x)]
    needed, equations = set[Value](squares), []
    for place in sorted({graph.places[x] for x in chain.members}, reverse=True):
        equation = graph.program.equations[place]
        if any(x in needed and is_square(x) for x in equation.outputs):
            equations.append(equation)
            needed.update(equation.inputs)
    small = [x for x in chain.members if not is_square(x) and (x in needed or x in program.outputs)]
    recipe = Program((), equations[::-1], squares)
    return Program(program.inputs, program.equations, small).pruned(), recipe


def _best_cut(program: Program, target: Target) -> _Cut | None:
    dimensions, costs = Dimensions(program), ChainCost(program, target)
    options = [
        (best, dimension)
        for dimension in _cuttable(program, dimensions)
        if (best := min(costs.chunked(dimensions, dimension), default=None))
    ]
    for (_, length, estimate), dimension in sorted(options, key=lambda option: option[0]):
        with contextlib.suppress(PiecesMeet):
            return _Cut(costs.whole(), estimate, in_chunks(program, dimensions, dimension, length))
    return None
