"""An exported function gives the same result in ONNX Runtime, and when it is loaded back."""

import numpy as np
import onnx
import pytest

import ofx
import ofx.numpy as jnp
from ofx import lax, nn
from ofx.onnx.exporting import model as saving
from tests.models.test_training import TOKENS, ZOO, small
from tests.onnx.texts import in_runtime

RNG = np.random.default_rng(0)
X, IMAGES = RNG.standard_normal((4, 6), np.float32), RNG.standard_normal((2, 4, 7, 7), np.float32)
EDGES = np.float32([0.0, -0.0, 1e-9, -1e-6, 0.5, -1, 1, 2.5, -3, 4, 40, -40, 3e9, -3e9, np.inf, -np.inf, np.nan])
INTEGERS = np.int32([0, 1, -1, 7, -7, 31, 32, 2**31 - 1, -(2**31)])


def check(function, arguments, folder, rtol=1e-4, atol=1e-5):
    ofx.onnx.export(function, arguments, path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    wanted, (loaded, params) = ofx.tree.leaves(function(*arguments)), ofx.onnx.load(path)
    for results in in_runtime(path, *ofx.tree.leaves(arguments)), loaded(params, *ofx.tree.leaves(arguments)):
        for place, (got, expected) in enumerate(zip(results, wanted, strict=True)):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, rtol, atol, err_msg=f"result {place}")
            else:
                np.testing.assert_array_equal(got, expected, f"result {place}")


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name, tmp_path):
    check(small(name).eval(), ZOO[name][1], tmp_path)


def test_generation_with_its_cache(tmp_path):
    model = ofx.tree.map(lambda x: 4 * x, small("GPT2")).eval()
    check(lambda prompt: model.generate(prompt, 5), (TOKENS[:, :3],), tmp_path)


def test_float_functions_at_their_edges(tmp_path):
    unary = [lax.log1p, lax.expm1, lax.erfc, lax.logistic, lax.rsqrt, lax.exp2, lax.cbrt, lax.sign, lax.round]
    unary += [nn.softplus, jnp.trunc, jnp.max, jnp.argmin, jnp.sort, jnp.argsort, lambda x: (x**-3, x**0, x**5)]
    unary += [lambda x: [x.astype(dtype) for dtype in ("int32", "uint8", "int64", "bool")]]
    unary += [lambda x: x.at[np.arange(17) // 2].min(x[::-1]), lambda x: x.at[np.arange(17)].max(x[::-1])]
    binary = [jnp.arctan2, jnp.logaddexp, jnp.maximum, jnp.fmod, jnp.not_equal]
    check(
        lambda x: ([f(x) for f in unary], [f(x[:, None], x) for f in binary]),
        (jnp.asarray(EDGES),),
        tmp_path,
        1e-3,
        1e-30,
    )


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "int64", "uint64"])
def test_integer_functions_at_their_edges(dtype, tmp_path):
    unary = [jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.cumsum, jnp.sort, jnp.negative, jnp.invert, jnp.any, lax.cummax]
    unary += [jnp.sign, jnp.abs, jnp.argmax, jnp.argmin, lambda x: jnp.zeros_like(x).at[np.arange(9) % 2].max(x)]
    binary = [lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.mul, lax.lt]
    binary += [lax.max, lax.min]
    x = jnp.asarray(INTEGERS.astype(dtype), dtype)
    x = x.at[5].set(2**32 - 7) if x.dtype.itemsize == 8 else x
    check(lambda x: ([f(x) for f in unary], [f(x[:, None], x[None]) for f in binary]), (x,), tmp_path)


def _branches(x, i):
    return [lax.switch(k, [jnp.sin, lambda x: x * x, jnp.negative], x) for k in (i - 9, i - 1, i, i + 9)]


