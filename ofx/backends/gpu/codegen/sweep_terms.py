"""What a sweep computes at each point of a tile, and which parts of that a whole line shares."""

import itertools
import math
from collections.abc import Sequence

from ofx.backends.gpu.codegen.tiles import Variable
from ofx.compiler.sweeps.masks import assuming
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.scalar import Apply, Const, Load, Scalar
from ofx.kernel.loop_ir import Reduce, Store
from ofx.kernel.rewriting import Rewriter, operands_if
from ofx.kernel.sweep_ir import Sweep

LOG2_E = math.log2(math.e)
# Up to this peak, scaling it apart from the logit changes a weight by less than rounding to bfloat16 does.
MODERATE_PEAK = 2.0**15


class Terms:
    """The values at a point, in terms of `variables`. A `plain` tile lies inside the matrix, with every gate open.

    `logit * scale` is the softmax's logit. If the sweep finds the peak, the terms take both from variables.
    """

    def __init__(self, sweep: Sweep, *, plain: bool) -> None:
        self.sweep, self.plain = sweep, plain
        self.variables: list[Scalar] = []
        given = {dot: self._variable(f"scores{i}[m][n].at[at + {{lane}}]") for i, dot in enumerate(sweep.scores)}
        self.logit: Scalar | None = None
        # The number of the fold that sums the softmax's weights, if one does.
        self.total: int | None = None
        self.scale, self.needs_moderate_peak = 1.0, False
        # What turns a difference of logits into a power of two.
        self.rate = 1.0 if sweep.shortcuts and sweep.shortcuts.exponential == "exp2" else LOG2_E
        if shortcuts := sweep.shortcuts:
            given |= assuming(shortcuts.gates, True) if plain else {}  # type: ignore[arg-type]
            weight = scalar.apply(shortcuts.exponential, scalar.apply("sub", shortcuts.logit, shortcuts.peak))
            given[weight] = self._weight(Rewriter(given, self._quicken)(shortcuts.logit), shortcuts.peak)  # type: ignore[index]
            sums = (i for i, fold in enumerate(sweep.folds) if fold.operation == "add" and fold.value is weight)
            self.total = next(sums, None)
        rewrite = Rewriter(given, self._quicken)
        self.folds = {i: rewrite(fold.value) for i, fold in enumerate(sweep.folds) if fold is not found_peak(sweep)}
        self.keys = [rewrite(selection.value) for selection in sweep.selections]
        self.weights = [rewrite(mix.left) for mix in sweep.mixes]
        self.stores = [rewrite(store) for store in sweep.stores if sweep.streamed in store.axes]

    @property
    def roots(self) -> list[Node]:
        return [*filter(None, [self.logit]), *self.folds.values(), *self.keys, *self.weights, *self.stores]

    def _variable(self, code: str) -> Scalar:
        self.variables.append(Variable(dtypes.float32, code, frozenset([self.sweep.own, self.sweep.streamed])))
        return self.variables[-1]

    def _weight(self, logit: Scalar, peak: Scalar) -> Scalar:
        """Without a bias, scaling, subtracting the peak and changing the base are one instruction."""
        is_careful = self.sweep.exact or (self.sweep.finds_peak and self.sweep.split.extent > 1)
        self.needs_moderate_peak = self.plain and not (is_careful or _reads_memory(logit))
        for x, factor in itertools.permutations(operands_if(logit, "mul"), 2):
            if self.needs_moderate_peak and isinstance(factor, Const) and 0 < factor.value < MODERATE_PEAK:
                logit, self.scale = x, float(factor.value)
        if isinstance(peak, Reduce):
            self.logit = logit
            logit, peak = self._variable("logits[m][n].at[at + {lane}]"), self._variable("bases[m][slot]")
        if self.sweep.exact:
            return scalar.apply("exp2" if self.rate == 1 else "exp", scalar.apply("sub", logit, peak))
        if not self.needs_moderate_peak:
            return _exp2(_times(scalar.apply("sub", logit, peak), self.rate))
        slope = scalar.const(self.scale * self.rate, dtypes.float32)
        return _exp2(Apply(dtypes.float32, "fma", (logit, slope, _times(peak, -self.rate))))

    def _quicken(self, _: Node, node: Scalar) -> Scalar:
        power = operands_if(node, "exp")
        at_each_point = {self.sweep.own, self.sweep.streamed} <= node.axes and not self.sweep.exact
        return _exp2(_times(power[0], LOG2_E)) if power and at_each_point and node.dtype == dtypes.float32 else node


def found_peak(sweep: Sweep) -> Reduce | None:
    """The softmax's peak, if this is the sweep that finds it."""
    return sweep.shortcuts.peak if sweep.shortcuts and isinstance(sweep.shortcuts.peak, Reduce) else None


def line_values(sweep: Sweep, roots: Sequence[Node]) -> tuple[list[Scalar], list[Scalar]]:
    """The largest values that come from memory and are the same along a line: an own line, and a streamed one."""

    def is_shared(node: Node) -> bool:
        return isinstance(node, Scalar) and not {sweep.own, sweep.streamed} <= node.axes

    shared = [node for node in in_order(roots, is_shared) if isinstance(node, Scalar) and is_shared(node)]
    shared = list(filter(_reads_memory, shared))
    return [x for x in shared if sweep.streamed not in x.axes], [x for x in shared if sweep.streamed in x.axes]


def _reads_memory(value: Node) -> bool:
    return any(isinstance(node, Load | Store) for node in in_order([value]))


def _times(value: Scalar, factor: float) -> Scalar:
    return scalar.apply("mul", value, scalar.const(factor, dtypes.float32))


def _exp2(power: Scalar) -> Scalar:
    return Apply(dtypes.float32, "quick_exp2", (power,))
