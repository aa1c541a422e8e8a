"""The steps of a Fourier transform, on lines that lie side by side in the lanes of scratch memory.

Element `k` is a vector of real parts and one of imaginary parts. Swapping those two makes a transform its inverse.
"""

import cmath
import math
from typing import NamedTuple

from ofx.backends.cpu.codegen.builder import Function, Value
from ofx.backends.cpu.codegen.gemm import multiply_add
from ofx.backends.cpu.codegen.helpers import whole_lanes
from ofx.compiler.algorithms.host_fourier import LARGEST_PRIME

# The radices whose butterflies are written out.
WRITTEN_OUT = 8, 4, 2, 3, 5


class _Complex(NamedTuple):
    re: Value
    im: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.re + other.re, self.im + other.im)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.re - other.re, self.im - other.im)

    def times(self, other: "_Complex") -> "_Complex":
        re = multiply_add(self.re, other.re, -(self.im * other.im))
        return _Complex(re, multiply_add(self.re, other.im, self.im * other.re))

    def scaled(self, factor: Value) -> "_Complex":
        return _Complex(self.re * factor, self.im * factor)

    def plus_scaled(self, other: "_Complex", factor: Value) -> "_Complex":
        return _Complex(multiply_add(other.re, factor, self.re), multiply_add(other.im, factor, self.im))

    def turned_both_ways(self, other: "_Complex") -> tuple["_Complex", "_Complex"]:
        """`self + i * other` and `self - i * other`."""
        return _Complex(self.re - other.im, self.im + other.re), _Complex(self.re + other.im, self.im - other.re)


class _Lines(NamedTuple):
    """Scratch memory, by the addresses of the two parts of its first element."""

    re: Value
    im: Value
    element: str

    def _parts(self, place: Value) -> list[Value]:
        return [part.advanced(place * (2 * whole_lanes(self.element)), self.element) for part in (self.re, self.im)]

    def load(self, place: Value) -> _Complex:
        lanes = whole_lanes(self.element)
        return _Complex(*[place.code.load(part, self.element, lanes, hoist=False) for part in self._parts(place)])

    def store(self, place: Value, value: _Complex) -> None:
        for part, vector in zip(self._parts(place), value):
            place.code.store(part, vector)


def _side_by_side(start: Value, element: str) -> _Lines:
    return _Lines(start, start.advanced(whole_lanes(element), element), element)


def _entry(table: Value, place: Value, element: str) -> _Complex:
    return _Complex(*[table.code.load(table.advanced(place * 2 + part, element), element) for part in (0, 1)])


class Stage(NamedTuple):
    """Splits each of `blocks` transforms, in place, into `radix` of `span` elements (decimation in frequency).

    `roots` are those of unity, for the whole length. Without a `radix` of its own, the stage takes any odd one.
    """

    element: str
    radix: int | None
    has_twiddles: bool

    @property
    def name(self) -> str:
        return f"stage.{self.element}.{self.radix}" + ".twiddled" * self.has_twiddles

    def function(self) -> Function:
        code, element = Function(re="ptr", im="ptr", roots="ptr", blocks="i64", span="i64", radix="i64"), self.element
        re, im, roots, blocks, span, radix = code.parameters
        lines = _Lines(re, im, element)
        with code.loop(0, blocks) as outer, code.loop(0, span) as inner:
            first = outer.counter * span * (self.radix or radix) + inner.counter

            def store(number: Value | int, value: _Complex) -> None:
                if self.has_twiddles and number != 0:
                    value = value.times(_entry(roots, inner.counter * blocks * number, element))
                lines.store(first + span * number, value)

            if self.radix:
                for number, value in enumerate(_butterfly([lines.load(first + span * j) for j in range(self.radix)])):
                    store(number, value)
                return code
            pairs = _side_by_side(code.stack(LARGEST_PRIME * 2 * 64), element)
            half, start = radix // 2 + 1, lines.load(first)
            with code.loop(1, half, start) as folding:
                low, high = (lines.load(first + span * j) for j in (folding.counter, radix - folding.counter))
                pairs.store(folding.counter, low.plus(high))
                pairs.store(radix - folding.counter, low.minus(high))
                folding.updated = list(_Complex(*folding.carries).plus(low.plus(high)))
            store(0, _Complex(*folding.updated))
            zero = code.constant(0, element, whole_lanes(element))
            with code.loop(1, half) as results:
                with code.loop(1, half, [*start, zero, zero, results.counter]) as terms:
                    even, odd, turn = _Complex(*terms.carries[:2]), _Complex(*terms.carries[2:4]), terms.carries[4]
                    root, onward = _entry(roots, turn * (blocks * span), element), turn + results.counter
                    terms.updated = [
                        *even.plus_scaled(pairs.load(terms.counter), root.re),
                        *odd.plus_scaled(pairs.load(radix - terms.counter), root.im),
                        code.select(onward < radix, onward, onward - radix),
                    ]
                both = _Complex(*terms.updated[:2]).turned_both_ways(_Complex(*terms.updated[2:4]))
                store(results.counter, both[0])
                store(radix - results.counter, both[1])
        return code


def _butterfly(x: list[_Complex]) -> list[_Complex]:
    """The transform of a few elements, whose number is odd or a power of two."""
    n, code, element = len(x), x[0].re.code, x[0].re.element

    def root(turn: int) -> _Complex:
        value = cmath.exp(-2j * math.pi * turn / n)
        return _Complex(code.constant(value.real, element), code.constant(value.imag, element))

    y = list(x)
    if n % 2 == 0:
        for k, (even, odd) in enumerate(zip(_butterfly(x[::2]), _butterfly(x[1::2]))):
            if 4 * k == n:
                y[k + n // 2], y[k] = even.turned_both_ways(odd)
            else:
                odd = odd.times(root(k)) if k else odd
                y[k], y[k + n // 2] = even.plus(odd), even.minus(odd)
        return y
    for k in range(1, n // 2 + 1):
        y[0] = y[0].plus(x[k].plus(x[-k]))
        even, odd = x[0], x[1].minus(x[-1]).scaled(root(k).im)
        for j in range(1, n // 2 + 1):
            even = even.plus_scaled(x[j].plus(x[-j]), root(j * k).re)
            odd = odd.plus_scaled(x[j].minus(x[-j]), root(j * k).im) if j > 1 else odd
        y[k], y[-k] = even.turned_both_ways(odd)
    return y


class Untangling(NamedTuple):
    """Turns the transform of neighbouring real numbers, taken as complex ones, into that of the real line, or back.

    Result `k` is `a + b + factors[k] * (a - b)`, where `a` is at `places[k]` and `b` is the conjugate of what is at
    `places[half - k]`. Both are multiplied by `scale` first, or their sum might overflow where the result does not.
    """

    element: str

    @property
    def name(self) -> str:
        return f"untangle.{self.element}"

    def function(self) -> Function:
        pointers, element = dict.fromkeys(("result", "source", "places", "factors"), "ptr"), self.element
        code = Function(**pointers, half="i64", count="i64", scale=element)
        result, source, places, factors, half, count, scale = code.parameters
        with code.loop(0, count) as each:
            at = [code.load(places.advanced(k, "i64"), "i64") for k in (each.counter, half - each.counter)]
            a, b = (_side_by_side(source, element).load(place).scaled(scale) for place in at)
            total, difference = _Complex(a.re + b.re, a.im - b.im), _Complex(a.re - b.re, a.im + b.im)
            value = difference.times(_entry(factors, each.counter, element)).plus(total)
            _side_by_side(result, element).store(each.counter, value)
        return code
