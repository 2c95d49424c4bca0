"""Augment one image with Pillow. A view follows from its generator alone, so it can be replayed."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms import functional

from clip_distill.config.training import AugmentationConfig
from clip_distill.data.dataset import PairDataset
from clip_distill.data.hashing import KEY_DTYPE, hash_bytes
from clip_distill.embeddings.cache import KeyedItems, create_dataset_items
from clip_distill.runtime.preprocessing import PreprocessConfig

_JITTER_ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


def _apply_affine(
    image: Image.Image, angle: float = 0, x: float = 0, y: float = 0, shear: tuple[float, float] = (0, 0)
) -> Image.Image:
    translation, bilinear = [round(x * image.width), round(y * image.height)], functional.InterpolationMode.BILINEAR
    return functional.affine(image, angle, translation, 1.0, list(shear), bilinear, fill=128)


# RandAugment (Cubuk et al. 2020), for a magnitude from -1 to 1. The libraries' classes use a global generator.
_RANDAUGMENT_OPERATIONS: list[Callable[[Image.Image, float], Image.Image]] = [
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, magnitude: ImageOps.posterize(image, 8 - round(4 * abs(magnitude))),
    lambda image, magnitude: ImageOps.solarize(image, round(255 * (1 - abs(magnitude)))),
    lambda image, magnitude: ImageEnhance.Brightness(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: ImageEnhance.Contrast(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: ImageEnhance.Color(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * magnitude),
    lambda image, magnitude: _apply_affine(image, angle=30 * magnitude),
    lambda image, magnitude: _apply_affine(image, x=0.45 * magnitude),
    lambda image, magnitude: _apply_affine(image, y=0.45 * magnitude),
    lambda image, magnitude: _apply_affine(image, shear=(17 * magnitude, 0)),
    lambda image, magnitude: _apply_affine(image, shear=(0, 17 * magnitude)),
]


def augment_image(square: Image.Image, config: AugmentationConfig, rng: np.random.Generator) -> Image.Image:
    """Return a view of the same size. The same generator state gives the same view at any size of `square`."""
    width, height = rng.uniform(config.crop, 1, 2) * square.width
    left, top = rng.random(2) * (square.width - width, square.height - height)
    box = (left, top, min(left + width, square.width), min(top + height, square.height))
    view = square.resize(square.size, Image.Resampling.BILINEAR, box)
    if config.flip and rng.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if config.jitter:
        for index in rng.permutation(len(_JITTER_ENHANCERS)):
            view = _JITTER_ENHANCERS[index](view).enhance(1 + rng.uniform(-1, 1) * config.jitter)
        view = functional.adjust_hue(view, rng.uniform(-0.1, 0.1) * config.jitter)
    if config.randaugment:
        for index in rng.integers(len(_RANDAUGMENT_OPERATIONS), size=2):
            view = _RANDAUGMENT_OPERATIONS[index](view, rng.choice([-1, 1]) * config.randaugment / 30)
    return view


def create_view_rng(dataset: PairDataset, image_index: int, view_index: int) -> np.random.Generator:
    """Return the generator of an image's fixed view. It follows from the image's content, so all runs agree on it."""
    return np.random.default_rng([*dataset.get_keys("image")[image_index], view_index])


def create_view_items(
    dataset: PairDataset, view_index: int, preprocess: PreprocessConfig, config: AugmentationConfig
) -> KeyedItems:
    """Return every image's fixed view number `view_index`, for the teacher to embed."""
    # Part of the cache keys, and so a stored format.
    prefix = repr(("view-v1", view_index, config.crop, config.flip, config.jitter, config.randaugment)).encode()

    def load_view(image_index: int) -> Image.Image:
        square = preprocess.load_square(create_dataset_items(dataset, "image").load_item(image_index))
        return augment_image(square, config, create_view_rng(dataset, image_index, view_index))

    keys = np.array([hash_bytes(prefix + key) for key in dataset.get_keys("image")], KEY_DTYPE)
    return KeyedItems("image", keys, load_view)
