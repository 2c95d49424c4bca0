"""Every quantization variant that was benchmarked, not only the selected pair."""

import shutil
from pathlib import Path

from clip_distill.exporting.formats.base import ExportContext
from clip_distill.models.towers import DualEncoder

CARD_NOTE = "`forms/` contains every quantization variant that was benchmarked."


def require_supported(model: DualEncoder) -> None:
    """Accept every model: the files are the ONNX graphs themselves."""


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Copy each variant's graph to `output_directory`."""
    shutil.copytree(context.variants_directory, output_directory)
