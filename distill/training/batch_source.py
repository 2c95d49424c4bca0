"""`BatchSource`: from a step number to its tensors on the device. Subclasses decide where images are augmented."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from clip_distill.config.training import AugmentationConfig, Phase, TrainingConfig
from clip_distill.data.dataset import Indices
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.encoder import MAX_TEXT_LENGTH, MODALITIES, OTHER_MODALITY, Modality
from clip_distill.students.model import Student
from clip_distill.training.batch import Batch, LossInputs, StepItems, StudentBatch, TeacherViews, TowerInputs
from clip_distill.training.corpus import Corpus
from clip_distill.training.prefetch import prefetch_batches
from clip_distill.training.sampler import Sampler, ShardRequest, get_trained_modalities
from clip_distill.training.text_views import create_text_views, pad_to_bucket


@dataclass(frozen=True)
class BatchConfig:
    batch_size: int
    bank_size: int
    static_shapes: bool
    """Pad items, memory banks and token counts, so that a phase's steps have only a few distinct shapes."""
    training: TrainingConfig
    augmentation: AugmentationConfig


class PreparedViews(NamedTuple):
    inputs: TowerInputs
    teacher_views: TeacherViews | None = None
    composition: csr_array | None = None
    """(views, items): the fraction of each item in each view, where that is not the identity."""
    view_indices: Indices | None = None


class _SparseMatrix(NamedTuple):
    """Positive pairs are uploaded sparse, since their dense matrices are larger than all else but the images."""

    rows: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def from_scipy(cls, matrix: csr_array) -> _SparseMatrix:
        entries = matrix.tocoo()
        arrays = entries.row.astype(np.int64), entries.col.astype(np.int64), entries.data.astype(np.float32)
        return cls(*map(torch.from_numpy, arrays))

    def to_dense(self, row_count: int, column_count: int) -> Tensor:
        return self.values.new_zeros(row_count, column_count).index_put_((self.rows, self.columns), self.values)


class _PreparedBatch(NamedTuple):
    items: StepItems
    inputs: dict[Modality, TowerInputs]
    teacher_views: dict[Modality, TeacherViews]
    masks_and_weights: dict[Modality, tuple[Tensor, Tensor, Tensor]]
    bank_pairs: dict[Modality, _SparseMatrix]
    positive_pairs: _SparseMatrix


