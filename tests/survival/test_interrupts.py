"""Ctrl-C, on whichever backend is the default."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.core.runtime.threads import Task

pytestmark = pytest.mark.skipif("EMULATED_CARDS" in os.environ, reason="an emulated card works inside the host's calls")
FOREVER = 2**31 - 1


@contextmanager
def interrupted(after=0.25):
    """Sends SIGINT, as a terminal does, and expects the block and then another computation to end within a second."""
    check = ofx.jit(lambda x: lax.fori_loop(0, 5000, lambda i, x: x + i, x))
    assert check(0) == sum(range(5000))
    timer, start = threading.Timer(after, os.kill, [os.getpid(), signal.SIGINT]), time.monotonic()
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
    assert check(1) == 1 + sum(range(5000))
    assert time.monotonic() - start < after + 1


def in_one_kernel(x, count=FOREVER):
    return lax.fori_loop(0, count, lambda i, x: jnp.sin(x) + 1, x)


def with_products(x):
    return lax.fori_loop(0, FOREVER, lambda i, x: jnp.tanh(x @ x), x)


def with_callbacks(x):
    return lax.while_loop(lambda x: x[0, 0] > 0, lambda x: ofx.pure_callback(np.abs, x, x), x)


def until_zero(x):
    return lax.while_loop(lambda x: x.sum() > 0, lambda x: abs(x) / 2 + 1, x)


@pytest.mark.parametrize("loop", [in_one_kernel, with_products, with_callbacks, until_zero])
def test_an_endless_loop_stops(loop):
    x = jnp.ones((128, 128))
    run = ofx.jit(loop).lower(x).compile()
    for _ in range(2):
        with interrupted():
            run(x).block_until_ready()


def test_a_long_loop_is_right_after_one_was_cancelled():
    def count(x, steps):
        return lax.fori_loop(0, steps, lambda i, x: x * 3 + i, x)

    x, steps = jnp.ones(2, "uint32"), 5_000_003
    endless = ofx.jit(lambda x: in_one_kernel(x), donate_argnums=0).lower(y := jnp.ones(4) + 1).compile()
    with interrupted():
        endless(y)
    with pytest.raises(ofx.errors.DeletedArrayError):
        np.asarray(y)
    powers = np.cumprod(np.full(steps, 3, np.uint32), dtype=np.uint32)
    wanted = np.append(powers[-1], powers[-2::-1] * np.arange(steps - 1, dtype=np.uint32)).sum(dtype=np.uint32)
    got = ofx.jit(count, static_argnums=1)(x.astype("int32"), steps)
    assert got.astype("uint32").tolist() == [(int(wanted) + steps - 1) % 2**32] * 2


@pytest.mark.skipif(ofx.default_backend() != "cpu", reason="a GPU finishes a kernel that has no loop")
def test_one_huge_kernel_stops():
    x = jnp.linspace(0, 1, 400_000)
    run = ofx.jit(lambda x: jnp.exp(x[:, None] * x).sum(1)).lower(x).compile()
    with interrupted():
        run(x)


def test_a_loop_on_a_mesh_stops():
    mesh = ofx.make_mesh((min(ofx.device_count(), 2),), ("data",))
    x = ofx.device_put(np.ones(8, np.float32), ofx.NamedSharding(mesh, ofx.P("data")))
    run = ofx.jit(lambda x: in_one_kernel(x)).lower(x).compile()
    with interrupted():
        run(x)


def test_a_handler_that_does_not_raise_lets_the_loop_finish():
    heard, x = [], jnp.ones(1)
    run = ofx.jit(lambda x: in_one_kernel(x, 10**7)).lower(x).compile()
    previous = signal.signal(signal.SIGALRM, lambda *_: heard.append(time.monotonic()))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        result = run(x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert heard
    np.testing.assert_allclose(result, 1.93456, rtol=1e-4)


def test_a_compile_stops():
    def long(x):
        for step in range(3000):
            x = jnp.sin(x * (step + 0.5))
        return x

    traced = ofx.jit(long).lower(jnp.ones(1000))
    with interrupted(0.1):
        traced.compile()


def test_a_native_compiler_is_left_behind():
    release = threading.Lock()
    with release, interrupted(0.05):
        Task(release.acquire).result()


def test_a_jupyter_kernel_survives_its_stop_button():
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(
        env=os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    )
    try:
        setup = "import ofx; f = ofx.jit(lambda x: ofx.lax.while_loop(lambda x: x > 0, lambda x: x / 2 + 1, x)); f(0.0)"
        assert client.execute_interactive(setup, timeout=60, output_hook=id)["content"]["status"] == "ok"
        for _ in range(2):
            client.execute("try: f(1.0); assert False\nexcept KeyboardInterrupt: pass")
            time.sleep(0.4)
            manager.interrupt_kernel()
            assert client.get_shell_msg(timeout=1)["content"]["status"] == "ok"
            assert client.execute_interactive("assert f(-1.0) == -1", timeout=5)["content"]["status"] == "ok"
        # Drawing the frames inside ofx would take longer than stopping does.
        for cell in ("f(1.0)", "ofx.lax.while_loop(lambda x: x > 0, lambda x: x / 2 + 1, 1.0)"):
            client.execute(cell, stop_on_error=False)
            time.sleep(0.6)
            manager.interrupt_kernel()
            shown = "".join(client.get_shell_msg(timeout=5)["content"]["traceback"])
            assert "KeyboardInterrupt" in shown and "jit.py" not in shown and "eager.py" not in shown
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
