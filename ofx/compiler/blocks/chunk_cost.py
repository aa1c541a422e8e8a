"""What a chain of products costs on a CPU, whole or in chunks.

Chunks keep its intermediates in the cache, but each reads again the arrays that are not cut.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.blocks.dimensions import Dimension, Dimensions, divisors
from ofx.compiler.passes.products import SHALLOW
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program, Value
from ofx.core.tracing.primitive import Role

# A thread's cycles for a byte of an array that is written to memory and read back, and of an operand that is packed.
_SPILLING, _PACKING = 0.2, 0.15
# The cycles that a launch waits for its threads, and for an element of a routine such as a sort.
_LAUNCH, _ROUTINE = 3000, 8
# Other work waits for its loads and for its own results, and takes this many times as long for each instruction.
_BESIDE_PRODUCTS = 3
# So many of a chain's largest intermediates are taken to be alive at once.
_ALIVE = 3
# A shorter last chunk is compiled apart, which is worth this much time to avoid.
_UNEVEN = 1.04


class Estimate(NamedTuple):
    cycles: float
    held_bytes: float

    def price(self, target: Target) -> float:
        return self.cycles * (1 + self.held_bytes / target.largest_intermediate)


def in_turn(estimates: Iterable[Estimate]) -> Estimate:
    cycles, held = zip(*estimates)
    return Estimate(sum(cycles), max(held))


class ChainCost:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target = program, target
        self.arithmetic = sum(_arithmetic(equation, target) for equation in program.equations)
        self.products = [x for x in program.equations if x.primitive.is_contraction]
        definitions: dict[Value, Equation] = {
            var: equation for equation in program.equations for var in equation.outputs
        }

        def holder(x: Value) -> Value:
            equation = definitions.get(x)
            is_view = equation and equation.primitive.role is Role.MOVEMENT and len(equation.inputs) == 1
            return holder(equation.inputs[0]) if equation and is_view else x

        steps = [
            x
            for x in program.equations
            if x.primitive.is_opaque or (x.primitive.is_contraction and _depth(x) > SHALLOW)
        ]
        self.stored = [
            x for x in {holder(x) for step in steps for x in (*step.inputs, *step.outputs)} if x in definitions
        ]
        self.launches = 2 * len(steps) + 1
        sizes = sorted(x.type.nbytes for x in self.stored)
        self.alive = sum(sizes[-_ALIVE:])

    def _missing(self, nbytes: float) -> float:
        """The share of so many bytes that do not stay in the cache. Other cores and arrays take some of it."""
        return nbytes**2 / (nbytes**2 + self.target.cache_bytes**2)

    def whole(self) -> Estimate:
        spilling = _SPILLING * self._missing(self.alive) * _nbytes(self.stored)
        held = _nbytes({*sorted(self.stored, key=lambda x: x.type.nbytes)[-_ALIVE:], *self.program.outputs})
        return Estimate((self.arithmetic + spilling) / self.target.threads + self.launches * _LAUNCH, held)

    def chunked(self, dimensions: Dimensions, dimension: Dimension) -> Iterator[tuple[float, int, Estimate]]:
        """Some lengths of a chunk, each between its price and its estimate."""
        target, program = self.target, self.program
        # A sum over the chunks is read and written, which is as slow as packing it.
        again = [x for product in self.products for x in (*product.inputs, *product.outputs)]
        again = [x for x in again if dimension not in dimensions.of(x)]
        ends = _nbytes(x for x in (*program.inputs, *program.outputs) if dimension in dimensions.of(x))
        cut = _nbytes(x for x in self.stored if dimension in dimensions.of(x))
        widest = max((product.outputs[0] for product in self.products), key=lambda x: x.type.nbytes)
        lanes, is_across = target.vector_bytes // 4, dimension in dimensions.of(widest)[-1:]
        uneven = {base << doublings for base in (lanes, 3 * lanes) for doublings in range(dimension.size.bit_length())}
        for length in sorted(x for x in {*divisors(dimension.size), *uneven} if 2 * x <= dimension.size):
            count, share = -(-dimension.size // length), length / dimension.size
            missing = self._missing(self.alive * share + _nbytes(set(again)) / 2)
            columns = widest.type.shape[-1] * share
            # Short rows leave lanes idle, and each takes a while to start.
            idle = (math.ceil(columns / lanes) * lanes + lanes / 2) / columns if is_across else 1
            moving = _SPILLING * (missing * cut + ends) + (count - 1) * _nbytes(again) * (
                _PACKING + _SPILLING * missing
            )
            cycles = (self.arithmetic * idle + moving) / target.threads + count * self.launches * _LAUNCH
            estimate = Estimate(cycles, self.alive * share + _nbytes(program.outputs))
            yield estimate.price(target) * (_UNEVEN if dimension.size % length else 1), length, estimate


def _nbytes(values: Iterable[Value]) -> int:
    return sum(x.type.nbytes for x in values)


def _depth(product: Equation) -> int:
    return math.prod(product.inputs[0].type.shape[axis] for axis in product.params["contracting"][0])


def _arithmetic(equation: Equation, target: Target) -> float:
    """One thread's cycles, at two vector instructions in each."""
    primitive, types = equation.primitive, [x.type for x in (*equation.inputs, *equation.outputs)]
    each = max(*[dtypes.accumulator(type.dtype).itemsize for type in types], 4) / target.vector_bytes / 2
    if primitive.is_contraction:
        return types[-1].size * _depth(equation) * each
    if primitive.role is Role.ELEMENTWISE:
        return types[-1].size * cost.elementwise_cost(equation) * each * _BESIDE_PRODUCTS
    if primitive.is_reduction:
        return types[0].size * 2 * each * _BESIDE_PRODUCTS
    return types[0].size * _ROUTINE if primitive.is_opaque else 0
