"""Optimizers as three functions: `init(params)`, `update(step, grads, state)` and `get_params(state)`.

>>> init, update, get_params = ofx.example_libraries.optimizers.sgd(0.5)
>>> float(get_params(update(0, 2.0, init(3.0))))
2.0
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ofx import numpy as jnp
from ofx.core import tree
from ofx.core.debug.errors import ArgumentTypeError, ArgumentValueError
from ofx.core.tracing.array import Array

__all__ = [
    "JoinPoint", "Optimizer", "OptimizerState", "adagrad", "adam", "adamax", "clip_grads", "constant",
    "exponential_decay", "inverse_time_decay", "l2_norm", "make_schedule", "momentum", "nesterov", "optimizer",
    "pack_optimizer_state", "piecewise_constant", "polynomial_decay", "rmsprop", "rmsprop_momentum", "sgd", "sm3",
    "unpack_optimizer_state",
]  # fmt: skip

Params = Any
Updates = Any
State = Any
Step = Any
Schedule = Callable[[Step], Any]
Rate = float | Array | Schedule
InitFn = Callable[[Params], State]
UpdateFn = Callable[[Step, Updates, State], State]
ParamsFn = Callable[[State], Params]
Triple = tuple[InitFn, UpdateFn, ParamsFn]


class OptimizerState(NamedTuple):
    """For each leaf of the parameters, the leaves of its state; and the structures of the parameters and the states."""

    packed_state: Any
    tree_def: tree.PyTreeDef
    subtree_defs: tuple[tree.PyTreeDef, ...]


tree.register(OptimizerState, lambda state: (state[:1], state[1:]), lambda defs, packed: OptimizerState(*packed, *defs))


class Optimizer(NamedTuple):
    """What `sgd` and its relatives return."""

    init_fn: InitFn
    update_fn: UpdateFn
    params_fn: ParamsFn


def _packed(states: Sequence[State], structure: tree.PyTreeDef) -> OptimizerState:
    flat = list(map(tree.flatten, states))
    return OptimizerState(tuple(leaves for leaves, _ in flat), structure, tuple(treedef for _, treedef in flat))


def _unpacked(state: OptimizerState) -> list[State]:
    return [treedef.unflatten(leaves) for treedef, leaves in zip(state.subtree_defs, state.packed_state)]


def optimizer(opt_maker: Callable[..., Triple]) -> Callable[..., Optimizer]:
    """A decorator that makes an optimizer of single arrays into one of pytrees."""

    @functools.wraps(opt_maker)
    def make(*args: Any, **kwargs: Any) -> Optimizer:
        init_leaf, update_leaf, get_leaf = opt_maker(*args, **kwargs)

        def init(params: Params) -> OptimizerState:
            leaves, structure = tree.flatten(params)
            return _packed(list(map(init_leaf, leaves)), structure)

        def update(step: Step, grads: Updates, state: OptimizerState) -> OptimizerState:
            leaves, structure = tree.flatten(grads)
            if structure != state.tree_def:
                raise ArgumentTypeError(f"The parameters are a {state.tree_def}, but the gradient is a {structure}.")
            new = _packed([update_leaf(step, g, own) for g, own in zip(leaves, _unpacked(state))], structure)
            if new.subtree_defs != state.subtree_defs:
                raise ArgumentTypeError(f"An update turned states of {state.subtree_defs} into {new.subtree_defs}.")
            return new

        return Optimizer(init, update, lambda state: state.tree_def.unflatten(map(get_leaf, _unpacked(state))))

    return make


def _with_moments(count: int, update: UpdateFn) -> Triple:
    """An optimizer whose state is the parameter, then `count` arrays like it that start from zero."""
    return lambda x: (x, *(jnp.zeros_like(x) for _ in range(count))), update, lambda state: state[0]


def _average(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _inverse_root(x: Array) -> Array:
    return jnp.where(x > 0, 1 / jnp.sqrt(x), 0)


@optimizer
def sgd(step_size: Rate) -> Triple:
    """Gradient descent."""
    rate = make_schedule(step_size)
    return lambda x: x, lambda i, g, x: x - rate(i) * g, lambda x: x


@optimizer
def momentum(step_size: Rate, mass: float) -> Triple:
    """Gradient descent along a velocity, which keeps `mass` of itself in each step."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        velocity = mass * state[1] + g
        return state[0] - rate(i) * velocity, velocity

    return _with_moments(1, update)


@optimizer
def nesterov(step_size: Rate, mass: float) -> Triple:
    """As `momentum`, looking one step ahead."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        velocity = mass * state[1] + g
        return state[0] - rate(i) * (mass * velocity + g), velocity

    return _with_moments(1, update)


@optimizer
def adagrad(step_size: Rate, momentum: float = 0.9) -> Triple:
    """Gradients over the root of the sum of their squares, with momentum."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        squares = state[1] + jnp.square(g)
        velocity = _average(state[2], g * _inverse_root(squares), momentum)
        return state[0] - rate(i) * velocity, squares, velocity

    return _with_moments(2, update)


@optimizer
def rmsprop(step_size: Rate, gamma: float = 0.9, eps: float = 1e-8) -> Triple:
    """Gradients over the root of a moving average of their squares."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        squares = _average(state[1], jnp.square(g), gamma)
        return state[0] - rate(i) * g / jnp.sqrt(squares + eps), squares

    return _with_moments(1, update)


@optimizer
def rmsprop_momentum(step_size: Rate, gamma: float = 0.9, eps: float = 1e-8, momentum: float = 0.9) -> Triple:
    """As `rmsprop`, with momentum."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        squares = _average(state[1], jnp.square(g), gamma)
        velocity = momentum * state[2] + rate(i) * g / jnp.sqrt(squares + eps)
        return state[0] - velocity, squares, velocity

    return _with_moments(2, update)


