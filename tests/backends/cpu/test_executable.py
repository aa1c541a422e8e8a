"""Control steps, memory and threads."""

import _thread
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ofx
from ofx.backends.cpu import backend
from ofx.backends.cpu.runtime import memory
from ofx.compiler.planning.plan import Branch, Buffer, Copy, Repeat, While
from ofx.core.ir import dtypes
from ofx.core.ir.index import ZERO
from ofx.core.ir.scalar import apply, const
from ofx.core.ir.types import ArrayType
from tests.backends.cpu.harness import I32, axes, compiled, kernel, launch, load, store

SIZE = 300_001
X = np.arange(SIZE, dtype=I32)
ARGUMENT, RESULT, SPARE = (Buffer(space, 0, X.nbytes) for space in ("argument", "result", "arena"))
NUMBER, FLAG = Buffer("arena", 2**21, 4), Buffer("arena", 2**21 + 256, 1)


def add(amount, source, destination, *others):
    rows, (i,) = axes(SIZE)
    return launch(kernel(rows, store(1, i, apply("add", load(0, i, I32), amount))), source, destination, *others)


def program(*steps, donations=()):
    return compiled(steps, [X], [ArrayType(X.shape, I32)], 2**22, donations)


def counting():
    step = add(load(2, ZERO, I32), SPARE, SPARE, NUMBER)
    return program(Copy(SPARE, ARGUMENT), Repeat(10, NUMBER, (step,)), Repeat(0, NUMBER, (step,)), Copy(RESULT, SPARE))


def test_repeat_counts_and_any_strides_are_accepted():
    run = counting()
    for x in (X, X[::-1], np.broadcast_to(np.int32(3), SIZE)):
        assert_array_equal(run(x)[0], x + 45)
    with pytest.raises(TypeError, match="takes 1 arrays, but was given 2"):
        run(X, X)


def test_while_and_branch():
    first = load(0, ZERO, I32)
    stores = store(1, ZERO, apply("lt", first, const(20, I32))), store(2, ZERO, apply("rem", first, const(3, I32)))
    decide = launch(kernel([], *stores), RESULT, FLAG, NUMBER)
    branch = Branch(NUMBER, tuple((add(const(amount, I32), RESULT, RESULT), decide) for amount in (1, 4, 7)), ())
    run = program(Copy(RESULT, ARGUMENT), decide, While(FLAG, (branch,), ()))
    assert_array_equal(run(X)[0], X + 24)  # 0, 1, 5, 12, 13, 17, 24
    assert_array_equal(run(X + 20)[0], X + 20)


def test_an_endless_loop_can_be_cancelled():
    run = program(launch(kernel([], store(0, ZERO, const(True, np.dtype(bool)))), FLAG), While(FLAG, (), ()))
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        run(X)
    assert_array_equal(counting()(X)[0], X + 45)


def test_donation_reuses_memory_only_if_nothing_else_sees_it():
    run = program(add(const(1, I32), ARGUMENT, ARGUMENT), donations=((0, 0),))
    x = backend.upload(X, backend.devices()[0])
    (y,) = run(x)
    assert np.shares_memory(x, y)
    del x
    seen = backend.download(y, ArrayType(y.shape, y.dtype))
    assert_array_equal(run(y)[0], X + 2)
    assert_array_equal(seen, X + 1)
    assert_array_equal(run(X)[0], X + 1)
    assert X[0] == 0


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.key, dtypes.complex64], ids=str)
@pytest.mark.parametrize("size", [0, 3, 2**16])
def test_any_dtype_can_be_donated(dtype, size):
    x = backend.upload(np.full(size * dtype.itemsize, 7, np.uint8).view(dtype), backend.devices()[0])
    (y,) = compiled([], [x], [ArrayType((1, size), dtype)], donations=((0, 0),))(x)
    assert (y.shape, y.dtype, y.tobytes()) == ((1, size), dtype, x.tobytes())


def test_a_block_is_recycled_only_after_its_last_view():
    blocks = memory.BlockCache(limit=2**20)
    view = np.ndarray(10, I32, blocks.lend(2**16))[2:]
    assert blocks.free_bytes == 0
    del view
    assert blocks.free_bytes >= 2**16
    held = [blocks.lend(2**16) for _ in range(40)]
    assert blocks.free_bytes == 0
    held.clear()
    assert 2**19 < blocks.free_bytes <= 2**20
    with pytest.raises(MemoryError, match="no room"):
        blocks.lend(2**60)


def test_python_threads_share_one_program():
    run = counting()
    with ThreadPoolExecutor(4) as pool:
        for number, (result,) in enumerate(pool.map(lambda number: run(X + number), range(60))):
            assert_array_equal(result, X + number + 45)


def test_workers_sleep_when_idle_and_wake_again():
    run = counting()
    run(X)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.1
    assert_array_equal(run(X)[0], X + 45)


def test_explain_shows_llvm_ir_and_refuses_other_architectures():
    x = ofx.ShapeDtypeStruct((64, 64), np.float32)
    with ofx.default_device(backend.devices()[0]):
        report = ofx.explain(lambda a: ofx.numpy.tanh(a @ a))(x)
    assert [kernel.kind for kernel in report.kernels] == ["fused"]
    assert "define void" in report.kernels[0].source and "llvm.fma.v" in report.kernels[0].source
    with pytest.raises(ValueError, match="not for 'sparc'"):
        backend.explain(None, "sparc", frozenset())


def python(script, **environment):
    command = [sys.executable, "-c", script]
    root = os.path.dirname(os.path.abspath(__file__)) + "/../../.."
    return subprocess.run(command, env=os.environ | environment, cwd=root, capture_output=True, text=True, timeout=100)


def test_more_threads_than_cores_and_a_forked_child():
    script = """
import os
from tests.backends.cpu.test_executable import X, counting
run = counting()
check = lambda: all((run(X)[0] == X + 45).all() for _ in range(20))
assert check()
if not (child := os.fork()):
    os._exit(0 if check() else 1)
assert os.waitpid(child, 0)[1] == 0 and check()
"""
    finished = python(script, OFX_CPU_THREADS="13")
    assert finished.returncode == 0, finished.stderr


def test_devices_load_no_compiler():
    script = """
import sys
import ofx
from ofx.backends.cpu import backend
print(len(backend.devices()), "llvmlite" in sys.modules)
"""
    assert python(script, OFX_CPU_DEVICES="3").stdout == "3 False\n"
    assert "OFX_CPU_DEVICES must be a whole number" in python(script, OFX_CPU_DEVICES="many").stderr


def test_a_view_is_made_dense_once_for_all_calls():
    values = np.arange(200.0 * 300, dtype=np.float32).reshape(200, 300)
    with ofx.default_device(backend.devices()[0]):
        constant, *views = (ofx.numpy.asarray(values).T for _ in range(5))
        add = ofx.jit(lambda x: x + constant)
        for view in views:
            assert not np.asarray(view).flags.c_contiguous
            assert_array_equal(add(view), 2 * values.T)
    assert all(np.asarray(x).flags.c_contiguous for x in (constant, *views))
    assert_array_equal(views[-1], values.T)
