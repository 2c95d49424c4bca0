"""The table of export formats."""

from collections.abc import Collection

from clip_distill.config.exporting import FormatName
from clip_distill.exporting.formats import (
    all_variants,
    fastembed_directory,
    mobile,
    open_clip_directory,
    safetensors_checkpoint,
    sentence_transformers_directory,
    transformers_js,
    triton,
)
from clip_distill.exporting.formats.base import ExportFormat

FORMATS: dict[FormatName, ExportFormat] = {
    "fastembed": fastembed_directory,
    "forms": all_variants,
    "mobile": mobile,
    "open_clip": open_clip_directory,
    "safetensors": safetensors_checkpoint,
    "sentence_transformers": sentence_transformers_directory,
    "transformers_js": transformers_js,
    "triton": triton,
}


def select_formats(names: Collection[FormatName]) -> dict[str, ExportFormat]:
    """Return the formats in `names`, once each and in table order."""
    return {name: export_format for name, export_format in FORMATS.items() if name in names}
