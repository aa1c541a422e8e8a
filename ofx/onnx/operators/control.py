"""If, Loop and Scan.

A loop is traced once if it can be. It is unrolled if shapes change from step to step or depend on the step.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ofx import Array, errors, lax, tree, vmap
from ofx import numpy as jnp
from ofx.onnx.graph import Body
from ofx.onnx.operators.registry import operator
from ofx.onnx.tensors import dtype_of
from ofx.onnx.values import Value, dynamic, integer, known, static

Values = list[Value]


class _Irregular(errors.ConcretizationTypeError):
    """Control flow that can run only while the values that steer it are known."""


def _require_alike(first: Values, second: Values, complaint: str) -> None:
    types = [tree.map(lambda x: f"{x.dtype}{list(x.shape)}", values) for values in (first, second)]
    if types[0] != types[1]:
        raise _Irregular(f"{complaint}, {types[0]} and {types[1]}. That works only outside jit and vmap.")


@operator("If", folds=False)
def choose(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    if (truth := known(condition)) is not None:
        return tuple(then_branch() if truth.item() else else_branch())
    traced: list[Values] = []

    def take(branch: Body) -> Values:
        traced.append(dynamic(branch()))
        _require_alike(traced[0], traced[-1], "The branches of an If on a traced condition give different types")
        return traced[-1]

    return tuple(lax.cond(condition.reshape(()), lambda: take(then_branch), lambda: take(else_branch)))


def _traced_step(body: Body, before: Values, carry: Values, after: Values, skip: int) -> tuple[Values, Values, Values]:
    """One step's results: the first `skip`, the new carry, and the slices of the stacked outputs."""
    results = body(*before, *carry, *after)
    new = dynamic(results[skip : skip + len(carry)])
    _require_alike(carry, new, "A traced loop carries different types in and out")
    return results[:skip], new, dynamic(results[skip + len(carry) :])


def _stacked(rows: Sequence[Values], body: Body, first: int) -> list[Array]:
    if rows:
        return [jnp.stack(dynamic(list(column))) for column in zip(*rows)]
    types = [type.tensor_type for _, type in body.graph.outputs[first:]]
    shapes = [(0, *(dim.dim_value for dim in each.shape.dim)) for each in types]
    return [jnp.zeros(shape, dtype_of(each.elem_type or TensorProto.FLOAT)) for shape, each in zip(shapes, types)]


def _counted_loop(body: Body, count: int, going: Value, carry: Values, obeys: bool) -> Values:
    def step(carry: Values, number: Array) -> tuple[Values, Values]:
        (again,), carry, slices = _traced_step(body.at(number), [number, going], carry, [], 1)
        if obeys and not (isinstance(again, np.ndarray) and again.item()):
            raise _Irregular("This loop may stop early.")
        return carry, slices

    carry, stacked = lax.scan(step, dynamic(carry), jnp.arange(count, dtype=jnp.int64))
    return [*carry, *stacked]


def _conditional_loop(body: Body, first: int, count: Value, going: Value, carry: Values, obeys: bool) -> Values:
    if len(body.graph.outputs) > 1 + len(carry):
        raise _Irregular("A Loop stacks its outputs, and their number is traced. That works only outside jit and vmap.")

    def goes_on(state: tuple[Array, Array, Values]) -> Array:
        number, going, _ = state
        return going.reshape(()) if count is None else going.reshape(()) & (number < dynamic(count).reshape(()))

    def step(state: tuple[Array, Array, Values]) -> tuple[Array, Array, Values]:
        number, going, carry = state
        (again,), carry, _ = _traced_step(body.at(number), [number, going], carry, [], 1)
        return number + 1, dynamic(again).reshape(going.shape) if obeys else going, carry

    return lax.while_loop(goes_on, step, (jnp.asarray(first, jnp.int64), dynamic(going), dynamic(carry)))[2]


@operator("Loop", folds=False)
def loop(count: Value = None, condition: Value = None, *initial: Value, body: Body) -> tuple[Value, ...]:
    # A loop with a count and no condition ignores the condition that its body computes.
    carry, obeys = list(initial), condition is not None or count is None
    going: Value = np.array(True) if condition is None else condition
    limit = None if count is None else known(count)
    if (count is not None and limit is None) or known(going) is None:
        return tuple(_conditional_loop(body, 0, count, going, carry, obeys))
    going = static(going)
    # What follows from shapes and constants alone stays static if it is unrolled.
    sources = tree.leaves([carry, [body.scope[name] for name in body.graph.captured]])
    if going.item() and not all(isinstance(x, np.ndarray) for x in sources):
        if limit is not None and 0 < integer(limit) < 2**31 - 1:
            with contextlib.suppress(errors.ConcretizationTypeError):
                return tuple(_counted_loop(body, integer(limit), going, carry, obeys))
        with contextlib.suppress(errors.ConcretizationTypeError):
            return tuple(_conditional_loop(body, 0, count, going, carry, obeys))
    rows = []
    for number in itertools.count() if limit is None else range(integer(limit)):
        if (truth := known(going)) is None:
            return tuple(_conditional_loop(body, number, count, going, carry, obeys))
        if not truth.item():
            break
        again, *results = body.at(number)(np.array(number, np.int64), going, *carry)
        going, carry = again if obeys else going, results[: len(carry)]
        rows.append(results[len(carry) :])
    return *carry, *_stacked(rows, body, 1 + len(carry))


@operator("Scan", 9, folds=False)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    def settings(axes: Sequence[int], directions: Sequence[int]) -> Any:
        return axes or itertools.repeat(0), directions or itertools.repeat(0)

    carry, xs = list(inputs[:-num_scan_inputs]), []
    for x, axis, backwards in zip(inputs[-num_scan_inputs:], *settings(scan_input_axes, scan_input_directions)):
        xs.append(jnp.moveaxis(jnp.flip(x, axis) if backwards else x, axis, 0))

    def step(carry: Values, numbered: Values) -> tuple[Values, Values]:
        return _traced_step(body.at(numbered[0]), [], carry, numbered[1:], 0)[1:]

    carry, ys = lax.scan(step, carry, [jnp.arange(len(xs[0])), *xs])
    outputs = zip(ys, *settings(scan_output_axes, scan_output_directions))
    return *carry, *(jnp.moveaxis(y[::-1] if backwards else y, 0, axis) for y, axis, backwards in outputs)


@operator("Scan", 8, folds=False, refuses=lambda node: node["lengths"] is not None and "sequence_lens")
def batched_scan(
    lengths: Value, *inputs: Array, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> Any:
    options: dict[str, Any] = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    return vmap(lambda row, *xs: scan(*xs, body=body.at(row), **options))(jnp.arange(len(inputs[0])), *inputs)
