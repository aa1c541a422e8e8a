"""Rewriting a program into the forms that kernels and libraries can carry out on one target."""

from collections.abc import Callable, Sequence
from typing import Any

from ofx.compiler import cost
from ofx.compiler.algorithms.factorizations import lower_routine
from ofx.compiler.algorithms.fourier import lower_fft, planar_fft_p
from ofx.compiler.algorithms.fourier_fusion import fuse_transforms
from ofx.compiler.algorithms.host_fourier import lower_host_fft
from ofx.compiler.algorithms.scans import lower_associative_scan
from ofx.compiler.algorithms.selection import lower_order_statistics
from ofx.compiler.algorithms.sorting import lower_sort
from ofx.compiler.passes import collectives, control_flow, movement, products, reductions, scatters
from ofx.compiler.passes.in_place import keep_in_place
from ofx.compiler.passes.narrow_logits import is_shifted_logit
from ofx.compiler.passes.scan_motion import move_work
from ofx.compiler.passes.simplify import Simplifier
from ofx.compiler.passes.small_types import widened_dot
from ofx.compiler.passes.stack_margins import with_margins_in_stacks
from ofx.compiler.primitives import coded_dot_p, quick_exp_p, ready_kernel_p, spill_p, uninitialized_p
from ofx.compiler.target import Target
from ofx.core.ir import dtypes
from ofx.core.ir.program import Literal, Program
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.array import Array
from ofx.core.tracing.basics import Reduction, add, broadcast_in_dim_p, reduce_sum_p, zero_like
from ofx.core.tracing.primitive import Params, Primitive, Role, under
from ofx.core.tracing.staging import StagedTracer
from ofx.lax.control.cond import cond_p
from ofx.lax.control.loops import while_p
from ofx.lax.control.scan import scan_p
from ofx.lax.primitives.elementwise import exp_p
from ofx.lax.primitives.fourier import fft_p
from ofx.lax.primitives.indexing import dynamic_update_slice_p, scatter_p
from ofx.lax.primitives.movement import concatenate_p
from ofx.lax.primitives.order_statistics import order_statistics_p
from ofx.lax.primitives.parallel_scan import associative_scan_p
from ofx.lax.primitives.products import dot_general_p
from ofx.lax.primitives.sorting import sort_p

# The longest reduction that a loop within a kernel writes out.
_UNROLLED_IN_A_LOOP = 32
# The least cost of an invariant function that is stored for a loop, and the most steps that may lead to it.
_TABULATED_COST, _LONGEST_RECIPE = 4, 32
# The largest such table that a CPU's cache is taken to hold.
_TABLE_BYTES = 2**21
# From this size on, an array of bytes is likely to be quantised weights, which are best widened as they are read.
_QUANTISED_BYTES = 2**15

# The results of a loop that runs in one kernel, or else why it had better not.
LoopPlanner = Callable[["Legalizer", Primitive, Sequence[Array], Params], list[Array] | str]


def legalize(program: Program, target: Target, plan_loop: LoopPlanner | None = None) -> Program:
    return Legalizer(target, plan_loop).stage(keep_in_place(program, target), program.input_types)[0]


