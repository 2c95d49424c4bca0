import io
import multiprocessing
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from PIL import Image, ImageCms
from PIL.Image import Transpose

from clip_distill import ClipDistillError
from clip_distill.data.hashing import compute_image_key, hash_bytes
from clip_distill.runtime import color, memory_budget, preprocessing
from clip_distill.runtime.preprocessing import PreprocessConfig, decode_image, open_image

SOURCE_IMAGE = tiny.create_image(0, (64, 48))
EXIF_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_90,
}
EXIF_TRANSPOSES |= {7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_270}


def serialize_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def compute_decoding_error(content, expected=SOURCE_IMAGE):
    return np.abs(np.asarray(decode_image(content, 64), float) - np.asarray(expected)).mean()


@pytest.mark.parametrize("image_format", preprocessing.IMAGE_FORMATS)
def test_every_format_decodes_to_the_source_image(image_format):
    assert (
        compute_decoding_error(
            serialize_image(SOURCE_IMAGE, image_format, quality=95)
            if image_format != "TIFF"
            else serialize_image(SOURCE_IMAGE, image_format)
        )
        < 10
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", EXIF_TRANSPOSES)
def test_every_exif_orientation_is_applied(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (
        compute_decoding_error(
            serialize_image(SOURCE_IMAGE.transpose(EXIF_TRANSPOSES[orientation]), image_format, exif=exif.tobytes())
        )
        < 15
    )


def test_multi_frame_jpeg_decodes_to_its_first_frame():
    assert (
        compute_decoding_error(
            serialize_image(SOURCE_IMAGE, "MPO", save_all=True, append_images=[tiny.create_image(1)], quality=95)
        )
        < 10
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_16_bit_grayscale_is_rescaled_to_8_bits(image_format):
    gradient = Image.fromarray(np.linspace(0, 65535, 4096).astype(np.uint16).reshape(64, 64))
    assert np.asarray(decode_image(serialize_image(gradient, image_format), 64)).mean() == pytest.approx(127.5, abs=1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_white(mode):
    logo = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    logo.putpixel((4, 4), (0, 0, 0, 255))
    result = decode_image(serialize_image(logo.convert(mode), "PNG"), 8)
    assert (result.getpixel((0, 0)), result.getpixel((4, 4))) == ((255, 255, 255), (0, 0, 0))


def test_cmyk_is_converted_to_rgb():
    assert (
        compute_decoding_error(
            serialize_image(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), Image.new("RGB", (8, 8), "red")
        )
        < 2
    )


def test_large_jpeg_is_downscaled_during_decoding():
    assert decode_image(serialize_image(tiny.create_image(0, (2000, 1600)), "JPEG"), 200).size == (250, 200)


def test_pixel_limit_is_checked_from_the_header(monkeypatch):
    monkeypatch.setattr(preprocessing, "MAX_PIXELS", 3000)
    with pytest.raises(ClipDistillError, match="64 x 48 pixels is over the limit"):
        open_image(serialize_image(SOURCE_IMAGE, "PNG")[:100], 8)


@pytest.mark.parametrize("resize_mode", ["squash", "crop", "pad"])
def test_extreme_aspect_ratio_resizes_to_a_square(resize_mode):
    assert PreprocessConfig(32, (0,), (1,), resize_mode).load_square(Image.new("RGB", (5000, 1))).size == (32, 32)


@pytest.mark.filterwarnings("error")
def test_200_megapixel_photo_loads_while_pillow_still_rejects_it():
    content = serialize_image(Image.new("L", (16320, 12240), 128), "JPEG")
    assert PreprocessConfig(32, (0,), (1,)).load_batch([content, content], 2).mean() == 128
    assert decode_image(content, 64).size == (2040, 1530)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(content))


@pytest.mark.parametrize("image_format", preprocessing.IMAGE_FORMATS)
def test_pillow_limit_applies_to_other_threads_during_decoding(image_format, monkeypatch, tmp_path):
    content, errors = serialize_image(SOURCE_IMAGE, image_format), []
    (tmp_path / "image").write_bytes(content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)

    def open_in_another_thread(image):
        errors.append(pool.submit(Image.open, io.BytesIO(content)).exception())

    monkeypatch.setattr(preprocessing, "_find_transpose", open_in_another_thread)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # start the worker first: a new thread may inherit its creator's context
        assert decode_image(tmp_path / "image", 64).size == (64, 48)
    assert list(map(type, errors)) == [Image.DecompressionBombError]


def test_import_does_not_change_the_pillow_limit():
    script = (
        "from PIL import Image; limit = Image.MAX_IMAGE_PIXELS; import clip_distill.runtime.preprocessing; "
        "print(Image.MAX_IMAGE_PIXELS == limit)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_uint8_array_decodes_like_the_pil_image(mode):
    image = SOURCE_IMAGE.convert(mode)
    assert decode_image(np.asarray(image), 64).tobytes() == image.convert("RGB").tobytes()


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros(8, np.uint8)])
def test_array_of_another_dtype_or_layout_is_rejected(array):
    with pytest.raises(ClipDistillError, match=f"must be uint8 .* got {array.dtype}"):
        open_image(array, 8)


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True, "subsampling": 0}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("trailer", [b"", b"\xff", b"\0\0\0\x18ftypmp42\xff\xc4\xff\xff" + bytes(range(256))])
def test_jpeg_that_lacks_only_its_end_marker_decodes_exactly(options, trailer, tmp_path):
    content = serialize_image(SOURCE_IMAGE, "JPEG", **options)
    (tmp_path / "a.jpg").write_bytes(content[:-2] + trailer)
    for source in (content[:-2] + trailer, tmp_path / "a.jpg"):
        assert decode_image(source, 64).tobytes() == decode_image(content, 64).tobytes()


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_jpeg_that_lacks_pixels_is_rejected_wherever_it_ends(options):
    content = serialize_image(SOURCE_IMAGE, "JPEG", **options)
    for length in range(content.index(b"\xff\xda"), len(content) - 4):
        with pytest.raises(ClipDistillError):
            open_image(content[:length], 8)


@pytest.mark.parametrize("invalid_entry", [(0x011A, 2, 3, b"72\0\0"), (0x0100, 9, 1, b"\xff\xff\xff\xff")])
def test_orientation_is_applied_despite_an_invalid_exif_tag(invalid_entry):
    entries = struct.pack("<HHI4s", 0x0112, 3, 1, b"\x06\0\0\0") + struct.pack("<HHI4s", *invalid_entry)
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    assert compute_decoding_error(serialize_image(SOURCE_IMAGE.transpose(Transpose.ROTATE_90), "JPEG", exif=exif)) < 15


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
def test_unparsable_exif_is_ignored(image_format):
    assert compute_decoding_error(serialize_image(SOURCE_IMAGE, image_format, exif=b"Exif\0\0plain text")) < 15


@pytest.mark.parametrize(
    ("dtype", "low", "high", "keeps_key"),
    [
        (np.uint16, 0, 65535, True),
        (np.float32, 0, 255, True),
        (np.uint16, 0, 255, False),
        (np.uint16, 0, 1023, False),
        (np.uint16, 400, 4095, False),
        (np.uint16, 29000, 31000, False),
        (np.int32, 0, 255, False),
        (np.int32, -1000, 3000, False),
        (np.int32, 0, 2**31 - 1, False),
        (np.float32, 0, 1, False),
        (np.float32, -1, 1, False),
        (np.float32, 0, 0.001, False),
        (np.float32, 0, 4000, False),
    ],
)
def test_any_value_range_spans_8_bits(dtype, low, high, keeps_key):
    content = serialize_image(Image.fromarray(np.linspace(low, high, 256).astype(dtype).reshape(16, 16)), "TIFF")
    np.testing.assert_allclose(np.asarray(decode_image(content, 64))[..., 0].ravel(), np.arange(256), atol=1)
    assert (compute_image_key(content) == hash_bytes(content)) == keeps_key


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("missing_value", [np.nan, -np.inf, np.finfo(np.float32).min])
def test_missing_samples_are_black_and_do_not_affect_the_range(missing_value):
    content = serialize_image(Image.fromarray(np.array([[missing_value, 0.2, 1]], np.float32)), "TIFF")
    assert np.asarray(decode_image(content, 64))[0, :, 0].tolist() == [0, 51, 255]


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# With its red and green primaries swapped, the stored color (30, 220, 30) is the sRGB color (220, 30, 30).
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [*((name, "RGB") for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF")), ("PNG", "RGBA"), ("PNG", "P")],
)
def test_icc_profile_is_converted_to_srgb_once_and_changes_the_key(image_format, mode):
    stored = Image.new("RGB", (64, 64), (30, 220, 30)).convert(mode, palette=Image.Palette.ADAPTIVE)
    content = serialize_image(stored, image_format, icc_profile=SWAPPED_PROFILE)
    for source in (content, Image.open(io.BytesIO(content)), decode_image(content, 64)):
        assert decode_image(source, 64).getpixel((9, 9)) == pytest.approx((220, 30, 30), abs=4)
    assert compute_image_key(content) != hash_bytes(content)


@pytest.mark.parametrize(("mode", "profile"), [("RGB", SRGB_PROFILE), ("RGB", b"corrupt"), ("L", SWAPPED_PROFILE)])
def test_srgb_or_unusable_profile_changes_neither_pixels_nor_key(mode, profile):
    content = serialize_image(SOURCE_IMAGE.convert(mode), "PNG", icc_profile=profile)
    assert decode_image(content, 64).tobytes() == SOURCE_IMAGE.convert(mode).convert("RGB").tobytes()
    assert compute_image_key(content) == hash_bytes(content)


def test_large_image_is_reduced_strip_by_strip(monkeypatch):
    image = tiny.create_image(0, (400, 301))
    image.putalpha(tiny.create_image(1, image.size).convert("L"))
    expected = decode_image(image, 400).reduce(4)
    monkeypatch.setattr(preprocessing, "_LARGE_IMAGE_PIXELS", 30_000)
    monkeypatch.setattr(color, "_STRIP_PIXELS", 10_000)
    assert decode_image(serialize_image(image, "PNG"), 16).tobytes() == expected.tobytes()
    assert decode_image(serialize_image(image, "PNG"), 150).size == (200, 151)


def test_large_images_share_one_memory_budget_across_processes(monkeypatch, tmp_path):
    context, content = multiprocessing.get_context("fork"), serialize_image(SOURCE_IMAGE, "PNG")
    active_count, peak_count = context.Value("i"), context.Value("i")

    def count_concurrent_calls(image):
        with active_count.get_lock():
            active_count.value += 1
            peak_count.value = max(peak_count.value, active_count.value)
        time.sleep(0.05)
        with active_count.get_lock():
            active_count.value -= 1

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(preprocessing, "_find_transpose", count_concurrent_calls)
    monkeypatch.setattr(preprocessing, "_LARGE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(memory_budget, "_SLOT_BYTES", 5 * 64 * 48 // 8)  # each image takes half of the budget
    load_batch = PreprocessConfig(8, (0,), (1,)).load_batch
    workers = [context.Process(target=load_batch, args=([content] * 4, 4)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert peak_count.value in (1, 2)
