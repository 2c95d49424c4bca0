"""Build a student from pretrained backbones."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import timm
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoTokenizer

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.models.hub import (
    get_public_name,
    is_local_path,
    limit_hub_timeouts,
    load_pretrained_transformer,
    resolve_model_directory,
)
from clip_distill.models.isolation import silence_transformers
from clip_distill.models.towers import DualEncoder
from clip_distill.students.backbones import TimmImageTower, TransformersTextTower
from clip_distill.students.frozen_tower import FrozenTeacherImageTower
from clip_distill.students.model import Student
from clip_distill.students.presets import REDUCED_TEACHER_TOWER, TEACHER_TOWER
from clip_distill.students.teacher_text_conversion import convert_text_tower
from clip_distill.students.towers import StudentImageTower, StudentTextTower
from clip_distill.students.vit_factory import build_pretrained_vit_tower, build_reduced_teacher_tower


def build_student(
    image_model: str | None,
    text_model: str,
    teacher: DualEncoder,
    teacher_name: str,
    max_tokens: int,
    pretrained: bool = True,
    image_size: int | None = None,
    sample_images: Sequence[Image.Image] = (),
) -> Student:
    """Build a student whose heads, initialized from torch's global generator, project into the teacher's space.

    Args:
        image_model: A timm or transformers model's name or directory, `REDUCED_TEACHER_TOWER`, or None to reuse the
            teacher's image tower, frozen.
        text_model: A transformers text encoder's name or directory, or `TEACHER_TOWER` for a copy of the teacher's.
        teacher: Provides the embedding dimension, the space and the resize mode.
        teacher_name: The name to record in the student's `sources`.
        max_tokens: The length at which texts are truncated.
        pretrained: Whether to load the backbones' weights.
        image_size: The image tower's resolution, if not its default.
        sample_images: Some of the user's images, on which a reduced teacher is measured.
    """
    text_tower: StudentTextTower | None = None
    if text_model == TEACHER_TOWER:  # first, since a refusal should not wait for the image tower's measurement
        if not pretrained:
            raise ClipDistillError("text_model=teacher starts from the teacher's weights, so leave out pretrained.")
        text_tower, text_model = convert_text_tower(teacher, teacher_name, max_tokens), teacher_name
    image_tower = build_image_tower(image_model, teacher, pretrained, image_size, sample_images)
    text_tower = text_tower or build_text_tower(text_model, teacher.embedding_dim, max_tokens, pretrained)
    image_name = image_model if image_model and image_model != REDUCED_TEACHER_TOWER else teacher_name
    names = {"teacher": teacher_name, "image": image_name, "text": text_model}
    sources = {role: get_public_name(name) for role, name in names.items()}
    return Student(image_tower, text_tower, teacher.space, sources)


def build_image_tower(
    name: str | None, teacher: DualEncoder, pretrained: bool, size: int | None, sample_images: Sequence[Image.Image]
) -> StudentImageTower:
    """Build the image tower alone. The arguments are those of `build_student`."""
    if name == REDUCED_TEACHER_TOWER:
        return build_reduced_teacher_tower(teacher, size, sample_images)
    return (
        _build_backbone_tower(name, teacher, pretrained, size)
        if name
        else FrozenTeacherImageTower.from_teacher(teacher)
    )


def _build_backbone_tower(name: str, teacher: DualEncoder, pretrained: bool, size: int | None) -> StudentImageTower:
    with (
        wrap_errors(f"Cannot load the image model {name}", "Set --image-model to a timm model's name or directory."),
        limit_hub_timeouts(),
    ):
        model_args: dict[str, Any] = {}
        if "/" in name or is_local_path(name):
            directory = resolve_model_directory(name)
            stored = json.loads((directory / "config.json").read_text(encoding="utf-8"))
            if "architecture" not in stored:
                if not pretrained:
                    raise ClipDistillError(f"pretrained=false needs a timm model, and {name} is a transformers one.")
                return build_pretrained_vit_tower(directory, name, teacher, size)
            model_args, name = stored.get("model_args", {}), f"local-dir:{directory}"
        backbone = timm.create_model(name, pretrained=pretrained, num_classes=0)
        if size and backbone.pretrained_cfg.get("fixed_input_size"):  # timm resamples its position embeddings
            backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, img_size=size)
            model_args = {**model_args, "img_size": size}
    config = backbone.pretrained_cfg
    # The teacher's resize mode, so that both see the same region of an image; the backbone's size and normalization.
    size, mean, std = size or config["input_size"][-1], tuple(config["mean"]), tuple(config["std"])
    preprocess = replace(teacher.image.preprocess.with_size(size), interpolation="bicubic", mean=mean, std=std)
    # A pretrained tag may change the input size, and with it the shapes of a transformer's weights.
    size_args = {"img_size": size} if config.get("fixed_input_size") else {}
    architecture = {"model_name": config["architecture"], **size_args, **model_args}
    return TimmImageTower(backbone, architecture, preprocess, teacher.embedding_dim)


def build_text_tower(name: str, embedding_dim: int, max_tokens: int, pretrained: bool) -> TransformersTextTower:
    """Put a new head on the transformers encoder `name`. Truncates at `max_tokens`, or the model's limit if lower."""
    directory = resolve_model_directory(name)
    fix = "Set --text-model to a transformers text encoder's name or directory."
    with wrap_errors(f"Cannot load the text model {name}", fix), silence_transformers():
        if pretrained:
            backbone = load_pretrained_transformer(directory, name)
        else:
            config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
            backbone = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
        wrapper = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        tokenizer = wrapper.backend_tokenizer
        max_positions = getattr(backbone.config, "max_position_embeddings", max_tokens)
        tokenizer.enable_truncation(min(max_tokens, wrapper.model_max_length, max_positions))
        tokenizer.enable_padding(pad_id=wrapper.pad_token_id or 0, pad_token=wrapper.pad_token or "")
        return TransformersTextTower(backbone, tokenizer, embedding_dim)