class Legalizer(Simplifier):
    """Simplifies, and sends products, reductions, scatters and control flow to their own rules."""

    def __init__(self, target: Target, plan_loop: LoopPlanner | None = None, *, in_loop: bool = False) -> None:
        super().__init__()
        self.target, self.plan_loop = target, plan_loop
        self.in_loop = in_loop
        # Whether there is a loop anywhere around this, if only around the branch that it is.
        self.is_repeated: bool = in_loop or (isinstance(self.parent, Legalizer) and self.parent.is_repeated)
        if isinstance(self.parent, Legalizer):  # This body stays where it is, so its lines take their whole scope.
            self.outer_scopes = self.parent.outer_scopes

    def stage(
        self, function: Callable[..., Sequence[Array]], types: Sequence[ArrayType]
    ) -> tuple[Program, list[Array]]:
        with self:
            inputs = [self.new_input(type) for type in types]
            program, captured = self.finish(inputs, self.in_memory(function(*inputs)))
        program = program.pruned() if self.target.is_block else with_margins_in_stacks(program.pruned(), self.target)
        program = fuse_transforms(program, self.target)
        used = program.used_inputs[: len(captured)]
        variables = [var for var, keep in zip(program.inputs, (*used, *[True] * len(types))) if keep]
        return Program(variables, program.equations, program.outputs), [x for x, keep in zip(captured, used) if keep]

    def nested(self, *, in_loop: bool) -> "Legalizer":
        return Legalizer(self.target, self.plan_loop, in_loop=in_loop)

    def in_memory(self, arrays: Sequence[Array]) -> list[Array]:
        """`arrays`, with a variable in place of each literal."""
        return [self.record(spill_p, [x], {}) if isinstance(self.value_of(x), Literal) else x for x in arrays]

    def unshared(self, x: Array) -> Array:
        """`x`, to be overwritten. If it is a constant, filling another array is cheaper than copying this one."""
        filler = self.scalar_behind(x)
        return x if filler is x else self.record(broadcast_in_dim_p, [filler], {"shape": x.shape, "axes": ()})

    def rewrite(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if self.in_loop and self._is_invariant(primitive, operands, params):
            with under(self.parent):
                return primitive.bind(*operands, **params)
        if self.in_loop and self._is_worth_a_table(primitive, operands):
            with under(self.parent):
                return primitive.bind(*map(self._before_loop, operands), **params)
        if primitive is scan_p and not self.target.is_block and (results := move_work(operands, **params)):
            return results
        if primitive is scan_p or primitive is while_p:
            outcome = self.plan_loop(self, primitive, operands, params) if self.plan_loop else ""
            if not isinstance(outcome, str):
                return outcome
            lower = control_flow.lower_scan if primitive is scan_p else control_flow.lower_while
            return lower(self, operands, **params, reason=outcome)
        if primitive is cond_p:
            return control_flow.lower_cond(self, operands, **params)
        if primitive.is_barrier:
            return self.record(primitive, self.in_memory(operands), params)
        if not primitive.multiple_results and primitive is not uninitialized_p:
            type = primitive.infer(*[operand.type for operand in operands], **params)
            if 0 in type.shape:
                return uninitialized_p.bind(type=type)
        if primitive is sort_p:
            return lower_sort(self, self.target, operands, **params)
        if primitive is order_statistics_p:
            return lower_order_statistics(self.target, *operands, **params)
        if primitive is associative_scan_p:
            return lower_associative_scan(self, self.target, operands, in_loop=self.in_loop, **params)
        if primitive is planar_fft_p:
            return lower_fft(self, self.target, operands, **params)
        if primitive.name == fft_p.name and (results := lower_host_fft(self, self.target, *operands, **params)):
            return results
        if primitive.is_routine:
            results = lower_routine(self, self.target, primitive, operands, params)
            return self.record(primitive, self.in_memory(operands), params) if results is None else results
        if primitive.is_collective:
            return collectives.lower_collective(self, primitive, operands[0], params)
        if primitive is dot_general_p:
            return products.lower_product(self, self.target, *operands, **params, in_loop=self.in_loop)
        if primitive is coded_dot_p and self.target.is_block:
            return widened_dot(*operands, **params)
        if primitive is coded_dot_p:
            return products.lower_coded_dot(self.target, *operands, **params)
        if primitive is reduce_sum_p:
            product = products.sum_as_product(self, self.target, operands[0], params["axes"])
            if product is not None:
                return product
        if isinstance(primitive, Reduction):
            result = reductions.lower_reduction(self, primitive, *operands, **params)
            return self._from_zero(result, operands[0].size // result.size) if primitive is reduce_sum_p else result
        if primitive is exp_p and self.target.machine and is_shifted_logit(self, *operands):
            return quick_exp_p.bind(*operands)
        if primitive is scatter_p:
            return scatters.lower_scatter(self, *operands, **params)
        if primitive is concatenate_p and len(operands) > movement.MOST_JOINED:
            return movement.concatenate_in_groups(operands, **params)
        if primitive is dynamic_update_slice_p and operands[1].size in (0, operands[0].size):
            return operands[1 if operands[1].size else 0]
        return super().rewrite(primitive, operands, params)

    def _from_zero(self, total: Array, terms: int) -> Array:
        """A sum starts from 0.0, so it is never -0.0. One that is unrolled would start from its first term."""
        longest = _UNROLLED_IN_A_LOOP if self.in_loop else reductions.UNROLLED_EXTENT
        return add(total, zero_like(total)) if 0 < terms <= longest and dtypes.kind(total.dtype) == "f" else total

    def _is_worth_a_table(self, primitive: Primitive, operands: Sequence[Array]) -> bool:
        """Whether this is a costly function of invariants that are spread out, which a CPU's cache can hold."""
        if not self.target.vector_bytes or cost.operation_cost(primitive.name) < _TABULATED_COST:
            return False
        if primitive.role is not Role.ELEMENTWISE or max(x.type.nbytes for x in operands) > _TABLE_BYTES:
            return False
        pending = list(operands)
        for _ in range(_LONGEST_RECIPE):
            if not pending:
                return any(isinstance(x, StagedTracer) for x in operands)
            if isinstance(x := pending.pop(), StagedTracer) and x.owner is self:
                equation = self.producer(x)
                if not equation or equation.primitive.role is Role.OTHER or x.dtype.itemsize < 4:
                    break
                pending += self.operands_of(equation)
        return False

    def _before_loop(self, x: Array) -> Array:
        if not (equation := self.producer(x)):
            return x
        return equation.primitive.bind(*map(self._before_loop, self.operands_of(equation)), **equation.params)

    def _is_invariant(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> bool:
        """Whether to compute this once before the loop. Movement stays, since it is free where it is read."""
        if primitive.role is Role.MOVEMENT or primitive.holds_programs or primitive.is_barrier:
            return False
        may_never_end = primitive is ready_kernel_p and params["nest"].may_never_end
        if primitive.has_effects or primitive.is_foreign or may_never_end:  # The loop may run no times.
            return False
        if primitive.is_collective:  # The partitioner put it here, to save memory.
            return False
        if any(x.dtype.itemsize == 1 and x.size >= _QUANTISED_BYTES and dtypes.is_integer(x.dtype) for x in operands):
            return False
        owners = [operand.owner for operand in operands if isinstance(operand, StagedTracer)]
        return bool(owners) and self not in owners
