"""Elementary functions on vectors, inlined into kernels. docs/cpu.md states their accuracy.

Each reduces its argument to a short interval and evaluates a polynomial there. Its terms are a minimax fit
or a Taylor series. Whatever is not here calls the C library for each lane.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ofx.backends.cpu.codegen import llvm
from ofx.backends.cpu.codegen.builder import BITS, Value


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    # ln 2 as a sum whose first part has so few bits that its product with an exponent is exact.
    ln2: tuple[float, float]
    # (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2.
    exp_terms: tuple[float, ...]
    log_term_count: int
    # (sin(r) / r - 1) / r**2 in r**2, for |r| a little past pi / 2.
    sin_terms: tuple[float, ...]
    # Pi as a sum, which is exact enough for angles up to `largest_angle`.
    pi: tuple[float, float, float]
    largest_angle: float

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def smallest_exponent(self) -> int:
        """Two to this power rounds to zero."""
        return -self.bias - self.fraction_bits


_LN2 = math.log(2)
_FORMATS = {
    "float": _Format(
        fraction_bits=23,
        bias=127,
        ln2=(0.693359375, _LN2 - 0.693359375),
        exp_terms=(0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646),
        log_term_count=4,
        sin_terms=(-0.16666658, 0.00833303, -0.00019806842, 2.5994661e-06),
        pi=(3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
        largest_angle=2.0**15,
    ),
    "double": _Format(
        fraction_bits=52,
        bias=1023,
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        exp_terms=tuple(1 / math.factorial(n) for n in range(2, 14)),
        log_term_count=10,
        sin_terms=tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)),
        pi=(math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33),
        largest_angle=2.0**30,
    ),
}
# (atan(t) / t - 1) / t**2 in t**2, for |t| <= 1.
_ATAN_TERMS = (
    -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934,
    0.043209426, -0.01636652, 0.0029203598,
)  # fmt: skip
# erfc(x) exp(x**2) / t in t - 1/2, where t = 2 / (2 + x) and 0 <= x <= 10.2.
_ERFC_TERMS = (
    0.51079136, 0.68716085, 0.55894274, 0.1457471, -0.17201556,
    -0.10301438, 0.09731361, 0.04678872, -0.06755827, 0.011330423,
)  # fmt: skip
# tanh(x) = (x + x**3 P) / Q, both in x**2. As rounded it never passes 1, and is exactly 1 at the limit.
_TANH_P = (0.13396838, 0.003514321, 2.0916113e-05, 1.377943e-08)
_TANH_Q = (1, 0.4673016, 0.025948364, 0.0003316208, 7.9504514e-07)
_TANH_LIMIT = 8.189612
# erf(x) / x - 1 in x**2 for |x| <= 1, and log(erfc(x)) in x - 1 for 1 <= x <= 4.
_ERF_TERMS = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
_LOG_ERFC_TERMS = (-1.8496056, -2.6389627, -0.8431724, -0.041262165, 0.00945244, -0.0014806791, 8.99248e-05)
_STIRLING_TERMS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.code.intrinsic("fma", a, b, c)


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    total = _fma(x, terms[-1], terms[-2])
    for term in reversed(terms[:-2]):
        total = _fma(total, x, term)
    return total


def _at_most(x: Value, limit: float) -> Value:
    """NaN stays NaN."""
    return x.code.select(x > limit, limit, x)


def _clamped(x: Value, low: float, high: float) -> Value:
    return _at_most(x.code.select(x < low, low, x), high)


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return x.code.intrinsic("copysign", magnitude, x)


def _power_of_two(exponent: Value, element: str) -> Value:
    """From a biased exponent, whose high bits do not matter."""
    return (exponent << _FORMATS[element].fraction_bits).cast("bitcast", element)


def _expm1_near_zero(r: Value) -> Value:
    return _fma(_polynomial(r, _FORMATS[r.element].exp_terms), r * r, r)


def _split_by_ln2(x: Value, bias: int) -> tuple[Value, Value]:
    """`n + bias`, in the low bits of an integer, and `r`, for which x = n ln 2 + r."""
    form = _FORMATS[x.element]
    shifted = _fma(x, 1 / _LN2, form.rounder + bias)
    n = shifted - (form.rounder + bias)
    return shifted.as_bits(), _fma(n, -form.ln2[1], _fma(n, -form.ln2[0], x))


def _split_whole(x: Value, bias: int) -> tuple[Value, Value]:
    """The same for x ln 2."""
    rounder = _FORMATS[x.element].rounder + bias
    shifted = x + rounder
    return shifted.as_bits(), (x - (shifted - rounder)) * _LN2


def _exponential(x: Value, doubling: float, split: Callable[[Value, int], tuple[Value, Value]]) -> Value:
    """Two to the power `x / doubling`."""
    form, code = _FORMATS[x.element], x.code
    # Underflow is slow on some processors, and common under a mask, so such lanes compute with zero.
    vanishes = x < form.smallest_exponent * doubling
    n, r = split(code.select(vanishes, 0.0, _at_most(x, (form.bias + 2) * doubling)), 2 * form.bias)
    # Scaling in two steps reaches both infinity and the denormals.
    half = n >> 1
    first = _power_of_two(half, x.element)
    return code.select(vanishes, 0.0, _fma(_expm1_near_zero(r), first, first) * _power_of_two(n - half, x.element))


def exp(x: Value) -> Value:
    return _exponential(x, _LN2, _split_by_ln2)


def exp2(x: Value) -> Value:
    return _exponential(x, 1, _split_whole)


def expm1(x: Value) -> Value:
    form = _FORMATS[x.element]
    n, r = _split_by_ln2(_clamped(x, -(form.fraction_bits + 4) * _LN2, (form.bias + 1.25) * _LN2), form.bias - 1)
    half_scale = _power_of_two(n, x.element)
    half = _fma(_expm1_near_zero(r), half_scale, half_scale - 0.5)
    return x.code.select(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, half + half)


def tanh(x: Value) -> Value:
    if x.element == "double":
        grown = expm1(_at_most(abs(x), 20) * 2)
        return _with_sign_of(grown / (grown + 2), x)
    x = _clamped(x, -_TANH_LIMIT, _TANH_LIMIT)
    square = x * x
    return _fma(_polynomial(square, _TANH_P), square * x, x) / _polynomial(square, _TANH_Q)


def _logarithm(x: Value, correction: Value | None = None) -> Value:
    form, code = _FORMATS[x.element], x.code
    denormal = x < 2.0 ** (1 - form.bias)
    bits = code.select(denormal, x * 2.0**form.fraction_bits, x).as_bits()
    # x = 2**n (1 + f), with 1 + f between the square roots of a half and of two.
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.fraction_bits)
    exponent = (bits - root_half) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).cast("bitcast", x.element) - 1
    n = code.select(denormal, exponent - form.fraction_bits, exponent).resized("i32").cast("sitofp", x.element)
    # log(1 + f) = 2 atanh(s) = f - s (f - rest), which keeps the leading term exact.
    s = f / (f + 2)
    square = s * s
    series = _polynomial(square, [-2 / (2 * k + 3) for k in range(form.log_term_count)])
    small = n * form.ln2[1] if correction is None else _fma(n, form.ln2[1], correction)
    value = _fma(n, form.ln2[0], f + _fma(-s, _fma(series, square, f), small))
    special = code.select(x < 0, math.nan, code.select(x.equals(0), -math.inf, x))
    return code.select((x > 0) & (x < math.inf), value, special)


def log(x: Value) -> Value:
    return _logarithm(x)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return x.code.select(x.equals(0), x, _logarithm(rounded, (x - (rounded - 1)) / rounded))


def _sine(name: str, x: Value, n: Value, shifted: Value) -> Value:
    """The sine of x - n pi, negated if the integer in the low bits of `shifted` is odd."""
    form, r = _FORMATS[x.element], x
    for part in form.pi:
        r = _fma(n, -part, r)
    r = (r.as_bits() ^ (shifted.as_bits() << BITS[x.element] - 1)).cast("bitcast", x.element)
    square = r * r
    near = _fma(_polynomial(square, form.sin_terms), r * square, r)
    far = abs(x) > form.largest_angle
    # Only the far lanes take the library's answer, so that a value never depends on its neighbours.
    return x.code.select(far, x.code.rarely(x.code.any(far), _library_call(name, x), x), near)


def sin(x: Value) -> Value:
    rounder = _FORMATS[x.element].rounder
    shifted = _fma(x, 1 / math.pi, rounder)
    return x.code.select(x.equals(0), x, _sine("sin", x, shifted - rounder, shifted))


def cos(x: Value) -> Value:
    rounder = _FORMATS[x.element].rounder
    shifted = _fma(x, 1 / math.pi, 0.5) + rounder
    return _sine("cos", x, shifted - rounder - 0.5, shifted)


def atan2(y: Value, x: Value) -> Value:
    code = y.code
    y, x = code.alike(y, x)
    rise, run = abs(y), abs(x)
    steep = rise > run
    t = code.select(steep, run, rise) / code.select(steep, rise, run)
    # Two zeros, or two infinities, have an angle too.
    t = code.select(rise.equals(run), code.select(rise.equals(0), rise, 1.0), t)
    angle = _fma(_polynomial(t * t, _ATAN_TERMS), t * t * t, t)
    angle = code.select(steep, math.pi / 2 - angle, angle)
    return _with_sign_of(code.select(x.as_bits() < 0, math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, x.code.constant(1, x.element))


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def _other_leg(x: Value) -> Value:
    """Of a right triangle whose hypotenuse is 1."""
    return x.code.intrinsic("sqrt", _fma(-x, x, 1))


def asin(x: Value) -> Value:
    return atan2(x, _other_leg(x))


def acos(x: Value) -> Value:
    return atan2(_other_leg(x), x)


def _hyperbolic(size: Value, near: Callable[[Value], Value]) -> Value:
    """`near` takes `expm1(size)`. Further out that would overflow too soon, so the result is a square."""
    far = size > 40
    grown = expm1(size.code.select(far, size * 0.5, size))
    return size.code.select(far, (grown + 1) * ((grown + 1) * 0.5), near(grown))


def sinh(x: Value) -> Value:
    return _with_sign_of(_hyperbolic(abs(x), lambda grown: (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: Value) -> Value:
    return _hyperbolic(abs(x), lambda grown: _fma(grown * 0.5, grown / (grown + 1), 1))


def _area(size: Value, near: Value) -> Value:
    """`log1p(near)`, or the logarithm of twice a `size` whose square might overflow."""
    far = size > 2.0**60
    value = log1p(size.code.select(far, size, near))
    return size.code.select(far, value + _LN2, value)


def asinh(x: Value) -> Value:
    size = abs(x)
    return _with_sign_of(_area(size, _fma(size, size / (x.code.intrinsic("sqrt", _fma(x, x, 1)) + 1), size)), x)


def acosh(x: Value) -> Value:
    return x.code.select(x < 1, math.nan, _area(x, (x - 1) + x.code.intrinsic("sqrt", _fma(x, x, -1))))


def atanh(x: Value) -> Value:
    return _with_sign_of(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def cbrt(x: Value) -> Value:
    guess = exp(log(abs(x)) * (1 / 3))
    root = _fma(abs(x) / (guess * guess) - guess, 1 / 3, guess)
    return x.code.select(x.equals(0) | abs(x).equals(math.inf), x, _with_sign_of(root, x))


def lgamma(x: Value) -> Value:
    """Stirling's series, eight steps further up if `x` is small. In float64, since it cancels near 1 and 2."""
    code, wide = x.code, x.cast("fpext", "double")
    # x (x + 1) ... (x + 7), by pairs from the outside in.
    small, outer = x < 8, wide * (wide + 7)
    steps, z = outer * (outer + 6) * ((outer + 10) * (outer + 12)), code.select(small, wide + 8, wide)
    inverse = 1 / z
    series = _fma(_polynomial(inverse * inverse, _STIRLING_TERMS), inverse, math.log(2 * math.pi) / 2 - z)
    value = (_fma(z - 0.5, log(z), series) - log(code.select(small, steps, 1.0))).cast("fptrunc", "float")
    far = (x <= 0) | x.equals(math.inf)
    near = code.select(x.equals(1) | x.equals(2), 0.0, value)
    return code.select(far, code.rarely(code.any(far), _library_call("lgamma", x), x), near)


