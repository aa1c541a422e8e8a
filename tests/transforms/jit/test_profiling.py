"""`ofx.profile`."""

import itertools
import json
import time

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax


def looping(x, w):
    # Rows meet, or a GPU would run the whole loop in one kernel.
    x = lax.fori_loop(0, 7, lambda i, x: (x @ w)[::-1], x)
    return lax.while_loop(lambda x: x.max() < 20, lambda x: x * 2, x)


def test_loops_are_summed_by_launch_site_against_the_users_lines(tmp_path):
    arguments = jnp.ones((4200, 64)), jnp.eye(64)
    profile = ofx.profile(looping)(*arguments)
    assert [k.lines for k in profile.kernels] == [k.lines for k in ofx.explain(looping)(*arguments).kernels]
    products = [k for k in profile.kernels if k.kind == "library" or k.name.startswith(("product", "staged"))]
    assert sum(kernel.launches for kernel in products) == 7
    later = [kernel for kernel in profile.kernels if kernel.lines[0] not in products[0].lines]
    assert sum(kernel.launches for kernel in later if any(type.size == 4200 * 64 for type in kernel.results)) == 5
    assert all(kernel.seconds > 0 for kernel in profile.kernels)
    assert 1e8 < profile.bandwidth < 2e13
    assert "x @ w" in str(profile)
    assert "x.max() &lt; 20" in profile._repr_html_()

    profile.save_trace(tmp_path / "trace.json")
    events = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(events) == sum(kernel.launches for kernel in profile.kernels)
    assert sum(event["dur"] for event in events) == pytest.approx(profile.seconds * 1e6, rel=0.01)
    assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in itertools.pairwise(events))


def test_an_estimate_grows_with_the_work():
    def estimate(side):
        x = ofx.ShapeDtypeStruct((side, side), "float32")
        return sum(kernel.estimate for kernel in ofx.explain(lambda x: jnp.tanh(x @ x))(x).kernels)

    assert 30 < estimate(8192) / estimate(2048) < 90
    assert "Expected" in str(ofx.profile(jnp.tanh)(jnp.ones(999)))


def test_time_goes_to_the_step_that_took_it():
    def slow(x):
        time.sleep(0.03)
        return x

    profile = ofx.profile(lambda x: ofx.pure_callback(slow, x, x + 1) * 2)(jnp.ones(8))
    (slowest,) = profile.by("kernel")[0].kernels
    assert slowest.kind == "library"
    assert 0.025 < slowest.seconds < 0.5


def test_donated_arguments_stay_usable():
    x = jnp.arange(50_000.0) + 1
    (kernel,) = ofx.profile(ofx.jit(lambda x: x * 2, donate_argnums=0))(x).kernels
    assert kernel.bandwidth == pytest.approx(2 * x.nbytes / kernel.seconds)
    np.testing.assert_array_equal(x, np.arange(50_000) + 1)


def test_a_sharded_function_is_timed_on_one_device():
    mesh = ofx.make_mesh((count := min(ofx.device_count(), 2),), ("data",))
    x = ofx.device_put(np.ones((64, 100), np.float32), ofx.NamedSharding(mesh, ofx.P("data")))
    profile = ofx.profile(lambda x: x - x.sum(0))(x)
    assert all(kernel.launches == 1 and kernel.seconds > 0 for kernel in profile.kernels)
    assert max(kernel.bytes for kernel in profile.kernels) < 2.2 * x.nbytes / count


def test_shapes_alone_are_refused():
    with pytest.raises(TypeError, match="needs arrays"):
        ofx.profile(jnp.sin)(ofx.ShapeDtypeStruct((3,), "float32"))
