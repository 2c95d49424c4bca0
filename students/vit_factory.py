"""Build a ViT image tower from the teacher's own, or from a pretrained transformers model."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from clip_distill.errors import wrap_errors
from clip_distill.models.hub import load_pretrained_transformer
from clip_distill.models.isolation import silence_transformers
from clip_distill.models.towers import DualEncoder
from clip_distill.students.transformer import copy_linear
from clip_distill.students.vit import VitImageTower
from clip_distill.students.vit_conversion import convert_vit
from clip_distill.students.vit_resolution import count_patches, interpolate_positions, reduce_resolution

_DEFAULT_GRID_SIZE = 8


def build_reduced_teacher_tower(teacher: DualEncoder, size: int | None, images: Sequence[Image.Image]) -> VitImageTower:
    """Copy the image tower of `teacher` at `size` pixels, or half its resolution."""
    tower = copy_teacher_tower(teacher, images)
    patch_size = tower.backbone.config.patch_size
    reduce_resolution(tower, size or math.ceil(tower.preprocess.size / patch_size / 2) * patch_size, images)
    return tower


@torch.no_grad()
def copy_teacher_tower(teacher: DualEncoder, images: Sequence[Image.Image]) -> VitImageTower:
    """Copy the image tower of `teacher`, which is on the CPU in fp32, and verify the copy on two of `images`."""
    fix = "Use --student balanced, default, tiny or text-only, or a teacher with a ViT of fixed resolution."
    with wrap_errors("The teacher's image tower is not a plain ViT, and cannot be reduced", fix):
        source = teacher.image
        tower = VitImageTower(
            convert_vit(source.get_submodule("encoder"), "class"), source.preprocess, teacher.embedding_dim
        )
        copy_linear(tower.head.linear, find_projection(source, tower.backbone.feature_dim), None)
        tower.has_pretrained_head = True
        _require_same_outputs(tower, source, source.prepare_inputs(images[:2])[0])
    return tower


def find_projection(source: nn.Module, feature_dim: int) -> Tensor:
    """Return the matrix (embedding_dim, feature_dim) after the pooling. SigLIP has none."""
    parameters = dict(source.named_parameters())
    if "encoder.proj" in parameters:
        return parameters["encoder.proj"].T
    names = ("projection.weight", "encoder.head.proj.weight", "encoder.trunk.head.weight")
    return next((parameters[name] for name in names if name in parameters), torch.eye(feature_dim))


@torch.no_grad()
def build_pretrained_vit_tower(directory: Path, name: str, teacher: DualEncoder, size: int | None) -> VitImageTower:
    """Put a new head on a transformers ViT such as DINOv2, at `size` pixels or 8 x 8 patches."""
    fix = "Set --image-model to a timm model, or to a transformers ViT or DINOv2."
    with wrap_errors(f"Cannot use the image model {name}", fix), silence_transformers():
        model = load_pretrained_transformer(directory, name)
        backbone = convert_vit(model, "class_and_mean")
        processor = json.loads((directory / "preprocessor_config.json").read_bytes())
        mean, std = tuple(processor["image_mean"]), tuple(processor["image_std"])
        patch_size, hidden_size = backbone.config.patch_size, backbone.config.block.hidden_size
        native_size = math.isqrt(len(backbone.patch_indices)) * patch_size
        _require_same_outputs(
            lambda images: backbone(images)[:, :hidden_size],
            lambda images: model(images).last_hidden_state[:, 0],
            torch.randn(1, 3, native_size, native_size),
        )
    size = size or _DEFAULT_GRID_SIZE * patch_size
    backbone.set_tokens(*interpolate_positions(backbone.position_embeddings, count_patches(size, patch_size)))
    preprocess = replace(teacher.image.preprocess.with_size(size), interpolation="bicubic", mean=mean, std=std)
    return VitImageTower(backbone, preprocess, teacher.embedding_dim)


def _require_same_outputs(copy: Callable[..., Tensor], source: Callable[..., Tensor], inputs: Tensor) -> None:
    if not (cosine := torch.cosine_similarity(copy(inputs), source(inputs)).min()) > 0.9999:
        raise ValueError(f"its copy has a cosine of {cosine:.4f} to it")
