"""RNN, GRU and LSTM, which share everything but the step from one state to the next."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.onnx.operators import activations, contrib
from ofx.onnx.operators.registry import operator

Activation = Callable[[Array], Array]
State = tuple[Array, ...]
# By name: the function, and which of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "relu": (activations.relu, ()),
    "tanh": (lax.tanh, ()),
    "sigmoid": (activations.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "elu": (activations.elu, ("alpha",)),
    "affine": (contrib.affine, ("alpha", "beta")),
    "scaledtanh": (contrib.scaled_tanh, ("alpha", "beta")),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
}


def unknown_activations(node: dict[str, Any]) -> str | None:
    unknown = [name for name in node["activations"] if name.lower() not in _ACTIVATIONS]
    return f"activations {', '.join(unknown)}" if unknown else None


def activation_functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function takes the next alpha and beta if it has a use for them."""
    left, functions = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        function, takes = _ACTIVATIONS[name.lower()]
        functions.append(functools.partial(function, **{key: left[key].pop(0) for key in takes if left[key]}))
    return functions


class _Cell(NamedTuple):
    """What the steps in one direction share. `matrix`, the `product` with it, and `bias` apply to the state."""

    matrix: Array
    product: Callable[[Array], Array]
    bias: Array
    functions: Sequence[Activation]
    limit: float | None
    peepholes: Array | None
    couples_gates: int
    resets_late: int

    def activate(self, which: int, total: Array) -> Array:
        return self.functions[which](total if self.limit is None else jnp.clip(total, -self.limit, self.limit))


def _simple_step(cell: _Cell, state: State, x: Array) -> State:
    return (cell.activate(0, x + cell.product(state[0]) + cell.bias),)


def _gated_step(cell: _Cell, state: State, x: Array) -> State:
    (h,), gates = state, 2 * state[0].shape[-1]
    update, reset = jnp.split(cell.activate(0, x[:, :gates] + h @ cell.matrix[:gates].T + cell.bias[:gates]), 2, -1)
    matrix, bias = cell.matrix[gates:], cell.bias[gates:]
    recalled = reset * (h @ matrix.T + bias) if cell.resets_late else (reset * h) @ matrix.T + bias
    return ((1 - update) * cell.activate(1, x[:, gates:] + recalled) + update * h,)


def _long_step(cell: _Cell, state: State, x: Array) -> State:
    h, c = state

    def gate(total: Array, place: int, memory: Array) -> Array:
        if cell.peepholes is not None:
            total = total + cell.peepholes.reshape(3, -1)[place] * memory
        return cell.activate(0, total)

    entry, output, forget, candidate = jnp.split(x + cell.product(h) + cell.bias, 4, -1)
    entry = gate(entry, 0, c)
    c = (1 - entry if cell.couples_gates else gate(forget, 2, c)) * c + entry * cell.activate(1, candidate)
    return gate(output, 1, c) * cell.functions[2](c), c


def _sweep(step: Callable[..., State], state: State, xs: Array, lengths: Array | None, reverse: bool) -> Any:
    def advance(state: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
        time, x = inputs
        new = step(state, x)
        if lengths is None:
            return new, new[0]
        is_live = (time < lengths)[:, None]
        return tuple(jnp.where(is_live, *pair) for pair in zip(new, state)), jnp.where(is_live, new[0], 0)

    state, ys = lax.scan(advance, state, (jnp.arange(len(xs)), xs), reverse=reverse)
    # As in ONNX Runtime, a row without steps ends in zeros rather than in its initial state.
    return state if lengths is None else [jnp.where(lengths[:, None] > 0, each, 0) for each in state], ys


def _recurrent(name: str, step: Callable[..., State], usual: tuple[str, ...]) -> Callable[..., tuple[Array, ...]]:
    @operator(name, refuses=unknown_activations)
    def apply(
        x: Array,
        w: Array,
        r: Array,
        biases: Array | None = None,
        lengths: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        peepholes: Array | None = None,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
        output_sequence: int = 0,
        product: Callable[[int, int, Array], Array] | None = None,
    ) -> tuple[Array, ...]:
        """`product(0 for w or 1 for r, direction, rows)` takes the place of the product with a matrix."""
        product = product or (lambda side, way, rows: rows @ (w, r)[side][way].T)
        x = x.swapaxes(0, layout)
        zeros = jnp.zeros((len(w), x.shape[1], r.shape[-1]), x.dtype)
        given = (initial_h, initial_c) if name == "LSTM" else (initial_h,)
        starts = [zeros if start is None else start.swapaxes(0, layout) for start in given]
        biases = (jnp.zeros((len(w), 2 * w.shape[1]), x.dtype) if biases is None else biases).reshape(len(w), 2, -1)
        functions = activation_functions(activations or usual * len(w), activation_alpha, activation_beta)
        runs = []
        for way in range(len(w)):
            cell = _Cell(
                matrix=r[way],
                product=functools.partial(product, 1, way),
                bias=biases[way, 1],
                functions=functions[way * len(usual) :],
                limit=clip,
                peepholes=None if peepholes is None else peepholes[way],
                couples_gates=input_forget,
                resets_late=linear_before_reset,
            )
            state, is_reversed = tuple(start[way] for start in starts), way == 1 or direction == "reverse"
            xs = product(0, way, x) + biases[way, 0]
            runs.append(_sweep(functools.partial(step, cell), state, xs, lengths, is_reversed))
        finals, outputs = zip(*runs)
        y = jnp.stack(outputs, 1)
        return jnp.moveaxis(y, 2, 0) if layout else y, *(jnp.stack(each, layout) for each in zip(*finals))

    return apply


_recurrent("RNN", _simple_step, ("Tanh",))
_recurrent("GRU", _gated_step, ("Sigmoid", "Tanh"))
lstm = _recurrent("LSTM", _long_step, ("Sigmoid", "Tanh", "Tanh"))
