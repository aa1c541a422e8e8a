"""Choosing the chain that starts from a product, and putting something else in its place."""

from collections.abc import Callable, Container, Sequence

from ofx.compiler.blocks.dimensions import factors_of
from ofx.compiler.blocks.regions import Admits, Chain, grow
from ofx.compiler.graph import Graph
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.tracing.call import call_p
from ofx.lax.primitives.elementwise import sign_p, sqrt_p

# An array dwarfs others that it is this many times the size of.
DWARFS = 4


def products_of(program: Program) -> list[Equation]:
    return [equation for equation in program.equations if equation.primitive.is_contraction]


def bulk(product: Equation) -> int:
    return product.outputs[0].type.nbytes


def chains_from(
    graph: Graph,
    seed: Equation,
    taken: Container[Value],
    admits: Admits,
    descends: Callable[[Value], int],
    *,
    rereads: bool,
) -> list[Chain]:
    grown = [
        grow(graph, seed, axis, taken, admits, lambda x: bool(descends(x)), rereads=rereads)
        for axis in _axes_to_try(seed)
    ]
    return list(filter(None, grown))


def compares_with_itself(graph: Graph, chain: Chain, earlier: Sequence[Var] = ()) -> bool:
    """Whether it computes a product again, and compares that with what came of it `earlier` or elsewhere.

    Their last bits may differ, and then no element would equal the maximum, or one would exceed it under a root.
    """
    sources = [*earlier, *[x for x in chain.copies if graph.definitions[x].primitive.is_contraction]]
    if not sources:
        return False
    ancestors, new = graph.ancestors_among(sources), set[Value]()
    old: set[Value] = {own for own, x in zip(chain.program.inputs, chain.arguments) if ancestors[x]}
    table_sizes = {product.outputs[0].type.size for product in chain.products}
    for equation in chain.program.equations:
        floats = [x for x in equation.inputs if dtypes.is_inexact(x.type.dtype)]
        is_old, is_new = not old.isdisjoint(floats), not new.isdisjoint(floats)
        result = equation.outputs[0].type
        is_sensitive = equation.primitive in (sqrt_p, sign_p) and result.size in table_sizes
        if is_old and is_new and (is_sensitive or result.dtype == dtypes.bool_):
            return True
        old.update(equation.outputs * is_old)
        new.update(equation.outputs * (is_new or equation.primitive.is_contraction))
    return False


def called(chain: Chain, body: Program, seed: Equation) -> Equation:
    """`body` in the place of a chain. Its line is without its scope, which the body's lines have."""
    return Equation(call_p, tuple(chain.arguments), {"body": body}, chain.program.outputs, str(seed.line))  # type: ignore[arg-type]


def with_chains_changed(
    program: Program, seeds: list[Equation], admits: Admits, change: Callable[[Chain], Program | None], *, rereads: bool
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

        def descends(value: Value, bit: int = 1 << number) -> int:
            return ancestors[value] & bit

        if not (
            chain := max(chains_from(graph, seed, taken, admits, descends, rereads=rereads), key=_worth, default=None)
        ):
            continue
        tried.update(equation.outputs[0] for equation in chain.products)
        if compares_with_itself(graph, chain):
            continue
        if (key := (chain.program.fingerprint, seed.line)) not in changed:
            changed[key] = change(chain)
        if body := changed[key]:
            graph.redefine(chain.members, [called(chain, body, seed)])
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
    is_thin = DWARFS * (min(sizes) + result) <= max(sizes) < min(sizes) * result
    return sizes.index(max(sizes)) if is_thin else None


def _worth(chain: Chain) -> tuple[int, int]:
    return saving(chain), len(chain.program.equations)


def saving(chain: Chain) -> int:
    """Roughly the bytes that need not pass through memory."""
    return sum(x.outputs[0].type.nbytes for x in chain.products) - sum(x.nbytes for x in chain.program.output_types)
