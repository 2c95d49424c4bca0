"""Write the files that accompany a pair of ONNX graphs: the manifest, the tokenizer and the reference outputs."""

import json
from collections.abc import Mapping
from pathlib import Path

from clip_distill.exporting.graph_inspection import get_min_runtime_version
from clip_distill.exporting.manifest import BaseManifest, TowerEntry
from clip_distill.exporting.probes import PROBE_TEXTS, create_probe_image
from clip_distill.runtime.encoder import MODALITIES, Modality
from clip_distill.runtime.onnx_encoder import EXPORT_FORMAT_VERSION, EXPORT_MANIFEST_NAME, OnnxEncoder, load_export


def build_base_manifest(directory: Path, encoder: OnnxEncoder, variant_names: Mapping[Modality, str]) -> BaseManifest:
    """Describe image.onnx and text.onnx in `directory`, which share `encoder`'s space and preprocessing."""
    return {
        "format": EXPORT_FORMAT_VERSION,
        "space": encoder.space,
        "width": encoder.embedding_dim,
        "preprocess": encoder.preprocess.to_json(),
        "towers": {
            modality: _describe_tower(directory / f"{modality}.onnx", variant_names[modality])
            for modality in MODALITIES
        },
    }


def _describe_tower(graph_path: Path, variant_name: str) -> TowerEntry:
    return {
        "form": variant_name,
        "bytes": graph_path.stat().st_size,
        "min_onnxruntime": get_min_runtime_version(graph_path),
    }


def write_metadata(directory: Path, manifest: BaseManifest, encoder: OnnxEncoder) -> None:
    """Write `manifest`, `encoder`'s tokenizer and the reference outputs of the two graphs in `directory`."""
    (directory / EXPORT_MANIFEST_NAME).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
    encoder.tokenizer.save(str(directory / "tokenizer.json"), pretty=False)
    _write_reference_outputs(load_export(directory), directory / "reference")


def _write_reference_outputs(encoder: OnnxEncoder, directory: Path) -> None:
    directory.mkdir()
    image = create_probe_image()
    image.save(directory / "picture.png")
    encoder.preprocess.load_square(image).save(directory / "pixels.png")
    text_outputs = [
        {
            "text": text,
            **{name: values[0].tolist() for name, values in encoder.prepare_inputs("text", [text]).items()},
            "vector": encoder.encode_texts([text])[0].tolist(),
        }
        for text in PROBE_TEXTS
    ]
    outputs = {"image": {"vector": encoder.encode_images([image])[0].tolist()}, "texts": text_outputs}
    (directory / "values.json").write_text(json.dumps(outputs), encoding="utf-8")
