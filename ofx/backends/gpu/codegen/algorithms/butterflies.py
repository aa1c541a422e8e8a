"""Short Fourier transforms as straight-line C++."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ofx.backends.gpu.codegen import syntax
from ofx.core.ir import scalar
from ofx.core.ir.dtypes import DType
from ofx.kernel.sizes import prime_factors

# A number as a sign and a variable. A sign of 0 makes it zero.
_Real = tuple[int, str]
_Complex = tuple[_Real, _Real]
_ZERO = 0, ""


def roots_of_unity(powers: Any, n: int) -> np.ndarray:
    """`exp(-2 pi i powers / n)`. Quarter turns are taken out first, so that they and all symmetries are exact."""
    quarters = (8 * np.asarray(powers) + n) // (2 * n)
    angles = (4 * np.asarray(powers) - quarters * n) * np.arccos(np.longdouble(0)) / n
    return (np.cos(angles) - 1j * np.sin(angles)).astype(complex) * np.array([1, -1j, -1, 1j])[quarters % 4]


@cache
def butterfly(radix: int, dtype: DType, is_inverse: bool, real: str) -> str:
    """Statements that transform the array `x` in place.

    If the "operand" is `real`, only the first half of the result is written. If the "result" is, only that is read.
    """
    sums, type = _Sums(dtype), syntax.type_name(dtype)
    x: list[_Complex] = [((1, f"re{t}"), (1, f"im{t}")) for t in range(radix)]
    if real == "operand":
        x = [(re, _ZERO) for re, _ in x]
    elif real == "result":
        x = [
            (x[t][0], _ZERO) if 2 * t % radix == 0 else x[t] if 2 * t < radix else (x[-t][0], (-1, f"im{radix - t}"))
            for t in range(radix)
        ]
    reads = [f"const {type} re{t} = x[{t}].at[0], im{t} = x[{t}].at[1];" for t in range(radix)]
    y = sums.transform(x, -1 if is_inverse else 1)[: radix // 2 + 1 if real == "operand" else radix]
    y = [(re, _ZERO if real == "result" else im) for re, im in y]
    writes = [f"x[{t}] = {{{{{', '.join(map(_spelled, parts))}}}}};" for t, parts in enumerate(y)]
    return "\n".join([*reads, *sums.statements(name for parts in y for _, name in parts), *writes])


def _spelled(x: _Real) -> str:
    return "0" if not x[0] else x[1] if x[0] > 0 else f"-{x[1]}"


class _Sums:
    """Names each distinct weighted sum once, whatever its sign, which halves the work on real numbers."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._names: dict[tuple[tuple[str, float], ...], str] = {}

    def transform(self, x: Sequence[_Complex], sign: int) -> list[_Complex]:
        n, primes = len(x), prime_factors(len(x))
        if len(primes) < 2:
            return self._of_prime(x, sign) if primes else list(x)
        # Factors without a common divisor need no twiddles between them (Good and Thomas).
        is_coprime = primes[0] != primes[-1]
        a = primes[0] ** primes.count(primes[0]) if is_coprime else 4 if n % 8 == 0 else primes[0]
        b, step = n // a, a if is_coprime else 1
        inner = [self.transform([x[(b * i + step * j) % n] for i in range(a)], sign) for j in range(b)]
        if not is_coprime:
            roots = roots_of_unity(sign * np.outer(range(b), range(a)), n)
            inner = [[self._mix([(root, z)]) for root, z in zip(*row)] for row in zip(roots, inner)]
        outer = [self.transform(column, sign) for column in zip(*inner)]
        return [outer[k % a][k % b if is_coprime else k // a] for k in range(n)]

    def _of_prime(self, x: Sequence[_Complex], sign: int) -> list[_Complex]:
        n = len(x)
        if n == 2:
            return [self._mix([(1, x[0]), (weight, x[1])]) for weight in (1, -1)]
        half = range(1, n // 2 + 1)
        even, odd = ([self._mix([(1, x[t]), (weight, x[-t])]) for t in half] for weight in (1, -1))
        y = [self._mix([(1, z) for z in (x[0], *even)])] * n
        for k in half:
            roots = roots_of_unity(sign * k * np.array(half), n)
            cosines, sines = self._mix([(1, x[0]), *zip(roots.real, even)]), self._mix(zip(roots.imag, odd))
            y[k], y[-k] = (self._mix([(1, cosines), (weight, sines)]) for weight in (1j, -1j))
        return y

    def _mix(self, terms: Iterable[tuple[complex, _Complex]]) -> _Complex:
        terms = list(terms)
        re = self._sum([term for w, (a, b) in terms for term in ((w.real, a), (-w.imag, b))])
        return re, self._sum([term for w, (a, b) in terms for term in ((w.real, b), (w.imag, a))])

    def _sum(self, terms: Iterable[tuple[float, _Real]]) -> _Real:
        weights: dict[str, float] = {}
        for weight, (sign, name) in terms:
            weights[name] = weights.get(name, 0) + float(weight) * sign
        kept = sorted((term for term in weights.items() if term[1]), key=lambda term: (abs(term[1]) != 1, term[0]))
        if not kept:
            return _ZERO
        sign = int(math.copysign(1, kept[0][1]))
        key = tuple((name, weight * sign) for name, weight in kept)
        is_plain = len(key) == 1 and key[0][1] == 1
        return sign, key[0][0] if is_plain else self._names.setdefault(key, f"s{len(self._names)}")

    def statements(self, wanted: Iterable[str]) -> list[str]:
        """Those that the variables `wanted` need."""
        needed, lines = set(wanted), []
        for terms, defined in reversed(self._names.items()):
            if defined in needed:
                needed.update(name for name, _ in terms)
                lines.append(f"const {syntax.type_name(self.dtype)} {defined} = {self._expression(terms)};")
        return lines[::-1]

    def _expression(self, terms: Sequence[tuple[str, float]]) -> str:
        text = ""
        for name, weight in terms:
            if abs(weight) == 1:
                text = f"{text} {'+' if weight > 0 else '-'} {name}" if text else name
            else:
                number = syntax.literal(scalar.const(weight, self.dtype))
                text = f"fma({number}, {name}, {text})" if text else f"{number} * {name}"
        return text
