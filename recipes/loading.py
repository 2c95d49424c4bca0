"""Load an `Encoder` from a model's name or directory. An export loads without torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.directory import is_export
from clip_distill.filesystem import STUDENT_CONFIG_NAME
from clip_distill.models import hub

# ruff: noqa: UP037
if TYPE_CHECKING:  # Public signatures quote these names, or inspect.signature would fail on them.
    import torch

    from clip_distill.models.towers import DualEncoder
    from clip_distill.runtime.encoder import Encoder

ModelSource = str | os.PathLike[str]


def find_student_directory(model: ModelSource) -> Path:
    """Return `model` if it is a student directory, and otherwise the student of the run directory `model`."""
    directory = Path(model).expanduser()
    return directory if (directory / STUDENT_CONFIG_NAME).exists() else directory / "student"


def resolve_model(model: ModelSource) -> ModelSource:
    """Return the downloaded directory if `model` names a student or an export on the hub, and otherwise `model`."""
    name = hub.strip_source_prefix(os.fspath(model))
    if hub.is_local_path(name) or not hub.is_repository_name(name):
        return model
    hub.require_hub_client(f"{model} is not a directory, and a name on the hub needs huggingface_hub")
    return hub.download_if_marked(name, ["export.json", STUDENT_CONFIG_NAME]) or model


def load(model: ModelSource, device: str | None = None, threads: int | None = None) -> "Encoder":
    """Load a model for `encode_images` and `encode_texts`.

    Args:
        model: The directory or the hub name of an export, a student or a teacher, or a run directory for its student.
        device: `cpu`, `cuda` or `mps`. With None or `auto`, an export uses the CPU and other models a GPU if available.
        threads: The number of CPU threads for an export.
    """
    device = None if device == "auto" else device
    model = resolve_model(model)
    directory = Path(model).expanduser()
    if is_export(model):
        from clip_distill.runtime.onnx_encoder import load_export

        return load_export(directory, device, threads)
    if any(directory.glob("*.onnx")) and not any(directory.glob("*config.json")):
        raise ClipDistillError(
            f"{model} has no export.json. Pass the whole directory that `clip-distill export` wrote."
        )
    return load_dual_encoder(model, device)


def load_dual_encoder(model: ModelSource, device: str | None, precision: str = "auto") -> DualEncoder:
    """Load a student or a teacher as a PyTorch module. A `device` of None or `auto` selects a GPU if available."""
    try:
        import torch  # noqa: F401
    except ImportError:
        raise ClipDistillError(f"{model} is not an export, and any other model needs torch. Check the path.") from None
    from clip_distill.students.serialization import load_student
    from clip_distill.teachers.loading import load_teacher

    torch_device = _resolve_device(device)
    student_directory = find_student_directory(model)
    if (student_directory / STUDENT_CONFIG_NAME).exists():
        return load_student(student_directory, torch_device, precision)
    return load_teacher(os.fspath(model), torch_device, precision)


def _resolve_device(name: str | None) -> torch.device:
    import torch

    from clip_distill.device import get_default_device

    if not name or name == "auto":
        return get_default_device()
    available = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        available.append(accelerator.type)
        available += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
    if str(name) not in (*available, "cpu:0"):  # Accelerate names the CPU so when there are several processes
        raise ClipDistillError(f"device {name!r} is not available. Use one of: auto, {', '.join(available)}.")
    return torch.device(name)
