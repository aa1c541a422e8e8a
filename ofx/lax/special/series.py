"""What special functions are made from: primitives defined by a formula, series, continued fractions and fits."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, ArrayLike
from ofx.core.tracing.basics import Elementwise
from ofx.core.tracing.jvp import instantiate, jvp_flat
from ofx.core.tracing.staging import stage_closed
from ofx.lax.control import while_loop
from ofx.lax.operands import same_dtype, same_shape
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.movement import full_like

_MAX_TERMS = 10**6
_NEGLIGIBLE = 2.0**-56


def in_scipy(name: str) -> Callable[..., np.ndarray]:
    """A function of `scipy.special`, which is imported at the first call."""
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


class Formula(Elementwise):
    """A function of floats that compiles as `formula`, which gets arrays of one shape and may loop.

    The formula may use no constant but numbers, since it is expanded once a program has its inputs.
    `slopes` map (result, *operands) to the partial derivatives; for one that is None or missing, the formula itself
    is differentiated. The work is done in float64, unless the formula `is_stable` enough for float32.
    Small arrays on a CPU go to `reference`, if there is one, and so compile nothing.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        slopes: Sequence[Callable[..., Array] | None] = (),
        reference: Callable[..., np.ndarray] | None = None,
        *,
        is_stable: bool = False,
    ) -> None:
        terms = [functools.partial(self._tangent, position) for position in range(4)]
        super().__init__(name, "f", reference or self._interpret, terms)
        self.formula, self.slopes, self.is_stable = formula, dict(enumerate(slopes)), is_stable
        self._partials: dict[int, Formula] = {}
        if reference is None:
            self.eager_limit = -1

    def __call__(self, *operands: ArrayLike) -> Array:
        return self.bind(*same_shape(self.name, *same_dtype(*operands)))

    def partial(self, position: int) -> "Formula":
        """The derivative of the formula in one operand."""

        def slope(*operands: Array) -> Array:
            tangents = [full_like(x, 1) if i == position else None for i, x in enumerate(operands)]
            (result,), (tangent,) = jvp_flat(lambda *xs: [self.formula(*xs)], operands, tangents)
            return instantiate(tangent, result.type)

        return self._partials.setdefault(position, Formula(f"{self.name}_d{position}", slope))

    def _tangent(self, position: int, tangent: Array, result: Array, *operands: Array) -> Array:
        slope = self.slopes.get(position)
        return tangent * (slope(result, *operands) if slope else self.partial(position).bind(*operands))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.asarray(self.reference(*[x.astype(np.float64) for x in operands])).astype(operands[0].dtype)

    def _interpret(self, *operands: np.ndarray) -> np.ndarray:
        types = [ArrayType(x.shape, x.dtype) for x in operands]
        return stage_closed(lambda *xs: [self.expand(*xs)], types).interpret(*operands)[0]

    def expand(self, *operands: Array) -> Array:
        shape, dtype, weak_type = self.infer(*[x.type for x in operands])
        working = dtypes.accumulator(dtype) if self.is_stable else dtypes.float64
        result = self.formula(*[basics.broadcast_to(basics.convert(x, working), shape) for x in operands])
        return basics.convert(result, dtype, weak_type)


def cases(*branches: Any) -> Array:
    """The value after the first condition that holds, from `condition, value, ..., otherwise`."""
    result = branches[-1]
    for condition, value in zip(branches[-3::-2], branches[-2::-2], strict=True):
        result = lax.select(condition, value, result)
    return result


def repeat_while(goes_on: Callable[..., Array], step: Callable[..., Sequence[Array]], *state: Array) -> list[Array]:
    """Replaces each element of `state` by that of `step(*state)`, until its own `goes_on(*state)` is false."""

    def guarded(old: list[Array]) -> list[Array]:
        active = goes_on(*old)
        return [lax.select(active, *pair) for pair in zip(step(*old), old, strict=True)]

    return while_loop(lambda now: goes_on(*now).any(), guarded, list(state))


def _accumulate(advance: Callable[..., Any], memory: Array, wanted: Array, at_least: Any, at_most: Any) -> Array:
    """1 + r1 + r1 r2 + ..., with `r, memory = advance(n, memory)`. It is NaN if it diverges or cancels away."""

    def goes_on(n: Array, total: Array, term: Array, bound: Array, *_: Array) -> Array:
        is_needed = (bound > _NEGLIGIBLE * abs(total)) | (n <= at_least)
        return wanted & is_needed & (n <= at_most) & (n <= _MAX_TERMS) & (abs(total) < math.inf)

    def step(n: Array, total: Array, term: Array, bound: Array, least: Array, peak: Array, memory: Array) -> Any:
        ratio, memory = advance(n, memory)
        term, size = term * ratio, lax.stop_gradient(abs(ratio))
        # The bound leaves out the smallest ratio: one that is zero ends the series, but not that of its derivative.
        bound, least = lax.min(bound * lax.max(size, least), 1e300), lax.min(size, least)
        return n + 1, total + term, term, bound, least, lax.max(peak, abs(term)), memory

    one = full_like(memory, 1)
    real_one = abs(one)
    n, total, *_, peak, _ = repeat_while(goes_on, step, real_one, one, one, real_one, real_one, real_one, memory)
    # A factor, so that the derivatives are NaN too.
    return total * lax.select((n > _MAX_TERMS) | (peak > 1e12 * lax.max(abs(total), 1)), math.nan, one)


def series(
    ratio: Callable[[Array], Array], wanted: Array, like: Array, at_least: Any = 0, at_most: Any = math.inf
) -> Array:
    """The sum whose first term is 1, and whose term n is `ratio(n)` times the one before, wherever it is `wanted`."""
    return _accumulate(lambda n, memory: (ratio(n), memory), like, wanted, at_least, at_most)


def continued_fraction(first: Array, terms: Callable[[Array], tuple[Any, Any]], wanted: Array) -> Array:
    """1 / (first + a1 / (b1 + a2 / (b2 + ...))) with `a, b = terms(n)`, summed as a series by Steed's method."""

    def advance(n: Array, previous: Array) -> tuple[Array, Array]:
        a, b = terms(n)
        current = 1 / (b + a * previous)
        return -a * previous * current, current

    return _accumulate(advance, 1 / first, wanted, 0, math.inf) / first


def fit(function: Callable[[np.ndarray], np.ndarray], degree: int = 40) -> Callable[[Array], Array]:
    """A smooth `function` on [0, 1] as a Chebyshev series, with as many terms as its argument's dtype can tell."""

    @functools.cache
    def coefficients() -> np.ndarray:
        angles = (2 * np.arange(degree) + 1) * np.arange(degree)[:, None] % (4 * degree) * (np.pi / (2 * degree))
        return np.cos(angles) @ function(np.cos(angles[1] / 2) ** 2) * (2 / degree)

    def evaluate(x: Array) -> Array:
        sizes = np.abs(coefficients())
        last = np.flatnonzero(sizes > sizes[0] * max(float(np.finfo(x.dtype).eps) / 16, 1e-16))[-1]
        twice, near, far = 4 * x - 2, 0.0, 0.0
        for coefficient in coefficients()[last:0:-1].tolist():
            near, far = twice * near + (coefficient - far), near  # type: ignore[assignment]
        return twice / 2 * near + (float(coefficients()[0]) / 2 - far)

    return evaluate
