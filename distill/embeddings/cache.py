"""A content-addressed cache of teacher embeddings, shared between runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clip_distill.data.dataset import Indices, PairDataset
from clip_distill.data.hashing import Keys, hash_texts, read_verified_image
from clip_distill.embeddings.store import Embeddings, EmbeddingStore
from clip_distill.errors import ClipDistillError
from clip_distill.logging import create_progress_bar
from clip_distill.runtime.encoder import MODALITIES, BatchedEncoder, Encoder, Modality, encode_items

_SAVE_INTERVAL_SECONDS = 3.0
_BATCHES_PER_BLOCK = {"image": 1, "text": 4}  # the encoder sorts a block's texts by length
_INITIAL_BLOCK_SIZE = 8
"""Under a deadline, blocks start this small and double while they stay fast, which limits the overrun."""


@dataclass(frozen=True, eq=False)
class KeyedItems:
    """Images or texts to embed, with their content keys."""

    modality: Modality
    keys: Keys
    load_item: Callable[[int], Any]
    """Returns the encoder input at an index. Called only on a cache miss."""


def create_text_items(texts: Sequence[str]) -> KeyedItems:
    """Key `texts` by their content hashes."""
    return KeyedItems("text", hash_texts(texts), texts.__getitem__)


def create_dataset_items(dataset: PairDataset, modality: Modality) -> KeyedItems:
    """Return the images or the texts of `dataset`, in dataset order."""
    keys = dataset.get_keys(modality)
    if modality == "text":
        return KeyedItems(modality, keys, dataset.texts.__getitem__)
    return KeyedItems(modality, keys, lambda index: read_verified_image(dataset.image_refs[index], keys[index]))


def _get_space_directory(cache_directory: Path, encoder: Encoder) -> Path:
    return cache_directory / "vectors-v1" / encoder.space


def find_teacher_stores(cache_directory: Path, encoder: Encoder, modality: Modality) -> list[EmbeddingStore]:
    """Return the stores of the teacher that defines `encoder`'s embedding space, without loading that teacher."""
    directories = sorted(_get_space_directory(cache_directory, encoder).glob(f"*/{modality}"))
    return [EmbeddingStore(directory, encoder.embedding_dim) for directory in directories]


class EmbeddingCache:
    """One `EmbeddingStore` per modality for `encoder`, in a subdirectory of `cache_directory` named by `cache_id`."""

    def __init__(self, encoder: BatchedEncoder, cache_id: str, cache_directory: Path) -> None:
        self.encoder = encoder
        self.on_save: Callable[[], None] = lambda: None
        directory = _get_space_directory(cache_directory, encoder) / cache_id
        self.stores = {modality: EmbeddingStore(directory / modality, encoder.embedding_dim) for modality in MODALITIES}

    def find_embeddings(self, items: KeyedItems) -> Embeddings:
        """Look up `items` without computing anything."""
        return self.stores[items.modality].find_embeddings(items.keys)

    def find_missing(self, items: KeyedItems, indices: Indices | None = None) -> Indices:
        """Return those of `indices` (by default all) that have no cached embedding, in the same order."""
        valid_mask = self.find_embeddings(items).valid_mask
        return np.flatnonzero(~valid_mask) if indices is None else indices[~valid_mask[indices]]

    def get_or_compute(self, items: KeyedItems) -> Embeddings:
        """Return the embeddings of all `items`, computing the missing ones."""
        self.compute_missing(items, self.find_missing(items))
        return self.find_embeddings(items)

    def compute_missing(
        self, items: KeyedItems, indices: Indices, should_continue: Callable[[], bool] | None = None
    ) -> None:
        """Embed the items at `indices` in order, saving periodically, until `should_continue` returns False.

        An embedding's low-order bits depend on its batch. Without `should_continue` the block size is fixed, so a
        resumed call forms the same batches as an uninterrupted one.
        """
        if not len(indices):  # `get_batch_size` would load an ONNX encoder's graph
            return
        modality = items.modality
        max_block_size = _BATCHES_PER_BLOCK[modality] * self.encoder.get_batch_size(modality)
        block_size = _INITIAL_BLOCK_SIZE if should_continue else max_block_size
        encoded_count, saved_count, last_save_time = 0, 0, time.monotonic()
        pending_blocks = []
        with create_progress_bar(f"Teacher, {modality}s", len(indices), unit=modality) as progress_bar:
            while encoded_count < len(indices):
                start_time = time.monotonic()
                block_indices = indices[encoded_count : encoded_count + block_size]
                embeddings = encode_items(self.encoder, modality, [items.load_item(index) for index in block_indices])
                if not np.isfinite(embeddings).all():
                    raise ClipDistillError(
                        f"The teacher's {modality} embeddings are not finite. Try --train.precision fp32."
                    )
                pending_blocks.append(embeddings)
                encoded_count += len(embeddings)
                progress_bar.update(len(embeddings))
                end_time = time.monotonic()
                should_stop = encoded_count == len(indices) or (should_continue is not None and not should_continue())
                if should_stop or end_time - last_save_time >= _SAVE_INTERVAL_SECONDS:
                    keys = items.keys[indices[saved_count:encoded_count]]
                    self.stores[modality].add_embeddings(keys, np.concatenate(pending_blocks))
                    saved_count, last_save_time, pending_blocks = encoded_count, end_time, []
                    self.on_save()
                if should_stop:
                    return
                if end_time - start_time < _SAVE_INTERVAL_SECONDS / 2:
                    block_size = min(2 * block_size, max_block_size)
