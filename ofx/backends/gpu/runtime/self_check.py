"""Trying each kind of kernel on a card's matrix cores once, before any result of theirs is believed."""

import dataclasses
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from ofx import compiler, lax
from ofx.backends.gpu.compiled_module import MatrixPath, Toolchain, matrix_paths
from ofx.backends.gpu.runtime.context import Context
from ofx.backends.gpu.runtime.executable import GpuExecutable
from ofx.compiler.cache import cached
from ofx.core.ir import dtypes
from ofx.core.ir.types import Shape
from ofx.core.tracing.array import Array, type_of
from ofx.core.tracing.staging import stage_closed
from ofx.lax.primitives.convolution import Sliding

# Rounding to bfloat16 stays well below this, and one element in the wrong lane does not.
_TOLERANCE = 0.03
_faults: dict[str, str] = {}
_lock = threading.Lock()


def _multiply(x: Array, y: Array, left: int, right: int) -> Array:
    return lax.dot_general(x, y, (((left,), (right,)), ((), ())), "default", dtypes.float32)


def _attention(q: Array, k: Array, v: Array) -> list[Array]:
    def spread(x: Array) -> Array:
        return lax.broadcast_in_dim(x, (len(q), len(k)), (0,))

    scores = lax.mul(_multiply(q, k, 1, 1), 0.25)
    weights = lax.exp(lax.sub(scores, spread(lax.reduce_max(scores, (1,)))))
    weights = lax.div(weights, spread(lax.reduce_sum(weights, (1,))))
    return [_multiply(lax.convert_element_type(weights, v.dtype), v, 1, 0)]


def _convolution(x: Array, kernel: Array, cotangent: Array) -> list[Array]:
    rows = lax.reshape(Sliding((1,), ((1, 1),), (1,), (1,)).patches(x, (3,)), (len(cotangent), kernel.shape[1]))
    return [_multiply(rows, kernel, 1, 1), _multiply(rows, cotangent, 0, 0)]


def _product(x: Array, y: Array) -> list[Array]:
    sums = dtypes.int32 if x.dtype == dtypes.int8 else dtypes.float32
    return [lax.dot_general(x, y, (((1,), (1,)), ((), ())), "default", sums)]


_TRIALS: dict[str, tuple[Callable[..., list[Array]], list[Shape]]] = {
    "attention": (_attention, [(80, 64), (128, 64), (128, 64)]),
    "convolution": (_convolution, [(2, 40, 64), (64, 192), (80, 64)]),
    "product": (_product, [(16, 32), (16, 32)]),
}


def try_path(path: MatrixPath, toolchain: Toolchain, context: Context) -> str:
    """What is wrong with a small program on that path, compared with the plain computation in NumPy; or nothing."""
    function, shapes = _TRIALS[path.kind]
    arguments = [
        np.random.default_rng(seed).normal(0, 9 if path.dtype == dtypes.int8 else 1, shape).astype(path.dtype)
        for seed, shape in enumerate(shapes)
    ]
    program = stage_closed(function, list(map(type_of, arguments)))
    plan = compiler.lower(program, dataclasses.replace(toolchain.target(), product_dtypes=frozenset()))
    assert matrix_paths(plan) == (path,)
    run = GpuExecutable(toolchain.assemble(plan), context)
    with context:
        memories = run(*map(context.upload, arguments))
        for memory, want in zip(memories, program.interpret(*arguments)):
            got = context.read(memory.address, np.empty_like(want, order="C"))
            if not (error := np.abs(got - want).max() / np.abs(want).max()) <= _TOLERANCE:
                return f"is off by {error:.2g} of the result"
    return ""


def find_fault(paths: tuple[MatrixPath, ...], card: str, toolchain: Toolchain, context: Context) -> str:
    """The first fault of `paths` on this kind of card, or nothing. The compile cache remembers each verdict."""
    for path in paths:
        key = f"matrix cores {card} {toolchain.target().key} {path}"
        with _lock:
            if key not in _faults:
                _faults[key] = cached(key, partial(try_path, path, toolchain, context))
        if _faults[key]:
            return f"{path.kind} in {path.dtype.name} on the matrix cores {_faults[key]}"
    return ""
