"""Student presets: their backbones, and the default settings for those."""

from collections.abc import Mapping
from typing import Any

_MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
_DINOV2 = "facebook/dinov2-small"
_DISTILBERT = "distilbert/distilbert-base-uncased"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEACHER_TOWER = "teacher"
REDUCED_TEACHER_TOWER = "reduced-teacher"
AUTO_STUDENT = "auto"
STUDENT_PRESETS = {
    AUTO_STUDENT: ("", ""),  # the run chooses them
    "accurate": (REDUCED_TEACHER_TOWER, TEACHER_TOWER),
    "balanced": (_DINOV2, _DISTILBERT),
    "default": (_MOBILENET, _DISTILBERT),
    "tiny": ("timm/mobilenetv4_conv_small.e2400_r224_in1k", _MINILM),
    "text-only": (TEACHER_TOWER, _DISTILBERT),
    "multilingual": (_MOBILENET, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
}
_TEXT_PRUNING_KEYS = {"prune.layers", "prune.width", "prune.vocabulary"}
_VIT_DEFAULTS = {
    "augment.features": 0.0,
    "train.batch_size": 32,
    "train.frozen_stages": 0.0,
    "train.phases": {"text": 0.25, "image": 0.75},
}
_IMAGE_DEFAULTS: dict[str, dict[str, Any]] = {
    _DINOV2: _VIT_DEFAULTS,
    # A CPU gives this tower two or three epochs, in which augmentation would only add noise to the cached targets.
    REDUCED_TEACHER_TOWER: {**_VIT_DEFAULTS, "train.batch_size": 16, "augment.crop": 1.0, "augment.flip": False},
}


def get_preset_defaults(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for the student's backbones. Both they and `overrides` use dotted keys."""
    if any(map(overrides.get, ("init", "architecture"))):
        return {}
    image_model, text_model = STUDENT_PRESETS.get(str(overrides.get("student", "default")), ("", ""))
    defaults = _IMAGE_DEFAULTS.get(str(overrides.get("image_model") or image_model), {}) | _get_text_defaults(
        text_model, overrides
    )
    if image_model == TEACHER_TOWER and overrides.get("text_model") != TEACHER_TOWER:
        defaults["route.enabled"] = True
    return defaults


def _get_text_defaults(text_model: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if (overrides.get("text_model") or text_model) == TEACHER_TOWER:
        # Unless it is pruned, this tower already matches the teacher, and the image tower has more use for the time.
        return {} if overrides.keys() & _TEXT_PRUNING_KEYS else {"train.phases": {"image": 1.0}}
    if overrides.get("text_model"):
        return {}
    if text_model == _MINILM:
        return {"prune.layers": 3, "train.text_rate": 8e-4}
    if text_model == _DISTILBERT and "prune.layers" not in overrides:  # this learning rate needs a shallow tower
        return {"prune.layers": 2, "prune.width": 0.5, "train.text_rate": 1e-3}
    return {}
