from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.linalg import hadamard

from clip_distill.config.exporting import ExportConfig
from clip_distill.exporting.quantization import (
    QUANTIZATION_VARIANTS,
    convert_weights_to_fp16,
    resolve_variant_names,
    write_variant,
)
from clip_distill.exporting.selection import VARIANT_PREFERENCE


def test_every_configurable_variant_is_registered():
    choices = get_args(ExportConfig.model_fields["form"].annotation)
    assert set(choices) == {"best", "none", "fp32", *QUANTIZATION_VARIANTS}
    assert set(VARIANT_PREFERENCE) == {"fp32", *QUANTIZATION_VARIANTS}


@pytest.mark.parametrize(
    ("form", "expected_for_transformer", "expected_for_cnn"),
    [
        ("best", ["fp16", "int8", "int8-block"], ["fp16", "int8"]),
        ("fp32", [], []),
        ("fp16", ["fp16"], ["fp16"]),
        ("int8", ["int8"], ["int8"]),
        ("int8-block", ["int8-block"], ["int8"]),
    ],
)
def test_variants_are_resolved_for_the_architecture(form, expected_for_transformer, expected_for_cnn):
    assert resolve_variant_names(form, convolutional=False) == expected_for_transformer
    assert resolve_variant_names(form, convolutional=True) == expected_for_cnn


def test_fp16_conversion_skips_a_weight_that_would_overflow():
    weights = [onnx.numpy_helper.from_array(np.full(2000, value, "f"), str(value)) for value in (1.0, 1e6)]
    graph = convert_weights_to_fp16(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], weights))).graph
    assert [weight.data_type for weight in graph.initializer] == [onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT]


def run_int8_variant(nodes, weights, inputs, directory):
    values = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", None]) for name in "xy"]
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = onnx.helper.make_graph(nodes, "g", values[:1], values[1:], initializers)
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 20)])
    onnx.save(model, directory / "fp32.onnx")
    write_variant("int8", directory / "fp32.onnx", directory / "int8.onnx", None)
    return onnxruntime.InferenceSession(directory / "int8.onnx").run(None, {"x": inputs})[0]


def test_an_outlying_token_does_not_spoil_the_others_in_a_down_projection(tmp_path):
    rng = np.random.default_rng(0)
    inputs, weight = rng.random((4, 64), np.float32), rng.standard_normal((64, 16), np.float32)
    inputs[0, 0] = 1000
    outputs = run_int8_variant(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"], "down")], {"w": weight}, inputs, tmp_path
    )
    assert 0 < np.abs(outputs - inputs @ weight)[1:].max() < 0.2
    assert "MatMulNBits" not in {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}


def test_position_embeddings_with_an_outlier_stay_exact(tmp_path):
    weights = {"table": np.array([[0.1, 0.2], [1000, 0.3]], np.float32), "indices": np.arange(2)}
    nodes = [
        onnx.helper.make_node("Gather", ["table", "indices"], ["positions"], "gather"),
        onnx.helper.make_node("Add", ["x", "positions"], ["y"]),
    ]
    outputs = run_int8_variant(nodes, weights, np.zeros((2, 2), np.float32), tmp_path)
    np.testing.assert_array_equal(outputs, weights["table"])


def test_an_outlying_channel_does_not_spoil_a_vits_first_block(tmp_path):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((4, 64), np.float32)
    inputs[:, 0] = 200 * (-1) ** np.arange(4)
    weight = hadamard(64, np.float32) @ rng.choice(np.float32([-1, 1]), (64, 16)) / 8  # exact in int8 once rotated
    weights = {"w": weight, "kernel": np.ones((1, 1, 1), np.float32), "axis": np.array([1])}
    nodes = [
        onnx.helper.make_node("Unsqueeze", ["x", "axis"], ["image"]),
        onnx.helper.make_node("Conv", ["image", "kernel"], ["patches"]),
        onnx.helper.make_node("Squeeze", ["patches", "axis"], ["tokens"]),
        onnx.helper.make_node("MatMul", ["tokens", "w"], ["y"], "down"),
    ]
    without_patches = [onnx.helper.make_node("MatMul", ["x", "w"], ["y"], "down")]
    errors = [
        (run_int8_variant(graph, weights, inputs, tmp_path) - inputs @ weight).std()
        for graph in (nodes, without_patches)
    ]
    assert errors[0] < 0.5 * errors[1]
