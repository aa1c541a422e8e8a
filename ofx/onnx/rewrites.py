"""Passes over the nodes of a graph, made once at load."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ofx.onnx.graph import Node
from ofx.onnx.operators import NEWEST_OPSET, Operator, find
from ofx.onnx.operators.signal import phase

_LOG, _SUM, _EXP, _LOG_SUM_EXP = (find(name, NEWEST_OPSET) for name in ("Log", "ReduceSum", "Exp", "ReduceLogSumExp"))
_TRANSFORMS = [find(name, NEWEST_OPSET) for name in ("DFT", "STFT")]
_MOVES = [find(name, NEWEST_OPSET) for name in ("Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose")]
# PyTorch's exporter writes atan2(y, x) so.
_ATAN = ("Atan", ("Div", "y", "x"))
_HALF_TURNED = ("Where", ("Greater", "y", 0.0), ("Add", _ATAN, np.pi), ("Sub", _ATAN, np.pi))
_ATAN2 = ("Where", ("Less", "x", 0.0), _HALF_TURNED, _ATAN)


def stabilized(nodes: Sequence[Node]) -> list[Node]:
    """Joins Exp, ReduceSum and Log, as an inlined LogSoftmax has them. Apart, they round a tiny result to zero."""
    makers = {name: node for node in nodes for name in node.outputs}

    def rewritten(log: Node) -> Node:
        total = makers.get(log.inputs[0]) if log.operator is _LOG else None
        exp = makers.get(total.inputs[0]) if total and total.operator is _SUM else None
        if not (total and exp and exp.operator is _EXP and _LOG_SUM_EXP):
            return log
        inputs = [*exp.inputs, *total.inputs[1:]]
        return dataclasses.replace(total, operator=_LOG_SUM_EXP, inputs=inputs, outputs=log.outputs)

    return list(map(rewritten, nodes))


def with_phases(nodes: Sequence[Node], constants: Mapping[str, np.ndarray | None]) -> list[Node]:
    """Joins the parts of an atan2 of Fourier coefficients, which vocoders take.

    Apart, they give NaN for a zero, and -pi for the negative real coefficients where the model was trained on pi.
    ONNX Runtime is spared both by its transform's rounding errors, which leave no part exactly zero.
    """
    makers = {name: node for node in nodes for name in node.outputs}

    def matches(name: str, pattern: Any, found: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            return found.setdefault(pattern, name) == name
        if isinstance(pattern, float):
            value = constants.get(name)
            return value is not None and not value.ndim and bool(np.isclose(value, pattern, 1e-3, 0))
        node = makers.get(name)
        if not node or node.operator is not find(pattern[0], NEWEST_OPSET):
            return False
        return all(matches(each, part, found) for each, part in zip(node.inputs, pattern[1:]))

    def is_coefficient(name: str) -> bool:
        while (node := makers.get(name)) and node.operator in _MOVES:
            name = node.inputs[0]
        return node is not None and node.operator in _TRANSFORMS

    def rewritten(node: Node) -> Node:
        found: dict[str, str] = {}
        if node.outputs and matches(node.outputs[0], _ATAN2, found) and is_coefficient(found["y"]):
            return dataclasses.replace(node, operator=Operator(phase), inputs=[found["y"], found["x"]])
        return node

    return list(map(rewritten, nodes))


def needed(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """The nodes that `outputs` depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted |= node.reads
            kept.append(node)
    return kept[::-1]
