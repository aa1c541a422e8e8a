"""Pipelines: the stages of a model on successive devices, with micro-batches flowing through them.

All stages run one program in step. At tick `t`, stage `s` works on micro-batch `t - s`, and hands its result on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ofx import lax
from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.ir import dtypes
from ofx.core.sharding.layout import Layout
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, as_array
from ofx.lax.primitives.constraint import constrain
from ofx.lax.primitives.indexing import gather_p
from ofx.transforms.arguments import require_callable
from ofx.transforms.autodiff import value_and_grad, vjp
from ofx.transforms.vmap import vmap

Tree = Any


def pipeline(
    stage: Callable[[Tree, Tree], Tree],
    axis_name: str,
    *,
    first: Callable[[Tree, Tree], Tree] | None = None,
    last: Callable[[Tree, Tree, Tree], Tree] | None = None,
) -> Callable[..., Tree]:
    """A function `(stages, batches, shared=None)` that sends each micro-batch through all the stages in turn.

    `stages` holds each stage's parameters along a leading dimension, which is split along the mesh axis `axis_name`.
    `batches` holds the micro-batches along a leading dimension, and so does the result. For one of them it computes

        x = first(shared, batch)         # by default, the batch
        for params in stages:
            x = stage(params, x)         # which keeps the shapes and dtypes of x
        return last(shared, x, batch)    # by default, x

    Call it inside `shard` or under `set_mesh`. Its `grad` is GPipe, which keeps every micro-batch's activations.

    >>> mesh = ofx.make_mesh((1,), ("stage",))
    >>> run = ofx.shard(ofx.pipeline(lambda w, x: w * x, "stage"), mesh)
    >>> run(jnp.array([10.0]), jnp.arange(3.0)).tolist()
    [0.0, 10.0, 20.0]
    """
    require_callable(stage, "pipeline")
    begin, end = first or (lambda _, batch: batch), last or (lambda _, x, batch: x)

    def run(stages: Tree, batches: Tree, shared: Tree = None) -> Tree:
        def one_stage(params: Tree) -> Tree:
            me = _Stage.here(axis_name, batches)

            def tick(x: Tree, time: Array) -> tuple[Tree, Tree]:
                batch = me.batch_at(time)
                y = stage(params, _choose(me.is_first, begin(shared, batch), x))
                return me.to_next(y), _only_if(me.is_last, end(shared, y, batch))

            # Idle stages work on real data too: zeros could make NaNs, which would reach the gradient.
            results = lax.scan(tick, begin(shared, me.batch_at(0)), lax.iota(dtypes.int32, me.ticks))[1]
            return tree.tree_map(
                lambda ys: _from_last(lax.slice_in_dim(ys, me.count - 1, me.ticks), axis_name), results
            )

        return vmap(one_stage, out_axes=None, axis_name=axis_name)(_by_stage(stages, axis_name))

    return run


def pipeline_value_and_grad(
    stage: Callable[[Tree, Tree], Tree],
    axis_name: str,
    *,
    first: Callable[[Tree, Tree], Tree] | None = None,
    last: Callable[[Tree, Tree, Tree], Array],
) -> Callable[..., tuple[Array, tuple[Tree, Tree]]]:
    """As `pipeline`, where `last` gives a scalar loss: returns its mean, and the gradients of `stages` and `shared`.

    Each stage alternates one forward and one backward step (1F1B). With S stages it keeps the activations of
    2S - 1 micro-batches, however many there are.

    >>> mesh = ofx.make_mesh((1,), ("stage",))
    >>> step = ofx.pipeline_value_and_grad(lambda w, x: w * x, "stage", last=lambda shared, y, batch: y)
    >>> loss, (grads, _) = ofx.shard(step, mesh)(jnp.array([10.0]), jnp.array([1.0, 3.0]))
    >>> float(loss), grads.tolist()
    (20.0, [2.0])
    """
    require_callable(stage, "pipeline_value_and_grad")
    begin = first or (lambda _, batch: batch)

    def run(stages: Tree, batches: Tree, shared: Tree = None) -> tuple[Array, tuple[Tree, Tree]]:
        def one_stage(params: Tree) -> Tree:
            return _Alternation(_Stage.here(axis_name, batches), stage, begin, last, params, shared).run()

        loss, own, common = vmap(one_stage, out_axes=(None, 0, None), axis_name=axis_name)(_by_stage(stages, axis_name))
        return loss, (_by_stage(own, axis_name), common)

    return run


class _Stage(NamedTuple):
    """One stage's place among `count`, and the `length` micro-batches."""

    axis_name: str
    number: Array
    count: int  # type: ignore[assignment]
    batches: Tree
    length: int

    @staticmethod
    def here(axis_name: str, batches: Tree) -> "_Stage":
        batches = tree.tree_map(as_array, batches)
        lengths = {x.shape[:1] for x in tree.leaves(batches)}
        if len(lengths) != 1 or lengths <= {(), (0,)}:
            shapes = [x.shape for x in tree.leaves(batches)]
            raise ShapeError(
                f"A pipeline needs its micro-batches along one leading dimension, but got shapes {shapes}."
            )
        return _Stage(axis_name, lax.axis_index(axis_name), lax.axis_size(axis_name), batches, *lengths.pop())

    @property
    def ticks(self) -> int:
        return self.length + self.count - 1

    @property
    def is_first(self) -> Array:
        return lax.eq(self.number, 0)

    @property
    def is_last(self) -> Array:
        return lax.eq(self.number, self.count - 1)

    def is_busy(self, time: Array) -> Array:
        return lax.bitwise_and(lax.ge(time, self.number), lax.lt(lax.sub(time, self.number), self.length))

    def batch_at(self, time: Array | int) -> Tree:
        return _pick(self.batches, lax.clamp(0, lax.sub(time, self.number), self.length - 1))

    def to_next(self, x: Tree) -> Tree:
        return lax.ppermute(x, self.axis_name, [(s, s + 1) for s in range(self.count - 1)])

    def to_previous(self, x: Tree) -> Tree:
        return lax.ppermute(x, self.axis_name, [(s + 1, s) for s in range(self.count - 1)])


