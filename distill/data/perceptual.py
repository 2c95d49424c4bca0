"""Perceptual hashes and thumbnails. Both are computed in batches, since call overhead dominates on small images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_DCT_BASIS = np.cos(np.outer(np.arange(1, 9), np.arange(32) + 0.5) * np.pi / 32)


def downscale_for_hash(image: Image.Image) -> Image.Image:
    return image.convert("L").resize((32, 32), Image.Resampling.BOX)


def downscale_for_thumbnail(image: Image.Image) -> Image.Image:
    return image.resize((16, 16), Image.Resampling.BILINEAR, reducing_gap=8)


def compute_perceptual_hash(image: Image.Image) -> bytes:
    """Return a 64-bit DCT hash (pHash) of `image` that is robust to resizing and recompression."""
    return compute_perceptual_hashes([downscale_for_hash(image)]).tobytes()


def compute_perceptual_hashes(tiles: Sequence[Image.Image]) -> NDArray[np.uint8]:
    """Return the hash of each result of `downscale_for_hash`, shape (tile_count, 8)."""
    grayscale = np.asarray(_stack_vertically(tiles), np.float64).reshape(-1, 32, 32)
    coefficients = (_DCT_BASIS @ grayscale @ _DCT_BASIS.T).reshape(-1, 64)
    # A positive threshold keeps rounding noise from flipping the zero coefficients of a symmetric image.
    return np.packbits(coefficients > 0.02 * np.abs(coefficients).mean(1, keepdims=True) + 1e-6, axis=1)


def compute_thumbnails(tiles: Sequence[Image.Image]) -> NDArray[np.uint8]:
    """Return the 16 x 16 luma and the two 8 x 8 chroma planes of each result of `downscale_for_thumbnail`, as a row."""
    luma, blue_chroma, red_chroma = _stack_vertically(tiles).convert("YCbCr").split()
    planes = luma, blue_chroma.reduce(2), red_chroma.reduce(2)
    return np.hstack([np.asarray(plane).reshape(len(tiles), -1) for plane in planes])


def _stack_vertically(tiles: Sequence[Image.Image]) -> Image.Image:
    width, height = tiles[0].size
    stack = Image.new(tiles[0].mode, (width, height * len(tiles)))
    for index, tile in enumerate(tiles):
        stack.paste(tile, (0, height * index))
    return stack
