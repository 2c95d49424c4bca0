"""The recipe defaults that differ on a CUDA device, and the combinations that each batch source supports."""

from typing import Any

import torch
from PIL import Image

from clip_distill.errors import ClipDistillError
from clip_distill.models.towers import DualEncoder
from clip_distill.recipes.schema import Recipe
from clip_distill.students.presets import REDUCED_TEACHER_TOWER

_REDUCED_TEACHER_DEFAULTS: dict[str, Any] = {"augment.crop": 0.75, "augment.flip": True, "train.image_rate": 1.25e-4}
"""Many epochs need augmentation. A GPU's batch doubles this learning rate, and a higher one damages the weights."""


def get_device_defaults(recipe: Recipe, device: torch.device, teacher: DualEncoder | None) -> dict[str, Any]:
    """Return recipe defaults by dotted key. `teacher` is None for a run that trains one."""
    if device.type != "cuda":
        return {}
    # None leaves the batch size to the plan, in place of a preset's for a CPU.
    defaults = {"train.batch_size": None, "train.device_batches": _find_host_only_feature(recipe, teacher) is None}
    return defaults | (_REDUCED_TEACHER_DEFAULTS if recipe.backbones[0] == REDUCED_TEACHER_TOWER else {})


def require_supported_augmentation(recipe: Recipe, teacher: DualEncoder | None) -> None:
    config = recipe.train
    for key in ("mixup", "general_texts"):
        if getattr(recipe.augment, key) and not config.online_teacher:
            raise ClipDistillError(f"augment.{key} makes items with no cached target. Add --train.online-teacher.")
    if recipe.augment.mixup and not config.device_batches:
        raise ClipDistillError("augment.mixup blends whole batches. Add --train.device-batches.")
    if config.device_batches and (feature := _find_host_only_feature(recipe, teacher)):
        raise ClipDistillError(f"{feature} needs images to be augmented on the host. Leave out train.device_batches.")


def _find_host_only_feature(recipe: Recipe, teacher: DualEncoder | None) -> str | None:
    if recipe.augment.randaugment:
        return "augment.randaugment"
    if recipe.augment.views:
        return "augment.views"
    if teacher and recipe.train.online_teacher and len(teacher.image.prepare_inputs([Image.new("RGB", (32, 32))])) > 1:
        return "An online NaFlex teacher"
    return None
