"""Spelling a matrix's diagonal, and an update of one element in each row, so that its rows stay apart."""

from collections.abc import Sequence
from typing import Any

from ofx.compiler.passes.scatters import one_update_a_row
from ofx.compiler.passes.simplify import Simplifier
from ofx.core.ir import dtypes
from ofx.core.ir.program import Equation, Program
from ofx.core.tracing import basics
from ofx.core.tracing.array import Array
from ofx.core.tracing.primitive import Params, Primitive, Role
from ofx.lax.primitives.elementwise import eq_p
from ofx.lax.primitives.indexing import gather_p, scatter_p
from ofx.lax.primitives.movement import iota_p, pad_p, reshape_p, slice_p


def with_rows_apart(program: Program, least: int) -> Program:
    """For arrays of `least` elements or more."""
    if not any(_may_join_rows(equation, least) for equation in program.equations):
        return program
    with _Rows(least) as trace:
        inputs = [trace.new_input(type) for type in program.input_types]
        return trace.finish(inputs, program(*inputs))[0].pruned()


def _may_join_rows(equation: Equation, least: int) -> bool:
    arrays = *equation.inputs, *equation.outputs
    return equation.primitive in (slice_p, pad_p, gather_p, scatter_p) and max(x.type.size for x in arrays) >= least


class _Rows(Simplifier):
    def __init__(self, least: int) -> None:
        super().__init__()
        self.least = least

    def rewrite(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        rules = {
            slice_p: self._diagonal,
            reshape_p: self._on_diagonal,
            gather_p: self._gather,
            scatter_p: self._scatter,
        }
        rule: Any = rules.get(primitive)
        result = rule(*operands, **params) if rule and operands[0].size >= self.least else NotImplemented
        return super().rewrite(primitive, operands, params) if result is NotImplemented else result

    def _diagonal(self, flat: Array, **params: Any) -> Any:
        """Every element of a flattened square that is a row and a column further on."""
        if not (equation := self.producer(flat, reshape_p)):
            return NotImplemented
        (x,), lead, side = self.operands_of(equation), flat.shape[:-1], params["strides"][-1] - 1
        wanted = {"starts": (0,) * flat.ndim, "limits": flat.shape, "strides": (*[1] * len(lead), side + 1)}
        if x.shape != (*lead, side, side) or params != wanted:
            return NotImplemented
        rows = iota_p.bind(dtype=dtypes.int32, shape=x.shape[:-1], axis=len(lead))
        return gather_p.bind(x, rows, axes=(flat.ndim,), batch=flat.ndim)

    def _on_diagonal(self, flat: Array, *, shape: tuple[int, ...]) -> Any:
        """The transpose of that."""
        if not (equation := self.producer(flat, pad_p)):
            return NotImplemented
        (diagonal, filler), lead = self.operands_of(equation), flat.shape[:-1]
        side = diagonal.shape[-1]
        is_spread = tuple(equation.params["config"]) == (*[(0, 0, 0)] * len(lead), (0, 0, side))
        if shape != (*lead, side, side) or not is_spread:
            return NotImplemented
        rows, columns = (iota_p.bind(dtype=dtypes.int32, shape=shape, axis=len(lead) + axis) for axis in (0, 1))
        spread = basics.broadcast_in_dim(diagonal, shape, tuple(range(flat.ndim)))
        return basics.select(eq_p.bind(rows, columns), spread, basics.broadcast_to(filler, shape))

    def _gather(self, x: Array, *indices: Array, **params: Any) -> Any:
        """The diagonal of elementwise work is that work on diagonals, whichever way its other users cut it."""
        equation = self.producer(x)
        is_diagonal = len(indices) == 1 and self.counted_axis(indices[0]) == params["batch"] - 1
        if not (is_diagonal and equation and equation.primitive.role is Role.ELEMENTWISE):
            return NotImplemented
        operands = [gather_p.bind(y, *indices, **params) if y.shape else y for y in self.operands_of(equation)]
        return equation.primitive.bind(*operands, **equation.params)

    def _scatter(self, x: Array, updates: Array, *indices: Array, **params: Any) -> Any:
        batch = params["batch"]
        if len(indices) > 1:
            return self._with_more_batch(scatter_p, [x, updates, *indices], params)
        if not batch or indices[0].shape[batch:] not in ((), (1,)) or indices[0].dtype.itemsize < 4:
            return NotImplemented
        return one_update_a_row(x, updates, indices[0], params["axes"][0], batch, params["combine"])
