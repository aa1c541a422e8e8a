"""Errors that explain themselves, and the switches that look for wrong values."""

import subprocess
import sys
import time

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax
from ofx.core.runtime import progress

X = np.float32([1, -4, 9])


def assigns(x):
    x[0] = 1  # here


def branches(x):
    return x if x.sum() > 0 else -x  # here


def leaks(x):
    kept = []
    ofx.jit(lambda y: kept.append(2 * y))(x)
    return kept[0] + 1  # here


def maps_two_sizes(x):
    return ofx.vmap(jnp.add)(x, x[:2])  # here


def grows_its_carry(x):
    return lax.scan(lambda carry, _: (jnp.stack([carry, carry]), None), x, length=2)  # here


def differentiates_an_integer(x):
    return ofx.grad(lambda n: 1.0 * n)(3)  # here


def differentiates_a_vector(x):
    return ofx.grad(jnp.sin)(x)  # here


def uses_what_it_donated(x):
    ofx.jit(jnp.sin, donate_argnums=0)(x)
    return x + 1  # here


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (assigns, r"f32\[3\].*x\.at\[index\]\.set"),
        (ofx.jit(branches), r"traced bool\[\].*lax\.cond"),
        (leaks, r"f32\[3\] was used after.*must return"),
        (maps_two_sizes, r"args\[0\], a f32\[3\].*args\[1\], a f32\[2\]"),
        (grows_its_carry, r"scan.*f32\[3\].*f32\[2,3\].*Give the initial"),
        (differentiates_an_integer, r"grad.*i32\[\].*1\.0, not 1"),
        (differentiates_a_vector, r"scalar.*f32\[3\].*jacrev"),
        (uses_what_it_donated, r"f32\[3\].*donated.*result instead"),
    ],
)
def test_a_mistake_names_the_types_the_way_out_and_the_line(mistake, message):
    with pytest.raises(ofx.errors.OfxError, match=rf"(?s){message}.*test_debugging\.py:\d+ .*# here$"):
        mistake(jnp.asarray(X))


def test_a_traceback_shows_only_the_users_frames():
    script = "import ofx\nofx.jit(ofx.grad(lambda x: x @ x.T[1:]))(ofx.numpy.ones((2, 3)))"
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert shown.count('File "') == shown.count('File "<string>"') == 2 and "ShapeError" in shown


def dropped_then_made(x):
    safe = jnp.where(x > 0, jnp.log(x), 0)
    return safe + jnp.sqrt(-x * x + 10).astype(jnp.bfloat16).sum()  # here


def in_a_loop(x):
    def step(total, row):
        root = jnp.sqrt(row)  # here
        return total + root, None

    return 2 * lax.scan(step, 0.0, x)[0]


@ofx.grad
def only_backwards(x):
    size = jnp.sqrt(jnp.sum(0 * x))  # here
    return size + x.sum()


def on_a_mesh(x):
    return ofx.shard(in_a_loop, ofx.make_mesh((min(ofx.device_count(), 2),), ("d",)), ofx.P("d"))(x)


@pytest.mark.parametrize("function", [dropped_then_made, in_a_loop, only_backwards, on_a_mesh])
def test_debug_nans_names_the_line_of_a_nan_that_reaches_a_result(function):
    compiled = ofx.jit(function, donate_argnums=0)
    for _ in range(3):
        assert np.isnan(compiled(jnp.asarray(X))).any()
    with ofx.debug_nans(), pytest.raises(FloatingPointError, match=r"(?s)made a NaN.*# here$"):
        compiled(jnp.asarray(X))


def test_debug_nans_without_jit_and_for_arguments():
    with ofx.debug_nans():
        assert ofx.jit(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0))(X).tolist() == [1, 0, 3]
        with pytest.raises(FloatingPointError, match=r"(?s)sqrt\(-4.0\).*# here"):
            jnp.sqrt(X)  # here
        with pytest.raises(FloatingPointError, match=r"came in with args\[1\]\['w'\]"):
            ofx.jit(lambda x, p: x * p["w"])(X, {"w": np.nan})


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: x[i],
        lambda x, i: x.at[i].add(1).sum(),
        lambda x, i: jnp.take_along_axis(x, i[None], 0)[0],
        lambda x, i: lax.dynamic_slice(x, (i,), (1,))[0],
    ],
)
def test_debug_indices_raises_for_a_traced_index(read):
    function = ofx.jit(ofx.vmap(ofx.grad(read), (None, 0)))
    assert function(X, np.int32([0, 3])).shape == (2, 3)
    with ofx.debug_indices():
        assert function(X, np.int32([-3, 2])).shape == (2, 3)
        with pytest.raises(IndexError, match=r"(?s)index 3 is out of bounds.*lambda x, i"):
            function(X, np.int32([0, 3]))


def test_debug_compiler_finds_a_wrong_kernel(monkeypatch):
    with ofx.debug_compiler():
        assert ofx.jit(lambda x: jnp.sin(x).sum())(X) == pytest.approx(np.sin(X).sum(), rel=1e-5)
        monkeypatch.setattr(lax.primitives.elementwise.sin_p, "expand", jnp.cos)
        with pytest.raises(ofx.errors.CompilerMismatchError, match="reference interpreter gives"):
            ofx.jit(lambda x: jnp.sin(x).sum())(X)


