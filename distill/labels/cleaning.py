"""Detect mismatched pairs and near-duplicate images with the teacher's embeddings."""

import numpy as np
import torch
from numpy.typing import NDArray

from clip_distill.data.dataset import Indices, Mask, PairDataset, deduplicate_pairs
from clip_distill.data.duplicates import compute_thumbnail_distances, find_perceptual_hash_clusters
from clip_distill.data.hashing import load_thumbnails
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.store import Embeddings
from clip_distill.labels.nearest import iterate_similarities, sample_indices

MISMATCHED_PAIR_WEIGHT = 0.1
_NEGATIVE_COUNT = 1024
_MISMATCH_RANK_FRACTION = 0.15
"""A pair is mismatched if more than this fraction of the negatives is closer to its text than its image is."""
_MIN_DUPLICATE_COSINE = 0.95
_PAIRS_PER_BLOCK = 8192


def _compute_paired_cosines(
    left: Embeddings, left_indices: Indices, right: Embeddings, right_indices: Indices
) -> NDArray[np.float32]:
    blocks = [slice(start, start + _PAIRS_PER_BLOCK) for start in range(0, len(left_indices) + 1, _PAIRS_PER_BLOCK)]
    return np.concatenate([(left[left_indices[block]] * right[right_indices[block]]).sum(1) for block in blocks])


def find_mismatched_pairs(dataset: PairDataset, image_embeddings: Embeddings, text_embeddings: Embeddings) -> Mask:
    """Return a mask (pairs,) of the ground-truth pairs whose text ranks many negatives above its own image."""
    pairs = dataset.positive_pairs
    eligible_mask = np.isin(pairs["origin"], (PairOrigin.CAPTION, PairOrigin.CLASS))
    eligible_mask &= image_embeddings.valid_mask[pairs["image"]] & text_embeddings.valid_mask[pairs["text"]]
    negative_indices = sample_indices(np.flatnonzero(image_embeddings.valid_mask), _NEGATIVE_COUNT)
    thresholds = np.full(len(dataset.texts), -np.inf)
    for text_indices, similarities in iterate_similarities(
        text_embeddings, np.unique(pairs["text"][eligible_mask]), image_embeddings[negative_indices]
    ):
        # A text's positives are masked out, or the members of a large class would count against each other.
        pair_weights = dataset.get_pair_weights("text")[text_indices][:, negative_indices].toarray()
        positive_mask = torch.from_numpy(pair_weights > 0).to(similarities.device)
        sorted_similarities = similarities.masked_fill(positive_mask, -torch.inf).sort(1, descending=True).values
        threshold_ranks = ((~positive_mask).sum(1, keepdim=True) * _MISMATCH_RANK_FRACTION).long()
        thresholds[text_indices] = sorted_similarities.gather(1, threshold_ranks)[:, 0].cpu().numpy()
    cosines = _compute_paired_cosines(image_embeddings, pairs["image"], text_embeddings, pairs["text"])
    return eligible_mask & (cosines < thresholds[pairs["text"]])


def merge_duplicates(dataset: PairDataset, image_embeddings: Embeddings) -> tuple[NDArray[np.void], Mask]:
    """Reassign each near-duplicate's pairs to the first image of its cluster.

    Returns the new pairs and a mask (images,) of the duplicates. The teacher and the thumbnails must confirm each
    match of the perceptual hash, which cannot distinguish a red shirt from the same shirt in blue.
    """
    _, first_indices, cluster_indices = np.unique(
        find_perceptual_hash_clusters(dataset.image_hashes), return_index=True, return_inverse=True
    )
    image_indices, original_indices = np.arange(len(dataset.image_refs)), first_indices[cluster_indices]
    duplicate_mask = original_indices != image_indices
    cosines = _compute_paired_cosines(
        image_embeddings, image_indices[duplicate_mask], image_embeddings, original_indices[duplicate_mask]
    )
    duplicate_mask[duplicate_mask] = cosines >= _MIN_DUPLICATE_COSINE
    thumbnails, original_thumbnails = (
        load_thumbnails([dataset.image_refs[index] for index in indices[duplicate_mask]], None)
        for indices in (image_indices, original_indices)
    )
    duplicate_mask[duplicate_mask] = compute_thumbnail_distances(thumbnails, original_thumbnails) <= 1
    pairs = dataset.positive_pairs.copy()
    pairs["image"] = np.where(duplicate_mask, original_indices, image_indices)[pairs["image"]]
    return deduplicate_pairs(pairs), duplicate_mask
