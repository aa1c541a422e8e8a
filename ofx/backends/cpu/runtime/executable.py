"""A compiled module loaded into memory, as a function from NumPy arrays to NumPy arrays."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ofx.backends.cpu.codegen import llvm, products
from ofx.backends.cpu.codegen.steps import FIRST_RESULT, NUMBER, PYTHON
from ofx.backends.cpu.compiled_module import CompiledModule
from ofx.backends.cpu.runtime import blas, memory, routines
from ofx.backends.cpu.runtime.pool import Status, cancel, runtime, thread_count
from ofx.core.ir import dtypes
from ofx.core.ir.packing import stored
from ofx.core.ir.types import ArrayType
from ofx.core.runtime.backend import Executable


def load(compiled: CompiledModule, result_types: Sequence[ArrayType]) -> Executable:
    return LoadedModule(compiled, result_types).run


def _allocator(type: ArrayType) -> Callable[[], np.ndarray]:
    shape, dtype, nbytes = type.shape, type.dtype, type.nbytes
    if nbytes < memory.POOLED_BYTES:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, memory.blocks.lend(nbytes))


class LoadedModule:
    """Keeps nothing between calls, so any number of threads may run it at once."""

    def __init__(self, compiled: CompiledModule, result_types: Sequence[ArrayType]) -> None:
        self._runtime, result_types = runtime(), list(map(stored, result_types))
        kernels = {name for part in compiled.parts for name in part.functions if name.startswith(("kernel", "product"))}
        blas.load(compiled.symbols)
        self._library = llvm.Library(compiled.objects, kernels)
        addresses = self._library.addresses | self._runtime.addresses
        self._routines = list(map(routines.on_frame, compiled.routines))
        self._is_threaded, self._donations = compiled.is_threaded, compiled.donations
        self._argument_count, self._result_types = compiled.argument_count, result_types
        donated = dict(compiled.donations)
        self._new_results = [_allocator(type) for place, type in enumerate(result_types) if place not in donated]
        self._new_workspace = _allocator(ArrayType((compiled.workspace_bytes // 8 + 1,), dtypes.int64))
        self.arena_start = compiled.arena_start
        items = FIRST_RESULT + len(result_types) + compiled.argument_count
        self._tables = []
        for part in compiled.parts:
            steps, frames = part.steps.copy(), part.frames.copy()
            for row in np.flatnonzero(frames[:, 0] == PYTHON):
                frames[row] = NUMBER, id(self._routines[frames[row, 1]])
            for name, places in part.functions.items():
                steps[places] = addresses.get(name) or products.function_address(name)
            header = [self._runtime.pool, thread_count(), id(np.ndarray), items, len(part.frames)]
            self._tables.append(np.concatenate([np.array(header, np.int64), frames.ravel(), steps]))

    def run(self, *arguments: np.ndarray) -> list[np.ndarray]:
        """Runs a compiled module of one part."""
        results = [new() for new in self._new_results]
        if self._donations:
            arguments = self._take_donations(arguments, results)
        if self._is_threaded and self._runtime.idle_threads:
            self._runtime.start_workers()
        # Native code reads the arrays' addresses and layouts itself, which is much quicker than asking for them.
        status = self._runtime.run((self._tables[0], cancel.flag, self._new_workspace(), *results, *arguments))
        if not status:
            return results
        if status == Status.NOT_DENSE:
            dense = self._densified(arguments)
            if not self._runtime.run((self._tables[0], cancel.flag, self._new_workspace(), *results, *dense)):
                return results
        cancel.raise_cause()

    def prepare(self, arguments: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
        """The workspace, the results and the arguments, which in that order are the arrays that `run_part` takes."""
        results = [new() for new in self._new_results]
        dense = self._densified(self._take_donations(arguments, results) if self._donations else arguments)
        if self._is_threaded and self._runtime.idle_threads:
            self._runtime.start_workers()
        return self._new_workspace(), results, dense

    def run_part(self, number: int, arrays: Sequence[np.ndarray]) -> None:
        if self._runtime.run((self._tables[number], cancel.flag, *arrays)):
            cancel.raise_cause()

    def _densified(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(arguments) != self._argument_count:
            raise TypeError(f"The program takes {self._argument_count} arrays, but was given {len(arguments)}.")
        arrays = map(np.asarray, arguments)
        return [x if x.flags.c_contiguous and x.flags.aligned else memory.copy_of(x) for x in arrays]

    def _take_donations(self, arguments: Sequence[np.ndarray], results: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Completes `results` with the donated arguments' memory, or with copies where that is still visible."""
        owned = list(arguments)
        uses: dict[int, int] = {}
        for array in arguments:
            uses[id(array)] = uses.get(id(array), 0) + 1
        for result, argument in sorted(self._donations):
            array = arguments[argument]
            if uses[id(array)] > 1 or not memory.is_only_view(array):
                owned[argument] = memory.copy_of(np.asarray(array))
            type = self._result_types[result]
            results.insert(result, np.ndarray(type.shape, type.dtype, owned[argument]))
        return tuple(owned)
