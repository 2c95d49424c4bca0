"""The towers among which `--student auto` chooses, and how much of its loss each recovers in training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clip_distill.runtime.encoder import Modality
from clip_distill.students.presets import REDUCED_TEACHER_TOWER, STUDENT_PRESETS, TEACHER_TOWER, get_preset_defaults
from clip_distill.students.teacher_text import TextEncoderConfig

_MIN_RESOLUTION_FRACTION = 0.4
_PADDING_STRIDES = (3, 2, 1)


class LearningCurve(NamedTuple):
    """A power law for the fraction of a probe's lost retention that remains. Fitted to SigLIP B/16 on Flickr8k."""

    sample_scale: float
    exponent: float
    floor: float

    def get_remaining_fraction(self, sample_count: float) -> float:
        return max(self.floor, (1 + sample_count / self.sample_scale) ** -self.exponent)


_LEARNING_CURVES: dict[tuple[Modality, bool], LearningCurve] = {
    ("image", True): LearningCurve(200, 0.33, 0.2),
    ("image", False): LearningCurve(1000, 0.33, 0.35),
    ("text", True): LearningCurve(1, 0, 1),  # it is not trained
    ("text", False): LearningCurve(1000, 0.5, 0.1),
}


@dataclass(frozen=True)
class TowerOption:
    name: str
    modality: Modality
    is_from_teacher: bool
    settings: Mapping[str, Any] = field(compare=False)
    """Recipe defaults by dotted key."""

    @property
    def learning_curve(self) -> LearningCurve:
        return _LEARNING_CURVES[self.modality, self.is_from_teacher]


def list_image_options(teacher_size: int, patch_size: int | None) -> list[TowerOption]:
    """Return the options, fastest first. `patch_size` is None if the teacher's image tower cannot be reduced."""
    names = [STUDENT_PRESETS[preset][0] for preset in ("tiny", "default", "balanced")]
    options = [TowerOption(name, "image", False, {"image_model": name}) for name in names]
    if patch_size:
        grid_size = teacher_size // patch_size
        for size in range(math.ceil(_MIN_RESOLUTION_FRACTION * grid_size), grid_size + 1):
            settings = {"image_model": REDUCED_TEACHER_TOWER, "image_size": size * patch_size}
            options.append(
                TowerOption(f"the teacher's image tower at {size * patch_size} pixels", "image", True, settings)
            )
    return options


def list_text_options(teacher: TextEncoderConfig | None) -> list[TowerOption]:
    """Return the options, fastest first. `teacher` is None if the teacher's text tower cannot be copied."""
    options = []
    for preset in ("tiny", "default"):
        name = STUDENT_PRESETS[preset][1]
        options.append(
            TowerOption(name, "text", False, {**get_preset_defaults({"student": preset}), "text_model": name})
        )
    if teacher:
        settings = {"text_model": TEACHER_TOWER}
        for stride in () if teacher.is_causal else _PADDING_STRIDES:
            name = f"the teacher's text tower with padding stride {stride}"
            options.append(TowerOption(name, "text", True, {**settings, "prune.padding_stride": stride}))
        options.append(
            TowerOption("the teacher's text tower", "text", True, {**settings, "prune.padding": teacher.context_length})
        )
    return options


def get_pair_settings(image: TowerOption, text: TowerOption, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe defaults of a student with these towers."""
    settings = {**image.settings, **text.settings}
    return get_preset_defaults(settings | dict(overrides)) | settings
