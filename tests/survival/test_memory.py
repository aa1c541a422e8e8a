"""Running out of memory, and seeing and releasing it."""

import gc
import weakref

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.backends.cpu.runtime.memory import BlockCache
from ofx.backends.gpu.runtime.routines import fft

DEVICE = ofx.devices()[0]


def too_large(x):
    """A result larger than the device, in rows of 4 MiB."""
    return jnp.zeros((DEVICE.memory_stats()["bytes_limit"] // 2**22 + 1, 2**20)) + x.ravel()[0]


def test_exhaustion_names_the_size_and_the_largest_arrays():
    held = [jnp.ones((1021, 4099)) + i for i in range(3)]
    asked = ofx.eval_shape(too_large, held[0]).size * 4
    with pytest.raises(MemoryError, match=r"has no room for ([\d,]+) more bytes") as caught:
        ofx.jit(too_large)(held[0])
    assert asked <= int(str(caught.value).split()[5].replace(",", "")) < 1.1 * asked
    assert "47.9 MiB  3 of f32[1021,4099]" in str(caught.value)
    assert DEVICE.memory_stats()["bytes_cached"] == 0
    assert (held[2] + 1)[0, 0] == 4


@pytest.mark.parametrize("sharded", [False, True])
def test_a_call_that_has_no_room_keeps_its_donated_arguments(sharded):
    x = jnp.arange(50_000.0) + 1
    if sharded:
        x = ofx.device_put(x, ofx.NamedSharding(ofx.make_mesh((1,), ("data",)), ofx.P("data")))
    step = ofx.jit(lambda x: (x * 2, too_large(x)), donate_argnums=0)
    for _ in range(3):  # The third call takes the warm path.
        with pytest.raises(MemoryError):
            step(x)
        np.testing.assert_array_equal(x, np.arange(50_000) + 1)


def test_an_argument_that_may_be_half_overwritten_stays_deleted():
    def fail(value):
        return ofx.jit(too_large)(value)[0, 0]

    x = jnp.arange(50_000.0) + 1
    step = ofx.jit(lambda x: (x * 2, ofx.pure_callback(fail, x[0], (x * 2).sum())), donate_argnums=0)
    with pytest.raises(MemoryError):
        step(x)
    assert x.is_deleted()


def test_memory_is_counted_and_handed_back():
    ofx.release_memory()
    before = DEVICE.memory_stats()
    x = ofx.device_put(np.ones(2**22, np.float32))
    assert any(array is x for array in ofx.live_arrays(DEVICE.platform))
    assert x.nbytes <= DEVICE.memory_stats()["bytes_in_use"] - before["bytes_in_use"] < 1.1 * x.nbytes
    x.delete()
    assert not any(array is x for array in ofx.live_arrays())
    assert DEVICE.memory_stats()["bytes_cached"] >= x.nbytes
    assert ofx.release_memory() >= x.nbytes
    after = DEVICE.memory_stats()
    assert after["bytes_reserved"] == before["bytes_reserved"] <= after["peak_bytes_in_use"] - x.nbytes


def test_the_host_refuses_blocks_that_together_exceed_it_after_freeing_its_cache():
    blocks = BlockCache(2**30, capacity=5 * 2**23)
    blocks.lend(3 * 2**23)
    held = [blocks.lend(2**24), blocks.lend(2**24)]
    assert blocks.free_bytes == 0
    with pytest.raises(MemoryError, match="16,777,216 more bytes"):
        blocks.lend(2**24)
    held.pop()
    assert blocks.lend(2**24).nbytes == 2**24


@pytest.mark.filterwarnings("ignore::ofx.errors.RecompilationWarning")
def test_what_a_cell_closed_over_dies_with_it():
    def cell(number):
        data = jnp.ones(50_000) + number
        step = ofx.jit(lambda x: lax.fori_loop(0, 2, lambda i, x: x * data, x))
        assert [step(data)[0] for _ in range(3)] == [(number + 1) ** 3] * 3
        return weakref.ref(data)

    watches = [cell(number) for number in range(5)]
    gc.collect()
    assert not any(watch() is not None for watch in watches)


@pytest.mark.skipif(DEVICE.platform != "gpu", reason="only a GPU has modules")
def test_code_is_unloaded_once_its_function_is_gone_and_its_work_done():
    context, x = DEVICE.backend.context(DEVICE), jnp.ones(8)
    kept = ofx.jit(lambda x: x * 1234.5)
    kept(x), context._recent_modules.clear(), gc.collect()
    before = len(context._modules)
    results = [ofx.jit(lambda x, n=n: jnp.fft.fft(x * (n + 0.25), 53).real)(x) for n in range(3)]
    assert len(context._modules) > before
    context._recent_modules.clear(), fft._plan.cache_clear(), gc.collect()
    assert len(context._modules) == before < before + len(context.retired)
    assert [np.asarray(result)[0] for result in [*results, kept(x)]] == [2, 10, 18, 1234.5]
    assert not context.retired


@pytest.mark.skipif(DEVICE.platform != "cpu", reason="only the host keeps a broadcast as a view")
def test_exhaustion_blames_neither_a_broadcast_nor_another_error():
    with pytest.raises(MemoryError) as caught:
        jnp.ones((2**22, 2**22)) + 1
    assert "TiB  1 of" not in str(caught.value)
    assert caught.value.__context__ is None
