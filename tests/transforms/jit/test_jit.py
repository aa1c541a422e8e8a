import dataclasses
import pickle
import subprocess
import sys
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import errors

Pair = namedtuple("Pair", "a b")


@ofx.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    value: object
    factor: int = dataclasses.field(metadata={"static": True})


def test_warm_call_notices_every_kind_of_change():
    """Each signature is repeated until it has a dispatcher, which the next one must get past."""

    def double(*args, **kwargs):
        return ofx.tree.map(lambda x: x * 2, (args, kwargs))

    f, x = ofx.jit(double), jnp.arange(3.0)
    arguments = [
        x, jnp.arange(4.0), jnp.arange(4), np.arange(4), np.arange(3), np.arange(3.0), 1, 1.5, True, np.float16(2),
        [x], (x,), (x, x), Pair(x, x), {"a": x}, {"b": x}, {"a": x, "b": x}, {"a": None, "b": x}, {'"); 1 / 0 #': x},
        OrderedDict(a=x, b=-x), OrderedDict(b=x, a=-x), Scaled(x, 1), Scaled(x, 2), None,
    ]  # fmt: skip
    for args, kwargs in [*(((a,), {}) for a in arguments), ((x,), {}), ((x,), {"k": x}), ((x,), {"j": x})]:
        want = double(*ofx.device_put(args), **kwargs)
        for _ in range(3):
            assert repr(f(*args, **kwargs)) == repr(want)


def test_function_is_traced_once_for_a_signature_and_again_for_a_new_configuration():
    traces = []

    def f(x):
        traces.append(x.dtype)
        return x + 1

    for value in (1.0, 2.0, 3.0):
        assert ofx.jit(f)(value) == value + 1
    jitted = ofx.jit(f)
    for _ in range(3):
        jitted(1.0)
    with ofx.enable_x64():
        assert jitted(1.0).dtype == np.float64
    assert traces == [np.float32, np.float64]


def test_static_arguments_are_told_apart_by_type_and_sign():
    seen = []
    f = ofx.jit(lambda x, option: seen.append(option) or x, static_argnames="option")
    options = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), ((0.0,),), ((-0.0,),), "a"]
    for option in options:
        for _ in range(3):
            f(1, option)
    assert repr(seen) == repr(options)
    assert f(1, option="b") == 1
    with pytest.raises(ValueError, match="Non-hashable"):
        f(1, [])


def test_python_float_keeps_its_digits_through_nested_calls():
    inner = ofx.jit(lambda x, s: x * s)
    assert float(ofx.jit(lambda x, s: inner(x, s))(jnp.ones((), jnp.float64), 0.1)) == 0.1
    assert float(ofx.lax.cond(True, inner, inner, jnp.ones((), jnp.float64), 0.1)) == 0.1
    assert inner(jnp.ones((), jnp.bfloat16), 0.1).dtype == jnp.bfloat16


def test_donated_arrays_are_deleted_and_others_are_not():
    step = ofx.jit(lambda state, by: {"w": state["w"] + by}, donate_argnames="state")
    state, by = {"w": jnp.zeros(5000) + 0}, jnp.ones(5000)
    for _ in range(4):
        old, state = state["w"], step(state, by)
        with pytest.raises(errors.DeletedArrayError):
            step({"w": old}, by)
    np.testing.assert_array_equal(state["w"], 4 * by)


@pytest.mark.parametrize("donated", [0, (0, 1)])
def test_donating_an_array_that_is_seen_elsewhere_is_safe(donated):
    f = ofx.jit(lambda a, b: (a + 1 + b[::-1], b * 2), donate_argnums=donated)
    want, fresh = np.arange(100_000, dtype=np.float32), ofx.jit(lambda: jnp.arange(100_000.0))
    for _ in range(3):
        x = fresh()
        np.testing.assert_array_equal(f(x, x), (want + 1 + want[::-1], want * 2))
        x = fresh()
        reader = ofx.jit(lambda x=x: x + 0)
        reader()
        f(x, fresh())
        x = fresh()
        alias = ofx.device_put(x)
        f(x, fresh())
        np.testing.assert_array_equal([reader(), alias], [want, want])


def test_trace_that_captured_a_tracer_is_not_reused():
    box = []
    inner = ofx.jit(lambda x: x * box[-1])

    def outer(y):
        box.append(y)
        return inner(3.0) * y

    assert [float(ofx.grad(outer)(y)) for y in (1.0, 2.0)] == [6, 12]
    with pytest.raises(errors.UnexpectedTracerError):
        inner(3.0)


def test_jitted_method_and_threads():
    class Model:
        @ofx.jit(static_argnums=0)
        def apply(self, x):
            return x.sum()

    model = Model()
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda n: int(model.apply(np.full(n % 3 + 1, n))), range(200)))
    assert totals == [n * (n % 3 + 1) for n in range(200)]


def test_jitted_function_survives_pickling():
    assert pickle.loads(pickle.dumps(ofx.jit(pow, static_argnums=1)))(3, 2) == 9


def test_trace_cache_is_bounded(monkeypatch):
    monkeypatch.setattr("ofx.transforms.jit.jitted.MOST_SIGNATURES", 4)
    traced = []
    f = ofx.jit(lambda n: traced.append(n), static_argnums=0)
    for n in (0, 0, 1, 2, 3, 4, 0):
        f.eval_shape(n)
    assert traced == [0, 1, 2, 3, 4, 0]


