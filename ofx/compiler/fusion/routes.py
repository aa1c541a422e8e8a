"""Sending each matrix product to the library or to a generated kernel, whichever is estimated to be quicker.

A generated product reads its operands through their prologues and stores only what its epilogue makes, so the library
is charged for the copies and the elementwise kernels that it needs around it.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ofx.compiler import cost
from ofx.compiler.cost import Problem
from ofx.compiler.fusion.fuse import MAX_PRODUCTS, PACKED_BYTES
from ofx.compiler.fusion.readings import LONGEST_PROLOGUE, Reading, Readings, only_moves, upstream
from ofx.compiler.fusion.roots import SPLIT_DEPTH, split_depth
from ofx.compiler.fusion.symmetry import is_symmetric, mirroring
from ofx.compiler.graph import Graph, keeps_elements
from ofx.compiler.primitives import contraction_p, indexed_product_p, matmul_p, partial_sums_p, ready_kernel_p
from ofx.compiler.target import Machine, Target
from ofx.compiler.tile_search import best_staging, best_tiling, describe
from ofx.core.ir import dtypes
from ofx.core.ir.index import Axis
from ofx.core.ir.program import Equation, Program, Value, Var
from ofx.core.ir.scalar import convert
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.basics import convert_p, reduce_sum_p
from ofx.core.tracing.primitive import Role
from ofx.kernel.loop_ir import Store
from ofx.kernel.sizes import ceil_div
from ofx.kernel.tile_ir import ONCE, VECTOR_BYTES, Contraction
from ofx.kernel.tiling import TEAM_ROWS
from ofx.lax.primitives.indexing import gather_p
from ofx.lax.primitives.movement import concatenate_p, slice_p

# The side of the part of the result that one block is taken to need.
_BLOCK_SIDE = 64
# The same for large staged tiles, with how many fit a processor.
_LARGE_TILES = (128, 128, 2), (128, 256, 1)
# A product with a shorter side has nothing to share in a staged tile.
_STAGED_SIDE = 32
# The least of many estimates is likely to be too low, by about this factor.
_DOUBT = 1.06


def route_products(program: Program, target: Target, consts: int) -> Program:
    if target.machine is None or not any(map(_is_product, program.equations)):
        return program
    router = _Router(Graph(program), target, target.machine, consts)
    return Program(program.inputs, [new for old in program.equations for new in router.rewrite(old)], program.outputs)


def _is_product(equation: Equation) -> bool:
    return equation.primitive is matmul_p or (
        equation.primitive is ready_kernel_p and isinstance(equation.params["nest"], Contraction)
    )


def _factor_dtype(product: Equation) -> dtypes.DType:
    return product.params["codings"][1] if "codings" in product.params else product.inputs[0].type.dtype


class _Epilogue(NamedTuple):
    """The arithmetic that could follow in a product's own kernel, the seconds that would save, and its column sums."""

    operations: int = 0
    saved: float = 0.0
    totals: tuple[Var, ...] = ()