class _State(NamedTuple):
    x: Tree
    cotangent: Tree
    # The residuals of the latest forward steps, by tick modulo their number.
    saved: list[Array]
    loss: Array
    grads: tuple[Tree, Tree]


class _Alternation:
    """One stage's 1F1B schedule. Its backward step at a tick undoes the forward step of 2 (S - 1 - s) ticks before."""

    def __init__(self, me: _Stage, stage: Any, begin: Any, end: Any, params: Tree, shared: Tree) -> None:
        self.me, self.stage, self.begin, self.end = me, stage, begin, end
        self.parameters = tree.tree_map(as_array, (params, shared))
        self.slots = 2 * me.count - 1

    def run(self) -> tuple[Array, Tree, Tree]:
        me = self.me
        # This trial step only shows what a step saves; the compiler drops it. Parameters need no saving.
        batch = me.batch_at(0)
        x = self.begin(self.parameters[1], batch)
        residuals, self.pullback_tree = tree.flatten(self.forward(x, batch)[1])
        lasting = set(map(id, tree.leaves(self.parameters)))
        self.known = [value if id(value) in lasting else None for value in residuals]
        saved = [basics.zeros(value.type.with_shape((self.slots, *value.shape))) for value in self.varying(residuals)]
        loss = as_array(self.end(self.parameters[1], x, batch))
        state = _State(x, _zeros(x), saved, _zeros(loss), _zeros(self.parameters))
        filled = me.count - 1
        for start, stop in ((0, filled), (filled, me.ticks), (me.ticks, me.ticks + filled)):

            def tick(state: _State, time: Array, start: int = start) -> tuple[_State, None]:
                state = self.step_forward(state, time, with_loss=start >= filled) if start < me.ticks else state
                return self.step_backward(state, time) if start >= filled else state, None

            if start < stop:
                state = lax.scan(tick, state, lax.add(lax.iota(dtypes.int32, stop - start), start))[0]
        return lax.psum(state.loss, me.axis_name), state.grads[0], lax.psum(state.grads[1], me.axis_name)

    def varying(self, residuals: list[Array]) -> list[Array]:
        return [value for value, known in zip(residuals, self.known, strict=True) if known is None]

    def forward(self, x: Tree, batch: Tree) -> tuple[Any, ...]:
        def apply(parameters: Tree, x: Tree) -> Tree:
            return self.stage(parameters[0], _choose(self.me.is_first, self.begin(parameters[1], batch), x))

        return vjp(apply, self.parameters, x)

    def step_forward(self, state: _State, time: Array, with_loss: bool) -> _State:
        me, batch = self.me, self.me.batch_at(time)
        y, pullback = self.forward(state.x, batch)
        slot, residuals = lax.rem(time, self.slots), self.varying(tree.leaves(pullback))
        saved = [lax.dynamic_update_index_in_dim(ring, value, slot, 0) for ring, value in zip(state.saved, residuals)]
        state = state._replace(x=me.to_next(y), saved=saved)
        if not with_loss:
            return state

        def share_of_mean(shared: Tree, y: Tree) -> Array:
            return lax.div(self.end(shared, y, batch), me.length)

        loss, (common, cotangent) = value_and_grad(share_of_mean, (0, 1))(self.parameters[1], y)
        return state._replace(
            cotangent=_choose(me.is_last, cotangent, state.cotangent),
            loss=_add_if(me.is_last, state.loss, loss),
            grads=(state.grads[0], _add_if(me.is_last, state.grads[1], common)),
        )

    def step_backward(self, state: _State, time: Array) -> _State:
        me = self.me
        then = lax.sub(time, lax.mul(lax.sub(me.count - 1, me.number), 2))
        restored = iter(_pick(state.saved, lax.rem(lax.max(then, 0), self.slots)))
        pullback = self.pullback_tree.unflatten([next(restored) if known is None else known for known in self.known])
        grads, cotangent = pullback(state.cotangent)
        return state._replace(cotangent=me.to_previous(cotangent), grads=_add_if(me.is_busy(then), state.grads, grads))


def _by_stage(values: Tree, axis_name: str) -> Tree:
    def split(value: Any) -> Array:
        x = as_array(value)
        if not x.shape:
            raise ShapeError(f"A pipeline needs its stages along a leading dimension, but got a {x.type}.")
        return constrain(x, None, Layout.broadcast(x.ndim).split(0, (axis_name,)), only=(axis_name,))

    return tree.tree_map(split, values)


def _from_last(ys: Array, axis_name: str) -> Array:
    return basics.convert(lax.psum(ys, axis_name), ys.dtype)


def _pick(stacks: Tree, index: Array) -> Tree:
    return tree.tree_map(lambda stack: gather_p.bind(stack, index, axes=(0,), batch=0), stacks)


def _zeros(values: Tree) -> Tree:
    return tree.tree_map(lambda x: basics.zeros(as_array(x).type), values)


def _choose(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return tree.tree_map(lambda a, b: basics.select(condition, as_array(a), as_array(b)), if_true, if_false)


def _only_if(condition: Array, values: Tree) -> Tree:
    return _choose(condition, values, _zeros(values))


def _add_if(condition: Array, totals: Tree, terms: Tree) -> Tree:
    return tree.tree_map(basics.add, totals, _only_if(condition, terms))
