"""Convert a PyTorch tower to an fp32 ONNX graph, and verify the conversion."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from timm.utils import reparameterize_model
from torch import nn

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.exporting.library_logging import suppress_library_warnings
from clip_distill.exporting.probes import MIN_PROBE_COSINE, create_probe_inputs
from clip_distill.models.towers import Tower
from clip_distill.runtime.encoder import Encoder, Modality, encode_items
from clip_distill.runtime.onnx_encoder import INPUT_NAMES, OUTPUT_NAME

_OPSET_VERSION = 20  # the first with a Gelu operator
_IR_VERSION = 9  # the oldest that supports this opset, since server and mobile runtimes lag behind


def write_graph(tower: Tower, modality: Modality, dynamic_length: bool, path: Path) -> None:
    """Write one tower to `path` with a dynamic batch axis. `dynamic_length` also makes the token axis dynamic."""
    for module in tower.modules():  # fused attention exports with NaN guards, which partition a graph on mobile
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")  # type: ignore[operator]
    example_inputs = tower.prepare_inputs(create_probe_inputs(modality)[:2])
    if len(example_inputs) > len(INPUT_NAMES[modality]):
        raise ClipDistillError("A variable-resolution (NaFlex) image tower cannot be exported. Use a fixed-size model.")
    dynamic_axes = {0: "batch", 1: "length"} if modality == "text" and dynamic_length else {0: "batch"}
    shapes = torch.export.ShapesCollection()
    for tensor in example_inputs:
        shapes[tensor] = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
    fix = "The model itself is intact. Use it through PyTorch, or train with another backbone."
    with wrap_errors(f"Cannot export the {modality} tower", fix), suppress_library_warnings(), torch.no_grad():
        inference_tower = _reparameterize(tower)
        program: Any = torch.onnx.export(
            inference_tower,
            example_inputs,
            input_names=INPUT_NAMES[modality][: len(example_inputs)],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=shapes.dynamic_shapes(inference_tower, example_inputs),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
        model_proto = program.model_proto
        del program
        _finalize_graph(model_proto, dynamic_axes)
        onnx.save(model_proto, path)


def _reparameterize(tower: nn.Module) -> nn.Module:
    """Return a copy of `tower` with each block's parallel branches merged into one convolution, or `tower` if none has.

    FastViT and MobileOne train with such branches (RepVGG, https://arxiv.org/abs/2101.03697).
    """
    blocks = [module for module in tower.modules() if hasattr(module, "reparameterize")]
    is_merged = any(getattr(block, "reparam_conv", None) is not None for block in blocks)  # timm fails to merge twice
    return reparameterize_model(tower).eval() if blocks and not is_merged else tower


def _finalize_graph(model: onnx.ModelProto, dynamic_axes: dict[int, str]) -> None:
    """Name the dynamic axes, and strip the exporter's metadata, which contains local paths."""
    graph = model.graph
    del graph.value_info[:]
    protos: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for proto in protos:
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")
    for graph_input in graph.input:
        for axis, name in dynamic_axes.items():
            graph_input.type.tensor_type.shape.dim[axis].dim_param = name
    graph.output[0].type.tensor_type.shape.dim[0].dim_param = dynamic_axes[0]
    model.ir_version = _IR_VERSION


def require_equal_embeddings(original: Encoder, converted: Encoder, modality: Modality, format_label: str) -> None:
    """Raise unless `converted` reproduces `original`'s embeddings. `format_label` names it in the error.

    The probes run both batched and alone, which detects a batch size or sequence length traced as a constant.
    """
    items = create_probe_inputs(modality)
    expected = encode_items(original, modality, items)
    actual = np.concatenate([encode_items(converted, modality, items), encode_items(converted, modality, items[:1])])
    cosine = (np.concatenate([expected, expected[:1]]) * actual).sum(1).min()
    if not cosine > MIN_PROBE_COSINE:  # also rejects NaN
        raise ClipDistillError(
            f"{format_label} cannot express this {modality} tower: its embeddings differ (cosine {cosine:.3f})."
        )
