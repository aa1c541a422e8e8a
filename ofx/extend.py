"""Adding operations of your own: a primitive with its rules, or a HIP kernel. docs/extending.md has examples."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ofx.callbacks import result_types
from ofx.core import tree
from ofx.core.debug.errors import ShapeError
from ofx.core.ir.program import Equation, Program
from ofx.core.ir.types import ArrayType
from ofx.core.tracing import primitive
from ofx.core.tracing.array import Array, ArrayLike, as_array
from ofx.core.tracing.basics import batch_size, move_batch
from ofx.core.tracing.primitive import Batched, Linear
from ofx.core.tracing.staging import stage
from ofx.lax.primitives.callback import VMAP_METHODS, HostFunction, hip_kernel_p, pure_callback_p

__all__ = ["ArrayType", "Batched", "Linear", "Primitive", "batch_size", "hip_kernel", "move_batch"]

_MAX_THREADS, _MAX_BLOCKS, _MAX_WORDS = 1024, 2**31 - 1, 480


class Primitive(primitive.Primitive):
    """An operation with rules of its own. Subclass it, make one instance, and call its `bind`.

    Define `infer`, and either `compute`, in ofx operations, or `evaluate`, in NumPy, which runs on the host even
    if the arrays are on a GPU. `jvp`, `transpose` and `batch` are needed only by the transformations that use them.
    Each rule takes the operands and then, by keyword, the hashable parameters that `bind` was given.
    """

    eager_limit = -1

    def bind(self, *operands: ArrayLike, **params: Any) -> Any:
        arrays = list(map(as_array, operands))
        if primitive.current_trace() is primitive.EAGER:
            return self._checked(self.compute(*arrays, **params), arrays, params)
        return super().bind(*arrays, **params)

    def compute(self, *operands: Array, **params: Any) -> Any:
        """The result from other operations, which are compiled and fused as usual."""
        if not self._has_evaluate:
            raise NotImplementedError(f"The primitive {self.name} needs a `compute` or an `evaluate` method.")

        def flat(*values: np.ndarray) -> Sequence[Any]:
            return self._listed(self.evaluate(*values, **params))

        types = tuple(self._listed(self.infer(*[x.type for x in operands], **params)))
        function = HostFunction(flat, self.name)
        results = pure_callback_p.bind(*operands, function=function, types=types, vmap_method="sequential")
        return results if self.multiple_results else results[0]

    def expand(self, *operands: Array, **params: Any) -> Any:
        results = self._staged([x.type for x in operands], params)(*operands)
        return self._checked(results if self.multiple_results else results[0], operands, params)

    def interpret(self, equation: Equation, operands: Sequence[np.ndarray]) -> Any:
        if self._has_evaluate:
            return super().interpret(equation, operands)
        program = self._staged([x.type for x in equation.inputs], equation.params)
        results = program.without_effects.interpret(*operands)
        return results if self.multiple_results else results[0]

    @property
    def _has_evaluate(self) -> bool:
        return type(self).evaluate is not primitive.Primitive.evaluate

    def _staged(self, types: Sequence[ArrayType], params: dict[str, Any]) -> Program:
        program, captured = stage(lambda *values: self._listed(self.compute(*values, **params)), types)
        if captured:
            raise ShapeError(f"{self.name} computes with a {captured[0].type} from outside. Pass that as an operand.")
        return program

    def _listed(self, result: Any) -> Sequence[Any]:
        return result if self.multiple_results else [result]

    def _checked(self, result: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
        inferred = self._listed(self.infer(*[x.type for x in operands], **params))
        computed = [x.type for x in self._listed(result)]
        if len(computed) != len(inferred) or not all(map(ArrayType.matches, computed, inferred)):
            raise ShapeError(f"{self.name} computes {computed}, but its `infer` says {list(inferred)}.")
        return result


def hip_kernel(
    source: str, name: str, *, reference: Callable[..., Any] | None = None, vmap_method: str | None = "sequential"
) -> Callable[..., Any]:
    """The `extern "C" __global__` function `name` of `source`, as `f(*operands, results, blocks, threads, numbers)`.

    The kernel takes a pointer to each operand, then to each result, all dense and row-major, and then each of
    `numbers` as a `long long`. It must write all of its results, which `results` describes as for `pure_callback`.
    On a CPU, `reference` runs in its place, on NumPy arrays. `ofx.custom_vjp` or `custom_jvp` gives it a derivative.
    """
    if not (isinstance(source, str) and isinstance(name, str) and name.isidentifier() and name in source):
        raise ValueError(f"hip_kernel needs source text and the name of a function in it, but got the name {name!r}.")
    if vmap_method not in VMAP_METHODS[:3]:
        raise ValueError(f"A kernel's grid is for one example, so vmap_method is one of {VMAP_METHODS[:3]}.")
    function = reference and HostFunction(lambda *values: tree.leaves(reference(*values)), name)

    def launch(*operands: ArrayLike, results: Any, blocks: int, threads: int = 256, numbers: Sequence[int] = ()) -> Any:
        types, structure = result_types(results)
        blocks, threads, *words = map(operator.index, (blocks, threads, *numbers))
        if not (0 <= blocks <= _MAX_BLOCKS and 1 <= threads <= _MAX_THREADS):
            raise ValueError(f"{name} cannot run on {blocks} blocks of {threads} threads.")
        if not types or len(operands) + len(types) + len(words) > _MAX_WORDS:
            raise ValueError(f"{name} needs at least one result, and at most {_MAX_WORDS} arguments.")
        kernel = {"source": source, "entry": name, "blocks": blocks, "threads": threads, "numbers": tuple(words)}
        arrays = map(as_array, operands)
        return structure.unflatten(
            hip_kernel_p.bind(*arrays, **kernel, function=function, types=types, vmap_method=vmap_method)
        )

    return launch
