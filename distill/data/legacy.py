"""The dataset as runs with split version 1 saw it. They need it to get the same splits and fingerprints."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from clip_distill.data.dataset import Mask, PairDataset
from clip_distill.data.hashing import compute_cached_hashes, hash_bytes, map_with_errors, read_image_file
from clip_distill.data.perceptual import compute_perceptual_hash
from clip_distill.data.rows import ImageRef
from clip_distill.data.validation import PlaceholderHasher
from clip_distill.runtime.color import flatten_transparency
from clip_distill.runtime.preprocessing import open_image_file, reserve_decoding_memory


def convert_to_version_1(
    dataset: PairDataset, cache_directory: Path, placeholder_hasher: PlaceholderHasher | None
) -> PairDataset:
    """Return `dataset` without declared splits, hashed without color correction, and without repaired images."""
    image_hashes = dataset.image_hashes.copy()
    hash_bytes_view = image_hashes[:, None].view(np.uint8)
    readable_mask: Mask = np.zeros(len(image_hashes), bool)
    hash_images = partial(map_with_errors, _hash_image)
    results = compute_cached_hashes(dataset.image_refs, hash_images, cache_directory / "images-v1.sqlite")
    for index, (result, ref) in enumerate(zip(results, dataset.image_refs, strict=True)):
        if isinstance(result, str) and placeholder_hasher:
            result = placeholder_hasher(ref) or result
        if isinstance(result, bytes):
            hash_bytes_view[index, : len(result)], readable_mask[index] = np.frombuffer(result, np.uint8), True
    return replace(dataset, image_hashes=image_hashes, declared_splits=None).select_images(readable_mask)


def restore_keys(subset: PairDataset, dataset: PairDataset) -> PairDataset:
    """Give a subset of `convert_to_version_1(dataset)` the hashes of `dataset`, which match the decoded pixels."""
    index_by_ref = {ref: index for index, ref in enumerate(dataset.image_refs)}
    return replace(subset, image_hashes=dataset.image_hashes[[index_by_ref[ref] for ref in subset.image_refs]])


def _hash_image(ref: ImageRef) -> bytes:
    content = read_image_file(ref).content
    with open_image_file(content) as file, reserve_decoding_memory(file):
        file.draft("RGB", (64, 64))
        image = ImageOps.exif_transpose(file)
        file.close()
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        return hash_bytes(content) + compute_perceptual_hash(flatten_transparency(image).convert("RGB"))
