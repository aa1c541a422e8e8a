"""Dealing the uses of a region into sweeps, where recomputing its matrices is estimated to beat storing them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Literal

from ofx.compiler import cost, sweep_cost
from ofx.compiler.estimates import bytes_moved
from ofx.compiler.fusion.emitter import Emitter
from ofx.compiler.fusion.materialize import updates_in_place
from ofx.compiler.graph import Graph, keeps_elements
from ofx.compiler.sweeps import algebra, masks
from ofx.compiler.sweeps.reading import Copied, Reader
from ofx.compiler.sweeps.refusals import Refusal, Unsuited, is_table, needs_whole
from ofx.compiler.sweeps.regions import Region, Use, find_regions, is_shallow_product
from ofx.compiler.sweeps.splitting import Splitting
from ofx.compiler.target import Target
from ofx.core.ir import dtypes, scalar
from ofx.core.ir.index import ZERO, Axis, Digit, Index
from ofx.core.ir.interning import Node, in_order
from ofx.core.ir.program import Equation, Value, Var
from ofx.core.ir.scalar import FALSE, Load, Scalar
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Reduce, Store, extents, position
from ofx.kernel.rewriting import Rewriter
from ofx.kernel.sizes import ceil_div
from ofx.kernel.sweep_ir import PLACE_BYTES, SQUARE, Shortcuts, Sweep, feature_of, selections_in
from ofx.kernel.tile_ir import ONCE, Dot, dots_in
from ofx.lax.control.scan import scan_p

# The most bytes of operands and sums that one line of a sweep can hold, if they cannot be divided among several.
_MOST_LINE_BYTES = 1536
_MOST_SWEEPS = 12
# Memory is worth something too, so sweeps may be estimated to take this many times as long for a matrix this large.
_WORTH_OF_MEMORY, _LARGE_BYTES = 1.3, 2**26
# One this large may not fit. Chunks would bound it, unless it is reduced both ways, as in a symmetric contrastive loss.
_WORTH_OF_FITTING, _HUGE_BYTES = 4, 2**32


def fuse_sweeps(graph: Graph, target: Target, owner: Equation | None) -> list[Refusal]:
    """Returns why tables are stored all the same. The program is a body of `owner`, if there is one."""
    regions, refusals = find_regions(graph, owner)
    if not regions:
        return refusals
    results = [use.var for region in regions for use in region.uses]
    ancestors, bits = graph.ancestors_among(results), {var: 1 << number for number, var in enumerate(results)}
    loose = _made_of_products(graph, {var for region in regions for var in region.points} | set(results))
    for region in regions:
        try:
            reader = Reader(region, graph, loose, bits)
            values = [reader.read(use) for use in region.uses]
            reader.check_one_origin(values)
            planner = _Planner(region, graph, target, owner, lambda var, use: bool(ancestors[var] & bits[use.var]))
            equations = planner.plan(values, exact=reader.exact)
        except (Unsuited, OverflowError, RecursionError) as error:
            reason = str(error) if isinstance(error, Unsuited) else "too much is computed from each element"
            if is_table(graph, region.seed):
                refusals.append(Refusal(region.seed.outputs[0].type, region.seed.line, reason))
            continue
        graph.redefine([use.var for use in region.uses], equations)
        for use in (use for use in region.uses if not use.equation):
            refusals.append(Refusal(use.var.type, region.seed.line, needs_whole(use.user, owner)))
    return refusals


def _made_of_products(graph: Graph, claimed: set[Var]) -> dict[Var, Equation]:
    """The arrays outside regions that are made, element by element, from a shallow product."""
    sources: set[Value] = set()
    made = {}
    for equation in graph.program.equations:
        if not claimed.isdisjoint(equation.outputs):
            continue
        if is_shallow_product(equation):
            sources.add(equation.outputs[0])
        elif keeps_elements(equation) and not sources.isdisjoint(equation.inputs):
            sources.add(equation.outputs[0])
            made[equation.outputs[0]] = equation
    return made


class _Planner:
    """A *result* is a value that takes a step of its own: a fold, a mix, an average or a whole matrix.

    Each has a *home*, the element of an array that it is written to and then read from.
    """

    def __init__(
        self, region: Region, graph: Graph, target: Target, owner: Equation | None, follows: Callable[[Var, Use], bool]
    ) -> None:
        self.region, self.slots, self.target, self.follows = region, graph.slots, target, follows
        self.graph, self.owner = graph, owner
        self.emitter = Emitter(graph.slots, region.seed.line)
        self.values: list[Scalar] = []
        self.softmax: algebra.Softmax | None = None
        self.gates: list[masks.Gate] = []
        self.routes: dict[Axis, Load] = {}
        # The results of the sweep that finds the peak.
        self.online: list[Scalar] = []
        self.homes: dict[Scalar, Load] = {}
        self.stored_as: dict[Scalar, Use] = {}
        self.levels: dict[Scalar, int] = {}

    def plan(self, values: Sequence[Scalar], *, exact: bool) -> list[Equation]:
        self.factors: Literal["exact", "roundable", "rounded"] = "exact" if exact else "roundable"
        if exact and not (self.region.may_gain or self.region.is_large or self.region.is_thin):
            raise Unsuited("it is small, and the kernel for the highest precision is long")
        self._simplify(self._rounded_early(values))
        results = list(filter(self._is_result, in_order([*self.online, *self.values], self.online.__contains__)))
        pairs = list(zip(self.region.uses, self.values))
        for use, value in pairs:
            is_whole_mix = use.partner and not use.remaining and value in results
            has_dense_lines = is_whole_mix and use.offset.stride(feature_of(value)) == 1
            if (use.equation is None or has_dense_lines) and value not in self.stored_as:
                self.stored_as[value] = use
        for result in dict.fromkeys([*results, *self.stored_as]):
            self._give_home(result)  # type: ignore[arg-type]
        self._copy_operands()
        self._check_gain([self._emit_sweep(axis, members) for axis, members in self._sweeps()])
        for use, value in pairs:
            if self.stored_as.get(value) is not use:
                self._emit_use(use, value)
        return self.emitter.equations

    def _rounded_early(self, values: Sequence[Scalar]) -> Sequence[Scalar]:
        """Where the quickest instruction would cut float32 short, and has only scores to make, it is given a copy."""
        machine, dots, region = self.target.machine, dots_in(values), self.region
        if not (machine and machine.is_asynchronous) or self.factors == "exact" or any(map(algebra.is_sum, dots)):
            return values
        self.factors, streamed = "rounded", {use.axis for use in region.uses}

        def copied(operand: Scalar, line: Axis) -> Scalar:
            if operand.dtype != dtypes.float32 or line not in streamed:
                return operand
            value = algebra.to_tensor_float(operand.value if isinstance(operand, Copied) else operand)
            return Copied(operand.dtype, value, (region.batch, line, feature_of(operand)))

        scores = {x: Dot(x.dtype, copied(x.left, region.row), copied(x.right, region.column), x.depth) for x in dots}
        return list(map(Rewriter(scores), values))

    def _simplify(self, values: Sequence[Scalar]) -> None:
        region = self.region
        self.values = algebra.relaxed(values, self._read_back(values), region, exact=self.factors == "exact")
        softmax = algebra.find_softmax(self.values)
        if softmax and softmax.peak in self.values:
            peak_use = region.uses[self.values.index(softmax.peak)]

            def is_early(value: Scalar) -> bool:
                has_sums = any(map(algebra.is_sum, algebra.at_each_point([value])))
                return not has_sums and not any(self.follows(var, peak_use) for var in self._variables([value]))

            somewhere = partial(masks.holds_somewhere, axis=softmax.axis, region=region, emitter=self.emitter)
            averaging = algebra.Averaging(softmax, is_early, cache(somewhere))
            if is_early(softmax.logit):
                self.values = list(map(averaging.rewrite, self.values))
                self.softmax, self.online = softmax, [softmax.peak, softmax.total, *averaging.averages]
                self.gates = masks.find_gates(softmax.logit, region)
        for dtype in (dot.right.dtype for dot in dots_in(self.values)):
            if dtype not in self.target.tile_dtypes:
                raise Unsuited(f"this card's matrix cores do not multiply {dtype}")
            if dtype == dtypes.float32 and len(region.lines) == 1:
                raise Unsuited("multiply-adds keep up with memory on one line of float32, and round nothing")

    def _read_back(self, values: Sequence[Scalar]) -> list[Scalar]:
        """The values whose extremes come back to them through memory, rounded, as in `x - x.max()`."""
        loads = [x for x in in_order(values) if isinstance(x, Load) and all(a.name != "feature" for a in x.axes)]
        variables = [self.slots.variables[load.slot] for load in loads]
        extremes = [
            (use, x) for use, x in zip(self.region.uses, values) if isinstance(x, Reduce) and x.operation != "add"
        ]
        return [x.value for use, x in extremes if any(self.follows(var, use) for var in variables)]

    def _is_result(self, node: Node) -> bool:
        return algebra.is_sum(node) or node in self.online

    def _variables(self, roots: Sequence[Node]) -> list[Var]:
        return [self.slots.variables[node.slot] for node in in_order(roots) if isinstance(node, Load)]

    def _axis(self, result: Scalar) -> Axis:
        """The axis that `result` is summed along."""
        if self.softmax and result in self.online:
            return self.softmax.axis
        if isinstance(result, Reduce):
            return result.columns[0]
        return result.depth if isinstance(result, Dot) and algebra.is_sum(result) else self.region.column

    def _is_swept(self, result: Scalar) -> bool:
        return self._axis(result) in (self.region.row, self.region.column)

    def _give_home(self, result: Scalar) -> None:
        region = self.region
        if use := self.stored_as.get(result):
            var, offset = use.var, use.offset
        else:
            axis = self._axis(result)
            own = region.other(axis if self._is_swept(result) or not self.softmax else self.softmax.axis)
            axes = (region.batch, own, *(result.axes - {region.batch, own}))
            var, offset = Var(ArrayType(extents(axes), result.dtype)), position(axes)
        self.homes[result] = Load(var.type.dtype, self.slots[var], offset, None)

    def _copy_operands(self) -> None:
        """Makes the dense copies, and the sums along a line, which need no matrix cores."""
        self.copies: dict[Scalar, Scalar] = {}
        for node in in_order([*self.online, *self.values]):
            if isinstance(node, Copied):
                copy = self.emitter.table(node.value, node.axes_in_order)
                self.copies[node] = Load(node.dtype, self.slots[copy], position(node.axes_in_order), None)
        for result, home in self.homes.items():
            if self.softmax and isinstance(result, Reduce) and not self._is_swept(result):
                axes = (self.region.batch, self.region.other(self.softmax.axis), *result.columns)
                terms = self.emitter.table(self._from_memory(())(result.value), axes)
                self.emitter.call(lambda x: basics.reduce_sum(x, (2,)), terms, self.slots.variables[home.slot])

    def _from_memory(self, computed: Sequence[Scalar]) -> Rewriter:
        """Reads every result from its home, except those that are being `computed`."""
        loads = {
            result: scalar.convert(home, result.dtype)
            for result, home in self.homes.items()
            if self._is_result(result) and result not in computed
        }
        return Rewriter(self.copies | loads)

    def _level(self, result: Scalar) -> int:
        """How many sweeps must run, one after another, to have `result`."""
        if result not in self.levels:
            members = self.online if result in self.online else [result]
            nodes = in_order(members, lambda node: self._is_result(node) and node in self.homes and node not in members)
            read = {self.slots.variables[node.slot] for node in nodes if isinstance(node, Load)}
            nodes = list(filter(self._is_result, nodes))
            for use, value in zip(self.region.uses, self.values):
                if any(self.follows(var, use) for var in read):
                    nodes += in_order([value], self._is_result) if use.equation else [value]
            earlier = [node for node in nodes if node in self.homes and node not in members]
            self.levels[result] = max(map(self._level, earlier), default=0) + self._is_swept(result)  # type: ignore[arg-type]
        return self.levels[result]

    def _sweeps(self) -> list[tuple[Axis, list[Scalar]]]:
        """Results share a sweep if they go the same way, are ready together and fit in registers."""
        groups: dict[tuple[int, Axis], list[list[Scalar]]] = defaultdict(list)
        for result in self.homes:
            if self._is_swept(result) and result not in self.online:
                sweeps = groups[self._level(result), self._axis(result)]
                room = max(self.target.tile_line_bytes, self._line_bytes(sweeps[-1]) if sweeps else 0)
                if sweeps and self._line_bytes([*sweeps[-1], result]) <= room:
                    sweeps[-1].append(result)
                else:
                    sweeps.append([result])
        found = [(axis, members) for (_, axis), sweeps in groups.items() for members in sweeps]
        found = [(self.softmax.axis, self.online), *found] if self.softmax else found
        if len(found) > _MOST_SWEEPS:
            raise Unsuited(f"it would take {len(found)} sweeps, which each compute it again")
        if (most := max(self._line_bytes(members) for _, members in found)) > _MOST_LINE_BYTES:
            raise Unsuited(f"one line would need {most:,} bytes of registers, and a sweep has {_MOST_LINE_BYTES:,}")
        return found

    def _line_bytes(self, members: Sequence[Scalar]) -> int:
        values = list(map(self._from_memory(members), members))
        sizes = [(dot, 4 if algebra.is_sum(dot) else dot.right.dtype.itemsize) for dot in dots_in(values)]
        places = sum(selection.place.extent for selection in selections_in(values))
        return sum(feature_of(dot.right).extent * size for dot, size in sizes) + places * PLACE_BYTES

    def _emit_sweep(self, streamed: Axis, members: list[Scalar]) -> Sweep:
        region, rewrite, machine = self.region, self._from_memory(members), self.target.machine
        assert machine
        homes = [self.homes[result] for result in members]
        stores = tuple(
            Store(home.slot, home.offset, scalar.convert(rewrite(result), home.dtype), None, None)
            for result, home in zip(members, homes)
        )
        shortcuts = self._shortcuts(streamed, members)
        shortcuts = shortcuts and rewrite(shortcuts)
        sweep = Sweep(region.batch, region.other(streamed), streamed, stores, shortcuts, ONCE, self.factors)
        uses = [self.stored_as[result] for result in members if result in self.stored_as]
        line = next((use.equation.line for use in uses if use.equation), region.seed.line)
        if (count := sweep_cost.best_split(machine, sweep, bytes_moved(sweep.nodes))) == 1:
            self.emitter.launch(sweep, line)
            return sweep
        splitting = Splitting(sweep, count, self.emitter)
        self.emitter.launch(splitting.sweep, line)
        for store in (store for store in stores if streamed not in store.axes):
            home = self.slots.variables[store.slot]
            table = self.emitter.tabulate(splitting.combined(store), home.type.shape, partial(_inverse, store.offset))
            self.emitter.call(lambda x: x, table, home)
        return splitting.sweep

    def _check_gain(self, sweeps: Sequence[Sweep]) -> None:
        machine, matrix = self.target.machine, self.region.seed.outputs[0].type
        assert machine
        operands = [x for sweep in sweeps for dot in (*sweep.scores, *sweep.mixes) for x in dot.inputs]
        copies = [*self.copies.values(), *filter(self._is_read_in_place, dict.fromkeys(operands))]
        fused = sum(cost.streaming(machine, 2 * bytes_moved([copy])) for copy in copies)
        for sweep in sweeps:
            fused += sweep_cost.seconds(machine, sweep, bytes_moved(sweep.nodes)) + sweep_cost.combining(machine, sweep)
        stored, worth = sweep_cost.unfused_seconds(machine, sweeps, matrix.dtype.itemsize, bytes_moved), 1.0
        # These can be slower in a sweep at any size, so only chunks, which are slower too, count against storing them.
        is_close = self.factors == "exact" or self.region.is_thin or bool(selections_in(self.values))
        is_close |= any(sweep_cost.rounds_wide_lines(machine, sweep) for sweep in sweeps)
        is_huge = matrix.nbytes >= _HUGE_BYTES * self.region.batch.extent
        if is_huge and len({sweep.streamed for sweep in sweeps if sweep.folds}) > 1:
            worth = _WORTH_OF_FITTING
        elif matrix.nbytes >= (self.target.largest_intermediate if is_close else _LARGE_BYTES):
            worth = _WORTH_OF_MEMORY
        if fused >= stored * worth:
            way = "sweeps, after copies of their operands" if copies else "sweeps"
            raise Unsuited(f"that is estimated to take {stored * 1e6:,.0f} µs, against {fused * 1e6:,.0f} in {way}")

    def _is_read_in_place(self, operand: Node) -> bool:
        """Whether a thin product would read through what makes `operand`, which for a sweep must be stored."""
        if not (self.region.is_thin and isinstance(operand, Load)) or operand in self.copies.values():
            return False
        if max(self.region.lines, key=lambda axis: axis.extent) not in operand.axes:
            return False
        var: Value = self.slots.variables[operand.slot]
        while (maker := self.graph.definitions.get(var)) and updates_in_place(maker):
            var = maker.inputs[0]
        if maker:
            return maker.primitive.role is not Role.OTHER and var not in self.graph.outputs
        params = self.owner.params if self.owner and self.owner.primitive is scan_p else None
        return bool(params and var in self.graph.program.inputs[params["num_consts"] + params["num_carry"] :])

    def _shortcuts(self, streamed: Axis, members: list[Scalar]) -> Shortcuts | None:
        region, softmax = self.region, self.softmax
        if softmax is None:
            return None
        count = ceil_div(region.other(softmax.axis).extent, SQUARE)
        start = region.batch.as_index() * count
        doubts: Load | Store
        if members is self.online:
            self.doubts = self.slots[Var(ArrayType((region.batch.extent, count), dtypes.bool_))]
            self.routes = masks.make_routes(self.gates, region, self.emitter) if self.gates else {}
            doubts, sums = Store(self.doubts, start, FALSE, None, None), in_order(members[1:], algebra.is_sum)
        else:
            doubts, sums = Load(dtypes.bool_, self.doubts, start, None), list(members)
        terms = [_term(node) for node in sums if algebra.is_sum(node) or members is not self.online]
        if members is not self.online and softmax.weight not in algebra.at_each_point(filter(None, terms)):
            return None
        skips = all(terms) and all(masks.vanish(terms, gate, softmax) for gate in self.gates)  # type: ignore[arg-type]
        gates, route = tuple(gate.condition for gate in self.gates), self.routes.get(region.other(streamed))
        lowest = max((gate.lowest for gate in self.gates), default=-math.inf)
        limits = [each for gate in self.gates for each in gate.limits.items()] if members is self.online else []
        risks = [masks.may_exceed(Rewriter(self.copies)(score), limit, self.emitter) for score, limit in limits]
        is_wary = reduce(partial(scalar.apply, "or"), risks) if risks else FALSE
        return Shortcuts(
            softmax.logit, softmax.peak, softmax.weight.operation, gates, route, skips, lowest, doubts, count, is_wary
        )

    def _emit_use(self, use: Use, value: Scalar) -> None:
        """Computes a use from the homes of the results that it is made of."""
        value = self.homes[value] if use.equation is None else self._from_memory(())(value)
        table = self.emitter.tabulate(value, use.shape, partial(_inverse, use.offset))

        def finish(x: Array) -> Array:
            if use.equation and use.remaining:
                x = (basics.reduce_sum_p if use.partner else use.equation.primitive).bind(x, axes=use.remaining)
            return basics.convert(x, use.var.type.dtype)

        self.emitter.call(finish, table, use.var)


def _term(result: Node) -> Scalar | None:
    """What each point adds to `result`, if it is a sum."""
    if isinstance(result, Reduce):
        return result.value if result.operation == "add" else None
    return result.left if isinstance(result, Dot) and algebra.is_sum(result) else None


def _inverse(offset: Index, element: Index) -> dict[Axis, Index]:
    """The axes at which `offset`, which only reorders their digits, is `element`."""
    indices: dict[Axis, Index] = defaultdict(lambda: ZERO)
    for atom, weight in offset.terms:
        axis = next(iter(atom.axes))
        if atom is not axis and not (isinstance(atom, Digit) and atom.number is axis.as_index()):
            raise Unsuited("a result is reshaped across its lines")
        indices[axis] += element // weight % atom.extent_bound() * (atom.divisor if isinstance(atom, Digit) else 1)
    return indices
