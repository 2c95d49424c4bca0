"""Image decoding and preprocessing, shared by the cache, training, evaluation and the export."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, cast

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import AvifImagePlugin, ExifTags, Image, ImageFile, JpegImagePlugin

from clip_distill.errors import wrap_errors
from clip_distill.runtime.color import convert_to_srgb
from clip_distill.runtime.jpeg import find_plain_size, restore_end_marker
from clip_distill.runtime.memory_budget import reserve_memory

ImageInput = str | os.PathLike[str] | bytes | Image.Image | NDArray[np.uint8]

MAX_PIXELS = 250_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF", "BMP")
_LARGE_IMAGE_PIXELS = 1 << 24
"""An image above this size is decoded within the memory budget, and is reduced to about a quarter of this size."""
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()

_is_decoding = ContextVar("is_decoding", default=False)
_pillow_size_check = Image._decompression_bomb_check


def _check_image_size(size: tuple[int, int], *args: Any, **kwargs: Any) -> None:
    """Apply `MAX_PIXELS` inside `open_image_file`, and Pillow's own check to every other caller and thread."""
    if not _is_decoding.get():
        _pillow_size_check(size, *args, **kwargs)
    elif size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"{size[0]} x {size[1]} pixels is over the limit of {MAX_PIXELS:,}")


# Pillow's default limit rejects a 200-megapixel phone photo, and `Image.MAX_IMAGE_PIXELS` belongs to the application.
# There is no per-call limit, and the JPEG, TIFF and WebP plugins run the check while they parse the header.
Image._decompression_bomb_check = _check_image_size


@contextmanager
def open_image_file(source: str | os.PathLike[str] | bytes) -> Iterator[ImageFile.ImageFile]:
    """Parse the header of a path or a file's content. A file over `MAX_PIXELS` raises `ValueError`."""
    token = _is_decoding.set(True)
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=IMAGE_FORMATS) as image:
            if isinstance(image, AvifImagePlugin.AvifImageFile):
                _raise_avif_limit(image)
            yield image
    finally:
        _is_decoding.reset(token)


def _raise_avif_limit(image: AvifImagePlugin.AvifImageFile) -> None:
    """The AVIF plugin passes half of `Image.MAX_IMAGE_PIXELS` to its decoder. Pass `MAX_PIXELS` for this image."""
    if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS // 2:
        decoder = image._decoder
        image._decoder = SimpleNamespace(get_frame=lambda frame, _: decoder.get_frame(frame, MAX_PIXELS))


def reserve_decoding_memory(image: Image.Image) -> AbstractContextManager[None]:
    """Wait until the memory budget has room for the pixels of `image`, if it is large."""
    pixel_count = image.width * image.height
    # The other decoders hold up to three copies of the pixels.
    bytes_per_pixel = 5 if image.format in ("PNG", "GIF", "BMP") else 12
    return reserve_memory(bytes_per_pixel * pixel_count) if pixel_count > _LARGE_IMAGE_PIXELS else nullcontext()


def decode_image(source: ImageInput, min_size: int) -> Image.Image:
    """Decode `source` to 8-bit sRGB and apply its EXIF orientation. A file over `MAX_PIXELS` raises `ValueError`.

    Args:
        source: A path, a file's content, a PIL image, or a uint8 array (height, width) or (height, width, 3 or 4).
        min_size: A large image is downscaled during decoding, to no less than this width and height.
    """
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)) or not source.size:
            raise ValueError(
                f"an array must be uint8 (height, width) or (height, width, 3 or 4), got {source.dtype} {source.shape}"
            )
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        return _normalize_image(source, min_size)
    # Pillow's header parsing takes longer than decoding a small JPEG, which needs no downscaling.
    size = find_plain_size(source) if isinstance(source, bytes) else None
    if size and min(size) < 2 * min_size and math.prod(size) <= _LARGE_IMAGE_PIXELS:
        with suppress(ValueError):  # the general path repairs or reports an incomplete file
            return Image.frombytes("RGB", size, cast(bytes, source), "jpeg", "RGB", "")
    with open_image_file(source) as image:
        if not isinstance(image, JpegImagePlugin.JpegImageFile):
            return _decode_file(image, min_size)
        try:
            return _decode_file(image, min_size)
        except OSError:
            content = source if isinstance(source, bytes) else Path(source).read_bytes()
    with open_image_file(content) as image, reserve_decoding_memory(image):
        content = restore_end_marker(content, len(image.getbands()))
    with open_image_file(content) as image:
        return _decode_file(image, min_size)


