"""Validate the rows of any reader into a `PairDataset`, and collect their problems."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset, create_pairs, deduplicate_pairs
from clip_distill.data.hashing import hash_bytes, scan_images
from clip_distill.data.rows import ImageRef, Row
from clip_distill.data.split_names import DECLARED_SPLITS
from clip_distill.errors import ClipDistillError

MAX_TEXT_LENGTH = 100_000

UNREADABLE_IMAGES = "unreadable images"
UNREADABLE_DIRECTORIES = "unreadable directories"
UNUSED_ANNOTATIONS = "unused annotation files"
LEAKED_IMAGES = "training images left out for being like one in --val"
Problems = dict[str, list[str]]
"""The occurrences of each problem category. The categories are keys in report.json."""
PlaceholderHasher = Callable[[ImageRef], bytes | None]
"""Returns placeholder hashes for an unreadable image whose pixels are not needed, and otherwise None."""


def merge_problems(*problem_sets: Problems) -> Problems:
    """Concatenate the occurrences of each category."""
    merged: Problems = {}
    for problems in problem_sets:
        for category, occurrences in problems.items():
            merged.setdefault(category, []).extend(occurrences)
    return merged


def clean_text(text: str, location: str) -> str:
    """Collapse whitespace, and replace the lone surrogates that JSON strings and file names can contain."""
    if len(text) > MAX_TEXT_LENGTH:
        raise ClipDistillError(f"{location} has a text over the limit of {MAX_TEXT_LENGTH:,} characters. Shorten it.")
    return " ".join(text.split()).encode(errors="replace").decode()


def validate_rows(
    rows: Iterable[Row], cache_directory: Path, placeholder_hasher: PlaceholderHasher | None = None
) -> tuple[PairDataset, Problems]:
    """Return the deduplicated dataset of the readable images in `rows`, and the problems found."""
    problems: Problems = defaultdict(list)
    file_indices: dict[ImageRef, int] = {}
    text_indices: dict[str, int] = {}
    group_hashes: list[bytes] = []
    split_indices = bytearray()  # per file, into DECLARED_SPLITS
    pair_fields = array("i")  # flattened (file index, text index, origin) triples
    weights = array("f")
    for row in rows:
        if row.image is None:
            problems["rows without an image"].append(row.location)
            continue
        file_index = file_indices.setdefault(row.image, len(file_indices))
        if file_index == len(group_hashes):
            group_hashes.append(hash_bytes(row.group.encode())[:8] if row.group else bytes(8))
            split_indices.append(0)
        if row.split:
            split_indices[file_index] = max(split_indices[file_index], DECLARED_SPLITS.index(row.split))
        if text := clean_text(row.text or "", row.location):
            pair_fields.extend((file_index, text_indices.setdefault(text, len(text_indices)), row.origin))
            weights.append(row.weight)
        elif row.text is not None:
            problems["empty captions"].append(row.location)

    # Byte-identical files become one image with the union of their captions.
    refs: list[ImageRef] = []
    hash_buffer = bytearray()
    image_indices: dict[bytes, int] = {}
    file_to_image = np.full(len(file_indices), -1)
    scan_results = scan_images(list(file_indices), cache_directory)
    for result, (ref, file_index) in zip(scan_results, file_indices.items(), strict=True):
        if isinstance(result, str) and placeholder_hasher:
            result = placeholder_hasher(ref) or result
        if isinstance(result, str):
            problems[UNREADABLE_IMAGES].append(f"{ref}: {result}")
            continue
        file_to_image[file_index] = image_index = image_indices.setdefault(result, len(image_indices))
        if image_index == len(refs):
            refs.append(ref)
            hash_buffer += result + group_hashes[file_index]
        else:
            problems["copies of another image"].append(f"{ref} = {refs[image_index]}")

    pairs = create_pairs(file_to_image[pair_fields[::3]], pair_fields[1::3], weights, pair_fields[2::3])
    pairs = deduplicate_pairs(pairs[(pairs["image"] >= 0) & (pairs["weight"] > 0)])
    splits = _merge_declared_splits(np.frombuffer(split_indices, np.uint8), file_to_image, len(refs))
    dataset = PairDataset(refs, np.frombuffer(hash_buffer, IMAGE_DTYPE), list(text_indices), pairs, splits)
    return dataset.select_pairs(pairs), dict(problems)


def _merge_declared_splits(
    split_indices: NDArray[np.uint8], file_to_image: NDArray[np.intp], image_count: int
) -> NDArray[np.str_] | None:
    """Return each image's split, or None if no image or every image is held out, as in a table of one split."""
    image_split_indices = np.zeros(image_count, np.uint8)
    readable_mask = file_to_image >= 0
    np.maximum.at(image_split_indices, file_to_image[readable_mask], split_indices[readable_mask])
    held_out_count = np.count_nonzero(image_split_indices > DECLARED_SPLITS.index("train"))
    return np.array(DECLARED_SPLITS)[image_split_indices] if 0 < held_out_count < image_count else None
