"""Choose each step's items. They follow from the seed and the step alone, so a resume needs no data position."""

import math
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from clip_distill.config.training import Phase
from clip_distill.data.dataset import Indices, PairDataset
from clip_distill.runtime.encoder import MODALITIES, OTHER_MODALITY, Modality
from clip_distill.training.balance import ItemWeights
from clip_distill.training.sharding import get_shard_indices

_LENGTH_SORTED_BATCH_COUNT = 16


def get_anchor_modality(phase: Phase) -> Modality:
    """Return the modality that an epoch passes over. Each anchor brings one positive of the other modality."""
    return "text" if phase == "text" else "image"


def get_trained_modalities(phase: Phase) -> tuple[Modality, ...]:
    return MODALITIES if phase == "joint" else (phase,)


def count_steps_per_epoch(dataset: PairDataset, phase: Phase, batch_size: int) -> int:
    return math.ceil(dataset.count_items(get_anchor_modality(phase)) / batch_size)


class Sampler:
    def __init__(
        self,
        dataset: PairDataset,
        phase: Phase,
        anchors: Indices,
        batch_size: int,
        text_lengths: NDArray[np.int64],
        sampling_weights: ItemWeights | None,
        seed: int,
    ) -> None:
        """`anchors` are the items of the anchor modality that an epoch passes over."""
        self.phase, self._dataset, self._text_lengths = phase, dataset, text_lengths
        self._anchors, self._sampling_weights = anchors, sampling_weights
        self._seed = (seed, get_args(Phase).index(phase))
        self._steps_per_epoch = math.ceil(len(anchors) / batch_size)
        self._epoch = -1
        self._batches: list[Indices] = []

    @property
    def max_anchor_count(self) -> int:
        """An epoch is split evenly, so a step has this many anchors or one fewer."""
        return math.ceil(len(self._anchors) / self._steps_per_epoch)

    def create_rng(self, label: str, *coordinates: int) -> np.random.Generator:
        """Return the generator for a step or an item. A resume replays it, so a `label` must never change."""
        return np.random.default_rng([*self._seed, *label.encode(), *coordinates])

    def sample_items(self, step: int) -> dict[Modality, Indices]:
        """Return the step's images and texts, over all processes."""
        epoch, batch_index = divmod(step, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._plan_epoch(self.create_rng("order", epoch))
        modality = get_anchor_modality(self.phase)
        anchors, positives = self._batches[batch_index].T
        return {modality: anchors, OTHER_MODALITY[modality]: np.unique(positives[positives >= 0])}

    def _plan_epoch(self, rng: np.random.Generator) -> list[Indices]:
        modality, anchors = get_anchor_modality(self.phase), self._anchors
        if self._sampling_weights:  # systematic sampling: an item's count is within one of its expected count
            edges = np.cumsum(self._sampling_weights[modality][anchors])
            points = (np.arange(len(edges)) + rng.random()) * edges[-1] / len(edges)
            anchors = anchors.take(np.searchsorted(edges, points), mode="clip")
        anchors = rng.permutation(anchors)
        pairs = np.stack([anchors, self._sample_positives(modality, rng)[anchors]], axis=1)
        if self.phase != "image":  # texts of similar length share a batch, which minimizes padding
            lengths = self._text_lengths[pairs[:, 0 if modality == "text" else 1]]
            chunk_count = math.ceil(self._steps_per_epoch / _LENGTH_SORTED_BATCH_COUNT)
            pairs = pairs[np.lexsort((lengths, np.arange(len(pairs)) * chunk_count // len(pairs)))]
        batches = np.array_split(pairs, self._steps_per_epoch)
        return [batches[index] for index in rng.permutation(self._steps_per_epoch)]

    def _sample_positives(self, modality: Modality, rng: np.random.Generator) -> Indices:
        """Return one positive for each item of `modality`, sampled by pair weight, or -1 where it has none."""
        weights = self._dataset.get_pair_weights(modality)
        edges = np.concatenate([[0], np.cumsum(weights.data, dtype=np.float64)])
        starts, ends = weights.indptr[:-1], weights.indptr[1:]
        sampled = np.searchsorted(edges, rng.uniform(edges[starts], edges[ends]), side="right") - 1
        return np.append(weights.indices, [-1])[np.where(ends > starts, np.minimum(sampled, ends - 1), -1)]


class ShardRequest(NamedTuple):
    """One modality of a step, for which this process has to prepare its shard."""

    sampler: Sampler
    step: int
    indices: Indices  # the items of all processes, without padding
    padded_count: int

    @property
    def shard(self) -> Indices:
        """This process's indices into `indices`."""
        return get_shard_indices(self.padded_count) % len(self.indices)