def _loops(x, i):
    grown = lax.while_loop(lambda y: jnp.abs(y).sum() < 100, lambda y: y * 1.5 + x, x)
    scanned = lax.scan(lambda c, row: (lax.cond(row[0] > 0, jnp.add, jnp.subtract, c, row), c), x[0], x, reverse=True)
    return grown, scanned, lax.fori_loop(0, i, lambda k, y: y.at[k].add(1), x), lax.scan(lambda c, r: (c, r), 0, x[:0])


def _indexing(x, i):
    rows = jnp.array([0, 3, 3, -1, 9]) * i // 2
    picked = x[rows], x[rows, rows], jnp.take_along_axis(x, x.argsort(1), 1), x[::-1, 1::2], lax.top_k(x, 2)
    placed = (
        x.at[rows].add(1),
        x.at[:, rows].max(0.5),
        x.at[i, 1:3].set(7),
        ofx.vmap(lambda r, k: r.at[k].mul(3))(x, rows[:4]),
    )
    blocks = lax.dynamic_slice(x, (i, 9), (2, 3)), lax.dynamic_update_slice(x, x[:2, :2], (i + 9, i))
    return picked, placed, blocks, lax.pad(x, 2.0, [(1, -2, 1), (-1, 2, 2)]), jnp.cumprod(x, 1), jnp.tile(x > 0, (2, 1))


def _gradient_of_a_network(x, i):
    def loss(kernel, images):
        y = lax.conv_general_dilated(images, kernel, (2, 1), "SAME", rhs_dilation=(1, 2), feature_group_count=2)
        y = lax.reduce_window(nn.gelu(y), -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2))
        return nn.log_softmax(lax.reduce_window(y, 0.0, lax.add, (1, 1, 2, 2))).sum()

    return ofx.value_and_grad(loss, (0, 1))(x.reshape(2, 2, 2, 3), IMAGES)


def _products(x, i):
    narrow = x.astype(jnp.bfloat16)
    batched = jnp.einsum("abc,cbd->bda", x.reshape(2, 3, 4), x.reshape(4, 3, 2))
    return batched, (narrow @ narrow.T).astype(jnp.float32), x[:, :0] @ x[:0], x[0] @ x[1], x, 1.0


@pytest.mark.parametrize("function", [_branches, _loops, _indexing, _gradient_of_a_network, _products])
def test_programs(function, tmp_path):
    check(lambda x, i: ofx.tree.map(jnp.asarray, function(x, i)), (jnp.asarray(X), np.int32(2)), tmp_path)


def test_inputs_outputs_and_weights_are_named(tmp_path):
    ofx.onnx.export(lambda batch: {"sum": batch["a"] + batch["b"]}, ({"a": X, "b": X},), tmp_path / "sum.onnx")
    function, _ = ofx.onnx.load(tmp_path / "sum.onnx")
    assert (function.input_names, function.output_names) == (("batch.a", "batch.b"), ("output.sum",))
    ofx.onnx.export(nn.Linear(6, 2, key=ofx.random.key(0)), (X,), tmp_path / "layer.onnx")
    assert set(ofx.onnx.load(tmp_path / "layer.onnx")[1]) == {"weight", "bias"}


def test_weights_past_the_limit_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 10_000)
    first, second = RNG.standard_normal((6, 501), np.float32), RNG.standard_normal((501, 3), np.float32)
    check(lambda x: jnp.tanh(jnp.asarray(x) @ first) @ second, (X,), tmp_path, atol=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < 2000


def test_everything_unsupported_is_named_and_the_old_file_stays(tmp_path):
    def function(x):
        return (
            lax.lgamma(x),
            lax.cond(x[0, 0] > 0, lambda: lax.clz(x.astype(int)), lambda: x.astype(int)),
            jnp.fft.fft(x),
        )

    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(ofx.onnx.UnsupportedError, match=r"(?s)clz.*fft.*lgamma.*type c64"):
        ofx.onnx.export(function, (X,), path)
    with pytest.raises(ofx.onnx.UnsupportedError, match="type key"):
        ofx.onnx.export(lambda key: ofx.random.normal(key, (3,)), (ofx.random.key(0),), path)
    assert path.read_text() == "old"