class _Router:
    def __init__(self, graph: Graph, target: Target, machine: Machine, consts: int) -> None:
        self.graph, self.target, self.machine = graph, target, machine
        self.readings = Readings(graph, machine, consts, has_prologues=not target.is_block)
        products = [equation.outputs[0] for equation in graph.program.equations if _is_product(equation)]
        self.ancestors = graph.ancestors_among(products)
        self.bits = {var: 1 << number for number, var in enumerate(products)}
        # Partial column sums that are to be made in an epilogue, and so have a split for each team's rows.
        self.resplit: dict[Value, Var] = {}

    def rewrite(self, equation: Equation) -> list[Equation]:
        if equation.primitive is matmul_p:
            return self._route(equation)
        if _is_product(equation):
            return self._route_indexed(equation)
        if equation.primitive is partial_sums_p and (sums := self.resplit.get(equation.outputs[0])):
            return [equation._replace(params=equation.params | {"splits": sums.type.shape[0]}, outputs=(sums,))]
        if equation.primitive is reduce_sum_p and (sums := self.resplit.get(equation.inputs[0])):
            return [equation._replace(inputs=(sums,))]
        return [equation]

    def _route(self, equation: Equation) -> list[Equation]:
        machine, (result,), source = self.machine, equation.outputs, equation.inputs[0].type
        if self.target.any_size and self.target.has_library_for(source.dtype, result.type.dtype):
            return [equation]
        readings = [list(self.readings.of(x, side)) for side, x in enumerate(equation.inputs)]
        if not self.target.generates_products_of(dtype := _factor_dtype(equation)) and "codings" in equation.params:
            return self.readings.after_copies(equation, *self._for_library(equation, readings)[0])
        if self.target.is_block:
            return self._generate(equation, readings[0][0], readings[1][0], 1, False)
        offers, epilogue = self._for_library(equation, readings), self._epilogue(result)
        peers = self._peers(equation)
        if self._wants_depth(equation) and not any(reading.is_along_depth for reading in readings[1]):
            readings[1].append(turned := self.readings.along_depth(equation, 1))
            offers += [(left, turned) for left, _ in offers]

        def problem(left: Reading, right: Reading) -> Problem:
            details = (left.operand,), (right.operand,), 1, result.type.dtype.itemsize, epilogue.operations
            batch, m, n = result.type.shape
            return Problem(batch, m, n, source.shape[2], dtype, equation.params["exact"], *details, peers=peers)

        def in_library(pair: tuple[Reading, Reading]) -> float:
            return cost.library_product(machine, problem(*pair)) + pair[0].seconds + pair[1].seconds + epilogue.saved

        best, choice, can_stage = math.inf, None, min(*result.type.shape[1:], source.shape[2]) >= _STAGED_SIDE
        if offer := min(offers, key=in_library, default=None):
            # A huge copy of a small array, such as an expert's weights for each tile of rows, is never made.
            limits = [max(2 * own[0].operand.nbytes, self.target.largest_intermediate) for own in readings]
            swollen = [x for x, copy, limit in zip(equation.inputs, offer, limits) if copy.operand.nbytes > limit]
            if swollen and (self._are_gathered(swollen) or (can_stage and best_staging(machine, problem(*offer))[1])):
                readings = [[x for x in own if x.operand.nbytes <= limit] for own, limit in zip(readings, limits)]
            else:
                best = in_library(offer)
        totals = [sums for sums in epilogue.totals if (1, sums.type.shape[1]) == result.type.shape[::2]]
        summing = cost.streaming(machine, result.type.nbytes) * bool(totals)
        for left, right in itertools.product(*readings):
            for splits, part, adding in self._splits(problem(left, right)):
                for staged, search in ((True, best_staging), (False, best_tiling))[not can_stage :]:
                    extra = adding + left.seconds + right.seconds + summing * (not staged)
                    may_win = cost.least_seconds(machine, part, staged=staged) + extra < best
                    if may_win and (seconds := search(machine, part)[0] * _DOUBT + extra) < best:
                        best, choice = seconds, (left, right, splits, staged)
        if can_stage and is_symmetric(equation, self.graph):
            halves = [self._by_half(problem(*pair), *pair) for pair in itertools.product(*readings)]
            seconds, left, right, splits = min(halves, key=lambda half: half[0])
            if seconds + max(cost.streaming(machine, 3 * result.type.nbytes), epilogue.saved) < best:
                return self._mirrored(equation, left, right, splits)
        if (gates := self._gates(result)) > 1:
            left, right = choice[:2] if choice and not choice[1].copying else (readings[0][0], readings[1][0])
            whole = problem(left, right)
            rights = (right.operand._replace(nbytes=right.operand.nbytes // gates),) * gates
            gated = whole._replace(
                n=whole.n // gates, rights=rights, dots=gates, peers=1, operations=gates * cost.MATH_COST
            )
            best += cost.streaming(machine, result.type.nbytes) - left.seconds - right.seconds
            if cost.least_seconds(machine, gated, staged=False) < best and best_tiling(machine, gated)[0] < best:
                return self._in_gates(equation, left, right, gates)
        if not choice:
            return self.readings.after_copies(equation, *offer or ())
        if choice[2:] == (1, True):
            self._take_totals(totals, (ceil_div(result.type.shape[1], TEAM_ROWS), result.type.shape[2]))
        *copying, equation = self.readings.after_copies(equation, *choice[:2])
        return [*copying, *self._generate(equation._replace(params=equation.params | {"peers": peers}), *choice)]

    def _are_gathered(self, operands: Iterable[Value]) -> bool:
        moves = (upstream(self.graph, x, computes=False)[0] for x in operands if isinstance(x, Var))
        return any(equation.primitive is gather_p for each in moves for equation in each.values())

    def _by_half(self, whole: Problem, left: Reading, right: Reading) -> tuple[float, Reading, Reading, int]:
        """The seconds for a triangle of a product, with these readings and its best number of splits."""
        options = self._splits(whole._replace(is_triangular=True, operations=0))
        seconds, splits = min((best_staging(self.machine, part)[0] * _DOUBT + more, n) for n, part, more in options)
        return seconds + left.seconds + right.seconds, left, right, splits

    def _mirrored(self, equation: Equation, left: Reading, right: Reading, splits: int) -> list[Equation]:
        (result,), (*copying, equation) = equation.outputs, self.readings.after_copies(equation, left, right)
        half = equation._replace(params=equation.params | {"is_triangular": True}, outputs=(lower := Var(result.type),))
        return [*copying, *self._generate(half, left, right, splits, True), *mirroring(lower, result, equation.line)]

    def _route_indexed(self, equation: Equation) -> list[Equation]:
        """A product with an index map, such as a convolution, has no library. What is left to choose is its split."""
        (result,), nest, epilogue = equation.outputs, equation.params["nest"], self._epilogue(equation.outputs[0])
        options = self._splits(describe(nest)._replace(operations=epilogue.operations))
        splits = min(options, key=lambda option: best_staging(self.machine, option[1])[0] + option[2])[0]
        self.readings.generated.add(result)

        def into(sums: Var) -> Equation:
            split, (store,) = Axis("split", splits) if splits > 1 else ONCE, nest.stores
            offset, value = split.as_index() * result.type.size + store.offset, convert(nest.dots[0], sums.type.dtype)
            own = nest.replace(split=split, stores=(Store(store.slot, offset, value, store.guard, None),))
            params = {"nest": own, "type": sums.type, "staged": True}
            return Equation(indexed_product_p, equation.inputs, params, (sums,), equation.line)

        if splits == 1:
            self._take_totals(epilogue.totals, nest.shape_of_totals)
            return [into(result)]
        return _in_parts(into(Var(ArrayType((splits, *result.type.shape), dtypes.float32))), result)

    def _take_totals(self, totals: Iterable[Var], shape: tuple[int, int] | None) -> None:
        self.resplit |= {x: Var(x.type.with_shape(shape)) for x in totals if shape and x.type.shape[1] == shape[1]}

    def _for_library(self, equation: Equation, readings: list[list[Reading]]) -> list[tuple[Reading, Reading]]:
        """How the library would read the operands, if it has this product."""
        source, result = equation.inputs[0].type, equation.outputs[0].type
        left, right = map(self.readings.for_library, equation.inputs, (0, 1), readings)
        if source.dtype.itemsize > 1:
            return [(left, right)] * self.target.has_library_for(source.dtype, result.dtype)
        has_dtype = _factor_dtype(equation) in self.target.byte_product_dtypes
        if not has_dtype or result.dtype.itemsize < 2 or math.gcd(source.shape[2], result.shape[2]) % VECTOR_BYTES:
            return []
        left, right = (
            x if x.is_along_depth else self.readings.along_depth(equation, side) for side, x in enumerate((left, right))
        )
        return [(left, right)]

    def _wants_depth(self, equation: Equation) -> bool:
        """Whether the quickest instructions need a right operand that runs along the depth."""
        is_rounded = equation.inputs[0].type.dtype == dtypes.float32 and not equation.params["exact"]
        return is_rounded and self.machine.is_asynchronous

    def _peers(self, product: Equation) -> int:
        """How many products like this one read its smaller operand and could share its launch, as attention's do."""
        shared, types = min(product.inputs, key=lambda x: x.type.size), [x.type for x in product.inputs]
        users = [self.graph.program.equations[place] for place in self.graph.users[shared]]
        alike = [x for x in users if x.primitive is matmul_p and [y.type for y in x.inputs] == types]
        before = {self.ancestors[x.outputs[0]] & ~self.bits[x.outputs[0]] for x in alike}
        return len(alike) if len(before) == 1 and product.outputs[0].type.nbytes <= PACKED_BYTES else 1

    def _gates(self, result: Var) -> int:
        """Into how many equal runs of columns a result is sliced, as a recurrent cell's is, if that is its only use."""
        n, pending, seen, runs = result.type.shape[2], [result], {result}, set()
        while pending:
            if (var := pending.pop()) in self.graph.outputs or len(seen) > LONGEST_PROLOGUE:
                return 1
            for user in map(self.graph.program.equations.__getitem__, self.graph.users[var]):
                if user.primitive is slice_p and user.params["strides"][-1] == 1:
                    runs.add((user.params["starts"][-1], user.params["limits"][-1]))
                elif not keeps_elements(user) or user.outputs[0].type.shape[-1:] != (n,):
                    return 1
                elif user.outputs[0] not in seen:
                    seen.add(user.outputs[0])
                    pending.append(user.outputs[0])
        width = n // max(len(runs), 1)
        return len(runs) if len(runs) <= MAX_PRODUCTS and runs == {(at, at + width) for at in range(0, n, width)} else 1

    def _in_gates(self, equation: Equation, left: Reading, right: Reading, gates: int) -> list[Equation]:
        """A product for each gate, so that one thread has them all and can go on to combine them."""
        (result,), (x, weights), equations = equation.outputs, equation.inputs, []
        (batch, depth, n), parts = weights.type.shape, []
        for start in range(0, n, width := n // gates):
            own, part = (Var(var.type.with_shape((*var.type.shape[:2], width))) for var in (weights, result))
            params = {"starts": (0, 0, start), "limits": (batch, depth, start + width), "strides": (1, 1, 1)}
            equations.append(Equation(slice_p, (weights,), params, (own,), equation.line))
            equations += self._generate(
                equation._replace(inputs=(x, own), outputs=(part,)), left, right, 1, False, is_gate=True
            )
            parts.append(part)
        self.readings.generated.add(result)
        return [*equations, Equation(concatenate_p, tuple(parts), {"axis": 2}, (result,), equation.line)]

    def _splits(self, whole: Problem) -> Iterator[tuple[int, Problem, float]]:
        """Ways to split the depth among blocks (split-K), each with the time to add the parts up."""
        yield 1, whole, 0.0

        def filling(height: int, width: int, residents: int) -> int:
            blocks = whole.batch * ceil_div(whole.m, height) * ceil_div(whole.n, width)
            blocks = blocks * (whole.m + width) // (2 * whole.m) + 1 if whole.is_triangular else blocks
            return min(residents * self.machine.processors // blocks, whole.k // SPLIT_DEPTH)

        most = filling(_BLOCK_SIDE, _BLOCK_SIDE, 4)
        large = [filling(*tile) for tile in _LARGE_TILES if min(whole.m, whole.n) > tile[0]]
        for wanted in sorted({most, most // 2, most // 4, *large} - {0, 1}):
            depth = split_depth(whole.k, wanted)
            splits, itemsize = ceil_div(whole.k, depth), cost.sum_dtype(whole.dtype).itemsize
            part = whole._replace(batch=whole.batch * splits, k=depth, result_bytes=itemsize, operations=0)
            yield splits, part, cost.streaming(self.machine, part.batch * whole.m * whole.n * whole.results * itemsize)

    def _generate(
        self, equation: Equation, left: Reading, right: Reading, splits: int, staged: bool, *, is_gate: bool = False
    ) -> list[Equation]:
        (result,), line = equation.outputs, equation.line
        self.readings.generated.add(result)
        stored = left.stored + right.stored
        params = {**equation.params, "splits": splits, "stored": stored, "staged": staged, "is_gate": is_gate}
        if splits == 1:
            return [equation._replace(primitive=contraction_p, params=params)]
        wide = cost.sum_dtype(_factor_dtype(equation))
        parts = Var(ArrayType((splits, *result.type.shape), wide))
        return _in_parts(Equation(contraction_p, equation.inputs, {**params, "dtype": wide}, (parts,), line), result)

    def _epilogue(self, result: Var) -> _Epilogue:
        equations, users = self.graph.program.equations, self.graph.users
        # Whether each array that follows from the result could be made in the same kernel.
        fused: dict[Value, bool] = {result: True}
        operations, waiting, totals = 0, sorted(users[result]), []
        while waiting and len(fused) < LONGEST_PROLOGUE:
            equation = equations[heapq.heappop(waiting)]
            primitive, made = equation.primitive, next(iter(equation.outputs), None)
            if primitive.is_reduction:  # Its kernel would have done that work as it read.
                return _Epilogue()
            if (
                primitive is partial_sums_p
                and fused[equation.inputs[0]]
                and equation.inputs[0].type.size == result.type.size
            ):
                totals.append(equation.outputs[0])
            # What comes back from later products, as a cotangent does, is too late.
            is_late = any(x not in fused and self.ancestors[x] & self.bits[result] for x in equation.inputs)
            if (
                made is None
                or made in fused
                or is_late
                or not (primitive.role is Role.ELEMENTWISE or only_moves(equation))
            ):
                continue
            stays = primitive.role is Role.ELEMENTWISE or primitive.keeps_bytes
            fused[made] = stays and all(fused.get(x, True) for x in equation.inputs)
            operations += cost.operation_cost(primitive.name) if fused[made] and not primitive.keeps_bytes else 0
            for user in users[made]:
                heapq.heappush(waiting, user)
        nbytes = 2 * result.type.nbytes
        saved = cost.streaming(self.machine, nbytes, operations * result.type.size) if operations else 0.0
        return _Epilogue(operations, saved, tuple(totals))


def _in_parts(product: Equation, result: Var) -> list[Equation]:
    """`product`, which gives the sums over parts of the depth, and the equations that add those up."""
    (parts,), line = product.outputs, product.line
    sums = result if parts.type.dtype == result.type.dtype else Var(result.type.with_dtype(parts.type.dtype))
    equations = [product, Equation(reduce_sum_p, (parts,), {"axes": (0,)}, (sums,), line)]
    narrowing = Equation(convert_p, (sums,), {"dtype": result.type.dtype, "weak_type": False}, (result,), line)
    return equations if sums is result else [*equations, narrowing]
