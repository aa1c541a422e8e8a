"""Keeping what lies between the products of a chain out of memory.

A chain of narrow products, such as a small network with its gradient, runs in one kernel if that is estimated to be
quicker. One whose intermediates dwarf its arguments and results, such as a table of scores, runs in chunks.
"""

import contextlib
from collections.abc import Callable

from ofx.compiler import estimates
from ofx.compiler.blocks.chunks import in_chunks
from ofx.compiler.blocks.dimensions import Dimensions, divisors, factors_of
from ofx.compiler.blocks.pieces import PiecesMeet
from ofx.compiler.blocks.planning import Unsuited, in_blocks, planned
from ofx.compiler.blocks.regions import Admits, Chain, grow
from ofx.compiler.graph import Graph
from ofx.compiler.passes.simplify import simplify
from ofx.compiler.target import Target
from ofx.core.ir.program import Equation, Program, Value, with_programs
from ofx.core.tracing.call import call_p
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.indexing import gather_p

# A smaller result stays in the cache, or is over before its launch is.
_WORTH_FUSING_BYTES = 2**22
# The share of shared memory that one product's weights may take, and the gain that is worth the longer compile.
_WEIGHTS_SHARE, _LEAST_GAIN = 1 / 6, 1.1
# How much larger than a chain's arguments and results an intermediate must be, for chunks to be worth their steps.
_DWARFS = 4


def fuse_chains(program: Program, target: Target) -> Program:
    if target.any_size:
        return program
    if machine := target.machine:
        room = machine.shared_bytes * _WEIGHTS_SHARE
        seeds = [x for x in _products(program) if x.outputs[0].type.nbytes >= _WORTH_FUSING_BYTES]
        program = _rewritten(program, seeds, lambda _, whole: whole <= room, lambda x: _fused(x, target))
    return _chunked_everywhere(program, target)


def _chunked_everywhere(program: Program, target: Target) -> Program:
    equations = [
        x._replace(params=with_programs(x.params, lambda body: _chunked_everywhere(body, target)))
        if x.primitive.is_loop
        else x
        for x in program.equations
    ]
    program = Program(program.inputs, equations, program.outputs)
    seeds = [x for x in _products(program) if _bulk(x) >= target.largest_intermediate]
    return _rewritten(program, seeds, lambda *_: True, lambda x: _chunked(x, target))


def _products(program: Program) -> list[Equation]:
    return [equation for equation in program.equations if equation.primitive.is_contraction]


def _bulk(product: Equation) -> int:
    return product.outputs[0].type.nbytes


def _rewritten(
    program: Program, seeds: list[Equation], admits: Admits, change: Callable[[Chain], Program | None]
) -> Program:
    """`program` with `change` made to the longest chain from each of the products `seeds`."""
    if not seeds:
        return program
    graph, taken, tried = Graph(program), set[Value](), set[Value]()
    changed: dict[tuple[str, str], Program | None] = {}
    ancestors = graph.ancestors_among([seed.outputs[0] for seed in seeds])
    for number, seed in enumerate(seeds):
        if seed.outputs[0] in tried:
            continue

        def descends(value: Value, bit: int = 1 << number) -> bool:
            return bool(ancestors[value] & bit)

        grown = [grow(graph, seed, axis, taken, admits, descends) for axis in _axes_to_try(seed)]
        if not (chain := max(filter(None, grown), key=_worth, default=None)):
            continue
        tried.update(equation.outputs[0] for equation in chain.products)
        if (key := (chain.program.fingerprint, seed.line)) not in changed:
            changed[key] = change(chain)
        if body := changed[key]:
            line = str(seed.line)  # Without its scope, which the body's lines have.
            call = Equation(call_p, chain.program.inputs, {"body": body}, chain.program.outputs, line)  # type: ignore[arg-type]
            graph.redefine(chain.members, [call])
            taken.update(chain.members)
    return graph.rewritten()


def _axes_to_try(product: Equation) -> list[int]:
    """Those of its result. If one operand dwarfs the other and the result, only the first that cuts that operand."""
    result, factors = product.outputs[0].type, factors_of(product)
    axes = [axis for axis, size in enumerate(result.shape) if size > 1]
    if (side := _weights_of(product)) is None:
        return axes
    return [axis for axis in axes if factors.result[axis] in factors.operands[side]][:1]


def _weights_of(product: Equation) -> int | None:
    """The place of an operand that meets only a few rows, though more than one."""
    sizes, result = [x.type.size for x in product.inputs], product.outputs[0].type.size
    is_thin = _DWARFS * (min(sizes) + result) <= max(sizes) < min(sizes) * result
    return sizes.index(max(sizes)) if is_thin else None


def _worth(chain: Chain) -> tuple[int, int]:
    return _saving(chain), len(chain.program.equations)


def _saving(chain: Chain) -> int:
    """Roughly the bytes that need not pass through memory."""
    return sum(x.outputs[0].type.nbytes for x in chain.products) - sum(x.nbytes for x in chain.program.output_types)


def _fused(chain: Chain, target: Target) -> Program | None:
    machine, program = target.machine, chain.program
    assert machine
    if len(chain.products) < 2 or _saving(chain) < _WORTH_FUSING_BYTES:
        return None
    try:
        kernel = in_blocks(program, target, machine)
    except Unsuited:
        return None
    if _LEAST_GAIN * kernel.seconds >= estimates.of_steps(machine, planned(program, target).steps):
        return None
    return stage_closed(lambda *arguments: kernel.emit(arguments, program.output_types), program.input_types)


def _chunked(chain: Chain, target: Target) -> Program | None:
    program, widest = chain.program, max(chain.products, key=_bulk)
    ends, largest = (*program.inputs, *program.outputs), _bulk(widest)
    if _DWARFS * sum(x.type.nbytes for x in ends) > largest:
        return None
    dimensions, options = Dimensions(program), []
    tables = {equation.inputs[0] for equation in program.equations if equation.primitive is gather_p}
    batch = [dimensions.of(widest.inputs[0])[axis] for axis in widest.params.get("batch", [()])[0]]
    for dimension in dimensions.cuttable():
        whole = [x for x in ends if dimension not in dimensions.of(x)]
        if not dimension.is_summed and not set(whole).isdisjoint(program.outputs):
            continue
        # Each chunk reads again the arguments that are not cut, and adds to the sums.
        most = 2 * largest // max(sum(x.type.nbytes for x in whole if x not in tables), 1)
        counts = [count for count in divisors(dimension.size) if 1 < count <= most]
        if counts:
            count = next((count for count in counts if largest <= count * target.chunk_bytes), counts[-1])
            is_strided = dimension not in dimensions.of(max(ends, key=lambda x: x.type.nbytes))[:1]
            rank = dimension not in batch, max(largest // count, target.chunk_bytes), is_strided
            options.append((rank, count, dimension))
    for _, count, dimension in sorted(options, key=lambda option: option[0]):
        with contextlib.suppress(PiecesMeet):
            chunked = in_chunks(program, dimensions, dimension, count)
            # One entry of a batch may still be too large.
            return _chunked_everywhere(simplify(chunked), target) if dimension in batch else chunked
    return None
