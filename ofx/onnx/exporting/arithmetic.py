"""Rules for elementwise primitives."""

import math

import numpy as np

from ofx import Array, lax
from ofx import numpy as jnp
from ofx.onnx.exporting.writer import as_dtype, node, rule, signed, wide
from ofx.onnx.tensors import code_of
from ofx.onnx.values import is_float, widened

# ONNX has these under the same name, with a capital.
_ALIKE = (
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "floor",
    "log", "mul", "pow", "sin", "sinh", "sqrt", "sub", "tan", "tanh",
)  # fmt: skip
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name in _ALIKE:
    rule(_name)(lambda *xs, name=_name: node(name.capitalize(), *map(wide, xs)))
for _name, _operator in _COMPARISONS.items():
    rule(_name)(lambda *xs, operator=_operator: node(operator, *map(wide, xs), dtype=bool))
for _name in ("And", "Or", "Xor", "Not"):
    rule(_name.lower())(lambda *xs, name=_name: node(name if xs[0].dtype == bool else f"Bitwise{name}", *xs))

rule("ne")(lambda x, y: ~(x == y))
rule("rint")(lambda x: node("Round", wide(x)))
rule("neg")(lambda x: node("Neg", signed(x)))
rule("rsqrt")(lambda x: node("Reciprocal", lax.sqrt(wide(x))))
rule("exp2")(lambda x: lax.pow(jnp.asarray(2, x.dtype), x))
rule("trunc")(lambda x: jnp.where(x < 0, lax.ceil(x), lax.floor(x)))
rule("cbrt")(lambda x: lax.sign(x) * lax.pow(lax.abs(widened(x)), 1 / 3))
rule("select")(lambda condition, x, y: node("Where", condition, signed(x), signed(y)))
# Some releases of ONNX Runtime misorder int64 in Max, Min and Sign, though not in comparisons.
rule("max")(lambda x, y: node("Max", wide(x), wide(y)) if is_float(x) else jnp.where(x < y, y, x))
rule("min")(lambda x, y: node("Min", wide(x), wide(y)) if is_float(x) else jnp.where(y < x, y, x))
rule("sign")(lambda x: jnp.where(x != x, x, node("Sign", x)) if is_float(x) else (x > 0).astype(x.dtype) - (x < 0))
rule("bitcast")(lambda x, *, dtype: node("BitCast", x, dtype=dtype, to=code_of(dtype)) if _has_floats(x, dtype) else x)
# ONNX Runtime's Sigmoid is an approximation that loses the lower tail.
rule("logistic")(lambda x: 1 / (1 + lax.exp(-widened(x))))
rule("tanh_tangent")(lambda tangent, y: tangent * ((1 - y) * (1 + y)))
rule("logistic_tangent")(lambda tangent, y: tangent * (y * (1 - y)))
rule("softplus")(lambda x: lax.max(x, 0.0) + lax.log1p(lax.exp(-lax.abs(widened(x)))))
rule("logaddexp")(lambda x, y: lax.max(x, y) + lax.log1p(lax.exp(jnp.where(x == y, 0, -lax.abs(widened(x) - y)))))


def _has_floats(x: Array, dtype: np.dtype) -> bool:
    return is_float(x) or jnp.issubdtype(dtype, jnp.floating)


@rule("convert_element_type")
def convert(x: Array, *, dtype: np.dtype, weak_type: bool) -> Array:
    if not (is_float(x) and dtype.kind in "iu"):
        return x
    x, limits = widened(x), np.iinfo(dtype)
    is_high = x >= float(limits.max)
    inside = lax.max(jnp.where(is_high | (x != x), 0, x), float(limits.min))
    return jnp.where(is_high, jnp.asarray(limits.max, dtype), as_dtype(inside, dtype))


@rule("div")
def divide(x: Array, y: Array) -> Array:
    if is_float(x):
        return node("Div", wide(x), wide(y))
    # Dividing by zero, or the lowest integer by -1, would stop the runtime.
    is_flip = y == -1 if x.dtype.kind == "i" else False
    quotient = as_dtype(node("Div", wide(x), wide(jnp.where((y == 0) | is_flip, 1, y))), x.dtype)
    return jnp.where(y == 0, ~jnp.zeros((), x.dtype), jnp.where(is_flip, -x, quotient))


@rule("rem")
def remainder(x: Array, y: Array) -> Array:
    return node("Mod", wide(x), wide(y), fmod=1) if is_float(x) else x - lax.div(x, y) * y


@rule("integer_pow")
def integer_power(x: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / lax.integer_pow(widened(x), -y)
    if y == 0:
        return jnp.ones_like(x)
    x = widened(x)
    if y == 1:
        return x
    even = lax.integer_pow(x * x, y // 2)
    return even * x if y % 2 else even


@rule("log1p")
def log1p(x: Array) -> Array:
    # Kahan's way: the logarithm of the rounded sum, scaled by how much was really added.
    x = widened(x)
    total = 1 + x
    return jnp.where((total == 1) | (total == math.inf), x, lax.log(total) * (x / (total - 1)))


@rule("expm1")
def expm1(x: Array) -> Array:
    x = widened(x)
    power = lax.exp(x)
    return jnp.where(power == 1, x, jnp.where(lax.abs(x) < 1, (power - 1) * (x / lax.log(power)), power - 1))


@rule("erfc")
def erfc(x: Array) -> Array:
    # Where 1 - erf cancels, a few terms of the continued fraction give three digits or more.
    x = fraction = widened(x)
    for term in (2, 1.5, 1, 0.5):
        fraction = x + term / fraction
    return jnp.where(x > 2.5, lax.exp(-x * x) / (math.sqrt(math.pi) * fraction), 1 - lax.erf(x))


@rule("atan2")
def atan2(y: Array, x: Array) -> Array:
    def unit(z: Array) -> Array:
        return jnp.where((z < 0) | (1 / z < 0), -1.0, 1.0).astype(z.dtype)

    y, x = widened(y), widened(x)
    slope = jnp.where(lax.abs(y) == lax.abs(x), y != 0, lax.abs(y / x))
    return unit(y) * jnp.where(unit(x) < 0, math.pi - lax.atan(slope), lax.atan(slope))


def _shift(x: Array, count: Array, direction: str) -> Array:
    unsigned, bits = np.dtype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    count = as_dtype(count, unsigned)
    operands = [as_dtype(as_dtype(each, unsigned), np.uint64) for each in (x, count & (bits - 1))]
    return jnp.where(count < bits, as_dtype(node("BitShift", *operands, direction=direction), x.dtype), 0)


rule("shift_left")(lambda x, count: _shift(x, count, "LEFT"))
rule("shift_right_logical")(lambda x, count: _shift(x, count, "RIGHT"))


@rule("shift_right_arithmetic")
def shift_with_sign(x: Array, count: Array) -> Array:
    is_negative = as_dtype(x, np.dtype(f"i{x.dtype.itemsize}")) < 0
    return jnp.where(is_negative, ~_shift(~x, count, "RIGHT"), _shift(x, count, "RIGHT"))
