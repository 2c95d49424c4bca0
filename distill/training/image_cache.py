"""The training images in host memory, decoded once as far as it allows."""

import math
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from clip_distill.data.rows import ImageRef
from clip_distill.runtime.preprocessing import PreprocessConfig


def _allocate_shared(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return zeros that forked workers share, and that take no memory until they are written."""
    return np.ndarray(shape, np.uint8, mmap.mmap(-1, max(1, math.prod(shape))))


class ImageCache:
    def __init__(self, image_refs: Sequence[ImageRef], preprocess: PreprocessConfig, node_gigabytes: float) -> None:
        """`node_gigabytes` is divided among the processes of a node."""
        self._image_refs, self.preprocess = image_refs, preprocess
        byte_limit = node_gigabytes * 1e9 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.capacity = min(len(image_refs), int(byte_limit / (3 * preprocess.size**2)))
        self._pixels = _allocate_shared((self.capacity, preprocess.size, preprocess.size, 3))
        self._is_filled = _allocate_shared((self.capacity,))

    def load_image(self, index: int) -> Image.Image:
        if index < self.capacity and self._is_filled[index]:
            return Image.fromarray(self._pixels[index])
        image = self.preprocess.load_square(self._image_refs[index].read_bytes())
        if index < self.capacity:
            self._pixels[index], self._is_filled[index] = np.asarray(image), True
        return image


def stack_images(load_image: Callable[[int], Image.Image], indices: NDArray[np.intp], size: int) -> Tensor:
    """Return uint8 pixels (len(indices), size, size, 3). Each image is copied at once, so only one batch is held."""
    pixels = np.empty((len(indices), size, size, 3), np.uint8)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda row, index: np.copyto(row, np.asarray(load_image(index))), pixels, indices))
    return torch.from_numpy(pixels)
