"""ONNX graphs with fixed input shapes, which mobile accelerators require."""

import logging
from pathlib import Path

import onnx
from onnxruntime.tools.mobile_helpers.usability_checker import analyze_model
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from onnxscript import optimizer
from tokenizers import Tokenizer

from clip_distill.exporting.formats.base import ExportContext
from clip_distill.exporting.library_logging import suppress_library_warnings
from clip_distill.exporting.manifest import MobileManifest
from clip_distill.exporting.metadata import build_base_manifest, write_metadata
from clip_distill.exporting.onnx_graph import require_equal_embeddings
from clip_distill.exporting.quantization import convert_weights_to_fp16
from clip_distill.logging import logger
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.runtime.onnx_encoder import OnnxEncoder, load_export

CARD_NOTE = (
    "`mobile/` contains both towers at fixed shapes, with its own tokenizer and reference values. Its `export.json`\n"
    "records the result of ONNX Runtime's mobile usability check. It has not been run on a phone."
)


def require_supported(model: DualEncoder) -> None:
    """Accept every model: `write_files` verifies the fixed-shape graphs numerically."""


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Write a loadable export with batch size 1, a fixed sequence length and fp16 weights."""
    output_directory.mkdir()
    export = load_export(context.export_directory)
    tokenizer = _create_fixed_length_tokenizer(export.tokenizer, context.config.mobile_tokens)
    usability = {
        modality: _write_fixed_shape_graph(path, output_directory / f"{modality}.onnx", tokenizer.padding["length"])
        for modality, path in context.fp32_graph_paths.items()
    }
    reference = OnnxEncoder(context.fp32_graph_paths, export.preprocess, tokenizer, export.embedding_dim, export.space)
    base_manifest = build_base_manifest(output_directory, reference, dict.fromkeys(MODALITIES, "fp16"))
    manifest: MobileManifest = {**base_manifest, "usability_check": usability}
    write_metadata(output_directory, manifest, reference)
    for modality in MODALITIES:
        require_equal_embeddings(reference, load_export(output_directory), modality, "A fixed-shape graph")
        if not usability[modality]:
            logger.info(
                f"ONNX Runtime expects the {modality} tower to run best on a phone's CPU, not on NNAPI or Core ML."
            )


def _create_fixed_length_tokenizer(tokenizer: Tokenizer, token_count: int) -> Tokenizer:
    """Return a copy that pads and truncates to `token_count`, unless the tower already has a fixed length."""
    fixed_tokenizer = Tokenizer.from_str(tokenizer.to_str())
    length = tokenizer.padding["length"] or min(token_count, tokenizer.truncation["max_length"])
    fixed_tokenizer.enable_truncation(length)
    fixed_tokenizer.enable_padding(**{**tokenizer.padding, "length": length})
    return fixed_tokenizer


def _write_fixed_shape_graph(fp32_path: Path, output_path: Path, token_count: int) -> bool:
    """Write the graph for batch size 1, and return whether ONNX Runtime expects NNAPI or Core ML to run it well."""
    model = onnx.load(fp32_path)
    make_dim_param_fixed(model.graph, "batch", 1)
    make_dim_param_fixed(model.graph, "length", token_count)
    with suppress_library_warnings():
        model = optimizer.optimize(model)  # constant-folds the shape arithmetic
        del model.graph.value_info[:]
        onnx.save(convert_weights_to_fp16(model), output_path)
        return analyze_model(output_path, logger=logging.getLogger(__name__))
