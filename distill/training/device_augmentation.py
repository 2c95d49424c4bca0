"""Crops, flips and color jitter for a whole batch on its device, from parameters that the host samples."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from clip_distill.config.training import AugmentationConfig
from clip_distill.data.dataset import Mask


def sample_view_parameters(config: AugmentationConfig, can_flip: Mask, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return (n, 8) parameters for `augment_batch`, for n images of which those in `can_flip` may be flipped.

    The columns are the crop's center (x, y) and half-extent (x, y) in coordinates from -1 to 1, where a negative
    x extent flips the image; the factors for brightness, contrast and saturation; and the hue shift in turns.
    """
    count = len(can_flip)
    extents = rng.uniform(config.crop, 1, (count, 2))
    centers = rng.uniform(-1, 1, (count, 2)) * (1 - extents)
    if config.flip:
        extents[:, 0] *= np.where(can_flip, rng.choice([-1, 1], count), 1)
    factors = 1 + config.jitter * rng.uniform(-1, 1, (count, 3))
    hue_shifts = config.jitter * rng.uniform(-0.1, 0.1, (count, 1))
    return np.hstack([centers, extents, factors, hue_shifts]).astype(np.float32)


def augment_batch(pixels: Tensor, parameters: Tensor, config: AugmentationConfig) -> Tensor:
    """Return float views (n, 3, size, size) in 0..255 of uint8 `pixels` (n, size, size, 3)."""
    size = pixels.shape[1]
    center_x, center_y, extent_x, extent_y, *color = parameters.T[..., None, None]
    axis = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=pixels.device)
    coordinates = torch.broadcast_tensors(center_x + extent_x * axis, center_y + extent_y * axis[:, None])
    images = pixels.permute(0, 3, 1, 2).float()
    views = grid_sample(images, torch.stack(coordinates, -1), padding_mode="border", align_corners=False)
    return _jitter_color(views, *(values[:, None] for values in color)) if config.jitter else views


def resize_to_uint8(views: Tensor, size: int) -> Tensor:
    """Return the uint8 pixels (n, size, size, 3) that a tower takes, from float `views` (n, 3, height, width)."""
    if views.shape[-1] != size:
        views = interpolate(views, size, mode="bicubic", antialias=True).clamp_(0, 255)
    return views.round().permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def _convert_to_gray(views: Tensor) -> Tensor:
    red, green, blue = views.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _jitter_color(views: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    views = (views * brightness).clamp_(0, 255)
    views = _convert_to_gray(views).mean((2, 3), keepdim=True).lerp(views, contrast).clamp_(0, 255)
    views = _convert_to_gray(views).lerp(views, saturation).clamp_(0, 255)
    return _shift_hue(views, hue)


def _shift_hue(views: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue, which keeps each pixel's largest and smallest channel values."""
    red, green, blue = views.split(1, 1)
    value = views.amax(1, keepdim=True)
    chroma = (value - views.amin(1, keepdim=True)).clamp(min=1e-6)
    sector = torch.where(green == value, 2 + (blue - red) / chroma, 4 + (red - green) / chroma)
    sector = torch.where(red == value, (green - blue) / chroma, sector) + 6 * turns
    distance = torch.cat([sector + offset for offset in (5, 3, 1)], 1) % 6
    return value - chroma * torch.minimum(distance, 4 - distance).clamp_(0, 1)
