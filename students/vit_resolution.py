"""Run a ViT at another resolution. Which adjustments of its positions and its attention work differs between models."""

import math
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger
from clip_distill.students.vit import VitImageTower

_REGISTER_NORM_RATIO = 3
_BATCH_SIZE = 8

type TokenLayout = tuple[Tensor, Tensor]
"""Each token's patch index (tokens,) and position embedding (tokens, hidden_size)."""


def _resample_grid(positions: Tensor, grid_size: int, mode: str) -> Tensor:
    source_size = math.isqrt(len(positions))
    grid = positions.T.reshape(1, -1, source_size, source_size)
    return interpolate(grid, grid_size, mode=mode)[0].flatten(1).T


def interpolate_positions(positions: Tensor, grid_size: int) -> TokenLayout:
    return torch.arange(grid_size**2), _resample_grid(positions, grid_size, "bicubic")


def subsample_positions(positions: Tensor, grid_size: int) -> TokenLayout:
    """Take the nearest position, but keep every register as an extra token over its nearest patch.

    A register is a position with an outlying norm, in which the model gathers global information (Darcet et al. 2024).
    SigLIP has a few, and collapses when they are dropped or blended with their neighbors.
    """
    source_size, norms = math.isqrt(len(positions)), positions.norm(dim=1)
    is_register = norms > _REGISTER_NORM_RATIO * norms.median()
    coordinates = torch.cartesian_prod(*[torch.arange(source_size)] * 2).float()
    nearest_ordinary = torch.cdist(coordinates, coordinates).masked_fill(is_register, torch.inf).argmin(1)
    grid = _resample_grid(positions[nearest_ordinary], grid_size, "nearest-exact")
    rows, columns = ((coordinates[is_register] + 0.5) * grid_size / source_size).long().T
    patch_indices = torch.cat([torch.arange(grid_size**2), rows * grid_size + columns])
    return patch_indices, torch.cat([grid, positions[is_register]])


_RESAMPLERS: dict[str, Callable[[Tensor, int], TokenLayout]] = {
    "interpolated": interpolate_positions,
    "subsampled": subsample_positions,
}


def count_patches(size: int, patch_size: int) -> int:
    """Return the number of patches along one side."""
    if size % patch_size:
        lower = max(size // patch_size, 1) * patch_size
        raise ClipDistillError(
            f"image_size must be a multiple of the model's patch size {patch_size}, such as {lower}, got {size}."
        )
    return size // patch_size


@torch.no_grad()
def reduce_resolution(tower: VitImageTower, size: int, images: Sequence[Image.Image]) -> None:
    """Set the resolution of `tower` to `size`, with the adjustments that best keep its embeddings of `images`.

    A softmax over fewer tokens is sharper. Logits in proportion to the logarithm of the token count keep its entropy.
    """

    def encode_images() -> Tensor:
        batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
        embeddings = torch.cat([tower(*tower.prepare_inputs(batch)) for batch in batches])
        return embeddings - embeddings.mean(0)  # all embeddings share a large component, even collapsed ones

    def measure_cosine() -> float:
        return cosine_similarity(encode_images(), expected).mean().item()

    backbone, original_token_count = tower.backbone, tower.backbone.token_count
    grid_size, expected = count_patches(size, backbone.config.patch_size), encode_images()
    layouts = {name: resample(backbone.position_embeddings, grid_size) for name, resample in _RESAMPLERS.items()}
    tower.preprocess, scores = tower.preprocess.with_size(size), {}
    for name, layout in layouts.items():
        backbone.set_tokens(*layout)
        scores[name] = measure_cosine()
    best = max(scores, key=scores.__getitem__)
    backbone.set_tokens(*layouts[best])
    factor = math.log(max(backbone.token_count, 2), max(original_token_count, 2))
    backbone.scale_attention_logits(factor)
    if (cosine := measure_cosine()) < scores[best]:
        backbone.scale_attention_logits(1 / factor)
        factor, cosine = 1, scores[best]
    logger.info(
        f"The image tower runs at {size} pixels, with {best} position embeddings and its attention logits scaled by "
        f"{factor:.2f}. Its centered cosine to the teacher is {cosine:.2f}."
    )
