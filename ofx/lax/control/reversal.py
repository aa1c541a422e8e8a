"""Visiting the states of a loop of unknown length from last to first, with a fixed number of them stored.

This is binomial checkpointing (Griewank, 1992). With s slots, n steps are each repeated about r times, where r is the
least number for which C(s + r, s) reaches n: with 64 slots, twice for 2,000 steps and five times for ten million.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ofx.core.ir import dtypes
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.basics import convert, reduce_sum, select, zeros
from ofx.lax.primitives import elementwise as lax
from ofx.lax.primitives.cumulative import cumprod
from ofx.lax.primitives.indexing import dynamic_index_in_dim, dynamic_update_index_in_dim
from ofx.lax.primitives.movement import iota

State = Sequence[Array]
# `loop(condition, step, carry)`, as `while_loop` on pytrees.
Loop = Callable[[Callable[[Any], Array], Callable[[Any], Any], Any], Any]

# As many slots as fit in these bytes, within these limits.
_STORED_BYTES = 2**28
_FEWEST_SLOTS, _MOST_SLOTS = 8, 64
_MOST_REPEATS = 64


class _Stack(NamedTuple):
    """Stored `states`, of which the one in slot `top` is the latest, and the step that each comes before."""

    states: list[Array]
    steps: Array
    top: Array

    @property
    def step(self) -> Array:
        return dynamic_index_in_dim(self.steps, self.top, keepdims=False)

    @property
    def state(self) -> State:
        return [dynamic_index_in_dim(stack, self.top, keepdims=False) for stack in self.states]

    def stored(self, slot: Array, state: State, step: Array) -> "_Stack":
        states = [dynamic_update_index_in_dim(stack, x, slot, 0) for stack, x in zip(self.states, state)]
        return _Stack(states, dynamic_update_index_in_dim(self.steps, step, slot, 0), slot)


def _stride(distance: Array, free: Array) -> Array:
    """How far to go before storing the next state, with `free` slots left and the goal `distance` steps ahead."""
    length, slots = convert(lax.add(distance, 1), dtypes.float32), convert(free, dtypes.float32)
    counts = lax.add(iota(dtypes.float32, _MOST_REPEATS), 1.0)
    reach = cumprod(lax.div(lax.add(counts, slots), counts))
    repeats = lax.add(reduce_sum(convert(lax.lt(reach, length), dtypes.float32), (0,)), 1.0)
    return lax.clamp(1, convert(lax.mul(length, lax.div(repeats, lax.add(slots, repeats))), dtypes.int32), distance)


def fold_backwards(
    loop: Loop,
    goes_on: Callable[[State], Array],
    advance: Callable[[State], State],
    start: State,
    visit: Callable[[State, Any], Any],
    total: Any,
) -> Any:
    """Applies `total = visit(state, total)` for each state that `advance` is applied to, the last first."""
    zero = constant(0, dtypes.int32)
    slots = min(max(_STORED_BYTES // max(sum(x.nbytes for x in start), 1), _FEWEST_SLOTS), _MOST_SLOTS)

    def counted(pair: tuple[Array, State]) -> tuple[Array, State]:
        return lax.add(pair[0], 1), advance(pair[1])

    def state_before(step: Array, stack: _Stack) -> State:
        return loop(lambda pair: lax.lt(pair[0], step), counted, (stack.step, stack.state))[1]

    def undo_one(carry: tuple[Array, _Stack, Any]) -> tuple[Array, _Stack, Any]:
        remaining, stack, total = carry
        goal = lax.sub(remaining, 1)

        def store_next(stack: _Stack) -> _Stack:
            step = lax.add(stack.step, _stride(lax.sub(goal, stack.step), lax.sub(slots - 1, stack.top)))
            return stack.stored(lax.add(stack.top, 1), state_before(step, stack), step)

        stack = loop(lambda s: lax.bitwise_and(lax.lt(s.step, goal), lax.lt(s.top, slots - 1)), store_next, stack)
        total = visit(state_before(goal, stack), total)
        return goal, stack._replace(top=select(lax.eq(stack.step, goal), lax.sub(stack.top, 1), stack.top)), total

    count = loop(lambda pair: goes_on(pair[1]), counted, (zero, list(start)))[0]
    empty = [zeros(x.type.with_shape((slots, *x.shape))) for x in start]
    stack = _Stack(empty, zeros(zero.type.with_shape((slots,))), zero).stored(zero, start, zero)
    return loop(lambda carry: lax.gt(carry[0], 0), undo_one, (count, stack, total))[2]