def erfc(x: Value) -> Value:
    size = _at_most(abs(x), 10.2)
    t, square = 2 / (size + 2), size * size
    scaled = _polynomial(t - 0.5, _ERFC_TERMS) * t
    # What rounding took from the square would be an error a hundred times as large in its exponential.
    tail = _fma(scaled, _fma(-size, size, square), scaled) * exp(-square)
    return x.code.select(x < 0, 2 - tail, x.code.select(x.equals(0), 1.0, tail))


def erf(x: Value) -> Value:
    size = _at_most(abs(x), 4)
    near = _fma(_polynomial(size * size, _ERF_TERMS), size, size)
    n, r = _split_by_ln2(_polynomial(size - 1, _LOG_ERFC_TERMS), _FORMATS["float"].bias)
    scale = _power_of_two(n, "float")
    return _with_sign_of(x.code.select(size < 1, near, 1 - _fma(_expm1_near_zero(r), scale, scale)), x)


def power(x: Value, y: Value) -> Value:
    """In float64, since the error of the logarithm is multiplied by `y`."""
    code = x.code
    x, y = code.alike(x, y)
    size = exp(log(abs(x).cast("fpext", "double")) * y.cast("fpext", "double")).cast("fptrunc", "float")
    whole = code.intrinsic("trunc", y).equals(y)
    odd = whole & code.intrinsic("trunc", y * 0.5).differs(y * 0.5)
    value = code.select(odd, _with_sign_of(size, x), size)
    value = code.select((x < 0) & (x > -math.inf) & ~whole, math.nan, value)
    return code.select(y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf)), 1.0, value)


