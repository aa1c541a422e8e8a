"""Each operator's corners against ONNX Runtime: empty axes, `SAME` padding, integers and special values.

`make test` runs a seeded sample, and `make test-onnx` all of them.
"""

import itertools
import os
import random
import re

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import ofx
from tests.onnx.texts import in_runtime, parse

RNG = np.random.default_rng(0)
SPECIAL = np.float32(
    [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 20, -20, 100, -100, 1e30, -1e30, np.inf, -np.inf, np.nan]
)
INTEGERS = np.int32([-7, -6, -1, 0, 1, 6, 7])


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def ints(*values):
    return np.int64(values)


def elementwise():
    unary = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish IsInf
    IsNaN LeakyRelu Log Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
    ThresholdedRelu Mish Gelu"""
    for name, x in itertools.product(unary.split(), (SPECIAL, floats(2, 0))):
        yield name, x
    for name in "Add Sub Mul Div Pow Max Min Mean Equal Less GreaterOrEqual PRelu Mod<fmod=1>".split():  # noqa: SIM905
        yield name, *np.broadcast_arrays(SPECIAL[:, None], SPECIAL)
        yield name, floats(2, 0), floats(1)
    for name in "Div", "Mod", "Mod<fmod=1>", "Max":
        yield name, INTEGERS[:, None], INTEGERS[INTEGERS != 0]
    yield "Pow", INTEGERS[:, None], np.int32([0, 1, 5])
    yield "Clip", SPECIAL, np.float32(2), np.float32(1)
    for code in 2, 3, 5, 6, 7, 9, 10, 11:
        yield f"Cast<to={code}>", np.float32([0, 0.5, 1.9, 100.7])
        yield f"Cast<to={code}>", ints(-1, 300, 70000, 2**33)


def reductions():
    names = "Sum Prod Mean Max Min L1 L2 SumSquare LogSum LogSumExp"
    inputs = floats(2, 0, 3), abs(floats(2, 1, 3)), np.int32([[[1, 2, 4]], [[7, 3, 9]]])
    for name, x, axes in itertools.product(names.split(), inputs, (ints(), ints(1), ints(-1, 0))):
        yield f"Reduce{name}<keepdims={len(axes) % 2}>", x, axes
    for name in names.split():
        yield f"Reduce{name}<noop_with_empty_axes=1>", abs(floats(2, 3)), ints()
        yield f"Reduce{name}", np.float32(2)
        yield f"Reduce{name}", np.float32([[np.inf, 1], [-np.inf, -np.inf], [100, 200]]), ints(1)
    for name, x in itertools.product(("ArgMax", "ArgMin"), (floats(0, 3), np.float32([[1, 1, 0, 0]]))):
        yield f"{name}<axis=1, select_last_index=1>", x
    for name, shape in itertools.product(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization"), ((0, 3), (3, 0))):
        yield name, floats(*shape)
    for shape in (0, 3), (3, 0), (3, 1):
        yield "CumSum<exclusive=1, reverse=1>", floats(*shape), np.int64(1)
        yield "y, z = TopK", floats(*shape), ints(0)
        yield "LayerNormalization", floats(*shape), floats(shape[1])
    yield "LpNormalization", np.float32([[0, 0], [3e-30, 4e-30], [3e30, 4e30]])


def windows():
    paddings = [f'auto_pad="{kind}"' for kind in ("SAME_UPPER", "SAME_LOWER", "VALID")] + ["pads=[1, 0]"]
    for padding, (length, size), stride, dilation in itertools.product(
        paddings, ((7, 2), (6, 3), (5, 1), (3, 2)), (1, 2, 4), (1, 2)
    ):
        window, x = f"{padding}, strides=[{stride}], dilations=[{dilation}]", floats(1, 2, length)
        yield f"Conv<{window}>", x, floats(3, 2, size)
        for extra in range(min(stride, 2)):
            yield f"ConvTranspose<{window}, output_padding=[{extra}]>", x, floats(2, 3, size)
        for pool, ceil in itertools.product(
            ("y, z = MaxPool<", "AveragePool<", "LpPool<", "AveragePool<count_include_pad=1, "), (0, 1)
        ):
            yield f"{pool}{window}, kernel_shape=[{size}], ceil_mode={ceil}>", x
    for length in range(8, 14):
        yield f"ConvTranspose<strides=[2], output_shape=[{length}]>", floats(1, 2, 5), floats(2, 3, 3)
    empty = floats(0, 2, 4, 4)
    for name in "y, z = MaxPool", "AveragePool", "LpPool":
        yield f"{name}<kernel_shape=[2, 2]>", empty
    for name in "GlobalAveragePool", "GlobalMaxPool", "LRN<size=3>", "SpaceToDepth<blocksize=2>", "Flatten<axis=-1>":
        yield name, empty
    for name in "Conv", "ConvTranspose":
        yield name, empty, floats(2, 2, 3, 3)
    yield "InstanceNormalization", empty, floats(2), floats(2)
    yield "BatchNormalization", empty, *abs(floats(4, 2))
    yield "GridSample", empty, floats(0, 3, 3, 2)


def resizing():
    kinds = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    modes = 'mode="nearest"', 'nearest_mode="ceil"', 'mode="linear"', 'mode="cubic"', 'mode="linear", antialias=1'
    images = (
        floats(1, 1, 4, 5),
        RNG.integers(0, 256, (1, 1, 4, 5), np.uint8),
        RNG.integers(-99, 99, (1, 1, 4, 5), np.int32),
    )
    for kind, mode, x in itertools.product(kinds, modes, images):
        node = f'Resize<{mode}, coordinate_transformation_mode="{kind}">'
        yield node, x, None, None, ints(1, 1, 1, 8)
        yield node, x, None, np.float32([1, 1, 1.7, 0.7])
        yield node, x, None, np.float32([1, 1, 1.1, 1.1])
    for mode in modes:
        yield f"Resize<{mode}>", floats(0, 1, 4, 4), None, np.float32([1, 1, 2, 2])
        yield f"Resize<{mode}>", floats(1, 1, 4, 4), None, np.float32([1, 1, 0.1, 2])


def movement():
    x, empty, big = floats(2, 3), floats(0, 3), 2**63 - 1
    for start, end, step in itertools.product((-big, -4, -1, 0, 3, big), (-big, -1, 0, 2, 2**40), (1, -2)):
        yield "Slice", x, ints(start), ints(end), ints(1), ints(step)
    yield "Slice", empty, ints(-1), ints(-big), ints(0), ints(-1)
    for mode, pads in itertools.product(
        ("constant", "reflect", "edge", "wrap"), ((0, 2, 0, 1), (0, -1, 0, 1), (0, 7, 0, 0))
    ):
        for data in x, empty:
            yield f'Pad<mode="{mode}">', data, ints(*pads)
    for data in x, empty:
        yield "Reshape", data, ints(0, -1, 1)
        yield "Reshape", data, ints(-1, 3)
        yield "Expand", data, ints(0, 1, 1)
        yield "Tile", data, ints(2, 0)
        yield "Concat<axis=0>", data, empty
        yield "Gather<axis=1>", data, ints()
        yield "Gather<axis=1>", data, ints(-1, 0)
        yield "Gather", data, ints()
        yield "GatherElements", data, np.zeros((0, 2), np.int64)
        yield "GatherND", data, np.zeros((0, 1), np.int64)
        yield "ScatterND", data, np.zeros((0, 1), np.int64), empty
        yield "ScatterElements", data, np.zeros((0, 3), np.int64), empty
        yield "y, z = Split<num_outputs=2, axis=1>", data
        yield "y, z = Split<axis=1>", data, ints(0, 3)
        yield "Trilu", data, np.int64(-5)
        yield "Squeeze", data[None], ints()
        yield "NonZero", data
        yield "EyeLike<k=4>", data
        yield "Compress<axis=1>", data, np.array([False, False])
        yield "y, z, u, v = Unique<sorted=0>", data.round()
        yield "MatMul", data.T, data
        yield "Gemm<transA=1>", data, data, floats(3)
        yield 'Einsum<equation="ij,ik">', data, data
        yield "ReverseSequence", data.T, np.zeros(len(data), np.int64)
    yield "NonZero", np.float32(1)
    yield "ConstantOfShape", ints()
    yield "Det", floats(0, 2, 2)
    yield "OneHot", ints(-4, -1, 0, 3), np.int64(3), floats(2)
    for bounds in (0, 0, 1), (5, 0, 1), (5, 0, -2), (0, 1, 0.1):
        yield "Range", *np.float32(bounds)


def model_of(node, *inputs):
    outputs, _, call = node.rpartition(" = ")
    names = ['""' if x is None else f"x{place}" for place, x in enumerate(inputs)]
    model = parse(f"() => ({outputs or 'y'}) {{ {outputs or 'y'} = {call}({', '.join(names)}) }}", 20)
    for name, x in zip(names, inputs):
        if x is not None:
            model.graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            )
    return model, [np.array(x) for x in inputs if x is not None]


CASES = [case for topic in (elementwise, reductions, windows, resizing, movement) for case in topic()]
SAMPLE = CASES if os.environ.get("OFX_TEST_EVERYTHING") else random.Random(0).sample(CASES, 150)


def runtime_departs(node, x, *others):
    """Where ONNX Runtime is known not to do what the standard's text or its reference implementation does."""
    if node.startswith("Resize"):  # It ignores scales that keep the size, and rounds integers towards zero.
        return np.allclose(others[-1][-1], 1.1) or (x.dtype.kind != "f" and "nearest" not in node)
    return (node == "Squeeze" and not others[0].size) or (node == "NonZero" and not x.ndim)


