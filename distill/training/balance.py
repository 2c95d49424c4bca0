"""Weights against class imbalance: how often an item is sampled, and how much it counts in the loss."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from clip_distill.config.training import BalanceConfig
from clip_distill.data.dataset import Indices, PairDataset
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.store import Embeddings
from clip_distill.labels.nearest import find_nearest, sample_indices
from clip_distill.runtime.encoder import Modality

ItemWeights = dict[Modality, NDArray[np.float64]]
_MAX_CLUSTERED_IMAGES = 10_000


@dataclass(frozen=True)
class BalanceWeights:
    """Each has a mean of 1 over the images. None means uniform."""

    sampling: ItemWeights | None = None
    loss: ItemWeights | None = None


def compute_balance_weights(dataset: PairDataset, images: Embeddings, config: BalanceConfig) -> BalanceWeights:
    """The loss weights are those of the class-balanced loss (Cui et al. 2019)."""
    if not (config.resample or config.beta):
        return BalanceWeights()
    class_pairs = dataset.filter_pairs(PairOrigin.CLASS, PairOrigin.TEACHER_CLASS)
    by_class = config.by == "class" or (config.by == "auto" and len(class_pairs))
    groups = _assign_classes(class_pairs, len(dataset.image_refs)) if by_class else _assign_clusters(images)
    _, group_indices, counts = np.unique(groups, return_inverse=True, return_counts=True)
    group_sizes = counts[group_indices].astype(float)
    return BalanceWeights(
        sampling=_extend_to_texts(dataset, group_sizes**-config.resample) if config.resample else None,
        loss=_extend_to_texts(dataset, (1 - config.beta) / (1 - config.beta**group_sizes)) if config.beta else None,
    )


def _assign_classes(pairs: NDArray[np.void], image_count: int) -> Indices:
    """Return each image's class of the largest weight, as the index of its first prompt, or -1."""
    pairs = pairs[np.lexsort((pairs["text"], -pairs["weight"], pairs["image"]))]
    images, first_indices = np.unique(pairs["image"], return_index=True)
    groups = np.full(image_count, -1)
    groups[images] = pairs["text"][first_indices]
    return groups


def _assign_clusters(images: Embeddings) -> Indices:
    indices = np.flatnonzero(images.valid_mask)
    points = images[sample_indices(indices, _MAX_CLUSTERED_IMAGES)]
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is harmless
        centroids, _ = kmeans2(points, max(1, round((len(points) / 2) ** 0.5)), minit="++", seed=0)
    centroids = centroids / np.linalg.norm(centroids, axis=1, keepdims=True)
    groups = np.full(len(images.rows), -1)
    groups[indices] = find_nearest(images, indices, centroids, 1)[1][:, 0]
    return groups


def _extend_to_texts(dataset: PairDataset, image_weights: NDArray[np.float64]) -> ItemWeights:
    """A text gets the mean of its images' weights, or 1 if it has no image."""
    image_weights = image_weights / image_weights.mean()
    pair_weights = dataset.get_pair_weights("text")
    totals = pair_weights.sum(1)
    text_weights = np.divide(pair_weights @ image_weights, totals, out=np.ones(len(totals)), where=totals > 0)
    return {"image": image_weights, "text": text_weights}
