"""Dynamic int8 quantization of MatMuls, in the node pattern that ONNX Runtime fuses.

ONNX Runtime's `quantize_dynamic` computes the same weights in a Python loop over their columns, which is much slower.
"""

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from clip_distill.exporting.graph_editing import add_constant, replace_matmuls

_MAX_WEIGHT = 64
"""Without VNNI, x86 sums pairs of 8-bit products in 16 bits, which can overflow. With 7-bit weights it cannot."""


def quantize_matmuls(graph: onnx.GraphProto, weight_names: Collection[str]) -> None:
    """Give each column of `weight_names` a symmetric scale, and each input that they multiply one scale at run time."""
    weights = {weight.name: weight for weight in graph.initializer}
    quantized_inputs: set[str] = set()

    @cache
    def quantize_weight(name: str) -> tuple[str, str, str]:
        values = numpy_helper.to_array(weights[name])
        scales = np.abs(values).max(0) / _MAX_WEIGHT
        scales[scales < np.finfo(np.float32).tiny] = 1
        return (
            add_constant(graph, f"{name}.int8", np.rint(values / scales).astype(np.int8)),
            add_constant(graph, f"{name}.scale", scales),
            add_constant(graph, f"{name}.zero_point", np.zeros(len(scales), np.int8)),
        )

    def quantize_node(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        (inputs, weight), (output,) = node.input, node.output
        weight, weight_scale, weight_zero = quantize_weight(weight)
        values, scale, zero = (f"{inputs}.{part}" for part in ("uint8", "scale", "zero_point"))
        product, float_product, product_scale = (f"{output}.integer.{index}" for index in range(3))
        nodes = [
            helper.make_node("MatMulInteger", [values, weight, zero, weight_zero], [product], node.name),
            helper.make_node("Cast", [product], [float_product], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [scale, weight_scale], [product_scale]),
            helper.make_node("Mul", [float_product, product_scale], [output]),
        ]
        if inputs not in quantized_inputs:  # the query, key and value projections can share their input
            quantized_inputs.add(inputs)
            nodes.insert(0, helper.make_node("DynamicQuantizeLinear", [inputs], [values, scale, zero]))
        return nodes

    replace_matmuls(graph, weight_names, quantize_node)
    for name in set(weight_names).difference(*(node.input for node in graph.node)):
        graph.initializer.remove(weights[name])
