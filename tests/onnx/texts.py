"""Models written in ONNX's text format, and their comparison with ONNX Runtime."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import ofx

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def parse(text, opset=18, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model


def in_runtime(model, *inputs):
    """ONNX Runtime's results for a model or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {each.name: np.asarray(x) for each, x in zip(session.get_inputs(), inputs, strict=True)})


def agree(model, *inputs, jit=True):
    function, params = ofx.onnx.load(model)
    wanted = in_runtime(model, *inputs)
    for run in [function, ofx.jit(function)][: 1 + jit]:
        for got, expected in zip(run(params, *inputs), wanted, strict=True):
            np.testing.assert_allclose(np.asarray(got), expected, 1e-4, 1e-5, strict=True)
    return function, params
