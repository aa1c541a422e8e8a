"""Integer index expressions with known bounds: the addresses that kernels read and write.

An `Index` is a constant plus a weighted sum of atoms. The arithmetic here keeps that form canonical,
which is how a chain of reshapes, transposes and slices collapses into one strided access.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from ofx.core.ir.interning import Node
from ofx.core.ir.types import Shape

# A network's layers ask for the same arithmetic over and over.
_remembered = lru_cache(maxsize=4096)


class Atom(Node):
    """An integer in `range(self.extent_bound())` that is not a sum."""

    def extent_bound(self) -> int:
        raise NotImplementedError

    def as_index(self) -> "Index":
        return Index(((self, 1),), 0) if self.extent_bound() > 1 else ZERO


class Axis(Atom):
    """A loop variable."""

    name: str
    extent: int

    def complete(self) -> None:
        super().complete()
        self.axes = frozenset([self])

    def extent_bound(self) -> int:
        return self.extent

    def __repr__(self) -> str:
        return self.name


class Digit(Atom):
    """`number // divisor % modulus`, or the quotient alone. `number` is never negative."""

    number: "Index"
    divisor: int
    modulus: int | None

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.number,)

    def extent_bound(self) -> int:
        return self.modulus or self.number.high // self.divisor + 1

    def __repr__(self) -> str:
        quotient = f"({self.number})//{self.divisor}" if self.divisor > 1 else f"({self.number})"
        return f"({quotient}%{self.modulus})" if self.modulus else f"({quotient})"


class Dynamic(Atom):
    """An integer scalar that was computed from data, and is already clamped to `range(extent)`."""

    value: Node
    extent: int

    def find_inputs(self) -> tuple[Node, ...]:
        return (self.value,)

    def extent_bound(self) -> int:
        return self.extent

    def __repr__(self) -> str:
        return f"[{self.value}]"


class Index(Node):
    """`offset + sum(weight * atom)`, which lies between `low` and `high` inclusive."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    def complete(self) -> None:
        super().complete()
        self.low = self.high = self.offset
        for atom, weight in self.terms:
            if weight < 0:
                self.low += weight * (atom.extent_bound() - 1)
            else:
                self.high += weight * (atom.extent_bound() - 1)

    def find_inputs(self) -> tuple[Node, ...]:
        return tuple([atom for atom, _ in self.terms])

    def stride(self, axis: Axis) -> int | None:
        """The change per step along `axis`, or None if that is not a constant."""
        found = 0
        for atom, weight in self.terms:
            if atom is axis:
                found = weight
            elif axis in atom.axes:
                return None
        return found

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other) if other else self
        return weighted_sum([(self, 1), (other, 1)])

    __radd__ = __add__

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __mul__(self, factor: int) -> "Index":
        return self if factor == 1 else weighted_sum([(self, factor)])

    __rmul__ = __mul__

    @_remembered
    def __floordiv__(self, divisor: int) -> "Index":
        if divisor == 1:
            return self
        whole, rest = self._divide(divisor)
        if rest.high < divisor:
            return whole
        if skewed := rest._divide_skewed(divisor):
            return whole + skewed[0]
        if factor := rest._clean_factor(divisor):
            return whole + rest._divide(factor)[0] // (divisor // factor)
        if digit := rest._lone_digit():
            if digit.modulus is None:
                return whole + _digit(digit.number, digit.divisor * divisor, None)
            if digit.modulus % divisor == 0:
                return whole + _digit(digit.number, digit.divisor * divisor, digit.modulus // divisor)
        return whole + _digit(rest, divisor, None)

    @_remembered
    def __mod__(self, modulus: int) -> "Index":
        rest = self._divide(modulus)[1]
        if rest.high < modulus:
            return rest
        if skewed := rest._divide_skewed(modulus):
            return skewed[1]
        if factor := rest._clean_factor(modulus):
            upper, lower = rest._divide(factor)
            return upper % (modulus // factor) * factor + lower
        if (digit := rest._lone_digit()) and (digit.modulus or 0) % modulus == 0:
            return _digit(digit.number, digit.divisor, modulus)
        return _digit(rest, 1, modulus)

    def _divide(self, divisor: int) -> tuple["Index", "Index"]:
        """`whole` and a non-negative `rest` for which `self == whole * divisor + rest`."""
        rest = Index(tuple([term for term in self.terms if term[1] % divisor]), self.offset)
        carried = rest.low // divisor
        whole = tuple([(atom, weight // divisor) for atom, weight in self.terms if weight % divisor == 0])
        return Index(whole, carried), rest - carried * divisor

    def _divide_skewed(self, divisor: int) -> tuple["Index", "Index"] | None:
        """The quotient and remainder, if they are sums, as where rows are read again with a length that is one off."""
        nearest = tuple(
            [(atom, count) for atom, weight in self.terms if (count := (2 * weight + divisor) // (2 * divisor))]
        )
        if not nearest:
            return None
        whole = weighted_sum([(Index(nearest, 0), 1)])
        carried, rest = (self - whole * divisor)._divide(divisor)
        return (whole + carried, rest) if rest.high < divisor else None

    def _clean_factor(self, divisor: int) -> int | None:
        """A factor of `divisor` below which the small terms never carry into the large ones."""
        for _, weight in self.terms:
            factor = math.gcd(weight, divisor)
            if 1 < factor < divisor and self._divide(factor)[1].high < factor:
                return factor
        return None

    def _lone_digit(self) -> Digit | None:
        match self.terms, self.offset:
            case ((Digit() as digit, 1),), 0:
                return digit
        return None

    def __repr__(self) -> str:
        parts = [repr(atom) if weight == 1 else f"{weight}*{atom}" for atom, weight in self.terms]
        return " + ".join(parts + [str(self.offset)] * bool(self.offset or not parts))


ZERO = Index((), 0)
Point = tuple[Index, ...]


def _digit(number: Index, divisor: int, modulus: int | None) -> Index:
    if modulus is not None and number.high // divisor < modulus:
        modulus = None
    return number if divisor == 1 and modulus is None else Digit(number, divisor, modulus).as_index()


def weighted_sum(parts: Sequence[tuple[Index, int]]) -> Index:
    return _weighted_sum(tuple(parts))


@_remembered
def _weighted_sum(parts: tuple[tuple[Index, int], ...]) -> Index:
    weights: dict[Atom, int] = {}
    offset = 0
    for part, factor in parts:
        offset += part.offset * factor
        for atom, weight in part.terms:
            weights[atom] = weights.get(atom, 0) + weight * factor
    terms = [term for term in weights.items() if term[1]]
    digits = [(atom, weight) for atom, weight in terms if isinstance(atom, Digit)]
    for lower, weight in digits:
        for upper, upper_weight in digits:
            # Neighbouring digits of one number join: x // 4 * 4 + x % 4 is x.
            base = lower.modulus
            if (
                base
                and upper.number is lower.number
                and (upper.divisor, upper_weight) == (lower.divisor * base, weight * base)
            ):
                joined = _digit(lower.number, lower.divisor, upper.modulus and upper.modulus * base)
                others = Index(tuple([term for term in terms if term[0] not in (lower, upper)]), offset)
                return weighted_sum([(others, 1), (joined, weight)])
    terms.sort(key=lambda term: (-abs(term[1]), term[0].serial))
    return Index(tuple(terms), offset)


def flatten(at: Sequence[Index], shape: Shape) -> Index:
    """The row-major position of the element `at`."""
    return _flatten(tuple(at), tuple(shape))


@_remembered
def _flatten(at: Point, shape: Shape) -> Index:
    parts, stride = [], 1
    for index, size in zip(reversed(at), reversed(shape), strict=True):
        parts.append((index, stride))
        stride *= size
    return weighted_sum(parts)


@_remembered
def unflatten(position: Index, shape: Shape) -> Point:
    """The element at a row-major position."""
    at, stride = [], math.prod(shape)
    leading = True
    for size in shape:
        stride //= size
        if size == 1:
            at.append(ZERO)
        else:
            at.append(position // stride if leading else position // stride % size)
            leading = False
    return tuple(at)
