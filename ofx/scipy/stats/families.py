"""Turning the formulas of a standard distribution into a module of functions that take `loc` and `scale`."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import convert
from ofx.lax.primitives.operation import named
from ofx.numpy.promotion import doubled, promote_inexact, widened

Formula = Callable[..., Array]

_DOCS = {
    "pdf": "The probability density",
    "pmf": "The probability",
    "cdf": "The probability of at most this value",
    "sf": "The probability of more than this value",
    "ppf": "The inverse of `cdf`",
    "isf": "The inverse of `sf`",
}


def _as_module(name: str, doc: str, **functions: Any) -> Any:
    """A module of `ofx.scipy.stats` that `import` finds."""
    module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}", doc)
    for function in functions.values():
        function.__module__ = module.__name__
    vars(module).update(functions, __all__=sorted(functions))
    return module


def distribution(
    name: str,
    doc: str,
    shapes: str = "",
    *,
    quantile: str = "q",
    signed_scale: bool = False,
    cancels: bool = False,
    **formulas: Formula,
) -> Any:
    """The module for `formulas` of a standardised value and the parameters `shapes`. Logarithms come with them.

    `quantile` is JAX's name for the first argument of `ppf` and `isf`. The density for a negative `scale` is NaN,
    except with `signed_scale`, for the distributions in which JAX ignores the sign. A density that `cancels` is
    worked out in float64.
    """
    is_discrete = "logpmf" in formulas
    for plain in ("pdf", "pmf", "cdf", "sf"):
        if plain not in formulas and f"log{plain}" in formulas:
            formulas[plain] = functools.partial(_exponential, formulas[f"log{plain}"])
    for plain, opposite in ("cdf", "sf"), ("sf", "cdf"):
        if plain in formulas:
            formulas.setdefault(f"log{plain}", functools.partial(_logarithm, formulas[plain], formulas.get(opposite)))
    defaults = {"loc": 0} if is_discrete else {"loc": 0, "scale": 1}
    functions = {}
    for kind, formula in formulas.items():
        first = quantile if kind in ("ppf", "isf") else "k" if is_discrete else "x"
        summary = f"The logarithm of `{kind[3:]}`" if kind.startswith("log") else _DOCS[kind]
        widen = doubled if cancels and kind.endswith(("pdf", "pmf")) else widened
        function = _placed(kind, formula, [first, *shapes.split()], defaults, signed_scale, widen)
        functions[kind] = named(function, kind, f"{summary}. {doc}")
    return _as_module(name, doc, **functions)


def _exponential(logarithm: Formula, *xs: Array) -> Array:
    # The selection keeps a vanished probability flat, however steep its logarithm is.
    result = lax.exp(logarithm(*xs))
    return lax.select(result == 0, 0, result)


def _logarithm(tail: Formula, opposite: Formula | None, *xs: Array) -> Array:
    share = tail(*xs)
    return lax.log(share) if opposite is None else lax.select(share > 0.5, lax.log1p(-opposite(*xs)), lax.log(share))


def _placed(
    kind: str, formula: Formula, required: list[str], defaults: dict[str, int], signed_scale: bool, widen: Formula
) -> Formula:
    """`formula`, moved by `loc` and stretched by `scale`, as a function with these named arguments."""
    either, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    names = [*required, *defaults]
    signature = inspect.Signature([inspect.Parameter(x, either, default=defaults.get(x, empty)) for x in names])

    def function(*args: Any, **kwargs: Any) -> Array:
        given = {"loc": 0, "scale": 1, **signature.bind(*args, **kwargs).arguments}
        arrays = promote_inexact(*[given[name] for name in ("loc", "scale", *required)])
        return convert(standardized(*map(widen, arrays)), arrays[0].dtype, all(x.weak_type for x in arrays))

    def standardized(loc: Array, scale: Array, x: Array, *shapes: Array) -> Array:
        if kind in ("ppf", "isf"):
            return jnp.where((x >= 0) & (x <= 1), formula(x, *shapes), math.nan) * scale + loc
        if kind.endswith(("cdf", "sf")):
            # An open end of an interval stays where it is, whatever the scale.
            return formula(jnp.where(jnp.isinf(x), x * lax.sign(scale), (x - loc) / scale), *shapes)
        result = formula((x - loc) / scale, *shapes)
        if kind.endswith("pmf"):
            return result
        width = abs(scale) if signed_scale else scale
        return result - lax.log(width) if kind == "logpdf" else result / jnp.where(width < 0, math.nan, width)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def unless(is_impossible: Array, log_probability: Any) -> Array:
    """`log_probability`, unless the value is outside the distribution's support."""
    return jnp.where(is_impossible, -math.inf, log_probability)
