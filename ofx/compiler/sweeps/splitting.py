"""Dealing the streamed lines of a sweep to several blocks, and combining their parts in a fixed order."""

import math
from collections.abc import Sequence
from functools import partial

from ofx.compiler.fusion.emitter import Emitter
from ofx.compiler.passes.movement import reshape
from ofx.compiler.sweeps.algebra import is_sum
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import Axis
from ofx.core.ir.interning import in_order
from ofx.core.ir.program import Var
from ofx.core.ir.scalar import TRUE, Load, Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.kernel.loop_ir import Reduce, Store, extents, position
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sweep_ir import Lowest, Sweep
from ofx.lax.primitives.reductions import argmin, reduce_max_p, reduce_min_p
from ofx.lax.primitives.sorting import lowest

_REDUCTIONS = {"add": basics.reduce_sum_p, "max": reduce_max_p, "min": reduce_min_p}
_MINUS_INFINITY = scalar.const(-math.inf, dtypes.float32)


class Splitting:
    """`sweep` does the work of `whole` in `count` parts, and stores each part's folds, selections and mixes."""

    def __init__(self, whole: Sweep, count: int, emitter: Emitter) -> None:
        self.whole, self.emitter, self.split = whole, emitter, Axis("split", count)
        searches = [each.giving(what) for each in whole.selections for what in ("key", "position")]
        self.parts: dict[Scalar, Load] = {}
        for result in (*whole.folds, *searches, *whole.mixes):
            axes = (whole.batch, whole.own, self.split, *(result.axes - {whole.batch, whole.own}))
            slot = emitter.slots[Var(ArrayType(extents(axes), result.dtype))]
            self.parts[result] = Load(result.dtype, slot, position(axes), None)
        stores = [Store(part.slot, part.offset, result, None, None) for result, part in self.parts.items()]
        stores += [store for store in whole.stores if whole.streamed in store.axes]
        shortcuts = whole.shortcuts
        if shortcuts and whole.finds_peak:
            # A part that a mask shuts cannot tell whether the whole line is shut, so nothing is skipped.
            shortcuts = shortcuts.replace(gates=(), route=None, skips=False, is_wary=TRUE)
        self.sweep = whole.replace(stores=tuple(stores), shortcuts=shortcuts, split=self.split)

    def combined(self, store: Store) -> Scalar:
        """The value of one of the whole's stores. All its reductions have one shape, and so share a kernel."""
        whole = self.whole
        axes = (whole.batch, whole.own, *(store.value.axes - {whole.batch, whole.own}))
        results = [node for node in in_order([store.value], is_sum) if node in self.parts]
        return Rewriter({result: self._combined(result, axes) for result in results})(store.value)  # type: ignore[arg-type]

    def _combined(self, result: Scalar, axes: Sequence[Axis]) -> Scalar:
        if isinstance(result, Lowest):
            return self._chosen(result)
        part: Scalar = self.parts[result]
        if (shortcuts := self.whole.shortcuts) and self.whole.finds_peak and result is not shortcuts.peak:
            own, peak = self.parts[shortcuts.peak], self._combined(shortcuts.peak, axes)
            scaled = scalar.apply("mul", part, scalar.apply(shortcuts.exponential, scalar.apply("sub", own, peak)))
            is_shut = scalar.all_of(scalar.apply("eq", own, _MINUS_INFINITY), scalar.apply("lt", own, peak))
            part = scalar.select(is_shut, scalar.zero(part.dtype), scaled)
        primitive = _REDUCTIONS[result.operation if isinstance(result, Reduce) else "add"]
        terms = self.emitter.table(part, (*axes, self.split))
        reduced = self.emitter.call(partial(primitive.bind, axes=(len(axes),)), terms)
        return Load(part.dtype, self.emitter.slots[reduced], position(axes), None)

    def _chosen(self, result: Lowest) -> Scalar:
        """The parts' candidates lie in the order of their positions wherever their keys tie."""
        whole, slots, count = self.whole, self.emitter.slots, result.place.extent
        candidates = self.split.extent * count

        def choose(keys: Array) -> Array:
            rows = reshape(keys, (keys.size // candidates, candidates))
            return lowest(rows, count) if dtypes.is_integer(keys.dtype) else argmin(rows, 1, dtypes.int32)

        order = self.emitter.call(choose, slots.variables[self.parts[result.giving("key")].slot])
        choice = Load(order.type.dtype, slots[order], position((whole.batch, whole.own, result.place)), None)
        offset = position((whole.batch, whole.own)) * candidates + scalar.to_index(choice, candidates)
        return Load(result.dtype, self.parts[result].slot, offset, None)
