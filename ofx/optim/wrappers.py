"""Optimizers made from another, which may be one of Optax's."""

from typing import Any, NamedTuple

from ofx import Array, lax, tree
from ofx import numpy as jnp
from ofx.nn.precision import wide
from ofx.optim.protocol import GradientTransformation, apply_updates, for_modules
from ofx.optim.rules import wide_zeros


class AccumulationState(NamedTuple):
    step: Array
    total: Any
    inner: Any


class MasterState(NamedTuple):
    master: Any
    inner: Any


class SkippingState(NamedTuple):
    skipped: Array
    inner: Any


def _step_if(wanted: Array, optimizer: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    def step() -> tuple[Any, Any]:
        updates, new_state = optimizer.update(grads, state, params)
        like_before = tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), new_state, state)
        return tree.map(lambda update, g: update.astype(wide(g).dtype), updates, grads), like_before

    return lax.cond(wanted, step, lambda: (wide_zeros(grads), state))


def accumulate(optimizer: Any, steps: int) -> GradientTransformation:
    """Applies `optimizer` to the mean of every `steps` gradients. The updates in between are zero.

    >>> optimizer = ofx.optim.accumulate(ofx.optim.sgd(1.0), steps=2)
    >>> first, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
    >>> float(first), float(optimizer.update(jnp.array(3.0), state)[0])
    (0.0, -2.0)
    """
    if steps < 1:
        raise ValueError(f"accumulate needs at least one step, not {steps}.")

    def init(params: Any) -> AccumulationState:
        return AccumulationState(jnp.zeros((), jnp.int32), wide_zeros(params), optimizer.init(params))

    def update(grads: Any, state: AccumulationState, params: Any = None) -> tuple[Any, AccumulationState]:
        count, total = (state.step + 1) % steps, tree.map(jnp.add, state.total, grads)
        updates, inner = _step_if(count == 0, optimizer, tree.map(lambda t: t / steps, total), state.inner, params)
        return updates, AccumulationState(count, tree.map(lambda t: jnp.where(count == 0, 0, t), total), inner)

    return for_modules(init, update)


def _unless_replaced(master: Array, param: Any) -> Array:
    """A weight that was loaded or set since the last step must not go back to its master's value."""
    return jnp.where(master.astype(jnp.result_type(param)) == param, master, param)


def with_master_weights(optimizer: Any) -> GradientTransformation:
    """Mixed precision: `optimizer` works on float32 copies, so that a 16-bit model loses no small step.

    >>> optimizer, params = ofx.optim.with_master_weights(ofx.optim.sgd(2**-10)), jnp.ones((), "bfloat16")
    >>> updates, state = optimizer.update(params, optimizer.init(params), params)
    >>> float(ofx.optim.apply_updates(params, updates)), float(state.master)
    (1.0, 0.9990234375)
    """

    def init(params: Any) -> MasterState:
        master = tree.map(lambda x: jnp.array(wide(x)), params)
        return MasterState(master, optimizer.init(master))

    def update(grads: Any, state: MasterState, params: Any = None) -> tuple[Any, MasterState]:
        if params is None:
            raise ValueError("with_master_weights needs the parameters: call update(grads, state, params).")
        master = tree.map(_unless_replaced, state.master, params)
        updates, inner = optimizer.update(tree.map(wide, grads), state.inner, master)
        master = apply_updates(master, updates)
        return tree.map(lambda new, old: new - old, master, params), MasterState(master, inner)

    return for_modules(init, update)


def skip_nonfinite(optimizer: Any) -> GradientTransformation:
    """Skips a step whose gradient is not finite, as float16 gives now and then. The state counts those `skipped`.

    >>> optimizer = ofx.optim.skip_nonfinite(ofx.optim.sgd(1.0))
    >>> updates, state = optimizer.update(jnp.array(jnp.inf), optimizer.init(jnp.array(0.0)))
    >>> float(updates), int(state.skipped)
    (0.0, 1)
    """

    def update(grads: Any, state: SkippingState, params: Any = None) -> tuple[Any, SkippingState]:
        is_finite = jnp.array([jnp.isfinite(g).all() for g in tree.leaves(grads)], bool).all()
        updates, inner = _step_if(is_finite, optimizer, grads, state.inner, params)
        return updates, SkippingState(state.skipped + ~is_finite, inner)

    return for_modules(lambda params: SkippingState(jnp.zeros((), jnp.int32), optimizer.init(params)), update)
