"""Products whose operands are repeated or widened, and those whose results are transposed or summed over a batch."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from ofx.compiler.fusion.expressions import Expressions
from ofx.compiler.graph import Graph
from ofx.compiler.passes.movement import reshape
from ofx.compiler.spellings.rules import Labelled, contract, is_large_product, labels_of, replace
from ofx.compiler.sweeps.regions import is_of_few_queries
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Value
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import broadcast_in_dim_p, convert_p, reduce_sum_p, transpose_p
from ofx.lax.operands import other_axes, replaced
from ofx.lax.primitives import movement
from ofx.lax.primitives.movement import reshape_p, slice_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.windows import windows_p

_VIEWS = broadcast_in_dim_p, reshape_p, slice_p, transpose_p
_MOST_STEPS = 8


def _history(graph: Graph, x: Value, primitives: Sequence[object]) -> list[Equation]:
    """The steps of these kinds that end in `x`, the last one first."""
    steps: list[Equation] = []
    while len(steps) < _MOST_STEPS and (maker := graph.definitions.get(x)) and maker.primitive in primitives:
        steps.append(maker)
        (x,) = maker.inputs
    return steps


def multiply_before_widening(graph: Graph, target: Target) -> None:
    """`x.astype(float32) @ w.astype(float32)`. Matrix cores multiply narrow floats exactly, and twice as quickly."""
    for product in filter(is_large_product, graph.program.equations):
        histories = [_history(graph, x, _VIEWS) for x in product.inputs]
        starts = [steps[-1].inputs[0] if steps else x for steps, x in zip(histories, product.inputs)]
        sources = [step.inputs[0] for x in starts for step in _history(graph, x, [convert_p])[:1]]
        narrow = {x.type.dtype for x in sources}
        is_widened = (
            len(sources) == 2 and len(narrow) == 1 and narrow <= {*dtypes.NARROW_FLOATS} & {*target.tile_dtypes}
        )
        if is_widened and product.inputs[0].type.dtype == dtypes.float32:
            replace(graph, product.outputs, partial(_on_narrow, product, histories), sources, product.line)


def _on_narrow(product: Equation, histories: Sequence[Sequence[Equation]], *sources: Array) -> list[Array]:
    operands = []
    for x, steps in zip(sources, histories):
        for step in reversed(steps):
            x = step.primitive.bind(x, **step.params)
        operands.append(x)
    return [dot_general_p.bind(*operands, **product.params)]


def swap_transposed(graph: Graph, target: Target) -> None:
    """`vmap(lambda v: w @ v)` transposes its result, and `v @ w.T` need not."""
    for product in filter(is_large_product, graph.program.equations):
        user = graph.only_user(product.outputs[0])
        # A convolution wants its windows on the left.
        steps = _history(graph, product.inputs[0], (*_VIEWS, windows_p))
        if not user or user.primitive is not transpose_p or any(step.primitive is windows_p for step in steps):
            continue
        (own, _, result), shape = labels_of(product, 0), product.outputs[0].type.shape
        wanted = [result[axis] for axis in user.params["permutation"]]
        long = [label for label in wanted if shape[result.index(label)] > 1]
        batch = product.params["batch"][0]
        swapped = [x for x in (*batch, *sorted(result[len(batch) :], key=own.__contains__)) if x in long]
        if long == swapped != [label for label in result if label in long]:
            replace(graph, user.outputs, partial(_swapped, product, wanted), product.inputs, product.line)


def _swapped(product: Equation, wanted: Sequence[int], *operands: Array) -> list[Array]:
    left, right = map(Labelled, operands, labels_of(product, 0))
    return [contract(right, left, wanted, product.params)]


def contract_summed_batches(graph: Graph, target: Target) -> None:
    """`vmap(grad(loss))(examples).sum(0)` need not store a gradient for each example."""
    for total in (equation for equation in graph.program.equations if equation.primitive is reduce_sum_p):
        steps = _history(graph, total.inputs[0], (transpose_p, convert_p))
        made = [total.inputs[0], *[step.inputs[0] for step in steps]]
        product = graph.definitions.get(made[-1])
        if not (product and is_large_product(product) and all(map(graph.only_user, made))):
            continue
        own, dtype = product.params["dtype"], total.outputs[0].type.dtype
        wide = dtypes.accumulator(own) if dtypes.is_inexact(own) else own
        if any(x.type.dtype not in (own, dtype) for x in made) or dtype not in (own, wide):
            continue
        labels = labels_of(product, 0)[2]
        for step in reversed(steps):
            labels = [labels[axis] for axis in step.params.get("permutation", range(len(labels)))]
        if {labels[axis] for axis in total.params["axes"]} <= set(product.params["batch"][0]):
            kept = [labels[axis] for axis in other_axes(len(labels), total.params["axes"])]
            replace(graph, total.outputs, partial(_contracted, product, kept, dtype), product.inputs, product.line)


def _contracted(product: Equation, kept: Sequence[int], dtype: dtypes.DType, *operands: Array) -> list[Array]:
    left, right = map(Labelled, operands, labels_of(product, 0))
    return [contract(left, right, kept, product.params | {"dtype": dtype})]


def multiply_repeats_once(graph: Graph, target: Target, among: Callable[[Equation], bool] = is_large_product) -> None:
    """`q @ repeat(k, 4, heads)` reads `k` once, and `repeat(x, 2, rows) @ w` computes half of its rows."""
    for product in filter(among, graph.program.equations):
        for side in (0, 1):
            x = product.inputs[side]
            steps = _history(graph, x, (*_VIEWS, convert_p))
            if not any(step.primitive is broadcast_in_dim_p for step in steps):
                continue
            axes = other_axes(x.type.ndim, product.params["contracting"][side])
            if repeats := {axis: count for axis in axes if (count := _repeats(graph, steps, axis)) > 1}:
                replace(graph, product.outputs, partial(_once, product, side, repeats), product.inputs, product.line)
                break


def group_few_queries(graph: Graph, target: Target) -> None:
    multiply_repeats_once(graph, target, is_of_few_queries)


def _repeats(graph: Graph, steps: Sequence[Equation], axis: int) -> int:
    """How many times in a row the result of `steps` has each of its slices along `axis`."""
    (x,), expressions = steps[0].outputs, Expressions({step.outputs[0]: step for step in steps}, graph.slots.load)
    at = [Axis(f"axis{number}", size).as_index() for number, size in enumerate(x.type.shape)]
    size, spreads = x.type.shape[axis], [step for step in steps if step.primitive is broadcast_in_dim_p]
    for count in sorted({size, *(each for step in spreads for each in step.params["shape"])}, reverse=True):
        if count > 1 and size % count == 0:
            place = Axis("group", size // count).as_index() * count + (copy := Axis("copy", count)).as_index()
            if copy not in expressions.element(x, replaced(tuple(at), axis, place)).axes:
                return count
    return 1


def _once(product: Equation, side: int, repeats: dict[int, int], *operands: Array) -> list[Array]:
    own, theirs, result = labels_of(product, side)
    x, other = operands[side], operands[1 - side]
    sizes: dict[Hashable, int] = dict(zip([*own, *theirs], (*x.shape, *other.shape)))
    for axis, count in repeats.items():
        sizes |= {axis: sizes[axis] // count, ("copy", axis): count}

    def split(labels: Sequence[int]) -> list[Hashable]:
        return [each for label in labels for each in ((label, ("copy", label)) if label in repeats else (label,))]

    x = movement.slice(x, (0,) * x.ndim, x.shape, [repeats.get(axis, 1) for axis in own])
    factors = [Labelled(x, own), Labelled(reshape(other, [sizes[label] for label in split(theirs)]), split(theirs))]
    whole = split(result)
    computed = [label for label in whole if any(label in factor.labels for factor in factors)]
    y = contract(factors[side], factors[1 - side], computed, product.params)
    y = basics.broadcast_in_dim(y, tuple(sizes[label] for label in whole), tuple(map(whole.index, computed)))
    return [reshape(y, product.outputs[0].type.shape)]
