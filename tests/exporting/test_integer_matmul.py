import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from clip_distill.exporting import quantization
from clip_distill.exporting.integer_matmul import quantize_matmuls

INPUTS = np.random.default_rng(0).standard_normal((2, 5, 16), np.float32)


@pytest.fixture
def model():
    """Two MatMuls share their input, two share a weight, and a third weight also has a use in fp32."""
    weights = dict(zip("abc", np.random.default_rng(1).standard_normal((3, 16, 16), np.float32), strict=True))
    weights["b"][:, 3] = 0
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["xa"], "xa"),
        helper.make_node("MatMul", ["x", "b"], ["xb"], "xb"),
        helper.make_node("Add", ["xa", "xb"], ["sum"]),
        helper.make_node("MatMul", ["sum", "a"], ["hidden"], "hidden"),
        helper.make_node("MatMul", ["hidden", "c"], ["product"], "product"),
        helper.make_node("ReduceMax", ["c"], ["offset"]),
        helper.make_node("Add", ["product", "offset"], ["y"]),
    ]
    inputs, outputs = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, INPUTS.shape)] for name in "xy")
    initializers = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def compute_outputs(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": INPUTS})[0]


def test_outputs_equal_those_of_onnx_runtimes_quantizer(model, tmp_path):
    fp32_outputs = compute_outputs(model)
    options = {"op_types_to_quantize": ["MatMul"], **quantization._INT8_OPTIONS}
    quantization.quantize_dynamic(model, tmp_path / "expected.onnx", **options)
    quantize_matmuls(model.graph, ["a", "b", "c"])
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(compute_outputs(model), compute_outputs(onnx.load(tmp_path / "expected.onnx")), 1e-5)
    assert not np.allclose(compute_outputs(model), fp32_outputs, 1e-5)


def test_shared_tensors_are_quantized_once_and_unused_weights_are_removed(model):
    quantize_matmuls(model.graph, ["a", "b", "c"])
    matrices = [weight.name for weight in model.graph.initializer if len(weight.dims) == 2]
    assert sorted(matrices) == ["a.int8", "b.int8", "c", "c.int8"]
    assert [node.input[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"] == [
        "x",
        "sum",
        "hidden",
    ]
