"""Turning the formulas of a standard distribution into a module of functions that take `loc` and `scale`."""

import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ofx.numpy as jnp
from ofx import lax
from ofx.core.tracing.array import Array
from ofx.lax.primitives.operation import named
from ofx.numpy.promotion import promote_inexact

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
    name: str, doc: str, shapes: str = "", *, quantile: str = "q", signed_scale: bool = False, **formulas: Formula
) -> Any:
    """The module for `formulas` of a standardised value and the parameters `shapes`. Logarithms come with them.

    `quantile` is JAX's name for the first argument of `ppf` and `isf`. The density for a negative `scale` is NaN,
    except with `signed_scale`, for the distributions in which JAX ignores the sign.
    """
    is_discrete = "logpmf" in formulas
    for plain in ("pdf", "pmf", "cdf", "sf"):
        if plain in formulas:
            formulas.setdefault(f"log{plain}", lambda *xs, f=formulas[plain]: lax.log(f(*xs)))
        elif f"log{plain}" in formulas:
            formulas[plain] = lambda *xs, f=formulas[f"log{plain}"]: lax.exp(f(*xs))
    defaults = {"loc": 0} if is_discrete else {"loc": 0, "scale": 1}
    functions = {}
    for kind, formula in formulas.items():
        first = quantile if kind in ("ppf", "isf") else "k" if is_discrete else "x"
        summary = f"The logarithm of `{kind[3:]}`" if kind.startswith("log") else _DOCS[kind]
        function = _placed(kind, formula, [first, *shapes.split()], defaults, signed_scale)
        functions[kind] = named(function, kind, f"{summary}. {doc}")
    return _as_module(name, doc, **functions)


def _placed(kind: str, formula: Formula, required: list[str], defaults: dict[str, int], signed_scale: bool) -> Formula:
    """`formula`, moved by `loc` and stretched by `scale`, as a function with these named arguments."""
    either, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    names = [*required, *defaults]
    signature = inspect.Signature([inspect.Parameter(x, either, default=defaults.get(x, empty)) for x in names])

    def function(*args: Any, **kwargs: Any) -> Array:
        given = {"loc": 0, "scale": 1, **signature.bind(*args, **kwargs).arguments}
        loc, scale, x, *shapes = promote_inexact(*[given[name] for name in ("loc", "scale", *required)])
        if kind in ("ppf", "isf"):
            return jnp.where((x >= 0) & (x <= 1), formula(x, *shapes), math.nan) * scale + loc
        result = formula((x - loc) / scale, *shapes)
        if kind not in ("pdf", "logpdf"):
            return result
        width = abs(scale) if signed_scale else scale
        return result - lax.log(width) if kind == "logpdf" else result / jnp.where(width < 0, math.nan, width)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def unless(is_impossible: Array, log_probability: Any) -> Array:
    """`log_probability`, unless the value is outside the distribution's support."""
    return jnp.where(is_impossible, -math.inf, log_probability)
