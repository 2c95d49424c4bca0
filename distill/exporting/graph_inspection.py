"""Properties of a saved ONNX graph that follow from its operators."""

from collections import Counter
from pathlib import Path

import onnx

_OPSET_RUNTIME_VERSION = "1.17"
"""The first ONNX Runtime with opset 20."""
_MATMUL_8_BITS_RUNTIME_VERSION = "1.23"
"""The first ONNX Runtime that runs 8-bit MatMulNBits on both x86 and ARM64. 1.22 has only the x86 kernels."""


def _count_operators(graph_path: Path) -> Counter[str]:
    return Counter(node.op_type for node in onnx.load(graph_path).graph.node)


def is_convolutional(graph_path: Path) -> bool:
    """Return whether the graph has more Conv nodes than MatMul nodes."""
    operator_counts = _count_operators(graph_path)
    return operator_counts["Conv"] > operator_counts["MatMul"]


def is_batch_dependent(graph_path: Path) -> bool:
    """Return whether a row's output depends on the other rows, through a quantization scale for the whole batch."""
    return "DynamicQuantizeLinear" in _count_operators(graph_path)


def has_grouped_convolutions(graph_path: Path) -> bool:
    """Return whether the graph has depthwise or other grouped convolutions."""
    nodes = onnx.load(graph_path).graph.node
    return any(attribute.name == "group" and attribute.i > 1 for node in nodes for attribute in node.attribute)


def get_min_runtime_version(graph_path: Path) -> str:
    """Return the oldest version of ONNX Runtime that runs the graph."""
    return _MATMUL_8_BITS_RUNTIME_VERSION if "MatMulNBits" in _count_operators(graph_path) else _OPSET_RUNTIME_VERSION
