"""Exact rewrites of a graph's MatMuls, after which outliers in their inputs do less harm to a per-tensor int8 scale."""

import math
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.linalg import hadamard

from clip_distill.exporting.graph_editing import add_constant, replace_matmuls

_MIN_ROW_SCALE = 0.5
"""Above the magnitude of GELU's negative outputs, which would otherwise claim half of the quantized range."""
_MAX_ROTATION_SIZE = 64


def scale_matmul_rows(graph: onnx.GraphProto, weight_names: Collection[str]) -> None:
    """Rewrite x @ w as (x / s) @ w * s for each of `weight_names`, where s is the largest magnitude in a row of x."""

    def scale_rows(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        (inputs, weight), (output,) = node.input, node.output
        magnitudes, maxima, scales, scaled, product = (f"{output}.row_scaling.{index}" for index in range(5))
        axes = add_constant(graph, f"{scales}.axes", np.array([-1], np.int64))
        min_scale = add_constant(graph, f"{scales}.min", np.array(_MIN_ROW_SCALE, np.float32))
        return [
            helper.make_node("Abs", [inputs], [magnitudes]),
            helper.make_node("ReduceMax", [magnitudes, axes], [maxima]),
            helper.make_node("Max", [maxima, min_scale], [scales]),
            helper.make_node("Div", [inputs, scales], [scaled]),
            helper.make_node("MatMul", [scaled, weight], [product], node.name),
            helper.make_node("Mul", [product, scales], [output]),
        ]

    replace_matmuls(graph, weight_names, scale_rows)


def rotate_matmul_inputs(graph: onnx.GraphProto, weight_names: Collection[str]) -> list[str]:
    """Rewrite x @ w as (x @ H) @ (H @ w), and return the names of the products with H, which must stay in fp32.

    H is a block-diagonal Hadamard matrix. It spreads an outlying channel over its block (Ashkboos et al. 2024, QuaRot).
    """
    weights, rotation_names = {weight.name: weight for weight in graph.initializer}, []

    def rotate_inputs(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        (inputs, weight), (output,) = node.input, node.output
        values = numpy_helper.to_array(weights[weight])
        size = math.gcd(len(values), _MAX_ROTATION_SIZE)
        rotation = hadamard(size, np.float32) / np.float32(size**0.5)
        rotated_values = (rotation @ values.reshape(-1, size, values.shape[1])).reshape(values.shape)
        weights[weight].CopyFrom(numpy_helper.from_array(rotated_values, weight))
        shape, blocks, product, rotated = (f"{output}.rotation.{index}" for index in range(4))
        block_shape = add_constant(graph, f"{blocks}.shape", np.array([-1, size], np.int64))
        rotation_names.append(product)
        return [
            helper.make_node("Shape", [inputs], [shape]),
            helper.make_node("Reshape", [inputs, block_shape], [blocks]),
            helper.make_node(
                "MatMul", [blocks, add_constant(graph, f"{product}.matrix", rotation)], [product], product
            ),
            helper.make_node("Reshape", [product, shape], [rotated]),
            helper.make_node("MatMul", [rotated, weight], [output], node.name),
        ]

    replace_matmuls(graph, weight_names, rotate_inputs)
    return rotation_names