class BatchSource(ABC):
    """A batch is prepared on the host, possibly by a worker process, and then completed on the device."""

    def __init__(
        self, corpus: Corpus, student: Student, online_teacher: DualEncoder | None, config: BatchConfig
    ) -> None:
        """`student` is on its device. With an `online_teacher`, batches hold its inputs for the same views."""
        self._student, self._online_teacher, self._config = student, online_teacher, config
        self._device = student.text.device
        # Word and character counts give nearly the order of token counts, without tokenizing millions of texts.
        texts = corpus.dataset.texts
        self._text_lengths = np.array([text.count(" ", 0, MAX_TEXT_LENGTH) * 8 + len(text) for text in texts])
        self.set_corpus(corpus)

    def set_corpus(self, corpus: Corpus) -> None:
        """Continue with the same dataset and other embeddings."""
        self.corpus = corpus
        self._embedded_indices = {name: np.flatnonzero(corpus.embeddings[name].valid_mask) for name in MODALITIES}

    def load_plain_inputs(self, modality: Modality, indices: Indices) -> TowerInputs:
        """Return a tower's inputs for the items at `indices`, on the device and without augmentation."""
        if modality == "image":
            return (self._load_plain_images(indices),)
        inputs = self._student.text.prepare_inputs([self.corpus.dataset.texts[index] for index in indices])
        return tuple(tensor.to(self._device) for tensor in inputs)

    def iterate_batches(self, phase: Phase, first_step: int) -> Generator[Batch]:
        """Yield the batches of `phase` from `first_step`. It never ends, so close it."""
        corpus, training = self.corpus, self._config.training
        anchors = corpus.get_anchors(phase, self._online_teacher is not None)
        sampling = self._config.batch_size, self._text_lengths, corpus.balance.sampling, training.seed
        prepare_batch = partial(self._prepare_batch, Sampler(corpus.dataset, phase, anchors, *sampling))
        with closing(prefetch_batches(prepare_batch, first_step, training.workers, self._device)) as prepared:
            yield from map(self._complete_batch, prepared)

    @abstractmethod
    def _load_plain_images(self, indices: Indices) -> Tensor:
        """Return uint8 pixels (len(indices), size, size, 3) on the device."""

    @abstractmethod
    def _prepare_images(self, request: ShardRequest) -> PreparedViews:
        """Do the host's part of the augmentation."""

    def _complete_images(self, inputs: TowerInputs) -> tuple[TowerInputs, TowerInputs | None]:
        """Do the device's part. Return the student's inputs, and the teacher's if the host did not prepare them."""
        return inputs, None

    def _sample_feature_mask(self, request: ShardRequest) -> TowerInputs:
        """Return the image head's dropout mask (shard, features), or nothing if there is no feature dropout."""
        head, probability = self._student.get_head("image"), self._config.augmentation.features
        if not (head and probability):
            return ()
        shape = len(request.indices), head.linear.in_features
        noise = request.sampler.create_rng("features", request.step).random(shape, np.float32)
        return (torch.from_numpy(noise[request.shard] >= probability) / (1 - probability),)

    def _prepare_texts(self, request: ShardRequest) -> PreparedViews:
        views = create_text_views(self.corpus.dataset.texts, request, self._config.augmentation)
        inputs = self._student.text.prepare_inputs(views.texts)
        if self._config.static_shapes:
            inputs = pad_to_bucket(inputs, self._student.text.get_portable_tokenizer())
        teacher_views = None
        if self._online_teacher and views.changed_mask.any():
            shard_indices = np.flatnonzero(views.changed_mask[request.shard])
            changed_texts = [views.texts[index][:MAX_TEXT_LENGTH] for index in shard_indices]
            teacher_views = TeacherViews(
                self._online_teacher.text.prepare_inputs(changed_texts) if changed_texts else (),
                torch.from_numpy(shard_indices),
                torch.from_numpy(np.resize(views.changed_mask, request.padded_count)),
            )
        composition = diags_array((~views.replaced_mask).astype(np.float32), format="csr")
        return PreparedViews(inputs, teacher_views, composition)

    def _sample_bank(self, modality: Modality, batch_indices: Indices, rng: np.random.Generator) -> Indices:
        """Return the memory bank's items: a sample of those with an embedding, and those of the batch."""
        embedded, bank_size = self._embedded_indices[modality], self._config.bank_size
        if len(embedded) <= bank_size or not bank_size:
            return embedded[:bank_size]
        sampled = embedded[rng.choice(len(embedded), bank_size, replace=False)]
        return np.union1d(sampled, batch_indices[self.corpus.embeddings[modality].rows[batch_indices] >= 0])

    def _prepare_batch(self, sampler: Sampler, step: int) -> _PreparedBatch:
        dataset, loss_weights, config = self.corpus.dataset, self.corpus.balance.loss, self._config
        indices = sampler.sample_items(step)
        views: dict[Modality, PreparedViews] = {}
        padded, padded_banks, masks_and_weights, bank_pairs = {}, {}, {}, {}

        def compose_pairs(modality: Modality, pairs: csr_array) -> csr_array:
            composition = views[modality].composition if modality in views else None
            return pairs if composition is None else composition @ pairs

        for modality in MODALITIES:
            own, other = indices[modality], OTHER_MODALITY[modality]
            count = sampler.max_anchor_count if config.static_shapes and len(own) else len(own)
            bank, bank_count = own[:0], 0
            if modality in get_trained_modalities(sampler.phase) and len(own):
                request = ShardRequest(sampler, step, own, count)
                views[modality] = self._prepare_images(request) if modality == "image" else self._prepare_texts(request)
                bank = self._sample_bank(other, indices[other], sampler.create_rng(modality, step))
                bank_count = len(bank)
                if config.static_shapes and bank_count:
                    bank_count = min(len(self._embedded_indices[other]), config.bank_size + count)
            padded[modality], padded_banks[modality] = np.resize(own, count), np.resize(bank, bank_count)
            weights = loss_weights[modality][padded[modality]] if loss_weights else np.ones(count)
            masks_and_weights[modality] = (
                torch.arange(count) < len(own),
                torch.from_numpy(weights.astype(np.float32)),
                torch.arange(bank_count) < len(bank),
            )
            pairs = dataset.get_pair_weights(modality)[own][:, bank]
            bank_pairs[modality] = _SparseMatrix.from_scipy(compose_pairs(modality, pairs))

        pairs = compose_pairs("image", dataset.get_pair_weights("image")[indices["image"]][:, indices["text"]])
        view_indices = views["image"].view_indices if "image" in views else None
        items = StepItems(
            padded,
            {modality: len(indices[modality]) for modality in MODALITIES},
            padded_banks,
            np.resize(-1 if view_indices is None else view_indices, len(padded["image"])),
        )
        return _PreparedBatch(
            items,
            {modality: view.inputs for modality, view in views.items()},
            {modality: view.teacher_views for modality, view in views.items() if view.teacher_views},
            masks_and_weights,
            bank_pairs,
            _SparseMatrix.from_scipy(compose_pairs("text", pairs.T).T),
        )

    def _complete_batch(self, prepared: _PreparedBatch) -> Batch:
        inputs, teacher_views = prepared.inputs, prepared.teacher_views
        if "image" in inputs:
            inputs["image"], teacher_inputs = self._complete_images(inputs["image"])
            if teacher_inputs:
                teacher_views["image"] = teacher_views["image"]._replace(inputs=teacher_inputs)
        loss_inputs = {
            modality: LossInputs(mask, weights, bank, prepared.bank_pairs[modality].to_dense(len(mask), len(bank)))
            for modality, (mask, weights, bank) in prepared.masks_and_weights.items()
        }
        pairs = prepared.positive_pairs.to_dense(*(len(loss_inputs[modality].item_mask) for modality in MODALITIES))
        return Batch(prepared.items, StudentBatch(inputs, loss_inputs, pairs), teacher_views)


def request_all_views(request: ShardRequest, inputs: TowerInputs) -> TeacherViews:
    """Return the `TeacherViews` with which an online teacher embeds every item."""
    return TeacherViews(inputs, torch.arange(len(request.shard)), torch.ones(request.padded_count, dtype=torch.bool))