def fmod(x: Value, y: Value) -> Value:
    """Exact: a modest quotient is at most one too large, and the fused step then rounds nothing."""
    code = x.code
    x, y = code.alike(x, y)
    size, period = abs(x), abs(y)
    quotient = code.intrinsic("trunc", code.intrinsic("arithmetic.fence", size) / period)
    rest = _fma(-quotient, period, size)
    near = _with_sign_of(code.select(rest < 0, rest + period, rest), x)
    far = ~((quotient < 2.0 ** (_FORMATS[x.element].fraction_bits - 1)) & (period < math.inf))
    return code.select(far, code.rarely(code.any(far), _library_call("fmod", x, y), x), near)


_BOTH = exp, exp2, expm1, log, log1p, sin, cos, tan, sinh, cosh, tanh, asinh, acosh, atanh, cbrt, fmod
_INLINED: dict[str, dict[str, Callable[..., Value]]] = {
    "double": {f.__name__: f for f in _BOTH},
    "float": {f.__name__: f for f in (*_BOTH, asin, acos, atan, atan2, erf, erfc, lgamma)} | {"pow": power},
}


def is_inlined(name: str, element: str) -> bool:
    return name in _INLINED[element] and llvm.host().has_fma


def evaluate(name: str, *operands: Value) -> Value:
    """C's function `name`, lane by lane."""
    code, element = operands[0].code, operands[0].element
    if is_inlined(name, element):
        return _INLINED[element][name](*operands)
    alike = code.alike(*operands)
    return code.pure(element, alike[0].lanes, _library_call(name, *alike), *alike)


