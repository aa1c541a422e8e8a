"""ONNX's operators as functions of ofx arrays, by topic. Importing a topic registers its operators."""

from ofx.onnx.operators import (  # noqa: F401
    activations,
    attention,
    casts,
    contrib,
    control,
    convolution,
    draws,
    elementwise,
    fused,
    fused_quantization,
    generation,
    indexing,
    losses,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
)
from ofx.onnx.operators.registry import Operator, find

# A later opset may give any operator another meaning, so it is refused until these have been checked against it.
NEWEST_OPSET = 29

__all__ = ["NEWEST_OPSET", "Operator", "find"]
