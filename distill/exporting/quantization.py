"""The quantization variants of an fp32 ONNX graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from clip_distill.errors import wrap_errors
from clip_distill.exporting.integer_matmul import quantize_matmuls
from clip_distill.exporting.library_logging import preserve_root_logger, suppress_library_warnings
from clip_distill.exporting.outliers import rotate_matmul_inputs, scale_matmul_rows

with preserve_root_logger():
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

CalibrationBatches = Sequence[dict[str, NDArray[Any]]]

_MIN_FP16_ELEMENT_COUNT = 1024
# reduce_range selects 7-bit weights, as in `quantize_matmuls`.
_INT8_OPTIONS = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}


@dataclass(frozen=True)
class QuantizationVariant:
    write: Callable[[Path, Path], None]
    """Takes the fp32 graph's path and the output path."""
    write_calibrated: Callable[[Path, Path, CalibrationBatches], None] | None = None
    """Replaces `write` for a CNN, whose activation ranges must be calibrated."""
    cnn_substitute: str | None = None
    """The variant to use for a CNN, if this one applies only to transformers."""


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, batches: CalibrationBatches) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        return next(self._batches, None)


def convert_weights_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Store `model`'s large weights in fp16, in place, with casts back to fp32, and return it.

    Arithmetic stays in fp32, which is faster on a CPU and cannot overflow.
    """
    casts = []
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and np.prod(weight.dims) >= _MIN_FP16_ELEMENT_COUNT:
            name, values = weight.name, numpy_helper.to_array(weight)
            if np.abs(values).max() <= np.finfo(np.float16).max:
                weight.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
                casts.append(helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT))
    nodes = [*casts, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _write_fp16(fp32_path: Path, output_path: Path) -> None:
    onnx.save(convert_weights_to_fp16(onnx.load(fp32_path)), output_path)


def _write_static_int8(fp32_path: Path, output_path: Path, batches: CalibrationBatches) -> None:
    quantize_static(
        fp32_path,
        output_path,
        _CalibrationReader(batches),
        op_types_to_quantize=["Conv", "Gemm"],
        activation_type=QuantType.QUInt8,
        **_INT8_OPTIONS,
    )


def _quantize_per_tensor(graph: onnx.GraphProto, shapes: dict[str, list[int]]) -> list[str]:
    """Quantize the MatMuls of `graph`, whose initializers have `shapes`. Return the nodes to leave in fp32.

    A few tokens have outliers at the input of each feed-forward layer's down projection. In a ViT's first blocks a few
    channels have them too, and at a reduced resolution the first quarter of the blocks causes most of the error.
    """
    weights = [
        node.input[1] for node in graph.node if node.op_type == "MatMul" and len(shapes.get(node.input[1], [])) == 2
    ]
    down_projections = [name for name in weights if shapes[name][0] > shapes[name][1]]
    early_weights = []
    if down_projections and any(node.op_type == "Conv" for node in graph.node):
        last_index = weights.index(down_projections[(len(down_projections) - 1) // 4])
        early_weights = [name for name in weights[: last_index + 1] if weights.count(name) == 1]
    fp32_nodes = rotate_matmul_inputs(graph, early_weights)
    scale_matmul_rows(graph, down_projections)
    quantize_matmuls(graph, weights)
    return fp32_nodes


def _write_dynamic_int8(fp32_path: Path, output_path: Path, per_tensor: bool) -> None:
    """Quantize the embedding tables, and the MatMuls with one activation scale if `per_tensor`, or else blockwise.

    A per-tensor scale is fastest. The head is a Gemm with one row per input, and is always quantized blockwise.
    """
    model = onnx.load(fp32_path)
    opset_version = model.opset_import[0].version
    nodes, shapes = model.graph.node, {weight.name: weight.dims[:] for weight in model.graph.initializer}
    fp32_nodes = _quantize_per_tensor(model.graph, shapes) if per_tensor else []
    # A table that is read at constant indices holds position embeddings. It is small, and SigLIP's has outliers.
    excluded_nodes = [node.name for node in nodes if node.op_type == "Gather" and node.input[1] in shapes]
    # This call also converts each Gemm to a MatMul, which the blockwise quantizer requires.
    quantize_dynamic(
        model, output_path, op_types_to_quantize=["Gather"], nodes_to_exclude=excluded_nodes, **_INT8_OPTIONS
    )
    del model, nodes
    quantizer = MatMulNBitsQuantizer(
        onnx.load(output_path), bits=8, block_size=256, is_symmetric=True, accuracy_level=4, nodes_to_exclude=fp32_nodes
    )
    quantizer.process()
    quantizer.model.model.opset_import[0].version = opset_version  # the quantizer raises it for unused operators
    onnx.save(quantizer.model.model, output_path)


QUANTIZATION_VARIANTS = {
    "fp16": QuantizationVariant(_write_fp16),
    "int8": QuantizationVariant(partial(_write_dynamic_int8, per_tensor=True), write_calibrated=_write_static_int8),
    "int8-block": QuantizationVariant(partial(_write_dynamic_int8, per_tensor=False), cnn_substitute="int8"),
}
"""Keyed by the value of `--export.form`."""


def resolve_variant_names(form: str, convolutional: bool) -> list[str]:
    """Return the variants to write for one tower under `--export.form`: all for best, and none for fp32."""
    names = [name for name in QUANTIZATION_VARIANTS if form in ("best", name)]
    if convolutional:
        names = [QUANTIZATION_VARIANTS[name].cnn_substitute or name for name in names]
    return list(dict.fromkeys(names))


def write_variant(
    name: str, fp32_path: Path, output_path: Path, load_calibration: Callable[[], CalibrationBatches] | None
) -> None:
    """Write the variant `name` of the graph at `fp32_path`.

    `load_calibration` is None for a transformer. For a CNN it is called only if the variant needs calibration.
    """
    variant = QUANTIZATION_VARIANTS[name]
    fix = "Free some disk space, or pass --export.form fp32."
    with wrap_errors(f"Cannot write the {name} variant", fix), suppress_library_warnings():
        if load_calibration and variant.write_calibrated:
            variant.write_calibrated(fp32_path, output_path, load_calibration())
        else:
            variant.write(fp32_path, output_path)
