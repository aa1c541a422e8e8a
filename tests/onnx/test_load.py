"""Loaded models under the transformations, and what is refused. node_cases.py covers the operators one by one."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ofx
import ofx.numpy as jnp
from tests.onnx.texts import RNG, agree, floats, in_runtime, parse

NETWORK = """(float[batch, 2, 3] x) => (float[batch, 4] y) {
    size = Shape(x)
    rows = Gather(size, zero)
    tail = Constant<value_ints = [-1]>()
    shape = Concat<axis = 0>(rows, tail)
    flat = Reshape(x, shape)
    hidden = Gemm(flat, weight, bias)
    y = Pow(hidden, exponent)
}"""


def network():
    return parse(NETWORK, zero=np.int64([0]), weight=floats(6, 4), bias=floats(4), exponent=np.float32(2))


def test_a_model_is_an_ordinary_function_of_its_weights():
    (function, params), x = ofx.onnx.load(model := network()), floats(4, 2, 3)
    assert set(params) == {"weight", "bias"}
    (wanted,) = in_runtime(model, x)
    mesh = ofx.make_mesh((min(ofx.device_count(), 2),), ("data",))
    for run in function, ofx.jit(function), ofx.shard(function, mesh, (ofx.P(), ofx.P("data"))):
        for size in 4, 2:
            np.testing.assert_allclose(run(params, x[:size])[0], wanted[:size], 1e-4, 1e-5)
    np.testing.assert_allclose(ofx.vmap(function, (None, 0))(params, x[:, None])[0][:, 0], wanted, 1e-4, 1e-5)
    gradient = ofx.grad(lambda params: function(params, x=x)[0].sum())(params)
    np.testing.assert_allclose(gradient["bias"], 2 * (x.reshape(4, 6) @ params["weight"] + params["bias"]).sum(0), 1e-4)


def test_64_bits_are_kept():
    model = parse("(int64[2] n, double[2] x) => (m, y) { m = Add(n, big) y = Mul(x, near) }", big=2**40, near=1 + 1e-12)
    (function, params), n, x = ofx.onnx.load(model.SerializeToString()), np.array([1, 2**50]), np.array([1, np.pi])
    for m, y in function(params, n, x), ofx.jit(function)(params, jnp.asarray(n, "int64"), jnp.asarray(x, "float64")):
        np.testing.assert_array_equal(m, n + 2**40, strict=True)
        np.testing.assert_array_equal(y, x * (1 + 1e-12), strict=True)


def test_inputs_that_do_not_fit_are_named():
    function, params = ofx.onnx.load(network())
    with pytest.raises(ofx.errors.ShapeError, match=r"'x' has shape \['batch', 2, 3\], but got \[1, 3, 2\]"):
        function(params, floats(1, 3, 2))
    with pytest.raises(TypeError, match=r"takes \(x\), but got 0"):
        function(params)
    with pytest.raises(ValueError, match=r"missing are \['weight'\]"):
        function({"bias": params["bias"]}, floats(1, 2, 3))
    function, params = ofx.onnx.load(parse("(int32[1] i) => (y) { y = Gather(table, i) }", table=floats(3)))
    for bad, error in (np.array([0.5]), TypeError), (np.array([2**40]), OverflowError), (np.array([3]), IndexError):
        with pytest.raises(error):
            function(params, bad)


def test_a_shape_that_depends_on_data_needs_its_values():
    function, params = ofx.onnx.load(parse("(float[3] x) => (y) { y = NonZero(x) }"))
    np.testing.assert_array_equal(function(params, [1, 0, 2])[0], [[0, 2]])
    with pytest.raises(ofx.errors.ConcretizationTypeError, match="outside jit") as caught:
        ofx.jit(function)(params, floats(3))
    assert "NonZero" in caught.value.__notes__[0]


def test_everything_unsupported_is_listed_at_load():
    model = parse("""(float[2, 2] x, bool c) => (string[2, 2] words) {
        a = com.microsoft.Mystery(x)
        b = Pad<mode = "spiral">(x, x)
        d = Relu<sharpness = 2>(x)
        e = If(c) <then_branch = g() => (r) { r = ImageDecoder(x) }, else_branch = h() => (s) { s = Identity(x) }>
        words = Cast<to = 8>(x)
    }""")
    with pytest.raises(ofx.onnx.UnsupportedError) as caught:
        ofx.onnx.load(model)
    assert caught.value.features == (
        "Pad with mode='spiral'",
        "Relu with attribute sharpness",
        "operator ImageDecoder",
        "operator com.microsoft.Mystery",
        "type STRING",
    )
    with pytest.raises(ofx.onnx.UnsupportedError, match="opset 99"):
        ofx.onnx.load(parse("(float x) => (y) { y = Relu(x) }", 99))
    with pytest.raises(ofx.onnx.UnsupportedError, match="Tile in opset 5"):
        ofx.onnx.load(parse("(float x) => (y) { y = Tile(x, x, x) }", 5))


def test_a_damaged_file_is_refused():
    for data in b"", b"not a model", network().SerializeToString()[:200]:
        with pytest.raises(ValueError, match="not an ONNX model"):
            ofx.onnx.load(data)


def test_external_data_comes_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model" / "weights").mkdir(parents=True)
    weight, path = floats(4), tmp_path / "model" / "model.onnx"
    for place in folder, tmp_path:
        (place / "data").write_bytes(b"skip" + weight.tobytes())
    (folder / "link").symlink_to(tmp_path / "data")

    def load(location, length=16):
        model, tensor = parse("() => (y) { y = Neg(w) }"), numpy_helper.from_array(weight, "w")
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ("location", location), ("offset", 4), ("length", length):
            tensor.external_data.add(key=key, value=str(value))
        model.graph.initializer.append(tensor)
        path.write_bytes(model.SerializeToString())
        return ofx.onnx.load(path)

    np.testing.assert_array_equal(load("weights/data")[1]["w"], weight)
    with pytest.raises(ValueError, match="loaded by its path"):
        ofx.onnx.load(path.read_bytes())
    for location in "../data", tmp_path / "data", folder / "data", "weights/link":
        with pytest.raises(ValueError, match="outside the model's folder"):
            load(location)
    for length in 12, 20:
        with pytest.raises(ValueError, match="'w'"):
            load("weights/data", length)
    with pytest.raises(FileNotFoundError, match="'w'"):
        load("absent")


def test_a_models_own_functions_take_attributes_and_defaults():
    model = parse("""(float[3] x) => (y) { a = own.Leaky<slope = 0.5>(x) y = own.Leaky(a) }
        <domain: "own", opset_import: ["" : 18]>
        Leaky<slope: float = 0.25>(v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }""")
    model.opset_import.append(helper.make_opsetid("own", 1))
    np.testing.assert_array_equal(ofx.onnx.load(model)[0]({}, [-8, 0, 8])[0], [-1, 0, 8])


STEP = """body = step(int64 i, bool going, float[3] v) => (bool again, float[3] w {more}) {{
    w = Mul(v, rate)
    total = ReduceSum<keepdims = 0>(w)
    again = {again}
}}"""


@pytest.mark.parametrize(
    ("count", "condition", "again", "stacks"),
    [("five", "true", "Identity(going)", True), ("five", '""', "Identity(going)", True),
     ("five", "true", "Less(total, limit)", False), ('""', "true", "Less(total, limit)", False),
     ("n", "true", "Identity(going)", False)],
)  # fmt: skip
def test_loops_compile_and_have_gradients(count, condition, again, stacks):
    body, more = STEP.format(again=again, more=", float total" * stacks), ", totals" * stacks
    text = f"(float[3] x, int64 n) => (y{more}) {{ y{more} = Loop({count}, {condition}, x) <{body}> }}"
    model, inputs = parse(text, five=5, true=True, rate=np.float32(2), limit=np.float32(20)), (np.float32([1, 1, 2]), 4)
    function, params = agree(model, *inputs)
    assert "mul" not in {equation.primitive.name for equation in ofx.make_jaxpr(function)(params, *inputs).equations}
    gradient = ofx.jit(ofx.grad(lambda params, *inputs: function(params, *inputs)[0][0]))(params, *inputs)
    result = in_runtime(model, *inputs)[0][0]
    np.testing.assert_allclose(gradient["rate"], np.log2(result) * result / 2)


def test_a_loop_whose_shapes_change_is_unrolled():
    body = (
        "body = step(int64 i, bool c, float[n] v) => (bool d, float[m] w) { d = Identity(c) w = Concat<axis=0>(v, x) }"
    )
    agree(parse(f'(float[2] x) => (y) {{ y = Loop(three, "", x) <{body}> }}', three=3), floats(2))


def test_a_loop_that_stacks_until_a_condition_runs_only_outside_jit():
    body = STEP.format(again="Less(total, limit)", more=", float total")
    text = f'(float[3] x) => (y, totals) {{ y, totals = Loop("", true, x) <{body}> }}'
    model = parse(text, true=True, rate=np.float32(2), limit=np.float32(20))
    function, params = agree(model, np.float32([1, 1, 2]), jit=False)
    with pytest.raises(ofx.errors.ConcretizationTypeError, match="outside jit"):
        ofx.jit(function)(params, floats(3))


def test_if_and_scan_under_vmap():
    model = parse(
        """(float[2, 5] x, float[2] start) => (last, ys) {
        last, ys = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = step(float[2] s, float[2] column) => (float[2] t, float[2] y) {
                peak = ReduceMax<keepdims = 0>(column)
                is_high = Greater(peak, bar)
                t = If(is_high) <then_branch = a() => (float[2] p) { p = Add(s, column) },
                                 else_branch = b() => (float[2] q) { q = Mul(s, column) }>
                y = Neg(t)
        }>}""",
        bar=np.float32(0.5),
    )
    xs, start = RNG.standard_normal((3, 2, 5), np.float32), floats(2)
    function, params = agree(model, xs[0], start)
    batched = ofx.vmap(function, (None, 0, None))(params, xs, start)[1]
    np.testing.assert_allclose(batched, [in_runtime(model, x, start)[1] for x in xs], 1e-5)


@pytest.mark.parametrize("store", ["cache/repository/blobs", "cache/blobs/3c", "cache/repository", "blobs"])
def test_links_may_lead_into_the_download_cache_and_no_further(tmp_path, store):
    blobs, snapshot = tmp_path / "cache/repository/blobs", tmp_path / "cache/repository/snapshots/main/onnx"
    for folder in blobs, snapshot, tmp_path / store:
        folder.mkdir(parents=True, exist_ok=True)
    model = parse("() => (y) { y = Neg(w) }", w=(weight := floats(4)))
    onnx.save(model, blobs / "1a2b", format="protobuf", save_as_external_data=True, location="data", size_threshold=0)
    (snapshot / "model.onnx").symlink_to(blobs / "1a2b")
    (snapshot / "data").symlink_to((blobs / "data").rename(tmp_path / store / "3c4d"))
    if store in ("cache/repository", "blobs"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            ofx.onnx.load(snapshot / "model.onnx")
    else:
        np.testing.assert_array_equal(ofx.onnx.load(snapshot / "model.onnx")[1]["w"], weight)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal<shape = [1, 4000], mean = 1.0, scale = 2.0, dtype = 10>()", 1, 2),
        ("RandomNormalLike<seed = 5.0>(x)", 0, 1),
        ("RandomUniform<shape = [4000], low = 2.0, high = 5.0>()", 3.5, 0.75**0.5),
        ("RandomUniformLike(x)", 0.5, 12**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial<sample_size = 4000>(logits)", 0.8, 0.4),
        ("Dropout(x, half, true)", 0.2, 0.2),
    ],
)
def test_random_operators_have_their_distributions_and_follow_the_key(node, mean, deviation):
    constants = {"logits": np.log(np.float32([[1, 4]])), "half": np.float32(0.5), "true": True}
    function, params = ofx.onnx.load(parse(f"(float[4000] x) => (y, z) {{ y = {node} z = {node} }}", **constants))
    x = np.full(4000, 0.2, np.float32)
    y, z = np.float32(function(params, x))
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.06 * deviation)
    assert (y != z).any() and (function(params, x)[0] == y).all()
    assert (function(params, x, rng_key=ofx.random.key(1))[0] != y).any()


@pytest.mark.parametrize(
    "node",
    [
        'Loop(five, "") <body = step(int64 i, bool c) => (bool d, float[2] r) { d = Identity(c) r = DRAW }>',
        "Scan(x) <num_scan_inputs = 1, body = step(float v) => (float[2] r) { r = DRAW }>",
    ],
)
def test_each_step_of_a_loop_draws_anew(node):
    text = f"(float[5] x) => (y) {{ y = {node} }}".replace("DRAW", "RandomNormal<shape = [2]>()")
    function, params = ofx.onnx.load(parse(text, five=5))
    (y,) = function(params, floats(5))
    assert np.unique(y).size == 10
    np.testing.assert_allclose(ofx.jit(function)(params, floats(5))[0], y, 1e-5)