def _decode_file(image: ImageFile.ImageFile, min_size: int) -> Image.Image:
    # A progressive JPEG buffers the coefficients of the full image at any scale.
    full_reservation = reserve_decoding_memory(image)
    image.draft("RGB", (min_size, min_size))
    with full_reservation if image.info.get("progressive") else reserve_decoding_memory(image):
        try:
            return _normalize_image(image, min_size)
        finally:
            image.close()  # frees the pixels before the reservation ends


def _normalize_image(image: Image.Image, min_size: int) -> Image.Image:
    image.load()  # a TIFF applies its orientation here
    pixel_count, reduction_factor = image.width * image.height, 1
    if pixel_count > _LARGE_IMAGE_PIXELS:
        reduction_factor = int(math.sqrt(4 * pixel_count / _LARGE_IMAGE_PIXELS))
        reduction_factor = max(1, min(reduction_factor, min(image.size) // min_size))
    result, transpose = convert_to_srgb(image, reduction_factor), _find_transpose(image)
    return result if transpose is None else result.transpose(transpose)


def _find_transpose(image: Image.Image) -> Image.Transpose | None:
    """Read only the orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on invalid ones."""
    try:
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the EXIF parser raises arbitrary exception types, and the pixels are valid without it
        return None


def open_image(source: ImageInput, min_size: int) -> Image.Image:
    """Call `decode_image`, and raise any failure as a `ClipDistillError` that names `source`."""
    name = source if isinstance(source, str | os.PathLike) else "an image"
    with wrap_errors(f"Cannot read {name}", f"Use a complete file in one of the formats {', '.join(IMAGE_FORMATS)}."):
        return decode_image(source, min_size)


@dataclass(frozen=True)
class PreprocessConfig:
    """How an image is resized to `size` x `size` pixels, and how its values in [0, 1] are normalized."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize_mode: Literal["squash", "crop", "pad"] = "squash"
    interpolation: str = "bicubic"
    resize_size: int | None = None
    """The length of the shorter edge before the center crop, if it differs from `size`."""
    round_crop_offset: bool = False
    """Round the crop's offset, as torchvision does; transformers floors it."""

    def to_json(self) -> dict[str, Any]:
        """Return the `preprocess` object of `student.json` and `export.json`. Its keys are part of those formats."""
        return {
            "size": self.size,
            "mean": self.mean,
            "std": self.std,
            "fit": self.resize_mode,
            "interpolation": self.interpolation,
            "crop_from": self.resize_size,
            "round_crop": self.round_crop_offset,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "PreprocessConfig":
        """Invert `to_json`."""
        return cls(
            size=stored["size"],
            mean=tuple(stored["mean"]),
            std=tuple(stored["std"]),
            resize_mode=stored["fit"],
            interpolation=stored["interpolation"],
            resize_size=stored["crop_from"],
            round_crop_offset=stored["round_crop"],
        )

    def with_size(self, size: int) -> "PreprocessConfig":
        """Return a copy for another `size`, with the same crop fraction."""
        return replace(self, size=size, resize_size=self.resize_size and round(self.resize_size * size / self.size))

    def load_batch(self, sources: Sequence[ImageInput], threads: int | None) -> NDArray[np.uint8]:
        """Decode and resize `sources` on `threads` threads. Returns shape (len(sources), size, size, 3)."""
        if len(sources) == 1:
            return np.array(self.load_square(sources[0]))[None]
        with ThreadPoolExecutor(threads) as pool:
            return np.stack([np.asarray(square) for square in pool.map(self.load_square, sources)])

    def load_square(self, source: ImageInput) -> Image.Image:
        """Decode `source` and resize it to `size` x `size` pixels according to `resize_mode`."""
        image = open_image(source, 2 * self.size)
        shape, resample = (self.size, self.size), Image.Resampling[self.interpolation.upper()]
        if self.resize_mode == "squash":
            return image.resize(shape, resample)
        if self.resize_mode == "pad":
            scale = self.size / max(image.size)
            width, height = (max(1, round(length * scale)) for length in image.size)
            canvas = Image.new("RGB", shape)
            offset = ((self.size - width) // 2, (self.size - height) // 2)
            canvas.paste(image.resize((width, height), resample), offset)
            return canvas
        # Resizing only the crop box equals resizing and then cropping, at a cost independent of the aspect ratio.
        (left, right), (top, bottom) = (self._get_crop_bounds(length, min(image.size)) for length in image.size)
        return image.resize(shape, resample, box=(left, top, right, bottom))

    def _get_crop_bounds(self, length: int, shorter_length: int) -> tuple[float, float]:
        """Return the start and end of the center crop, in source pixels, along an axis of `length` pixels."""
        resized_length = (self.resize_size or self.size) * length // shorter_length
        margin = resized_length - self.size
        start = round(margin / 2) if self.round_crop_offset else margin // 2
        return start * length / resized_length, (start + self.size) * length / resized_length