def _unbiased(moment: Array, decay: float, i: Step) -> Array:
    return moment / (1 - jnp.asarray(decay, moment.dtype) ** (i + 1))


@optimizer
def adam(step_size: Rate, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Triple:
    """Adam (Kingma and Ba, 2015)."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        mean, squares = _average(state[1], g, b1), _average(state[2], jnp.square(g), b2)
        direction = _unbiased(mean, b1, i) / (jnp.sqrt(_unbiased(squares, b2, i)) + eps)
        return state[0] - rate(i) * direction, mean, squares

    return _with_moments(2, update)


@optimizer
def adamax(step_size: Rate, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Triple:
    """As `adam`, with a decaying maximum in place of the root mean square."""
    rate = make_schedule(step_size)

    def update(i: Step, g: Array, state: State) -> State:
        mean, peak = _average(state[1], g, b1), jnp.maximum(b2 * state[2], jnp.abs(g))
        return state[0] - rate(i) * _unbiased(mean, b1, i) / (peak + eps), mean, peak

    return _with_moments(2, update)


@optimizer
def sm3(step_size: Rate, momentum: float = 0.9) -> Triple:
    """As `adagrad`, keeping one bound on the sum of squares for each row along each axis (Anil et al., 2019)."""
    rate = make_schedule(step_size)

    def init(x: Array) -> State:
        x = jnp.asarray(x)
        return x, jnp.zeros_like(x), [jnp.zeros(size, x.dtype) for size in x.shape or (1,)]

    def update(i: Step, g: Array, state: State) -> State:
        x, velocity, bounds = state
        others = [tuple(other for other in range(len(bounds)) if other != axis) for axis in range(len(bounds))]
        squares = functools.reduce(jnp.minimum, map(jnp.expand_dims, bounds, others)) + jnp.square(g)
        velocity = _average(velocity, g * _inverse_root(squares).reshape(x.shape), momentum)
        return x - rate(i) * velocity, velocity, [squares.max(axes) for axes in others]

    return init, update, lambda state: state[0]


def constant(step_size: Any) -> Schedule:
    """The same rate at every step."""
    return lambda i: step_size


def exponential_decay(step_size: float, decay_steps: float, decay_rate: float) -> Schedule:
    """A rate that is multiplied by `decay_rate` over each `decay_steps`."""
    return lambda i: step_size * decay_rate ** (i / decay_steps)


def inverse_time_decay(step_size: float, decay_steps: float, decay_rate: float, staircase: bool = False) -> Schedule:
    """A rate whose divisor grows by `decay_rate` over each `decay_steps`, with `staircase` all at once."""
    return lambda i: step_size / (1 + decay_rate * (jnp.floor(i / decay_steps) if staircase else i / decay_steps))


def polynomial_decay(step_size: float, decay_steps: float, final_step_size: float, power: float = 1.0) -> Schedule:
    """A rate that falls to `final_step_size` in `decay_steps`, and stays there."""
    fall = step_size - final_step_size
    return lambda i: final_step_size + fall * (1 - jnp.minimum(i, decay_steps) / decay_steps) ** power


def piecewise_constant(boundaries: Any, values: Any) -> Schedule:
    """A rate that takes the next of `values` after each of `boundaries`."""
    boundaries, values = jnp.asarray(boundaries), jnp.asarray(values)
    if boundaries.ndim != 1 or values.shape != (len(boundaries) + 1,):
        raise ArgumentValueError(f"n boundaries need n + 1 values, but got {boundaries.type} and {values.type}.")
    return lambda i: values[jnp.sum(i > boundaries)]


def make_schedule(scalar_or_schedule: Rate) -> Schedule:
    """A function of the step, from one or from a number."""
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if jnp.ndim(scalar_or_schedule):
        raise ArgumentTypeError(f"A rate is a number or a function of the step, not {scalar_or_schedule!r:.60}.")
    return constant(scalar_or_schedule)


def l2_norm(params: Params) -> Array:
    """The norm of all the leaves as one vector."""
    return jnp.sqrt(sum(jnp.vdot(x, x) for x in tree.leaves(params)))


def clip_grads(grad_tree: Updates, max_norm: float) -> Updates:
    """The gradient, scaled down to `max_norm` if it is longer."""
    norm = l2_norm(grad_tree)
    return tree.tree_map(lambda g: jnp.where(norm < max_norm, g, g * (max_norm / norm)), grad_tree)


class JoinPoint:
    """The state of one parameter, as a leaf."""

    def __init__(self, subtree: State) -> None:
        self.subtree = subtree

    def __iter__(self) -> Any:
        return iter([self.subtree])


def unpack_optimizer_state(opt_state: OptimizerState) -> Any:
    """A pytree like the parameters with a `JoinPoint` for each, which can be pickled."""
    return opt_state.tree_def.unflatten(map(JoinPoint, _unpacked(opt_state)))


def pack_optimizer_state(marked_pytree: Any) -> OptimizerState:
    """The inverse of `unpack_optimizer_state`."""
    points, structure = tree.flatten(marked_pytree)
    return _packed([point.subtree for point in points], structure)
