"""Student towers of an open_clip architecture, to be trained from random weights.

open_clip is imported inside the functions, so that other students load without its import time.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.config.students import PruningConfig
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.models.teacher_towers import PLACEHOLDER_TEXT_CONFIG, TeacherImageTower
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students.towers import StudentImageTower, StudentTextTower

_CLIP_VOCABULARY_SIZE = 49408
_SUPPORTED_TEXT_KEYS = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
_PLACEHOLDER_VISION_CONFIG = {"image_size": 8, "patch_size": 8, "layers": 1, "width": 64}
_SMALL_TEXT_CONFIG = {"context_length": 64, "width": 128, "heads": 4, "layers": 2}
SMALL_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "small-resnet": {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 32}},
    "small-vit": {"vision_cfg": {"image_size": 64, "patch_size": 8, "layers": 4, "width": 192}},
}
"""Architectures that a CPU can train. open_clip's built-in ones need a GPU."""


class ClipImageTower(TeacherImageTower, StudentImageTower):
    """Its `architecture` is open_clip's config of both towers."""

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return "open_clip" in config

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        model = _build_model({**config["open_clip"], "text_cfg": PLACEHOLDER_TEXT_CONFIG})
        return cls(model.visual, nn.Identity(), PreprocessConfig.from_json(config["preprocess"]), config["open_clip"])

    def to_config(self) -> dict[str, Any]:
        return {"open_clip": self.architecture}


class ClipTextTower(StudentTextTower):
    def __init__(self, backbone: Any, tokenizer: Tokenizer, architecture: dict[str, Any]) -> None:
        """`architecture` is open_clip's config of both towers."""
        super().__init__(backbone, tokenizer, architecture["embed_dim"])
        self.architecture = architecture

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return "open_clip" in config

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        model = _build_model({**config["open_clip"], "vision_cfg": _PLACEHOLDER_VISION_CONFIG})
        return cls(model.text, tokenizer, config["open_clip"])

    def to_config(self) -> dict[str, Any]:
        return {"open_clip": self.architecture}

    def prune(self, config: PruningConfig, texts: Sequence[str]) -> None:
        raise ClipDistillError("An open_clip architecture cannot be pruned. Set --architecture to a smaller one.")

    def prepare_inputs(self, items: Sequence[str]) -> tuple[Tensor, ...]:
        return super().prepare_inputs(items)[:1]  # causal attention needs no padding mask

    def project(self, *inputs: Tensor) -> Tensor:
        return self.backbone(*inputs)


def read_architecture(name: str) -> dict[str, Any]:
    """Return the open_clip config for `name`: a key of `SMALL_ARCHITECTURES`, an open_clip model or a JSON file."""
    import open_clip

    fix = (
        f"Set --architecture to {', '.join(SMALL_ARCHITECTURES)}, an open_clip name such as ViT-B-32 or RN50, "
        "or a JSON file in open_clip's format."
    )
    with wrap_errors(f"Cannot use the architecture {name}", fix):
        if name in SMALL_ARCHITECTURES:
            config = {"embed_dim": 256, "text_cfg": _SMALL_TEXT_CONFIG, **SMALL_ARCHITECTURES[name]}
        elif name in open_clip.list_models():
            config = open_clip.get_model_config(name)
        else:
            config = json.loads(Path(name).expanduser().read_bytes())
        if (
            config["text_cfg"].keys() - _SUPPORTED_TEXT_KEYS
            or config["text_cfg"].get("vocab_size", _CLIP_VOCABULARY_SIZE) != _CLIP_VOCABULARY_SIZE
            or "multimodal_cfg" in config
        ):
            raise ClipDistillError(f"The text tower of {name} is not a plain Transformer on CLIP's BPE. {fix}")
        return {
            "embed_dim": config["embed_dim"],
            "quick_gelu": config.get("quick_gelu", False),
            "vision_cfg": {"image_size": 224, **config["vision_cfg"], "timm_model_pretrained": False},
            "text_cfg": {"context_length": 77, **config["text_cfg"]},
        }


def build_clip_towers(
    architecture: dict[str, Any], preprocess: PreprocessConfig, tokenizer: Tokenizer
) -> tuple[ClipImageTower, ClipTextTower]:
    """Build both towers of `architecture`, a result of `read_architecture`, with random weights."""
    model = _build_model(architecture)
    image_tower = ClipImageTower(model.visual, nn.Identity(), preprocess, architecture)
    return image_tower, ClipTextTower(model.text, tokenizer, architecture)


def _build_model(architecture: dict[str, Any]) -> Any:
    import open_clip

    return open_clip.CustomTextCLIP(**architecture).to(memory_format=torch.channels_last)
