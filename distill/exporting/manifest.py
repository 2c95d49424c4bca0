"""The schema of export.json. The keys are a stored format, and never change."""

from typing import Any, NotRequired, TypedDict

from clip_distill.eval.report.schema import VariantBenchmark
from clip_distill.runtime.encoder import Modality


class TowerEntry(TypedDict):
    form: str
    """The quantization variant."""
    bytes: int
    min_onnxruntime: NotRequired[str]
    """The oldest version of ONNX Runtime that runs the graph. Exports of earlier releases lack it."""


class BaseManifest(TypedDict):
    """The keys that `load_export` reads."""

    format: int
    space: str
    width: int
    """The embedding dimension."""
    preprocess: dict[str, Any]
    towers: dict[Modality, TowerEntry]


class ExportManifest(BaseManifest):
    sources: dict[str, str | None]
    """The public name of the teacher and of each backbone, or None for a local model."""
    trial: VariantBenchmark


class MobileManifest(BaseManifest):
    usability_check: dict[Modality, bool]
