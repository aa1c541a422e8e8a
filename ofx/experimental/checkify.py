"""Assertions that work under `jit`, `grad` and `vmap`, whose failures are returned as values.

>>> checkify = ofx.experimental.checkify
>>> def root(x):
...     checkify.check(x >= 0, "{} is negative", x)
...     return jnp.sqrt(x)
>>> error, _ = ofx.jit(checkify.checkify(root))(-4.0)
>>> error.get()
'-4.0 is negative (`check` failed)'
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from ofx import lax
from ofx import numpy as jnp
from ofx.core import tree
from ofx.core.debug.errors import DTypeError
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, with_programs
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.basics import Convert, Select, convert, zeros
from ofx.core.tracing.call import call_p
from ofx.core.tracing.primitive import Role
from ofx.core.tracing.subprograms import Staged, cut, derive, placeholder, share_captured, stage_tree
from ofx.experimental.assertions import (
    DivisionByZeroError,
    Error,
    FailedCheckError,
    JaxException,
    JaxRuntimeError,
    NaNError,
    OOBError,
    Site,
    check_p,
    failure,
    first_of,
)
from ofx.lax.control.cond import cond_p
from ofx.lax.control.loops import while_p, while_tree
from ofx.lax.control.scan import scan_p
from ofx.lax.primitives import indexing
from ofx.lax.primitives.elementwise import StopGradient, div_p
from ofx.transforms.arguments import named_after, require_callable
from ofx.transforms.tracing import trace_abstractly

__all__ = [
    "Error", "ErrorCategory", "JaxRuntimeError", "all_checks", "automatic_checks", "check", "check_error", "checkify",
    "debug_check", "div_checks", "float_checks", "index_checks", "init_error", "nan_checks", "user_checks",
]  # fmt: skip

ErrorCategory = type[JaxException]
Categories = frozenset[ErrorCategory]

user_checks: Categories = frozenset({FailedCheckError})
nan_checks: Categories = frozenset({NaNError})
index_checks: Categories = frozenset({OOBError})
div_checks: Categories = frozenset({DivisionByZeroError})
float_checks = nan_checks | div_checks
automatic_checks = float_checks | index_checks
all_checks = automatic_checks | user_checks
init_error = first_of()


def check(pred: ArrayLike, msg: str, *fmt_args: Any, debug: bool = False, **fmt_kwargs: Any) -> None:
    """Fails unless the boolean scalar `pred` holds. The other arguments are arrays, which fill `msg` as in `format`.

    Outside `checkify`, a failure raises `JaxRuntimeError` when the program runs, or with `debug` is ignored.
    """
    pred = as_array(pred)
    if pred.shape or pred.dtype != dtypes.bool_:
        raise DTypeError(f"check takes a boolean scalar, not {pred.type}. For an array, use all().")
    leaves, structure = tree.flatten((fmt_args, fmt_kwargs))
    site = Site(FailedCheckError, f"{msg} (`check` failed)", structure)
    check_p.on(failure(~pred, site, list(map(as_array, leaves))), debug)


def debug_check(pred: ArrayLike, msg: str, *fmt_args: Any, **fmt_kwargs: Any) -> None:
    """As `check`, but nothing outside `checkify`."""
    check(pred, msg, *fmt_args, debug=True, **fmt_kwargs)


def check_error(error: Error) -> None:
    """Fails as `check` does if `error` holds a failure."""
    if not isinstance(error, Error):
        raise DTypeError(f"check_error takes the Error that checkify returns, not a {type(error).__name__}.")
    check_p.on(error, debug=False)


def checkify(f: Callable[..., Any], errors: Categories = user_checks) -> Callable[..., tuple[Error, Any]]:
    """A function that returns the first failure in `f` of the kinds in `errors`, and then the result of `f`.

    `f` is traced. `vmap` of the new function gives a failure for each example. A `vmap` inside `f` runs both branches
    of a `cond` that it maps, and their checks with them.
    """
    require_callable(f, "checkify")

    @named_after(f)
    def checked(*args: Any, **kwargs: Any) -> tuple[Error, Any]:
        staged = trace_abstractly(lambda: f(*args, **kwargs), (), {})
        error, results = _Checker(frozenset(errors))(staged.program, staged.captured)
        return error, staged.result_tree.unflatten(results)

    return checked


@dataclass(frozen=True)
class _Checker:
    """Runs a program without its checks, and gives the first failure before its results."""

    categories: Categories

    def __call__(self, program: Program, arguments: Sequence[Array]) -> tuple[Error, list[Array]]:
        errors: list[Error] = []

        def apply(equation: Equation, operands: list[Array]) -> Any:
            primitive, params = equation.primitive, equation.params
            if primitive is check_p:
                errors.append(check_p.error(operands, **params).only(self.categories))
                return [as_array(True)]
            if any(map(self.may_fail, equation.subprograms())):
                rules: dict[Any, Any] = {call_p: self.call, cond_p: self.cond, scan_p: self.scan, while_p: self.loop}
                error, results = rules.get(primitive, partial(self.beside, equation))(*operands, **params)
                errors.append(error)
                return results
            result = primitive.bind(*operands, **params)
            errors.extend(self.automatic(equation, operands, result if primitive.multiple_results else [result]))
            return result

        results = program.run(arguments, apply, Literal.as_array)
        return first_of(*errors), results

    def may_fail(self, program: Program) -> bool:
        return program.has_effects or not self.categories <= user_checks

    def staged(self, program: Program) -> Staged:
        return derive(self, program, list(map(placeholder, program.input_types)))

    def no_error(self, program: Program) -> Error:
        error = tree.tree_map(lambda x: zeros(x.type), self.staged(program).results[0])
        return Error(error.sites, lax.full((), -1, dtypes.int32), error.values)

    def call(self, *operands: Array, body: Program) -> Any:
        program, captured, result_tree = self.staged(body)
        return result_tree.unflatten(call_p.apply(program, [*captured, *operands]))

    def beside(self, equation: Equation, *operands: Array, **params: Any) -> Any:
        """The results come from the primitive itself, which keeps its rules, and the failure from a second run."""
        if "body" not in params:
            return init_error, equation.primitive.bind(*operands, **params)
        error, _ = self.call(*map(lax.stop_gradient, operands), body=params["body"])
        return error, equation.primitive.bind(*operands, **with_programs(params, lambda inner: inner.without_effects))

    def cond(self, index: Array, *operands: Array, branches: Sequence[Program]) -> Any:
        def run(taken: int, *operands: Array) -> Any:
            error, results = self.staged(branches[taken])(operands)
            return first_of(*[error if i == taken else self.no_error(x) for i, x in enumerate(branches)]), results

        versions = [stage_tree(partial(run, taken), *operands) for taken in range(len(branches))]
        programs, captured = share_captured(versions)
        return versions[0].result_tree.unflatten(cond_p.bind(index, *captured, *operands, branches=tuple(programs)))

    def scan(self, *operands: Array, body: Program, num_consts: int, num_carry: int, **params: Any) -> Any:
        consts, carry, xs = cut(operands, num_consts, num_carry)

        def step(state: Any, slices: Any) -> Any:
            error, results = self.staged(body)([*consts, *state[1], *slices])
            return (_earlier(state[0], error), results[:num_carry]), results[num_carry:]

        (error, carry), ys = lax.scan(step, (self.no_error(body), list(carry)), xs, **params)
        return error, [*carry, *ys]

    def loop(self, *operands: Array, condition: Program, body: Program, num_consts: int) -> Any:
        consts, carry = cut(operands, num_consts)

        def tested(error: Error, consts: Any, carry: Any) -> Any:
            own, (goes_on,) = self.staged(condition)([*consts, *carry])
            typed = [convert(x, *type[1:]) for x, type in zip(carry, body.output_types)]
            return first_of(error, own), convert(goes_on, dtypes.bool_), typed

        def step(consts: Any, state: Any) -> Any:
            error, carry = self.staged(body)([*consts, *state[2]])
            error, goes_on, carry = tested(error, consts, carry)
            return _earlier(state[0], error), goes_on, carry

        start = tested(self.no_error(body), consts, carry)
        error, _, carry = while_tree(lambda _, state: state[1], step, consts, start)
        return error, carry

    def automatic(self, equation: Equation, operands: Sequence[Array], results: Sequence[Array]) -> Iterator[Error]:
        primitive = equation.primitive
        if DivisionByZeroError in self.categories and primitive is div_p:
            yield failure(jnp.any(operands[1] == 0), Site.plain(DivisionByZeroError, "division by zero"))
        if OOBError in self.categories:
            yield from _out_of_bounds(equation, operands)
        inexact = [x for x in results if dtypes.is_inexact(x.dtype)]
        only_passes_on = primitive.role is Role.MOVEMENT or isinstance(primitive, Select | Convert | StopGradient)
        if NaNError in self.categories and inexact and not only_passes_on:
            has_nan = reduce(jnp.logical_or, [jnp.isnan(x).any() for x in inexact])
            yield failure(has_nan, Site.plain(NaNError, f"nan generated by primitive: {primitive.name}."))


def _earlier(before: Error, now: Error) -> Error:
    """The first failure of two runs of one program."""
    return tree.tree_map(partial(lax.select, before.code >= 0), before, now)


def _out_of_bounds(equation: Equation, operands: Sequence[Array]) -> Iterator[Error]:
    primitive, params = equation.primitive, equation.params
    is_write = primitive in (indexing.scatter_p, indexing.dynamic_update_slice_p)
    if not (is_write or primitive in (indexing.gather_p, indexing.dynamic_slice_p)):
        return
    shape, indices = operands[0].shape, operands[1 + is_write :]
    block = (1,) * len(shape) if "axes" in params else params.get("sizes") or operands[-len(indices) - 1].shape
    for axis, index in zip(params.get("axes", range(len(shape))), indices):
        if index.size:
            flat = jnp.ravel(index)
            is_outside = (flat < 0) | (flat > min(shape[axis] - block[axis], np.iinfo(flat.dtype).max))
            text = f"out-of-bounds indexing for array of shape {shape}: index {{}} is out of bounds"
            site = Site.plain(OOBError, f"{text} for axis {axis} with size {shape[axis]}. ", 1)
            yield failure(is_outside.any(), site, [flat[jnp.argmax(is_outside)]])
