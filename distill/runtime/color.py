"""Convert any mode, value range and ICC profile to 8-bit sRGB on a white background."""

import io
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_STRIP_PIXELS = 1 << 21
_MAX_SRGB_ERROR = 2
"""A profile that changes no color by more than this many levels is a variant of sRGB, and is not applied."""
_MODE_BY_COLOR_SPACE = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}
_NO_DATA_MAGNITUDE = 1e30  # raster software marks missing samples with NaN or the largest float

ValueRange = tuple[float, float]
"""The sample values of black and of white."""
_UINT8_RANGE, _UINT16_RANGE = (0, 255), (0, 65535)


def convert_to_srgb(image: Image.Image, reduction_factor: int) -> Image.Image:
    """Return a new RGB image without metadata, `reduction_factor` times smaller along each axis.

    It converts one strip at a time, so the only full-size buffer is that of `image`.
    """
    value_range = _find_value_range(image) if has_wide_samples(image) else None
    transform = _find_transform(image)
    result = Image.new("RGB", (math.ceil(image.width / reduction_factor), math.ceil(image.height / reduction_factor)))
    for top, strip in _iterate_strips(image, reduction_factor):
        if value_range:
            strip = _scale_to_uint8(strip, value_range)
        strip = flatten_transparency(strip)
        if transform:
            strip = transform.apply(strip.convert(transform.input_mode))
        strip = strip if strip.mode == "RGB" else strip.convert("RGB")
        result.paste(strip.reduce(reduction_factor) if reduction_factor > 1 else strip, (0, top // reduction_factor))
    return result


def flatten_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` on white, if it has transparency."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def has_wide_samples(image: Image.Image) -> bool:
    """Return whether `image` is grayscale with 16-bit, 32-bit or floating-point samples."""
    return image.mode.startswith(("I", "F"))


def needs_color_correction(image: Image.Image) -> bool:
    """Return whether `image` has a profile other than sRGB, or a value range other than its mode's default.

    It reads the pixels only if `has_wide_samples`.
    """
    default_range = _UINT8_RANGE if image.mode == "F" else _UINT16_RANGE
    return bool(_find_transform(image)) or (has_wide_samples(image) and _find_value_range(image) != default_range)


def _iterate_strips(image: Image.Image, row_multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yield the first row's index and the pixels of each horizontal strip."""
    row_count = math.ceil(_STRIP_PIXELS / image.width / row_multiple) * row_multiple
    if row_count >= image.height:
        yield 0, image
        return
    for top in range(0, image.height, row_count):
        yield top, image.crop((0, top, image.width, min(top + row_count, image.height)))


def _find_value_range(image: Image.Image) -> ValueRange:
    """Return the standard range that the samples use, or else their own extrema. Files rarely declare a range."""
    low, high = math.inf, -math.inf
    for _, strip in _iterate_strips(image):
        samples = np.asarray(strip)
        if (samples := samples[np.abs(samples) < _NO_DATA_MAGNITUDE]).size:
            low, high = min(low, float(samples.min())), max(high, float(samples.max()))
    standard_ranges = [(0, 1), _UINT8_RANGE] if image.mode == "F" else [_UINT8_RANGE, _UINT16_RANGE]
    if low >= high:  # a solid color has no range of its own
        return next(((0, white) for _, white in standard_ranges if 0 < high <= white), standard_ranges[-1])
    for black, white in standard_ranges:
        if low >= black and white / 4 <= high <= white and high - low >= white / 16:
            return black, white
    return low, high


def _scale_to_uint8(image: Image.Image, value_range: ValueRange) -> Image.Image:
    black, white = value_range
    samples = np.nan_to_num(np.asarray(image, np.float64), nan=black).clip(black, white) - black
    # The 16-bit range keeps its high byte.
    levels = samples / 256 if value_range == _UINT16_RANGE else samples * 255 / (white - black)
    return Image.fromarray(levels.astype(np.uint8))


def _find_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes):
        return None
    if image.mode in ("1", "L", "LA") or has_wide_samples(image):
        return _build_transform(profile, "L")
    return _build_transform(profile, "CMYK" if image.mode == "CMYK" else "RGB")


@lru_cache(maxsize=32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is sRGB. Like a browser, ignore one that is corrupt or is not for `mode`."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _MODE_BY_COLOR_SPACE.get(source.profile.xcolor_space.strip()) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, UnicodeDecodeError, ImageCms.PyCMSError):
        return None
    color_grid = (51 * np.indices((6, 6, 6), np.uint8)).reshape(3, 1, -1).T
    probe = Image.fromarray(color_grid).convert(mode)
    errors = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(errors).max() > _MAX_SRGB_ERROR else None
