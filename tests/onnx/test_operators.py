"""What the onnx package's node tests leave out: ONNX Runtime's own operators, older opsets and rarer attributes."""

import numpy as np
import pytest

import ofx
from tests.onnx.texts import RNG, agree, floats, in_runtime, parse

CONSTANTS = {
    "kernel": floats(4, 3, 3, 2), "bias": floats(6), "pads": np.int64([1, 0, 2, 1]), "starts": np.int64([1, -4]),
    "ends": np.int64([9, -1]), "axes": np.int64([3, 2]), "far": np.int64([-9, -9]), "back": np.int64([-1, -2]),
    "scales": np.float32([1, 1, 0.6, 1.7]), "none": np.float32([]), "sizes": np.int64([2, 4, 3, 13]),
    "margins": np.int64([0, 0, 2, -1, 0, 0, -1, 2]), "grid": 2 * floats(2, 3, 4, 2), "images": np.int64([1, 0]),
    "regions": np.float32([[0, 1, 5, 4], [-2, 0.5, 3.3, 7]]), "slopes": floats(4, 1, 1),
}  # fmt: skip
# The opset, and a node that reads x of shape [2, 4, 5, 6].
NODES = [
    (9, "y = Affine<alpha = 2.0, beta = -1.0>(x)"),
    (9, "y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)"),
    (9, "y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)"),
    (9, "y = ThresholdedRelu<alpha = 0.5>(x)"),
    (9, "y = ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0, 4.0]>(x)"),
    (9, "y = Crop<border = [1, 2, 3, 0]>(x)"),
    (9, "y = Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)"),
    (9, "y = DynamicSlice(x, starts, ends, axes)"),
    (18, "y = com.microsoft.ConvTransposeWithDynamicPads<strides = [2, 3], group = 2>(x, kernel, pads, bias)"),
    (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
    (9, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], value = 3.0>(x)'),
    (9, "y = Clip<min = -0.5>(x)"),
    (9, "y, z = TopK<k = 2, axis = 1>(x)"),
    (9, "y = Upsample(x, whole)"),
    (10, "y = Resize(x, scales)"),
    (10, 'y = Resize<mode = "linear">(x, scales)'),
    (10, "y = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = 2>(x, regions, images)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis = 2>(x)"),
    (11, "y = Hardmax(x)"),
    (11, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
    (11, "y = Unsqueeze<axes = [0, -1]>(x)"),
    (11, "y, z = Split<axis = 2, split = [1, 4]>(x)"),
    (11, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, none, sizes)'),
    (18, 'y = Resize<mode = "cubic", coordinate_transformation_mode = "pytorch_half_pixel">(x, "", scales)'),
    (18, 'y = Resize<mode = "linear", antialias = 1>(x, "", "", sizes)'),
    (18, 'y = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, "", scales)'),
    (18, "y = Slice(x, far, far, axes, back)"),
    (18, 'y = Pad<mode = "reflect">(x, margins)'),
    (18, 'y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_LOWER">(x, kernel)'),
    (18, "y = ConvTranspose<strides = [2, 2], output_shape = [10, 11]>(x, kernel)"),
    (18, "y, z = MaxPool<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 0, 1], ceil_mode = 1>(x)"),
    (19, "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>(x)"),  # noqa: E501
    (18, 'y = GridSample<padding_mode = "reflection">(x, grid)'),
    (18, 'y = GridSample<padding_mode = "border", mode = "bicubic">(x, grid)'),
    (18, 'y = GridSample<padding_mode = "reflection", mode = "nearest", align_corners = 1>(x, grid)'),
    (18, "y = RoiAlign<output_height = 2, output_width = 2>(x, regions, images)"),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "node"), NODES)
def test_as_in_onnx_runtime(opset, node):
    text = f"(float[2, 4, 5, 6] x) => ({node.partition(' = ')[0]}) {{ {node} }}"
    agree(parse(text, opset, whole=np.float32([1, 1, 2, 3]), **CONSTANTS), floats(2, 4, 5, 6), jit=False)


@pytest.mark.parametrize(
    ("node", "gates"),
    [
        ('y, h = RNN<activations = ["LeakyRelu", "Affine"], activation_alpha=[0.3, 0.5], activation_beta=[0.1], ', 1),
        ("y, h = GRU<linear_before_reset = 1, clip = 0.7, ", 3),
        ("y, h, c = LSTM<clip = 0.7, input_forget = 1, ", 4),
    ],
)
def test_recurrent_layers_run_both_ways_over_rows_of_different_lengths(node, gates):
    call = f'{node} hidden_size = 2, direction = "bidirectional">(x, w, r, b, lengths, start)'
    weights = {"w": floats(2, 2 * gates, 3), "r": floats(2, 2 * gates, 2), "b": floats(2, 4 * gates)}
    text = f"(float[4, 3, 3] x, int32[3] lengths) => ({node.partition(' = ')[0]}) {{ {call} }}"
    agree(parse(text, start=floats(2, 3, 2), **weights), floats(4, 3, 3), np.int32([4, 2, 0]), jit=False)


def test_a_mean_of_integers_fits_where_their_sum_does_not():
    agree(parse("(int32[4] x) => (y) { y = ReduceMean(x) }"), np.full(4, 2**30, np.int32), jit=False)


def test_the_oldest_broadcasting_aligns_at_an_axis():
    x, b = floats(2, 3, 3), floats(3)
    function, params = ofx.onnx.load(parse("(float[2, 3, 3] x) => (y) { y = Add<broadcast=1, axis=1>(x, b) }", 6, b=b))
    np.testing.assert_array_equal(function(params, x)[0], x + b[:, None])


@pytest.mark.parametrize("rank", [1, 2])
def test_fourier_operators_follow_their_definitions(rank):
    """ONNX Runtime has them only on GPUs."""
    model = parse(f"""(float[3, 4, 6] x) => (z, square, power, y) {{
        z = com.microsoft.Rfft<signal_ndim = {rank}>(x)
        square = com.microsoft.ComplexMul(z, z)
        power = com.microsoft.ComplexMulConj(z, z)
        y = com.microsoft.Irfft<signal_ndim = {rank}>(z)
    }}""")
    *spectra, y = ofx.jit(ofx.onnx.load(model)[0])({}, x := floats(3, 4, 6))
    z = np.fft.rfftn(x, axes=range(-rank, 0))
    np.testing.assert_allclose(np.array(spectra) @ [1, 1j], [z, z * z, z * z.conj()], atol=1e-4)
    np.testing.assert_allclose(y, x, atol=1e-5)


# Its logits depend on every token, position and mask entry so far, by way of the cache.
DECODER = """decoder = step(int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask,
                         float[2, b, 1, p, 4] past_0) => (float[b, s, 9] logits, float[2, b, 1, t, 4] present_0) {
    words = Gather(embedding, input_ids)
    places = Gather(positions, position_ids)
    fresh = Mul(words, places)
    head = Unsqueeze(fresh, outer)
    both = Concat<axis = 0>(head, head)
    present_0 = Concat<axis = 3>(past_0, both)
    mask = Cast<to = 1>(attention_mask)
    context = Einsum<equation = "kbhtw,bt->bw">(present_0, mask)
    spread = Unsqueeze(context, middle)
    total = Add(fresh, spread)
    hidden = Sin(total)
    logits = MatMul(hidden, output)
}"""


@pytest.mark.parametrize(
    ("inputs", "attributes", "jit"),
    [("", "", False), (", least, penalty, allowed, first, given", "no_repeat_ngram_size = 2,", True)],
)
def test_greedy_search_as_in_onnx_runtime(inputs, attributes, jit):
    weights = {"embedding": floats(9, 4), "positions": floats(16, 4), "output": floats(4, 9)}
    constants = {"outer": np.int64([0, 2]), "middle": np.int64([1]), "most": np.int32([8 if jit else 16])}
    constants |= {"least": np.int32([5]), "penalty": np.float32([1.5]), "allowed": np.int32(np.arange(9) != 4)}
    constants |= {name: np.int32(RNG.random((6, size)) < 0.7) for name, size in (("first", 9), ("given", 3))}
    prompts = RNG.integers(3, 9, (6, 3), np.int32)
    prompts[0, :2] = prompts[1, 0] = 1
    for eos in range(2, 3 if jit else 9):
        search = f"com.microsoft.GreedySearch(ids, most{inputs}) <eos_token_id = {eos}, pad_token_id = 1, {attributes}"
        model = parse(
            f"(int32[n, 3] ids) => (int32[n, m] text) {{ text = {search} {DECODER}> }}", **weights, **constants
        )
        (function, params), rows = ofx.onnx.load(model), prompts if jit or eos % 2 else prompts[:1]
        got, wanted = np.asarray((ofx.jit(function) if jit else function)(params, rows)[0]), in_runtime(model, rows)[0]
        # Once every row has ended, ONNX Runtime stops and leaves the rest of its result unwritten.
        written = max(np.flatnonzero((got != 1).any(0))) + 2
        assert got.shape == wanted.shape
        np.testing.assert_array_equal(got[:, :written], wanted[:, :written], strict=True)


def test_phases_of_a_spectrum_are_those_that_pytorch_trained_on():
    model = parse(
        """(float[1, 8] signal) => (phase) {
        z = STFT(signal, four, "", four)
        x = Gather<axis = 3>(z, first)
        y = Gather<axis = 3>(z, second)
        slope = Div(y, x) angle = Atan(slope) ahead = Add(angle, pi) behind = Sub(angle, pi)
        is_above = Greater(y, zero) is_left = Less(x, zero)
        turned = Where(is_above, ahead, behind)
        phase = Where(is_left, turned, angle)
    }""",
        four=4,
        first=0,
        second=1,
        zero=np.float32(0),
        pi=np.float32(np.pi),
    )
    function, params = ofx.onnx.load(model)
    (phase,) = function(params, np.float32([[-1, -1, -1, -1, -1, 1, 0, 0]]))
    np.testing.assert_allclose(phase[0], np.pi * np.array([[1, 0, 0], [0, -0.75, 1]]), atol=1e-6)
