"""A dataset of images, texts and the weighted positive pairs between them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from clip_distill.data.hashing import Keys, hash_texts
from clip_distill.data.rows import ImageRef, PairOrigin
from clip_distill.runtime.encoder import Modality

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

IMAGE_DTYPE = np.dtype([("key", "S16"), ("perceptual_hash", ">u8"), ("group", ">u8")])
"""An image's content hash, its perceptual hash, and the hash of its `--group` value (0 for none)."""
PAIR_DTYPE = np.dtype([("image", "i4"), ("text", "i4"), ("weight", "f4"), ("origin", "u1")])
"""A positive pair's image index, text index, weight and `PairOrigin`."""


def create_pairs(
    image_indices: ArrayLike, text_indices: ArrayLike, weights: ArrayLike, origins: ArrayLike
) -> NDArray[np.void]:
    """Return a `PAIR_DTYPE` array with one element per image index. The other arguments are broadcast."""
    pairs = np.zeros(np.size(image_indices), PAIR_DTYPE)
    pairs["image"], pairs["text"], pairs["weight"], pairs["origin"] = image_indices, text_indices, weights, origins
    return pairs


def deduplicate_pairs(pairs: NDArray[np.void]) -> NDArray[np.void]:
    """Keep the first occurrence of each (image, text) pair, in the original order."""
    _, first_indices = np.unique(pairs["image"].astype(np.int64) << 32 | pairs["text"], return_index=True)
    return pairs[np.sort(first_indices)]


@dataclass(frozen=True, eq=False)
class PairDataset:
    """Unique images, unique texts and unique positive pairs that index into both."""

    image_refs: list[ImageRef]
    image_hashes: NDArray[np.void]
    """`IMAGE_DTYPE`, shape (image_count,)."""
    texts: list[str]
    positive_pairs: NDArray[np.void]
    """`PAIR_DTYPE`, shape (pair_count,)."""
    declared_splits: NDArray[np.str_] | None = None
    """Each image's `Row.split`, shape (image_count,), or None if no source declares a held-out and a training part."""

    @cached_property
    def _text_keys(self) -> Keys:
        return hash_texts(self.texts)

    def get_keys(self, modality: Modality) -> Keys:
        """Return the content hash of each item of `modality`."""
        return self.image_hashes["key"] if modality == "image" else self._text_keys

    def count_items(self, modality: Modality) -> int:
        return len(self.image_refs if modality == "image" else self.texts)

    @cached_property
    def _pair_weights(self) -> dict[Modality, csr_array]:
        pairs = self.positive_pairs
        shape = (len(self.image_refs), len(self.texts))
        matrix = csr_array((pairs["weight"].copy(), (pairs["image"], pairs["text"])), shape=shape)
        return {"image": matrix, "text": matrix.T.tocsr()}

    def get_pair_weights(self, modality: Modality) -> csr_array:
        """Return the pair weights as a sparse matrix with one row per item of `modality`."""
        return self._pair_weights[modality]

    def filter_pairs(self, *origins: PairOrigin) -> NDArray[np.void]:
        """Return the positive pairs whose origin is one of `origins`."""
        return self.positive_pairs[np.isin(self.positive_pairs["origin"], origins)]

    def get_paired_mask(self, modality: Modality, pairs: NDArray[np.void]) -> Mask:
        """Return a mask of the items of `modality` that occur in `pairs`."""
        return np.bincount(pairs[modality], minlength=self.count_items(modality)) > 0

    def select_subset(
        self, image_mask: Mask | None = None, text_mask: Mask | None = None, pairs: NDArray[np.void] | None = None
    ) -> PairDataset:
        """Return the items in `image_mask` and `text_mask`, with those of `pairs` between them, reindexed.

        An argument that is None selects everything.
        """
        image_mask = np.ones(len(self.image_refs), bool) if image_mask is None else image_mask
        text_mask = np.ones(len(self.texts), bool) if text_mask is None else text_mask
        pairs = self.positive_pairs if pairs is None else pairs
        pairs = pairs[image_mask[pairs["image"]] & text_mask[pairs["text"]]]
        pairs["image"] = (np.cumsum(image_mask) - 1)[pairs["image"]]
        pairs["text"] = (np.cumsum(text_mask) - 1)[pairs["text"]]
        return PairDataset(
            list(compress(self.image_refs, image_mask)),
            self.image_hashes[image_mask],
            list(compress(self.texts, text_mask)),
            pairs,
            None if self.declared_splits is None else self.declared_splits[image_mask],
        )

    def select_images(self, image_mask: Mask) -> PairDataset:
        """Return the images in `image_mask` and the texts paired with them."""
        pairs = self.positive_pairs[image_mask[self.positive_pairs["image"]]]
        return self.select_subset(image_mask, self.get_paired_mask("text", pairs))

    def select_pairs(self, pairs: NDArray[np.void]) -> PairDataset:
        """Return all images, with only `pairs` and the texts in them."""
        return self.select_subset(text_mask=self.get_paired_mask("text", pairs), pairs=pairs)

    def add_texts(self, texts: Sequence[str], pairs: NDArray[np.void]) -> PairDataset:
        """Return a copy extended with `texts` and `pairs`, whose `text` field indexes into `texts`."""
        index_by_text = {text: index for index, text in enumerate(self.texts)}
        text_indices = np.array([index_by_text.setdefault(text, len(index_by_text)) for text in texts], int)
        new_pairs = create_pairs(pairs["image"], text_indices[pairs["text"]], pairs["weight"], pairs["origin"])
        all_pairs = deduplicate_pairs(np.concatenate([self.positive_pairs, new_pairs]))
        return PairDataset(self.image_refs, self.image_hashes, list(index_by_text), all_pairs, self.declared_splits)

    def compute_fingerprint(self) -> str:
        """Return a hash of the images, texts and pairs that is independent of the file paths."""
        digest = hashlib.sha256()
        for array in (self.image_hashes, self._text_keys, self.positive_pairs):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]
