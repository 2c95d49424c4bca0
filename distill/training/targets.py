"""`TargetProvider`: the teacher's embeddings for a batch, from the cache or from the teacher itself."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from clip_distill.data.dataset import Indices
from clip_distill.embeddings.store import Embeddings
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.encoder import MODALITIES, OTHER_MODALITY, Modality
from clip_distill.training.batch import Batch, ModalityTargets, Targets, TeacherViews
from clip_distill.training.corpus import Corpus
from clip_distill.training.micro_batching import MicroBatcher
from clip_distill.training.sharding import gather_shards, select_shard
from clip_distill.training.transfer import fits_on_gpu, upload_array

_UPLOAD_ROW_COUNT = 65_536


class TargetProvider(Protocol):
    def set_corpus(self, corpus: Corpus) -> None:
        """Continue with the same dataset and other embeddings."""

    def compute_targets(self, batch: Batch) -> Targets:
        """Return the targets of the whole batch on the device. Every process must call it."""


class _EmbeddingTable:
    """Embeddings on the GPU if they fit, and otherwise memory-mapped."""

    def __init__(self, embeddings: Embeddings, device: torch.device) -> None:
        self._embeddings, self._device, self._resident = embeddings, device, None
        shape = len(embeddings.rows), embeddings.table.shape[1]
        if fits_on_gpu(2 * shape[0] * shape[1], device):
            self._resident = torch.empty(shape, dtype=torch.float16, device=device)
            for start in range(0, shape[0], _UPLOAD_ROW_COUNT):
                block = slice(start, start + _UPLOAD_ROW_COUNT)
                self._resident[block] = torch.from_numpy(embeddings.get_float16(block))

    def get_rows(self, indices: Indices) -> Tensor:
        """Return float16 (len(indices), d), with zeros for the items that have no embedding."""
        if self._resident is None:
            return upload_array(self._embeddings.get_float16(indices), self._device)
        return self._resident[upload_array(indices, self._device)]


class CachedTargets:
    """The corpus's embeddings. A teacher that trains from scratch has none, so all of its targets are invalid."""

    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        self._device = device
        self.set_corpus(corpus)

    def set_corpus(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._tables = {name: _EmbeddingTable(corpus.embeddings[name], self._device) for name in MODALITIES}
        self._view_tables = [_EmbeddingTable(embeddings, self._device) for embeddings in corpus.view_embeddings]

    def compute_targets(self, batch: Batch) -> Targets:
        items, targets = batch.items, {}
        for modality, indices in items.indices.items():
            embeddings = self._tables[modality].get_rows(indices).float()
            for view_index, table in enumerate(self._view_tables if modality == "image" else []):
                is_view = upload_array(items.view_indices == view_index, self._device)
                embeddings = torch.where(is_view[:, None], table.get_rows(indices), embeddings)
            is_valid = self._corpus.embeddings[modality].rows[indices] >= 0
            is_valid &= np.arange(len(indices)) < items.counts[modality]
            bank = self._tables[OTHER_MODALITY[modality]].get_rows(items.bank_indices[modality])
            targets[modality] = ModalityTargets(embeddings, upload_array(is_valid, self._device), bank)
        return targets


class OnlineTargets:
    """The teacher embeds each augmented view. Unchanged texts and the memory bank keep their cached embeddings."""

    def __init__(self, cached: CachedTargets, teacher: DualEncoder, batcher: MicroBatcher, compile: bool) -> None:
        self._cached, self._batcher = cached, batcher
        self._towers: dict[Modality, Callable[..., Tensor]] = {
            "image": torch.compile(teacher.image, disable=not compile),
            "text": teacher.text,
        }

    def set_corpus(self, corpus: Corpus) -> None:
        self._cached.set_corpus(corpus)

    @torch.no_grad()
    def compute_targets(self, batch: Batch) -> Targets:
        targets = self._cached.compute_targets(batch)
        for modality, views in batch.teacher_views.items():
            embeddings, valid_mask, bank = targets[modality]
            shard = select_shard(embeddings)
            if len(views.shard_indices):
                shard.index_copy_(0, views.shard_indices, self._embed_views(modality, views))
            valid_mask = (valid_mask | views.mask) & batch.student.loss_inputs[modality].item_mask
            targets[modality] = ModalityTargets(gather_shards(shard, len(embeddings)), valid_mask, bank)
        return targets

    def _embed_views(self, modality: Modality, views: TeacherViews) -> Tensor:
        tower, split_inputs = self._towers[modality], self._batcher.split_inputs
        return self._batcher.run_with_retry(lambda: torch.cat([tower(*part) for part in split_inputs(views.inputs)]))
