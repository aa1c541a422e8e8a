"""Functions that are exported, saved, loaded and called."""

import gzip
import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import ofx
import ofx.numpy as jnp
from ofx import export
from tests.export.functions import FUNCTIONS


def spec(shape, dtype="float32", **options):
    return ofx.ShapeDtypeStruct(export.symbolic_shape(shape, **options), dtype)


def reloaded(function, *specs, vjp_order=0):
    return export.deserialize(export.export(ofx.jit(function))(*specs).serialize(vjp_order))


def sample(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_close(found, wanted):
    assert ofx.tree.structure(found) == ofx.tree.structure(wanted)
    for x, y in zip(ofx.tree.leaves(found), ofx.tree.leaves(wanted)):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_loaded_function_gives_the_same_results_at_any_size(name):
    loaded = reloaded(FUNCTIONS[name], spec("b, n, 6"))
    for x in (sample(1, 1, 6), sample(3, 5, 6)):
        assert_close(loaded.call(x), ofx.jit(FUNCTIONS[name])(x))


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"extremes", "prefixes"}))
def test_the_derivative_of_a_function_can_be_saved_too(name):
    assert reloaded(FUNCTIONS[name], spec("b, n, 6"), vjp_order=1).has_vjp()


def test_a_saved_gradient_passes_slices_and_matrices_of_symbolic_size():
    table = sample(8, 3)

    def loss(x):
        x = x + jnp.asarray(table)[: x.shape[0]]
        kernel = x @ x.T + jnp.eye(x.shape[0])
        return x[-1] @ x[::2].sum(0) + jnp.linalg.slogdet(kernel)[1] + jnp.linalg.cholesky(kernel).sum()

    loaded, x = reloaded(loss, spec("n, 3", constraints=["n <= 8"]), vjp_order=1), sample(5, 3)
    assert_close(ofx.grad(loaded.call)(x), ofx.grad(loss)(x))
    with pytest.raises(TypeError, match="n <= 8, but n is 9"):
        loaded.call(sample(9, 3))


def test_another_process_calls_it_without_its_source(tmp_path):
    names, x = ["attention", "random", "factorisations"], sample(2, 3, 6)
    functions = [FUNCTIONS[name] for name in names]
    (tmp_path / "f").write_bytes(export.export(lambda x: [f(x) for f in functions])(spec("b, n, 6")).serialize())
    np.save(tmp_path / "x", x)
    script = """if True:
        import numpy as np, ofx
        assert ofx.export.programs.primitives().keys() == ofx.export.programs.OPERATIONS
        np.savez("y", *ofx.tree.leaves(ofx.export.deserialize(open("f", "rb").read()).call(np.load("x.npy"))))"""
    root = str(Path(ofx.__file__).parents[1])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": root}, check=True)
    assert_close(list(np.load(tmp_path / "y.npz").values()), ofx.tree.leaves([f(x) for f in functions]))


def test_a_file_of_format_version_1_still_loads():
    """It has every function of `FUNCTIONS`. If this fails, a primitive has changed, and `Reader` must translate."""
    data = gzip.decompress(Path(__file__).with_name("version_1.gz").read_bytes())
    loaded, x = export.deserialize(data), sample(2, 3, 6)
    shapes = ofx.eval_shape(loaded.call, x)
    assert shapes == ofx.eval_shape(lambda x: {name: FUNCTIONS[name](x) for name in shapes}, x)
    some = ofx.jit(lambda x: loaded.call(x)["gradient"])
    assert_close(some(x), FUNCTIONS["gradient"](x))


def test_saved_derivatives_follow_custom_rules():
    halved = ofx.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))

    def loss(x, count):
        return (jnp.where(x > 0, jnp.log(halved(x)), x**3) * count).mean()

    def second(f):
        return ofx.grad(lambda x: ofx.grad(f)(x, 2).sum())

    loaded, x = reloaded(loss, spec("b"), spec("", "int32"), vjp_order=2), sample(5)
    assert_close(ofx.grad(loaded.call)(x, 2), ofx.grad(loss)(x, 2))
    assert_close(second(loaded.call)(x), second(loss)(x))
    with pytest.raises(ofx.errors.ExportError, match="vjp_order"):
        ofx.grad(reloaded(jnp.sum, spec("b")).call)(x)


def test_a_call_can_be_mapped_and_exported_again():
    inner, x = reloaded(lambda x: x / x.shape[0], spec("b")), sample(2, 4)
    assert_close(ofx.vmap(inner.call)(x), x / 4)
    assert_close(reloaded(lambda x: inner.call(x.ravel()), spec("m, n")).call(x), x.ravel() / 8)


def test_pytrees_static_arguments_and_constants_of_any_dtype_are_kept():
    pair = export.register_namedtuple_serialization(namedtuple("Pair", "a b"), serialized_name="tests.Pair")
    weights, key = jnp.arange(3, dtype="bfloat16"), ofx.random.split(ofx.random.key(1))

    @ofx.jit(static_argnames="power")
    def f(p, *, power, shift):
        return {"y": pair(p.a**power * weights + shift, None), "bits": ofx.random.bits(key[1]) + p.b}

    p = pair(jnp.ones(3), np.uint32(1))
    loaded = export.deserialize(export.export(f)(p, power=2, shift=1.0).serialize())
    assert_close(loaded.call(p, shift=0.5), f(p, power=2, shift=0.5))


@pytest.mark.parametrize(
    "shapes, dtype, message",
    [
        ([(4,), (7,)], "float32", r"f32\[2\*b\]"),
        ([(2,), (4,)], "float32", "b >= 3"),
        ([(4, 1), (8,)], "float32", r"but got f32\[4,1\]"),
        ([(4,), (8,)], "int32", "but got i32"),
        ([(4,)], "float32", "like"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(shapes, dtype, message):
    loaded = reloaded(lambda x, y: x[2] + y, *(spec(text, constraints=["b >= 3"]) for text in ("b", "2*b")))
    with pytest.raises(TypeError, match=message):
        loaded.call(*(np.ones(shape, dtype) for shape in shapes))


def test_a_damaged_file_is_refused():
    data = export.export(lambda x: x * jnp.arange(3.0))(spec("b, 3")).serialize()
    for place in range(0, len(data), 7):
        flipped = data.copy()
        flipped[place] ^= 4
        for damaged in (flipped, data[:place], data + bytes(place + 1)):
            with pytest.raises(ofx.errors.ExportError):
                export.deserialize(damaged)


@pytest.mark.parametrize("function", [lambda x: ofx.pure_callback(np.sin, x, x), lambda x: ofx.debug.print("{}", x)])
def test_what_runs_python_is_refused(function):
    with pytest.raises(ofx.errors.ExportError, match="cannot be exported"):
        export.export(function)(spec("3"))


def test_a_size_that_no_argument_gives_is_refused():
    with pytest.raises(ValueError, match="cannot be found"):
        export.export(jnp.sum)(spec("a*b"))


def test_a_transform_of_any_length_keeps_its_precision():
    x = np.arange(10, dtype=np.float32)
    with ofx.enable_x64():
        any_length = ofx.ShapeDtypeStruct(ofx.export.symbolic_shape("n"), x.dtype)
        y = ofx.export.export(ofx.jit(jnp.fft.ifft))(any_length).call(x)
    assert y.dtype == np.complex64
    np.testing.assert_allclose(y, np.fft.ifft(x), atol=1e-6)
