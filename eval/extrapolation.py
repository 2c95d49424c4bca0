"""Estimate recall in a gallery larger than the evaluation set, from the scores within that set.

Recall@k saturates in a small gallery, which hides the gap between a student and its teacher. Each query's scores are
standardized by the mean and standard deviation of its negatives. The negatives of all queries are pooled into one
distribution, whose tail gives the rate at which further gallery items outrank the query's positive. Queries differ, so
that rate is only the mean of an exponential prior, which the query's observed rank updates. The number of additional
items that outrank the positive is then negative binomial. On the bias of small galleries, see Krichene and Rendle,
2020, "On Sampled Metrics for Item Recommendation".

The estimate is a few points low for every model, so only the ratio between two models is reported.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import nbdtr

from clip_distill.eval.retrieval import MAX_SCORES_PER_CHUNK, RECALL_KS, compute_ranks
from clip_distill.runtime.encoder import FloatArray

_EPSILON = 1e-12
_MIN_HIT_PROBABILITY = 1e-4
"""Smaller probabilities become zero, since a ratio between two of them is noise."""


def estimate_hits(
    queries: FloatArray, gallery: FloatArray, positive_pairs: csr_array, scale_factor: float
) -> NDArray[np.float64]:
    """Return the (n, 3) probabilities of a hit at each of `RECALL_KS`, in a gallery `scale_factor` times as large.

    Args:
        queries: (n, d) embeddings.
        gallery: (m, d) embeddings.
        positive_pairs: (n, m), nonzero where a gallery item matches a query.
        scale_factor: At least 1. The additional items are negatives.
    """
    additional_count = round((scale_factor - 1) * len(gallery))
    ranks = compute_ranks(queries, gallery, positive_pairs)[:, None]
    prior_rates = _estimate_outranking_probabilities(queries, gallery, positive_pairs)[:, None]
    # The posterior of the rate is Gamma(1 + rank, exposure).
    exposures = 1 / (prior_rates + _EPSILON) + len(gallery)
    max_outranking = np.array(RECALL_KS) - 1 - ranks
    hits = nbdtr(max_outranking.clip(min=0), 1 + ranks, exposures / (exposures + additional_count))
    return np.where((max_outranking < 0) | (hits < _MIN_HIT_PROBABILITY), 0, hits)


def _estimate_outranking_probabilities(
    queries: FloatArray, gallery: FloatArray, positive_pairs: csr_array
) -> NDArray[np.float64]:
    """Return, for each query, the probability that an unseen negative scores at least as high as its best positive."""
    chunk_size = max(1, MAX_SCORES_PER_CHUNK // len(gallery))
    chunk_starts = range(0, len(queries), chunk_size)
    positive_chunks, negative_chunks = [], []
    for start in chunk_starts:
        scores = queries[start : start + chunk_size] @ gallery.T
        negative_mask = positive_pairs[start : start + chunk_size].toarray() == 0
        counts = negative_mask.sum(1, np.float32, keepdims=True).clip(min=2)
        scores -= scores.sum(1, where=negative_mask, keepdims=True) / counts
        variances = np.square(scores).sum(1, where=negative_mask, keepdims=True) / counts
        scores /= np.sqrt(variances + _EPSILON)
        positive_chunks.append(scores.max(1, where=~negative_mask, initial=-np.inf))
        # A positive is not part of its query's mean and variance, so each negative is left out of them too.
        leave_one_out = scores * np.sqrt(counts / (counts - 1 - np.square(scores)).clip(min=_EPSILON))
        stride = len(chunk_starts)  # the pool stays within MAX_SCORES_PER_CHUNK
        negative_chunks.append(leave_one_out[::stride][negative_mask[::stride]])
    pool = np.sort(np.concatenate(negative_chunks))
    return (len(pool) - np.searchsorted(pool, np.concatenate(positive_chunks))) / max(len(pool), 1)
