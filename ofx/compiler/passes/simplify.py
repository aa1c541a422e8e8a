"""Replaying a program into a simpler one: calls inlined, compositions expanded, repeats and constants folded."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ofx.compiler.passes.movement import reshape
from ofx.compiler.passes.trip_counts import trip_count
from ofx.core.equality import exactly
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Literal, Program, Var, programs_among, with_programs
from ofx.core.ir.types import ArrayType, Axes, Shape
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array, constant
from ofx.core.tracing.primitive import Access, Params, Primitive, Role
from ofx.core.tracing.staging import StagedTracer, StagingTrace
from ofx.lax.control.loops import while_p
from ofx.lax.control.scan import scan_p
from ofx.lax.primitives.elementwise import div_p, lt_p, mul_p
from ofx.lax.primitives.indexing import dynamic_slice_p, gather_p, scatter_p
from ofx.lax.primitives.movement import iota_p, reshape_p


def simplify(program: Program, before_partitioning: bool = False) -> Program:
    key = "simplified for a mesh" if before_partitioning else "simplified"
    if key not in program.derived:
        with Simplifier(before_partitioning) as trace:
            inputs = [trace.new_input(type) for type in program.input_types]
            program.derived[key] = trace.finish(inputs, program(*inputs))[0].pruned()
    return program.derived[key]


class Simplifier(StagingTrace):
    """Records what is left of each primitive once it is rewritten. No rewrite changes a result's bits."""

    def __init__(self, before_partitioning: bool = False) -> None:
        super().__init__()
        self.before_partitioning = before_partitioning
        self._recorded: dict[Any, Any] = {}
        self._operands: dict[int, Sequence[Array]] = {}

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        names = [x if isinstance(x, Var) else (x.type.dtype, x.value.tobytes()) for x in map(self.value_of, operands)]
        key = (primitive, *names, *params.items())
        if (earlier := self._recorded.get(key)) and exactly(earlier[0]) == exactly(tuple(params.values())):
            return earlier[1]
        result = self.rewrite(primitive, operands, params)
        if result is NotImplemented:
            result = self.record(primitive, operands, params)
        has_effects = primitive.holds_programs and any(inner.has_effects for inner in programs_among(params))
        if primitive.allows_cse and not (has_effects or primitive.has_effects):
            self._recorded[key] = tuple(params.values()), result
        return result

    def record(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """Adds an equation as it is."""
        result = StagingTrace.process(self, primitive, operands, params)
        self._operands[id(self.equations[-1])] = operands
        return result

    def finish(self, inputs: Sequence[StagedTracer], outputs: Sequence[Array]) -> tuple[Program, list[Array]]:
        # The tracers here refer back to the trace, and would wait for the garbage collector.
        self._recorded, self._operands = {}, {}
        return super().finish(inputs, outputs)

    def operands_of(self, equation: Equation) -> Sequence[Array]:
        return self._operands[id(equation)]

    def producer(self, x: Array, primitive: Primitive | None = None) -> Equation | None:
        """The equation of this trace that made `x`, if there is one and it applies `primitive`."""
        equation = x.equation if isinstance(x, StagedTracer) and x.owner is self else None
        return equation if equation and primitive in (None, equation.primitive) else None

    def rewrite(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """An equivalent result, or NotImplemented to record the primitive."""
        if primitive.expands_after_partitioning if self.before_partitioning else primitive.expands_after_sweeps:
            return NotImplemented
        if (expanded := primitive.expand(*operands, **params)) is not NotImplemented:
            return expanded
        if primitive.holds_programs:
            inner = partial(simplify, before_partitioning=self.before_partitioning)
            return self._rewrite_control_flow(primitive, operands, with_programs(params, inner))
        if primitive.role is Role.ELEMENTWISE:
            return self._rewrite_elementwise(primitive, operands, params)
        if primitive is reshape_p:
            return self._rewrite_reshape(operands[0], params["shape"])
        # Only a scatter that fills a constant, as a gather's gradient does: another is quicker in place.
        if primitive is gather_p or (primitive is scatter_p and self.scalar_behind(operands[0]) is not operands[0]):
            return self._with_more_batch(primitive, operands, params)
        if primitive is basics.transpose_p and (earlier := self.producer(operands[0], primitive)):
            permutation = tuple(earlier.params["permutation"][axis] for axis in params["permutation"])
            return basics.transpose(self.operands_of(earlier)[0], permutation)
        if primitive is basics.broadcast_in_dim_p:
            return self._rewrite_broadcast(operands[0], **params)
        return NotImplemented

    def _rewrite_control_flow(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if primitive is while_p and (length := trip_count(list(map(self.value_of, operands)), **params)):
            body, consts = params["body"], params["num_consts"]
            counts = {"length": length, "num_consts": consts, "num_carry": len(operands) - consts}
            return self.record(scan_p, operands, {"body": body, **counts, "reverse": False})
        return self.record(primitive, operands, params)

    def _rewrite_broadcast(self, x: Array, *, shape: Shape, axes: Axes) -> Any:
        if earlier := self.producer(x, basics.broadcast_in_dim_p):
            composed = tuple(axes[axis] for axis in earlier.params["axes"])
            return basics.broadcast_in_dim(self.operands_of(earlier)[0], shape, composed)
        return reshape(x, shape) if x.shape and x.size == math.prod(shape) else NotImplemented

    def _rewrite_reshape(self, x: Array, shape: Shape) -> Any:
        if earlier := self.producer(x, reshape_p):
            return reshape(self.operands_of(earlier)[0], shape)
        # A reshape shares its operand's memory, and a literal has none.
        if (filler := self.scalar_behind(x)) is not x or isinstance(self.value_of(x), Literal):
            return basics.broadcast_to(filler, shape)
        return NotImplemented

    def _with_more_batch(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """`x[arange(len(x)), labels]` picks from each row by itself, as `take_along_axis` does."""
        axes, batch = params["axes"], params["batch"]
        arrays, (first, *others) = operands[: -len(axes)], operands[-len(axes) :]
        if not others or batch != self.counted_axis(first) or first.shape[batch] != arrays[0].shape[axes[0]]:
            return NotImplemented
        rest = tuple(axis + (axis < axes[0]) for axis in axes[1:])
        x = basics.move_axis(arrays[0], axes[0], batch)
        result = primitive.bind(x, *arrays[1:], *others, **params | {"axes": rest, "batch": batch + 1})
        return basics.move_axis(result, batch, axes[0]) if primitive is scatter_p else result

    def counted_axis(self, x: Array) -> int | None:
        """The axis along which the integers `x` count up from zero, if they do."""
        if x.dtype not in (dtypes.int32, dtypes.int64) or not (equation := self.producer(x)):
            return None
        if equation.primitive is iota_p:
            return equation.params["axis"] if max(x.shape) < 2**31 else None
        if equation.primitive not in (basics.broadcast_in_dim_p, reshape_p):
            return None
        (source,) = self.operands_of(equation)
        if (axis := self.counted_axis(source)) is None or source.shape[axis] < 2:
            return None
        if equation.primitive is basics.broadcast_in_dim_p:
            return equation.params["axes"][axis]
        return x.shape.index(x.size) if source.shape[axis] == x.size and x.size in x.shape else None

    def scalar_behind(self, x: Array) -> Array:
        """The 0-d array that `x` is a broadcast of, or else `x`."""
        equation = self.producer(x, basics.broadcast_in_dim_p)
        return self.operands_of(equation)[0] if equation and not equation.inputs[0].type.shape else x

    def _rewrite_elementwise(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if primitive is basics.convert_p and operands[0].dtype == params["dtype"]:
            return operands[0]
        shape = max([operand.type.shape for operand in operands], key=len)
        is_spread = any(self.producer(operand, basics.broadcast_in_dim_p) for operand in operands)
        if is_spread and any(map(operator.is_not, scalars := list(map(self.scalar_behind, operands)), operands)):
            return basics.broadcast_to(primitive.bind(*scalars, **params), shape)
        numbers = [value.value if isinstance(value, Literal) else None for value in map(self.value_of, operands)]
        if not shape and all(number is not None for number in numbers):
            dtype = primitive.infer(*[operand.type for operand in operands], **params).dtype
            with np.errstate(all="ignore"):
                return constant(primitive.evaluate(*numbers, **params), dtype)
        if primitive is basics.select_p and numbers[0] is not None:
            return basics.broadcast_to(operands[1 if numbers[0] else 2], shape)
        if primitive is basics.select_p and (result := self._select_in_part(*operands)) is not None:
            return result
        if primitive is lt_p and numbers[1] == 0 and self.counted_axis(operands[0]) is not None:
            return basics.zeros(ArrayType(shape, dtypes.bool_))
        if primitive in (mul_p, div_p) and dtypes.kind(operands[0].dtype) != "c":
            if numbers[1] == 1:
                return operands[0]
            if numbers[0] == 1 and primitive is mul_p:
                return operands[1]
        return self._before_broadcast(primitive, operands, params) if is_spread else NotImplemented

    def _select_in_part(self, condition: Array, *cases: Array) -> Array | None:
        """Choosing between an array and a small update of it, as a mapped loop or branch does, is a small update."""
        for new, old in (cases, cases[::-1]):
            equation = self.producer(new)
            if not equation or equation.params.get("combine", "set") != "set" or equation.primitive.is_opaque:
                continue
            if equation.primitive.accesses(equation) == {0: Access.UPDATE} and equation.inputs[0] is self.value_of(old):
                _, part, *places = self.operands_of(equation)
                if equation.primitive is scatter_p:
                    read = partial(gather_p.bind, axes=equation.params["axes"], batch=equation.params["batch"])
                else:
                    read = partial(dynamic_slice_p.bind, sizes=part.shape)
                parts = [part if case is new else read(old, *places) for case in cases]
                chosen = basics.select(read(condition, *places) if condition.shape else condition, *parts)
                return equation.primitive.bind(old, chosen, *places, **equation.params)
        return None

    def _before_broadcast(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        """If the operands are all broadcast alike, computes the few distinct elements and broadcasts those."""
        patterns, small = set(), []
        for operand in operands:
            if equation := self.producer(operand, basics.broadcast_in_dim_p):
                operand = self.operands_of(equation)[0]
                patterns.add((operand.shape, equation.params["shape"], equation.params["axes"]))
            elif operand.shape:
                return NotImplemented
            small.append(operand)
        if len(patterns) != 1:
            return NotImplemented
        _, shape, axes = patterns.pop()
        return basics.broadcast_in_dim(primitive.bind(*small, **params), shape, axes)
