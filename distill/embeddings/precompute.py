"""Precompute teacher embeddings within a time budget, sharded across processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from accelerate import PartialState

from clip_distill.clock import Clock
from clip_distill.data.dataset import Indices, PairDataset
from clip_distill.embeddings.cache import EmbeddingCache, KeyedItems, create_dataset_items, create_text_items
from clip_distill.embeddings.store import Embeddings
from clip_distill.runtime.encoder import BatchedEncoder, Modality


@dataclass
class Precomputer[TeacherT: BatchedEncoder]:
    """Fills `cache` with the embeddings of `teacher`. Every process must make the same calls."""

    teacher: TeacherT
    cache: EmbeddingCache
    clock: Clock = field(default_factory=Clock)
    deadline: float | None = None
    """The elapsed seconds on `clock` at which the teacher's time budget expires, or None for no limit."""

    def embed_items(
        self, items: KeyedItems, budget_fraction: float | None = None, order: Indices | None = None
    ) -> Embeddings:
        """Compute the missing embeddings of `items`, and return all that are cached afterwards.

        Args:
            items: The images or texts.
            budget_fraction: The fraction of the time until `deadline` that this call may use. None means no limit.
            order: The indices to embed, highest priority first. By default all, in order.
        """
        elapsed_seconds, state = self.clock.get_elapsed(), PartialState()
        should_continue = None
        if budget_fraction and self.deadline:
            budget_seconds = budget_fraction * (self.deadline - elapsed_seconds)
            should_continue = self.clock.create_deadline_check(elapsed_seconds + budget_seconds)
        order = np.arange(len(items.keys)) if order is None else order
        shard = order[state.process_index :: state.num_processes]
        self.cache.compute_missing(items, self.cache.find_missing(items, shard), should_continue)
        state.wait_for_everyone()
        return self.cache.find_embeddings(items)

    def embed_dataset(
        self, dataset: PairDataset, modality: Modality, budget_fraction: float | None = None
    ) -> Embeddings:
        """Call `embed_items` on one modality of `dataset`, in the order of `get_embedding_order`."""
        items = create_dataset_items(dataset, modality)
        return self.embed_items(items, budget_fraction, get_embedding_order(dataset, modality))

    def embed_texts(self, texts: Sequence[str], budget_fraction: float | None = None) -> Embeddings:
        """Call `embed_items` on `texts`, in order."""
        return self.embed_items(create_text_items(texts), budget_fraction)


def get_embedding_order(dataset: PairDataset, modality: Modality) -> Indices:
    """Return the indices of `modality` in the order in which to embed them.

    Images are sorted by content key, which shuffles them. Texts go round-robin over the images, with unpaired texts
    last. Each round starts at the last image, so an image that misses the deadline still has a caption embedding.
    """
    image_order = np.argsort(dataset.get_keys("image"), kind="stable")
    if modality == "image":
        return image_order
    pair_weights = dataset.get_pair_weights("image")[image_order[::-1]]
    round_indices = np.arange(pair_weights.nnz) - np.repeat(pair_weights.indptr[:-1], np.diff(pair_weights.indptr))
    paired_texts = pair_weights.indices[np.argsort(round_indices, kind="stable")]
    text_order = np.concatenate([paired_texts, np.arange(len(dataset.texts))])
    return text_order[np.sort(np.unique(text_order, return_index=True)[1])]


def sample_dataset(dataset: PairDataset, image_count: int) -> PairDataset:
    """Return the first `image_count` images in embedding order, and up to twice as many of their texts."""
    image_indices = get_embedding_order(dataset, "image")[:image_count]
    subset = dataset.select_images(np.isin(np.arange(len(dataset.image_refs)), image_indices))
    text_indices = get_embedding_order(subset, "text")[: 2 * image_count]
    return subset.select_subset(text_mask=np.isin(np.arange(len(subset.texts)), text_indices))
