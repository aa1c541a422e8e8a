"""Plans for a GPU, made and run without one: kernels in the IR's interpreter, and the library's products in NumPy."""

import numpy as np

import ofx
from ofx import compiler
from ofx.backends.gpu.compiled_module import Toolchain
from ofx.backends.gpu.driver import Hardware
from ofx.compiler.planning import plan as steps
from ofx.core.ir import dtypes
from ofx.core.ir.types import ArrayType
from ofx.core.tracing.staging import stage
from ofx.kernel import interpreter

CARDS = {
    "sm_90": Hardware("sm_90", 32, 132, 48 * 1024, 227 * 1024, blas_bytes=("int8", "float8_e4m3fn", "float8_e5m2")),
    "gfx942": Hardware("gfx942", 64, 304, 64 * 1024, 64 * 1024),
    # With few processors, small arrays are cut as large ones are. Without a library, every product is generated.
    "small": Hardware("sm_80", 32, 6, 48 * 1024, 48 * 1024, has_blas=False, runs_branches=True),
}


class NoDriver:
    name = "none"

    def compiler_version(self):
        return ""


def target_for(card):
    return Toolchain(NoDriver(), CARDS[card]).target()


def staged(function, *arguments):
    """The program of a function of arrays, and its arguments, with those that it closes over."""
    types = [ArrayType(x.shape, np.dtype(x.dtype)) for x in arguments]
    # A run of the tests on a card asks for the highest precision, which has other plans.
    with ofx.default_matmul_precision("default"):
        program, captured = stage(lambda *xs: ofx.tree.leaves(function(*xs)), types)
    return program, [*map(np.asarray, captured), *arguments]


def plan_of(function, *arguments, card="sm_90"):
    return compiler.lower(staged(function, *arguments)[0], target_for(card))


def nests(plan, kind):
    launches = [step for step in steps.walk(plan.steps) if isinstance(step, steps.Launch)]
    return [call.kernel for launch in launches for call in launch.calls if isinstance(call.kernel, kind)]


def run_plan(plan, arguments, result_types):
    memory = {
        "argument": [np.frombuffer(bytearray(np.asarray(x).tobytes()), np.uint8) for x in arguments],
        "result": [np.full(nbytes, 0xFF, np.uint8) for nbytes in plan.result_bytes],
        "arena": np.full(plan.arena_bytes, 0xFF, np.uint8),
    }

    def at(buffer):
        space = memory[buffer.space]
        return space[buffer.place :][: buffer.nbytes] if buffer.space == "arena" else space[buffer.place]

    def matrices(side, product, rows, columns):
        dtype = product.codings[side is product.right] if product.codings else product.dtype
        assert dtype.itemsize > 1 or (side.transposed, side.leading % 16, side.offset % 16) == (
            side is product.right,
            0,
            0,
        )
        strides = side.batch_stride, *((1, side.leading) if side.transposed else (side.leading, 1))
        places = sum(i * stride for i, stride in zip(np.ogrid[: product.batch, :rows, :columns], strides))
        return at(side.buffer).view(dtype)[side.offset + places].astype(dtypes.accumulator(product.result_dtype))

    def run(listed):
        for step in listed:
            match step:
                case steps.Launch():
                    for kernel, buffers in step.calls:
                        interpreter.run(kernel, list(map(at, buffers)))
                case steps.Product():
                    product = matrices(step.left, step, step.m, step.k) @ matrices(step.right, step, step.k, step.n)
                    at(step.result).view(step.result_dtype)[:] = product.reshape(-1)
                case steps.Copy():
                    at(step.destination)[:] = at(step.source)
                case steps.Repeat():
                    for iteration in range(step.count):
                        at(step.counter).view(np.int32)[:] = iteration
                        run(step.body)
                case steps.While():
                    while at(step.flag)[0]:
                        run(step.body)
                case steps.Branch():
                    run(step.branches[at(step.index).view(np.int32)[0]])
                case steps.Routine(name="order_in_lanes", operands=[(keys, type)], results=[(order, _)]):
                    rows = at(keys).view(type.dtype).reshape(type.shape)
                    at(order).view(np.int32)[:] = rows.argsort(1, kind="stable").reshape(-1)
                case _:
                    raise NotImplementedError(step)

    run(plan.steps)
    return [x.view(type.dtype).reshape(type.shape) for x, type in zip(memory["result"], result_types)]


def check(function, arguments, card=None, tolerance=0.0, *, has_nan=False):
    """Compares with the program's own interpreter: the interpreted plan for `card`, or else the default device."""
    program, given = staged(function, *arguments)
    if card:
        results = run_plan(compiler.lower(program, target_for(card)), given, program.output_types)
    else:
        results = ofx.tree.leaves(ofx.jit(function)(*arguments))
    for got, want in zip(results, program.interpret(*given), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.asarray(got).astype(np.float64), want.astype(np.float64)
        allowed = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed, equal_nan=has_nan)