def test_bad_arguments_and_results_are_named():
    with pytest.raises(TypeError, match=r"str as args\[0\]\['name'\].*static_argnums"):
        ofx.jit(lambda x: 0)({"name": "a"})
    with pytest.raises(TypeError, match=r"result of <lambda>\[1\] is a str"):
        ofx.jit(lambda x: (x, "a"))(1)
    with pytest.raises(errors.TracerBoolConversionError, match=r"test_jit\.py"):
        ofx.jit(lambda x: x if x > 0 else -x)(1.0)
    with pytest.raises(ValueError, match="only 1 positional"):
        ofx.jit(lambda x: x, static_argnums=1)
    with pytest.raises(ValueError, match="both static and donated"):
        ofx.jit(lambda x: x, static_argnums=0, donate_argnames="x")


def test_disable_jit_runs_python():
    with ofx.disable_jit():
        assert ofx.jit(lambda x: x if x > 0 else -x)(jnp.array(-2)) == 2


def test_shapes_and_programs_need_no_data():
    huge = ofx.ShapeDtypeStruct((10**6, 10**6), jnp.bfloat16)
    assert ofx.eval_shape(lambda x: {"y": (x @ x)[0]}, huge) == {"y": ofx.ShapeDtypeStruct((10**6,), jnp.bfloat16)}
    assert "dot_general" in str(ofx.make_jaxpr(ofx.jit(lambda x: x @ x))(huge))


def test_explain_honours_static_and_donated_arguments():
    def shift(x, n):
        return x + n

    x = ofx.ShapeDtypeStruct((1 << 20,), np.float32)
    plain, donating = (ofx.explain(ofx.jit(shift, static_argnums=1, donate_argnums=d))(x, 2) for d in ((), 0))
    assert plain.peak_bytes - donating.peak_bytes == 4 << 20
    assert "1 kernel, 1 launch, 8.0 MiB" in str(plain)
    assert "return x + n" in str(plain)
    with pytest.raises(ValueError, match="gfx942"):
        ofx.explain(shift, target="tpu")


def test_device_put_copies_and_commits():
    host = np.zeros(3)
    placed = ofx.device_put({"a": host}, ofx.devices()[0])["a"]
    host[:] = 1
    assert placed.committed
    assert ofx.jit(jnp.exp)(placed).committed
    np.testing.assert_array_equal(ofx.device_get([placed])[0], np.zeros(3, np.float32), strict=True)


def test_import_loads_no_compiler_or_gpu_library():
    heavy = ("llvmlite", "cuda", "hip", "jax", "scipy", "ofx.compiler", "ofx.backends")
    code = f"import sys, ofx; print([name for name in sys.modules if name.startswith({heavy})])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "f", [lambda c: 1 - c, lambda c: -c, lambda c: abs(c) / 3, lambda c: c**2 * 0.7 + c, lambda c: 2**c % 0.3]
)
def test_arithmetic_on_a_python_float_argument_keeps_its_digits(f):
    x = jnp.ones(3, "float64")
    np.testing.assert_allclose(ofx.jit(lambda x, c: x * f(c))(x, 0.1), f(0.1), rtol=1e-14)
    in_a_loop = ofx.jit(lambda x, c: ofx.lax.map(lambda row: row * f(c), x))
    np.testing.assert_allclose(in_a_loop(x, 0.1), f(0.1), rtol=1e-14)
    passed_on = ofx.jit(lambda x, c: ofx.jit(jnp.multiply)(x, f(c)))
    np.testing.assert_allclose(passed_on(x, 0.1), f(0.1), rtol=1e-14)
    narrow = ofx.jit(f)(0.1)
    assert narrow.dtype == np.float32 and narrow.weak_type


def test_a_jitted_function_has_the_attributes_of_the_original():
    def double(x):
        return 2 * x

    double.units = "metres"
    assert ofx.jit(double).units == "metres"


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="lose its mask"):
        ofx.jit(jnp.sum)(np.ma.masked_invalid([1.0, np.nan]))


def test_samplers_work_with_jit_disabled():
    def draw(key):
        return [ofx.random.uniform(key), ofx.random.gamma(key, 2.0), ofx.random.randint(key, (), 0, 9)]

    with ofx.disable_jit():
        drawn = ofx.jit(lambda key, n: draw(key)[: int(n)])(ofx.random.key(0), 3)
    assert drawn == draw(ofx.random.key(0))


def test_cost_analysis_counts_as_xla_does():
    lowered = ofx.jit(lambda x, w: jnp.exp(x @ w + 1).sum()).lower(jnp.ones((8, 4)), jnp.ones((4, 2)))
    unfused, fused = lowered.cost_analysis(), lowered.compile().cost_analysis()
    assert (fused["flops"], fused["transcendentals"]) == (2 * 8 * 4 * 2 + 16 + 15, 16)
    assert 4 * (32 + 8 + 1) <= fused["bytes accessed"] < unfused["bytes accessed"]


def test_an_array_is_ready_once_it_has_been_waited_for():
    assert ofx.jit(jnp.sin)(jnp.ones(3)).block_until_ready().is_ready()
