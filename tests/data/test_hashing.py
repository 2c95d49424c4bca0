import io
import os
import sys

import numpy as np
import pytest
import tiny
from PIL import Image
from scipy.spatial.distance import cdist

from clip_distill import ClipDistillError
from clip_distill.data import hashing
from clip_distill.data.hashing import find_image_keys, read_image_file, record_image_keys, scan_images
from clip_distill.data.neighbors import find_neighbor_pairs
from clip_distill.data.rows import ImageRef
from clip_distill.data.workers import WorkerProcesses
from clip_distill.runtime.jpeg import find_plain_size
from clip_distill.runtime.preprocessing import decode_image


@pytest.fixture
def ref(tmp_path):
    tiny.create_image(0).save(tmp_path / "a.png")
    return ImageRef(str(tmp_path / "a.png"))


def test_a_key_is_recorded_without_decoding_and_expires_when_the_file_changes(ref, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "decode_image", None)
    assert find_image_keys([ref], tmp_path) == [None]
    file = read_image_file(ref)
    record_image_keys([(file.signature, file.key)], tmp_path)
    assert find_image_keys([ref], tmp_path) == [file.key]
    tiny.create_image(1).save(ref.path)
    assert find_image_keys([ref], tmp_path) == [None]


def test_scanning_and_recording_share_their_keys(ref, tmp_path):
    file = read_image_file(ref)
    [expected] = scan_images([ref], tmp_path / "scanned")
    assert find_image_keys([ref], tmp_path / "scanned") == [file.key]
    record_image_keys([(file.signature, file.key)], tmp_path / "recorded")
    assert list(scan_images([ref], tmp_path / "recorded")) == [expected]


def test_worker_processes_give_the_hashes_of_single_files_in_order(tmp_path, monkeypatch):
    refs = [ImageRef(str(tmp_path / f"{index}.jpg")) for index in range(40)]
    for index, ref in enumerate(refs):
        tiny.create_image(index).save(ref.path)
    (tmp_path / "5.jpg").write_text("not an image")
    expected = [hashing._hash_images([ref])[0] for ref in refs]
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2, raising=False)
    monkeypatch.setattr(hashing, "_MIN_FILES_FOR_PROCESSES", 1)
    monkeypatch.setattr(hashing, "_QUERY_BATCH_SIZE", 4)
    monkeypatch.setattr(hashing, "decode_image", None)  # only another process can decode
    assert list(scan_images(refs, tmp_path)) == [row if isinstance(row, str) else row[:24] for row in expected]
    assert hashing.load_thumbnails(refs[:1], tmp_path).tobytes() == expected[0][24:]


def test_an_interrupted_scan_keeps_its_hashes(ref, tmp_path):
    results = hashing.compute_cached_hashes([ref], hashing._hash_images, tmp_path / "images-v2.sqlite")
    key = next(results)[:16]
    results.close()
    assert find_image_keys([ref], tmp_path) == [key]


def test_the_exit_of_a_worker_process_is_reported():
    processes = WorkerProcesses()
    with pytest.raises(ClipDistillError, match="exited with status 3"):
        processes.call_function(sys.exit, 3)
    processes.close()


@pytest.mark.parametrize(
    ("mode", "options", "is_plain"),
    [
        ("RGB", {}, True),
        ("RGB", {"progressive": True, "subsampling": 0, "comment": "a", "restart_marker_rows": 1}, True),
        ("RGB", {"keep_rgb": True}, False),
        ("RGB", {"exif": b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0"}, False),
        ("L", {}, False),
        ("CMYK", {}, False),
    ],
)
@pytest.mark.parametrize("min_size", [16, 64])
def test_a_jpeg_decodes_equally_from_its_content_and_its_path(mode, options, is_plain, min_size, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 61, 3), np.uint8)).convert(mode).save(
        stream := io.BytesIO(), "JPEG", **options
    )
    (tmp_path / "a.jpg").write_bytes(content := stream.getvalue())
    assert find_plain_size(content) == ((61, 45) if is_plain else None)
    expected = decode_image(tmp_path / "a.jpg", min_size)
    np.testing.assert_array_equal(decode_image(content, min_size), expected)
    np.testing.assert_array_equal(decode_image(content[:-2], min_size), expected)
    with pytest.raises(OSError, match="truncated"):
        decode_image(content[:-100], min_size)


@pytest.mark.parametrize("row_count", [1, 2, 1700])
def test_the_neighbor_search_finds_every_pair_within_the_radius(row_count):
    rng = np.random.default_rng(0)
    features = rng.normal(128, 20, (row_count, 38)).astype(np.float32)
    offsets = rng.normal(size=(row_count // 4, 38)) * (np.arange(38) < 3)
    offsets *= rng.uniform(7.9, 8.1, (len(offsets), 1)) / np.linalg.norm(offsets, axis=1, keepdims=True)
    features[:, :3] *= 3  # the offsets lie along the principal axes, where the lower bound is tight
    features[: len(offsets)] = features[row_count - len(offsets) :] + offsets
    expected = np.argwhere(np.triu(cdist(features, features) < 8, 1))
    assert len(expected) >= row_count // 10
    np.testing.assert_array_equal(find_neighbor_pairs(features, 8, 12), expected)