def test_a_long_compile_shows_its_stage(monkeypatch, capsys):
    from ofx import compiler

    schedule = compiler.schedule
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(compiler, "schedule", lambda *args: time.sleep(0.3) or schedule(*args))
    ofx.jit(branches_nowhere := lambda x: x * 0.1234 + 5)(X)
    assert f"ofx is compiling {branches_nowhere.__name__}: fusing 2 operations" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ordinary",
    [
        lambda: ofx.scipy.special.entr(X),
        lambda: ofx.scipy.stats.gamma.logpdf(X, 2.0),
        lambda: ofx.nn.softmax(X, where=X > 100),
        lambda: jnp.isclose(np.inf, np.inf),
        lambda: jnp.nonzero(X > 0),
        lambda: jnp.argwhere(X > 0, size=1),
        lambda: jnp.compress(X > 0, X, size=3),
    ],
)
def test_the_switches_do_not_blame_what_a_function_of_ofx_drops_itself(ordinary):
    with ofx.debug_nans(), ofx.debug_indices():
        checked = ordinary()
    np.testing.assert_array_equal(checked, ordinary())
    assert sys.getprofile() is None


@pytest.mark.parametrize("wrap", [lambda f: f, ofx.vmap, lambda f: ofx.grad(lambda x: f(x).sum())])
def test_debug_nans_blames_a_function_of_ofx_that_returns_a_nan(wrap):
    with ofx.debug_nans(), pytest.raises(FloatingPointError, match=r"(?s)log\(-4.0\).*# here"):
        wrap(lambda x: ofx.scipy.special.xlogy(x, x))(X)  # here
    assert sys.getprofile() is None


def test_debug_nans_leaves_a_running_profiler_in_place():
    def profiler(*event):
        pass

    sys.setprofile(profiler)
    try:
        with ofx.debug_nans(), pytest.raises(FloatingPointError):
            jnp.log(X)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


@ofx.custom_vjp
def nan_backward(x):
    return x


nan_backward.defvjp(lambda x: (x, x), lambda x, cotangent: (cotangent * jnp.log(x),))


@pytest.mark.parametrize("wrap", [lambda f: f, ofx.jit])
def test_debug_nans_looks_into_a_custom_backward_pass(wrap):
    with ofx.debug_nans(), pytest.raises(FloatingPointError, match=r"log\(-4.0\)"):
        wrap(ofx.grad(lambda x: nan_backward(x).sum()))(X)


@pytest.mark.parametrize("wrap", [lambda f: f, ofx.jit])
def test_the_errors_of_fori_loop_leave_out_its_counter(wrap):
    with pytest.raises(TypeError, match=r"carry\['b'\] goes in as f32\[\]"):
        wrap(lambda n: lax.fori_loop(0, n, lambda i, c: {**c, "b": X}, {"a": 1, "b": 0.0}))(3)
    with pytest.raises(TypeError, match=r"PyTreeDef\(\*\), but it returns PyTreeDef\(\(\*, \*\)\)"):
        wrap(lambda n: lax.fori_loop(0, n, lambda i, c: (c, c), 0.0))(3)


def test_a_traced_slice_names_the_line():
    with pytest.raises(IndexError, match=r"(?s)dynamic_slice.*# here"):
        ofx.jit(lambda x, n: x[:n])(X, 2)  # here


def test_a_recompile_is_explained_by_the_most_similar_call(caplog):
    step = ofx.jit(lambda x, rate: x * rate)
    with ofx.explain_cache_misses():
        step(X, 1.0), step(X[:2], 1.0), step(X, 1)
    assert caplog.messages[-1].endswith("again: the argument rate was a Python float and is now a Python int.")


def test_debug_compiler_allows_for_a_sum_that_cancels():
    rows = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
    with ofx.debug_compiler():
        # A bias before a normalization has no effect, so its gradient is rounding error alone.
        gradient = ofx.jit(ofx.grad(lambda b, x: (ofx.nn.standardize(x + b, axis=0) ** 3).sum()))(np.zeros(8), rows)
    assert abs(gradient).max() < 1e-3


def test_debug_compiler_does_not_repeat_a_callback():
    calls = []

    def count(x):
        calls.append(x)
        return x + len(calls)

    with ofx.debug_compiler():
        np.testing.assert_array_equal(ofx.jit(lambda x: 2 * ofx.io_callback(count, x, x))(X), 2 * (X + 1))
    assert len(calls) == 1


def test_an_option_cannot_be_set_behind_the_back_of_compiled_functions():
    with pytest.raises(AttributeError, match=r"config.update\('debug_nans', True\)"):
        ofx.config.debug_nans = True


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda: ofx.tree.map(jnp.add, {"a": 1}, {"b": 1}), ValueError),
        (lambda: ofx.jit(len, static_argnums=0)([1]), ValueError),
        (lambda: ofx.grad(jnp.sin, 1)(1.0), TypeError),
        (lambda: float(jnp.ones(2)), TypeError),
    ],
)
def test_a_bad_argument_is_shown_without_the_frames_of_ofx(mistake, kind, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(kind) as caught:
        mistake()
    sys.excepthook(caught.type, caught.value, caught.tb)
    shown = capsys.readouterr().err
    assert shown.count('File "') == shown.count(f'File "{__file__}"') > 0


@pytest.mark.parametrize("wrap", [lambda f: f, ofx.jit])
def test_debug_nans_blames_a_factorization_that_failed(wrap):
    factorize = wrap(lambda x: jnp.linalg.cholesky(x))  # here
    with ofx.debug_nans():
        assert factorize(jnp.eye(2))[1, 1] == 1
        with pytest.raises(FloatingPointError, match="# here"):
            factorize(-jnp.eye(2))


@pytest.mark.parametrize("fmt", ["{} {}", "{} {y}"])
def test_a_format_that_lacks_an_argument_says_so(fmt):
    with pytest.raises(LookupError, match="asks for the argument"):
        ofx.jit(lambda x: ofx.debug.print(fmt, x))(X)