def _library_call(name: str, *operands: Value) -> str:
    first = operands[0]
    code, element, vector = first.code, first.element, first.type
    symbol = f"{name}f" if element == "float" else name
    if not hasattr(llvm.libc(), symbol):
        raise RuntimeError(f"This system's C library has no {symbol}.")
    if first.lanes == 1:
        return code.call(symbol, element, *operands)
    names, helper = "xy"[: len(operands)], f"{symbol}.{first.mangled}"
    code.needs[symbol] = f"declare {element} @{symbol}({', '.join(element for _ in names)})"
    extracts = "\n".join(f"  %{x}.one = extractelement {vector} %{x}, i32 %lane" for x in names)
    code.needs[helper] = f"""define internal {vector} @{helper}({", ".join(f"{vector} %{x}" for x in names)}) #0 {{
entry:
  br label %each
each:
  %lane = phi i32 [0, %entry], [%next, %each]
  %before = phi {vector} [%x, %entry], [%after, %each]
{extracts}
  %one = call {element} @{symbol}({", ".join(f"{element} %{x}.one" for x in names)})
  %after = insertelement {vector} %before, {element} %one, i32 %lane
  %next = add i32 %lane, 1
  %more = icmp ult i32 %next, {first.lanes}
  br i1 %more, label %each, label %done
done:
  ret {vector} %after
}}"""
    return code.call(helper, vector, *operands)
