"""Threads, forks and the end of a process."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ofx
import ofx.numpy as jnp


def run(script):
    process = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def test_threads_share_a_jitted_function_from_its_first_call():
    step = ofx.jit(lambda x, y: (x + y, ofx.grad(lambda x: (x * x).sum())(x)), donate_argnums=0)
    start = threading.Barrier(6)

    def work(number):
        x = jnp.zeros(10_000 + number % 2) + number
        start.wait()
        for _ in range(30):
            x, slope = step(x, number)
        return set(np.asarray(x)), set(np.asarray(slope))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [({31 * number}, {60 * number}) for number in range(6)]


def test_a_with_block_sets_an_option_for_its_own_thread_and_update_for_all():
    dtype = ofx.jit(lambda: jnp.zeros(1))
    with ThreadPoolExecutor(1) as pool:
        with ofx.enable_x64():
            assert (dtype().dtype, pool.submit(dtype).result().dtype) == (np.float64, np.float32)
            pool.submit(ofx.config.update, "numpy_rank_promotion", "warn").result()
        try:
            assert (ofx.config.jax_numpy_rank_promotion, dtype().dtype) == ("warn", np.float32)
        finally:
            ofx.config.update("numpy_rank_promotion", "allow")
        assert pool.submit(ofx.config.read, "numpy_rank_promotion").result() == "allow"


FORKING = """
import multiprocessing, os, signal, threading, numpy as np, ofx
from ofx.transforms.jit.jitted import _using_caches

double = ofx.jit(lambda x: x * 2)
x = double(np.ones(300_000, np.float32)).block_until_ready()
endless = ofx.jit(lambda x: ofx.lax.while_loop(lambda x: x > 0, lambda x: x / 2 + 1, x))
held = threading.Event()
threading.Thread(target=lambda: (_using_caches.acquire(), held.set())).start()
held.wait()

def work():
    for use in (lambda: double(x), lambda: np.asarray(x), lambda: ofx.numpy.ones(3) + 1):
        try:
            use()
        except RuntimeError as error:
            print("refused" if "forked" in str(error) else error)
    with ofx.default_device("cpu"):
        print(double(np.ones(300_000, np.float32)).sum(), endless(0.0))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            endless(1.0)
        except KeyboardInterrupt:
            print("stopped")

worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
worker.start()
worker.join(60)
"""


def test_a_forked_worker_computes_on_the_cpu_and_is_refused_a_gpu():
    refusals = "refused\n" * 3 * (ofx.default_backend() == "gpu")
    assert run(FORKING) == f"{refusals}600000.0 0.0\nstopped\n"


EXITING = """
import threading, time, ofx, ofx.numpy as jnp

x = jnp.ones((200, 200))
step = ofx.jit(lambda x: jnp.tanh(x @ x))
endless = ofx.jit(lambda x: ofx.lax.while_loop(lambda x: x.sum() > 0, step, x))
endless(-x * 0)

def compile_for_ever():
    for number in range(10**6):
        ofx.jit(lambda x: jnp.sin(x) * number)(x)

for _ in range(20):
    x = step(x)
threading.Thread(target=compile_for_ever, daemon=True).start()
threading.Thread(target=endless, args=(x,), daemon=True).start()
time.sleep(0.2)
print("done")
"""


def test_a_process_exits_with_work_in_flight():
    assert run(EXITING) == "done\n"


def test_a_thread_that_outlives_the_main_one_can_still_compile():
    script = """
import threading, ofx
from ofx.core.runtime.threads import Task
threading.Thread(target=lambda: (threading.main_thread().join(), print(Task(int).result()))).start()
"""
    assert run(script) == "0\n"


INTERRUPTING = """
import _thread, time, numpy as np, ofx

class Trigger:
    __del__ = staticmethod(_thread.interrupt_main)

memory = ofx.jit(lambda x: x + 1)(np.ones(50_000, np.float32)).memory
# A list drops its last item first, so the next Python code after the signal is the memory's finalizer.
doomed = [memory, Trigger()]
del memory
try:
    del doomed
    for _ in range(500):
        time.sleep(0.01)
except KeyboardInterrupt:
    print("heard")
"""


def test_an_interrupt_that_lands_while_memory_is_freed_is_not_lost():
    assert run(INTERRUPTING) == "heard\n"


def test_compiling_leaves_the_interval_between_threads_as_it_was():
    script = """
import sys, ofx
sys.setswitchinterval(0.25)
ofx.jit(lambda x: x + 1)(1.0)
print(sys.getswitchinterval())
"""
    assert run(script) == "0.25\n"
