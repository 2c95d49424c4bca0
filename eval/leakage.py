"""The hashes of a run's training data, to detect its overlap with evaluation data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clip_distill.data.dataset import IMAGE_DTYPE, Mask, PairDataset
from clip_distill.data.duplicates import find_duplicate_clusters
from clip_distill.data.hashing import KEY_DTYPE, THUMBNAIL_SIZE, Keys, Thumbnails, hash_texts, load_thumbnails
from clip_distill.errors import wrap_errors
from clip_distill.filesystem import write_atomically

TRAINING_HASHES_NAME = "seen.npz"
TRAINING_THUMBNAILS_NAME = "seen-thumbnails.npy"
"""Runs with split version 1 have none, so their images match by perceptual hash alone."""
_THUMBNAIL_DTYPE = np.dtype([("key", KEY_DTYPE), ("thumbnail", np.uint8, THUMBNAIL_SIZE)])
_STORED_IMAGE_DTYPE = np.dtype([("key", "S16"), ("look", ">u8"), ("group", ">u8")])
"""The field names in the file. NumPy converts between structured dtypes by position."""


@dataclass(frozen=True)
class TrainingHashes:
    images: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, IMAGE_DTYPE))
    texts: Keys = field(default_factory=lambda: np.zeros(0, KEY_DTYPE))
    thumbnails: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, _THUMBNAIL_DTYPE))
    """The thumbnails of some or all of `images`, by key. `save_training_thumbnails` writes them."""

    def __or__(self, other: TrainingHashes) -> TrainingHashes:
        return TrainingHashes(
            np.concatenate([self.images, other.images], dtype=IMAGE_DTYPE),
            np.union1d(self.texts, other.texts),
            np.concatenate([self.thumbnails, other.thumbnails]),
        )

    def find_leaked_images(self, dataset: PairDataset) -> Mask:
        """Return a mask of the images in `dataset` that share a duplicate cluster or group with a training image."""
        thumbnails = None
        if len(self.thumbnails):
            thumbnails = np.concatenate([load_thumbnails(dataset.image_refs, None), self._get_image_thumbnails()])
        clusters = find_duplicate_clusters(np.concatenate([dataset.image_hashes, self.images]), thumbnails)
        image_count = len(dataset.image_refs)
        return np.isin(clusters[:image_count], clusters[image_count:])

    def _get_image_thumbnails(self) -> Thumbnails:
        keys, order = self.images["key"], np.argsort(self.thumbnails["key"])
        rows = self.thumbnails[order[np.searchsorted(self.thumbnails["key"][order], keys).clip(max=len(order) - 1)]]
        return np.where((rows["key"] == keys)[:, None], rows["thumbnail"], 0)

    def filter_unseen_texts(self, texts: Sequence[str]) -> list[str]:
        """Return the `texts` that are not in the training data."""
        return list(compress(texts, ~np.isin(hash_texts(texts), self.texts)))

    def save(self, run_directory: Path) -> None:
        with write_atomically(run_directory / TRAINING_HASHES_NAME) as temporary_path:
            np.savez(temporary_path, images=self.images.astype(_STORED_IMAGE_DTYPE), texts=self.texts)


def read_training_hashes(run_directory: Path | None) -> TrainingHashes | None:
    """Return None if there is no `run_directory`, or no hash file in it."""
    if run_directory is None or not (path := run_directory / TRAINING_HASHES_NAME).exists():
        return None
    with wrap_errors(f"Cannot read {path}", "Delete it to skip the overlap check."), np.load(path) as arrays:
        return TrainingHashes(arrays["images"].astype(IMAGE_DTYPE), arrays["texts"], _read_thumbnails(run_directory))


def save_training_thumbnails(
    run_directory: Path, datasets: Sequence[PairDataset], cache_directory: Path, init_directory: Path | None
) -> None:
    """Write the thumbnails of `datasets`, and those of the run in `init_directory` that the student starts from."""
    parts = [_read_thumbnails(init_directory)] if init_directory else []
    for dataset in datasets:
        rows = np.zeros(len(dataset.image_refs), _THUMBNAIL_DTYPE)
        rows["key"], rows["thumbnail"] = dataset.get_keys("image"), load_thumbnails(dataset.image_refs, cache_directory)
        parts.append(rows[rows["thumbnail"].any(1)])
    with write_atomically(run_directory / TRAINING_THUMBNAILS_NAME) as temporary_path:
        np.save(temporary_path, np.concatenate(parts))


def _read_thumbnails(run_directory: Path) -> NDArray[np.void]:
    if not (path := run_directory / TRAINING_THUMBNAILS_NAME).exists():
        return np.zeros(0, _THUMBNAIL_DTYPE)
    with wrap_errors(f"Cannot read {path}", "Delete it to compare perceptual hashes alone."):
        return np.load(path).astype(_THUMBNAIL_DTYPE, copy=False)
