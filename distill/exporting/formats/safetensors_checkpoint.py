"""The PyTorch student with fp16 weights."""

from pathlib import Path

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.formats.base import ExportContext
from clip_distill.models.towers import DualEncoder
from clip_distill.students.model import Student
from clip_distill.students.serialization import save_student

CARD_NOTE = "`safetensors/` is the PyTorch student with fp16 weights. `clip_distill.load` opens it."


def require_supported(model: DualEncoder) -> Student:
    """Return `model` as a student, or raise if it is a teacher."""
    if not isinstance(model, Student):
        raise ClipDistillError("Only a student is exported as safetensors. Remove safetensors from --export.extras.")
    return model


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Save the student to `output_directory` in half precision."""
    save_student(require_supported(context.model), output_directory, half=True)
