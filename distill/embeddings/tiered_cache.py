"""Supplement a teacher's exact embeddings with those of a faster approximation of it."""

from collections.abc import Callable, Collection

from clip_distill.data.dataset import Indices
from clip_distill.embeddings.cache import EmbeddingCache, KeyedItems
from clip_distill.embeddings.store import Embeddings
from clip_distill.runtime.encoder import Modality


class TieredCache(EmbeddingCache):
    """Prefers `exact`. Missing items of `modalities` are computed by `approximate`, and stored only there."""

    def __init__(self, exact: EmbeddingCache, approximate: EmbeddingCache, modalities: Collection[Modality]) -> None:
        self._exact, self._approximate, self._modalities = exact, approximate, modalities
        self.encoder, self.stores, self.on_save = exact.encoder, exact.stores, exact.on_save

    def find_embeddings(self, items: KeyedItems) -> Embeddings:
        embeddings = self._exact.find_embeddings(items)
        if items.modality not in self._modalities:
            return embeddings
        return embeddings.fill_missing(self._approximate.find_embeddings(items))

    def compute_missing(
        self, items: KeyedItems, indices: Indices, should_continue: Callable[[], bool] | None = None
    ) -> None:
        cache = self._approximate if items.modality in self._modalities else self._exact
        cache.on_save = self.on_save
        cache.compute_missing(items, indices, should_continue)
