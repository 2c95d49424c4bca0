"""In-place edits that the rewrites of an ONNX graph share."""

from collections.abc import Callable, Collection

import numpy as np
import onnx
from onnx import numpy_helper


def add_constant(graph: onnx.GraphProto, name: str, values: np.ndarray) -> str:
    """Add an initializer to `graph`, and return its `name`."""
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def replace_matmuls(
    graph: onnx.GraphProto, weight_names: Collection[str], replace: Callable[[onnx.NodeProto], list[onnx.NodeProto]]
) -> None:
    """Substitute `replace(node)` for each MatMul whose second input is in `weight_names`."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += replace(node) if node.op_type == "MatMul" and node.input[1] in weight_names else [node]
    del graph.node[:]
    graph.node.extend(nodes)
