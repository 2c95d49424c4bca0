"""Load a teacher with the back end that its name or files require. Back ends are imported on use, for start-up time."""

import json
from pathlib import Path

import torch

from clip_distill.device import resolve_dtype
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.models import hub
from clip_distill.models.isolation import isolate_model_loading
from clip_distill.teachers.teacher import Teacher


def load_teacher(
    name: str, device: torch.device, precision: str = "auto", cache_directory: Path | None = None
) -> Teacher:
    """Load a frozen teacher.

    Args:
        name: A directory, a hub name, or open_clip's `ARCHITECTURE:TAG` or `ARCHITECTURE[:TAG]:FILE`.
        device: The device to move it to.
        precision: Its float precision, or `auto`.
        cache_directory: Stores the hashes of its files.
    """
    with (
        wrap_errors(f"Cannot load the teacher {name}", "Check its name, and that none of its files is missing."),
        hub.explain_gated_repository(name),
        hub.limit_hub_timeouts(),
        isolate_model_loading(),
    ):
        teacher = _load_with_backend(hub.strip_source_prefix(name), cache_directory)
    teacher.move_to_device(device, resolve_dtype(precision, device))
    return teacher


def _load_with_backend(name: str, cache_directory: Path | None) -> Teacher:
    if not hub.is_local_path(name) and (":" in name or "/" not in name):
        import open_clip

        from clip_distill.teachers.open_clip_backend import load_from_architecture

        architecture, _, weights = name.partition(":")
        if architecture not in open_clip.list_models():
            raise ClipDistillError(
                f"Unknown model {name}. Specify a directory, a hub name such as google/siglip-base-patch16-224, "
                "or an open_clip name such as ViT-B-32:openai."
            )
        return load_from_architecture(architecture, weights, cache_directory)
    directory = hub.resolve_model_directory(name, prefer_open_clip=True)
    if _is_open_clip_model(directory):
        from clip_distill.teachers.open_clip_backend import load_from_directory
    else:
        from clip_distill.teachers.transformers_backend import load_from_directory
    return load_from_directory(directory, name, cache_directory)


def _is_open_clip_model(directory: Path) -> bool:
    """Return whether `directory` has open_clip's config, and weights that are not those of a transformers model."""
    if not (directory / hub.OPEN_CLIP_CONFIG_NAME).exists():
        return False
    if hub.find_weight_files(directory, hub.OPEN_CLIP_WEIGHT_PATTERNS):
        return True
    # Both libraries read model.safetensors. A config.json without `vision_config` describes only a text tower.
    config_path = directory / "config.json"
    return not (
        hub.find_weight_files(directory, hub.TRANSFORMERS_WEIGHT_PATTERNS)
        and config_path.exists()
        and "vision_config" in json.loads(config_path.read_bytes())
    )
