"""Runs hand-built kernels and plans on the CPU backend."""

import ctypes
import mmap

import numpy as np

from ofx.backends.cpu import compiled_module
from ofx.backends.cpu.runtime import executable
from ofx.compiler.planning.plan import Buffer, Call, Launch, Plan
from ofx.core.ir import scalar
from ofx.core.ir.index import Axis
from ofx.core.ir.types import ArrayType
from ofx.kernel.loop_ir import Kernel, Store

F32, I32 = np.dtype("f4"), np.dtype("i4")


def axes(*extents):
    made = tuple(Axis(f"a{number}", extent) for number, extent in enumerate(extents))
    return made, [axis.as_index() for axis in made]


def load(slot, offset, dtype=F32, guard=None):
    return scalar.Load(np.dtype(dtype), slot, offset, guard)


def store(slot, offset, value, guard=None, combine=None):
    return Store(slot, offset, value, guard, combine)


def kernel(rows, *stores, columns=(), passes=(), loops=(), splits=1):
    return Kernel(tuple(rows), tuple(columns), tuple(passes), tuple(loops), stores, splits)


def launch(kernel, *buffers):
    return Launch((Call(kernel, buffers),), ())


def compiled(steps, arguments, result_types, arena=0, donations=()):
    sizes = tuple(x.nbytes for x in arguments), tuple(type.nbytes for type in result_types)
    return executable.load(compiled_module.assemble(Plan(*sizes, arena, donations, tuple(steps))), result_types)


def buffers(space, values):
    return [Buffer(space, place, value.nbytes) for place, value in enumerate(values)]


def fenced(x, at_end):
    """A copy of `x` that touches a forbidden page, so that reading past it on that side ends the process."""
    page = mmap.PAGESIZE
    room = -(-x.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (block, block[page + room :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(x.shape, x.dtype, block, page + (room - x.nbytes) * at_end)
    copy[...] = x
    return copy


def call_fenced(program, arguments):
    program(*[fenced(x, at_end=False) for x in arguments])
    return program(*[fenced(x, at_end=True) for x in arguments])


def run(kernel, arguments, *shapes):
    """The kernel's first slots are the arguments, and the rest are results of these shapes."""
    types = [ArrayType(shape, dtype) for shape, dtype in zip(shapes, kernel.slots[len(arguments) :], strict=True)]
    steps = [launch(kernel, *buffers("argument", arguments), *buffers("result", types))]
    return call_fenced(compiled(steps, arguments, types), arguments)


def run_in_place(kernel, target, *arguments):
    """Slot 0 starts as `target`, and is the result."""
    arguments = [target, *arguments]
    steps = [launch(kernel, *buffers("argument", arguments))]
    return compiled(steps, arguments, [ArrayType(target.shape, target.dtype)], donations=((0, 0),))(*arguments)[0]


def elementwise(build, *arguments):
    """The values that `build` makes of the arguments' elements: one, or a list."""
    rows, (i,) = axes(len(arguments[0]))
    built = build(*[load(slot, i, x.dtype) for slot, x in enumerate(arguments)])
    values = built if isinstance(built, list) else [built]
    stores = [store(len(arguments) + number, i, value) for number, value in enumerate(values)]
    results = run(kernel(rows, *stores), arguments, *[arguments[0].shape] * len(values))
    return results if isinstance(built, list) else results[0]


def normal(*shape, dtype=F32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)
