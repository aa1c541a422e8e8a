"""The stages of a Stockham FFT in one block. docs/algorithms.md describes the method.

Between stages, an axis of length n is `n / span` groups, each the spectrum of `span` samples. A stage joins `radix`
groups into one. Real samples have spectra that mirror themselves, of which only the first half is kept.
"""

import math
from typing import NamedTuple

from ofx.core.ir.types import Shape


class End(NamedTuple):
    """What a kernel does for each element before its first stage, or after its last.

    It makes so many accesses of arrays as large as the operand, the smallest of `unit` bytes.
    """

    loads: int
    stores: int
    nbytes: int
    unit: int
    operations: int


class Problem(NamedTuple):
    """Transforms of an array [outer, *lengths, inner]. There are two `sweeps` if it is also transformed back."""

    outer: int
    lengths: Shape
    inner: int
    itemsize: int
    is_real: bool
    is_turned: bool
    sweeps: int
    samples: End
    spectrum: End


class Stage(NamedTuple):
    """With a radix of 1 it only copies, so that neighbouring threads can touch neighbouring addresses."""

    axis: int
    radix: int
    span: int
    is_real: bool

    @property
    def has_real_samples(self) -> bool:
        return self.is_real and self.span == 1


class Schedule(NamedTuple):
    """A block takes `rows` by `width` lines through `stages`, which are listed from the samples to the spectrum."""

    stages: tuple[Stage, ...]
    rows: int
    width: int
    threads: int
    residents: int
    seconds: float


def tile_shape(problem: Problem, stages: tuple[Stage, ...], rows: int = 1, width: int = 1) -> Shape:
    """(rows, groups, frequencies, ..., width) once `stages` are done."""
    sizes = [rows]
    for axis, length in enumerate(problem.lengths):
        span = math.prod(stage.radix for stage in stages if stage.axis == axis)
        is_halved = problem.is_real and axis == len(problem.lengths) - 1
        sizes += [length // span, span // 2 + 1 if is_halved else span]
    return (*sizes, width)


def butterflies(stage: Stage, before: Shape) -> Shape:
    """The shape of a stage's butterflies, from that of the tile before it."""
    place = 1 + 2 * stage.axis
    return (*before[:place], before[place] // stage.radix, *before[place + 1 :])