def explicitly_padded(node, x, *others):
    """`SAME` as the margins that the standard gives, which ONNX Runtime gets wrong for dilations and long strides."""
    if not (kind := re.search(r'auto_pad="SAME_(\w+)"', node)):
        return node, 0
    given = {name: int(value) for name, value in re.findall(r"(\w+)=\[(\d+)\]", node)}
    size, stride, length = given.get("kernel_shape") or others[0].shape[-1], given["strides"], x.shape[-1]
    span = (size - 1) * given["dilations"] + 1
    total = (
        given["output_padding"] + span - stride
        if "Transpose" in node
        else (length - 1) // stride * stride + span - length
    )
    low = (max(total, 0) + (kind[1] == "LOWER")) // 2
    return node.replace(kind[0], f"pads=[{low}, {max(total, 0) - low}]"), max(-total, 0) * ("Transpose" in node)


@pytest.mark.parametrize("case", SAMPLE, ids=lambda case: case[0])
def test_as_in_onnx_runtime_or_else_the_standard(case):
    (model, inputs), (node, trailing_zeros) = model_of(*case), explicitly_padded(*case)
    try:
        wanted = in_runtime(model_of(node, *case[1:])[0], *inputs)
    except Exception as error:
        pytest.skip(f"ONNX Runtime refuses it: {error}")
    if trailing_zeros:
        wanted = [np.pad(wanted[0], [(0, 0), (0, 0), (0, trailing_zeros)])]
    if departs := runtime_departs(*case):
        wanted = ReferenceEvaluator(model).run(None, {each.name: x for each, x in zip(model.graph.input, inputs)})
    if node == "Gelu":  # Both of them multiply minus infinity by zero, where ofx gives the limit.
        wanted = [np.where(inputs[0] == -np.inf, np.float32(0), wanted[0])]
    if all(part in node for part in ("count_include_pad=1", "dilations=[2]", "ceil_mode=1")):
        with pytest.raises(ofx.onnx.UnsupportedError, match="onnx and ONNX Runtime differ"):
            ofx.onnx.load(model)
        return
    function, params = ofx.onnx.load(model)
    for got, expected in zip(function(params, *inputs), wanted, strict=True):
        # The two round a half in different precisions.
        atol = 1 if departs and expected.dtype.kind != "f" else 1e-5
        np.testing.assert_allclose(np.asarray(got), expected, 1e-4, atol, strict=True)
