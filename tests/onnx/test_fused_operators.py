"""The operators that ONNX Runtime's optimiser and quantiser write, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx.texts import RNG, agree, floats, parse


def codes(*shape, dtype=np.uint8):
    """Of seven bits, since without VNNI ONNX Runtime's sums of two products saturate."""
    return (RNG.integers(0, 128, shape) - 64 * (dtype == np.int8)).astype(dtype)


ANGLES = floats(12, 8)
CONSTANTS = {
    "skip": floats(2, 3, 32), "row": floats(3, 32), "gain": floats(32), "shift": floats(32), "bias": floats(32),
    "matrix": floats(32, 5), "stack": floats(3, 2, 32), "left": floats(4, 32), "qkv": floats(32, 96) / 6,
    "qkv_bias": floats(96), "ends": np.int32([3, 2]), "spans": np.int32([3, 2, 1, 0]), "pairs": floats(1, 2, 3, 3),
    "flags": np.int32([[1, 1, 0], [0, 1, 1]]), "long_flags": np.int32([[0, 1, 1, 1, 1], [1] * 5]),
    "square_flags": np.int32(RNG.random((2, 3, 3)) < 0.5) | np.eye(3, dtype=np.int32), "past": floats(2, 2, 2, 2, 16),
    "old_keys": floats(2, 2, 2, 16), "old_values": floats(2, 2, 2, 16), "cos": np.cos(ANGLES), "sin": np.sin(ANGLES),
    "cos4": np.cos(ANGLES[:, :4]), "sin4": np.sin(ANGLES[:, :4]), "places": np.int64([[0, 1, 2], [5, 3, 11]]),
    "start": np.int64([4]), "tokens": np.int32([[0, 3, 1], [2, 2, 0]]), "kernel": floats(4, 3, 2),
    "k": floats(2, 3, 16), "v": floats(2, 3, 16), "last": np.int32([2, 2]), "three": np.int32(3), "six": np.int32(6),
    "token": floats(2, 1, 32), "k1": floats(2, 1, 16), "v1": floats(2, 1, 16), "uneven": np.int32([5, 3]),
    "cache": floats(2, 1, 5, 16) * (np.arange(5)[:, None] < np.reshape([5, 3], (2, 1, 1, 1))),
    "packed": floats(2, 3, 64),
    "u": codes(2, 3, 32), "u2": codes(2, 3, 32), "rows": codes(3, 32), "w": codes(32, 96, dtype=np.int8),
    "s": np.float32(0.0213), "s2": np.float32(0.0371), "tiny": np.float32(2**-8), "z": np.uint8(60), "z2": np.uint8(3),
    "scales": abs(floats(96)) / 200, "zeros": np.zeros(96, np.int8), "offsets": np.int32(RNG.integers(-99, 99, 96)),
    "nibbles": RNG.integers(0, 256, (5, 2, 8), np.uint8), "block_scales": floats(10), "block_zeros": codes(5),
    "lstm_w": codes(2, 32, 16, dtype=np.int8), "lstm_r": codes(2, 4, 16, dtype=np.int8), "lstm_b": floats(2, 32),
    "lstm_s": np.float32([0.004, 0.006]), "lstm_z": np.int8([0, 0]),
}  # fmt: skip
GROUPED = "GroupQueryAttention<num_heads = 2, kv_num_heads = 1"
# Each reads x of shape [2, 3, 32].
NODES = [
    "y = Gelu(x)",
    "y = BiasGelu(x, bias)",
    "y = FastGelu(x, bias)",
    "y = QuickGelu<alpha = 1.5>(x)",
    'y, "", "", total = SkipLayerNormalization(x, skip, gain, shift, bias)',
    "y = SkipLayerNormalization<epsilon = 0.1>(x, row, gain)",
    'y, "", "", total = SkipSimplifiedLayerNormalization(x, skip, gain, bias)',
    "y, lengths, total = EmbedLayerNormalization(tokens, flags, left, row, row, gain, shift, flags)",
    'y, lengths = EmbedLayerNormalization(tokens, "", left, left, "", gain, shift, flags, tokens)',
    "y = FusedMatMul<alpha = 0.5, transB = 1>(x, skip)",
    "y = FusedMatMul<transA = 1>(x, row)",
    "y = FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(stack, stack)",
    'y = FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>(left, row)',
    'y = FusedConv<activation = "Clip", activation_params = [-1.0, 2.0], strides = [2]>(x, kernel)',
    'y = FusedConv<activation = "HardSigmoid", activation_params = [0.3, 0.4]>(x, kernel)',
    "y = Attention<num_heads = 2>(x, qkv, qkv_bias, ends)",
    "y = Attention<num_heads = 2, scale = 0.1>(x, qkv, qkv_bias, spans)",
    "y = Attention<num_heads = 2, mask_filter_value = -2.0>(x, qkv, qkv_bias, square_flags)",
    'y = Attention<num_heads = 2, qkv_hidden_sizes = [24, 24, 48]>(x, qkv, qkv_bias, flags, "", pairs)',
    "y, present = Attention<num_heads = 2, unidirectional = 1>(x, qkv, qkv_bias, long_flags, past)",
    "y = MultiHeadAttention<num_heads = 2>(x, skip, x, qkv_bias, flags, pairs)",
    "y = MultiHeadAttention<num_heads = 2>(x, old_keys, old_values, qkv_bias)",
    'y, a, b = MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, skip, x, "", "", "", old_keys, old_values)',
    "y = RotaryEmbedding(x, places, cos, sin)",
    "y = RotaryEmbedding<interleaved = 1, num_heads = 2, rotary_embedding_dim = 8>(x, start, cos4, sin4)",
    f'y, a, b = {GROUPED}, do_rotary = 1>(x, k, v, "", "", last, three, cos, sin)',
    f'y, a, b = {GROUPED}, local_window_size = 2, softcap = 1.5>(packed, "", "", "", "", last, three)',
    f"y, a, b = {GROUPED}, do_rotary = 1, rotary_interleaved = 1>(token, k1, v1, cache, cache, uneven, six, cos, sin)",
    "y = DynamicQuantizeMatMul(x, w, scales, zeros, qkv_bias)",
    "y = MatMulIntegerToFloat(u, w, s, scales, z, zeros, qkv_bias)",
    "y = QAttention<num_heads = 2>(u, w, qkv_bias, s, scales, flags, z, zeros)",
    "y = QGemm<alpha = 0.5>(rows, s, z, w, scales, zeros, offsets)",
    "y = QGemm(rows, s, z, w, scales, zeros, offsets, s2, z)",
    "y = MatMulNBits<K = 32, N = 5, bits = 4, block_size = 16>(x, nibbles, block_scales)",
    "y = MatMulNBits<K = 32, N = 5, bits = 4, block_size = 16>(x, nibbles, block_scales, block_zeros)",
    "y = QLinearAdd(u, s, z, u2, s2, z2, s2, z)",
    "y = QLinearMul(u, s, z, u2, s2, z2, s2, z)",
    "y = QLinearSigmoid(u, s, z, tiny, z2)",
    "y = QLinearLeakyRelu<alpha = 0.2>(u, s, z, s2, z)",
    "y = QLinearSoftmax<opset = 13, axis = 1>(u, s, z, tiny, z2)",
    "y = QLinearGlobalAveragePool(u, s, z, s2, z)",
    "y = QLinearAveragePool<kernel_shape = [3], strides = [2]>(u, s, z, s2, z)",
    "y = QLinearConcat<axis = 1>(s2, z, u, s, z, u2, s2, z2)",
    'y, h, c = DynamicQuantizeLSTM<hidden_size = 4, direction = "bidirectional">'
    '(x, lstm_w, lstm_r, lstm_b, "", "", "", "", lstm_s, lstm_z, lstm_s, lstm_z)',
]


@pytest.mark.parametrize("node", NODES)
def test_as_in_onnx_runtime(node):
    outputs, call = node.split(" = ", 1)
    text = f"""(float[2, 3, 32] x) => ({outputs.replace('"", ', "")}) {{ {outputs} = com.microsoft.{call} }}"""
    x = np.random.default_rng(0).standard_normal((2, 3, 32), np.float32)
    agree(parse(text, **CONSTANTS), x, jit=False)


def test_zeros_quantize_to_zeros():
    model = parse("(float[2] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }")
    agree(model, np.zeros(2, np.float32))


def test_the_fused_rms_norm_that_is_in_the_standard_domain():
    agree(
        parse(
            "(float[2, 32] x) => (y) { y = SimplifiedLayerNormalization<axis = 1, epsilon = 0.1>(x, gain) }",
            gain=floats(32),
        ),
        floats(2, 32),
    )
