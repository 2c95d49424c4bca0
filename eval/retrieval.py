"""Recall@k from embeddings."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from clip_distill.eval.intervals import MetricCounts
from clip_distill.eval.report.schema import Recalls
from clip_distill.runtime.encoder import FloatArray

RECALL_KS = (1, 5, 10)
DIRECTIONS = ("text_to_image", "image_to_text")
MAX_SCORES_PER_CHUNK = 1 << 23


def compute_ranks(queries: FloatArray, gallery: FloatArray, positive_pairs: csr_array) -> NDArray[np.intp]:
    """Return, for each query, the number of negatives that score at least as high as its best positive.

    Ties count against the query, so constant embeddings score zero.

    Args:
        queries: (n, d) embeddings.
        gallery: (m, d) embeddings.
        positive_pairs: (n, m), nonzero where a gallery item matches a query.
    """
    ranks = np.empty(len(queries), np.intp)
    chunk_size = max(1, MAX_SCORES_PER_CHUNK // len(gallery))
    for start in range(0, len(queries), chunk_size):
        scores = queries[start : start + chunk_size] @ gallery.T
        rows, columns = positive_pairs[start : start + chunk_size].nonzero()
        best_scores = np.full(len(scores), -np.inf, scores.dtype)
        np.fmax.at(best_scores, rows, scores[rows, columns])
        scores[rows, columns] = -np.inf
        ranks[start : start + chunk_size] = len(gallery) - (scores < best_scores[:, None]).sum(1, np.int32)
    return ranks


def find_hits(queries: FloatArray, gallery: FloatArray, positive_pairs: csr_array) -> NDArray[np.intp]:
    """Return (n, 3) indicators of a hit at each of `RECALL_KS`. The arguments are those of `compute_ranks`."""
    return np.less.outer(compute_ranks(queries, gallery, positive_pairs), RECALL_KS).astype(np.intp)


def count_recall_hits(
    images: FloatArray,
    texts: FloatArray,
    positive_pairs: csr_array,
    compute_hits: Callable[[FloatArray, FloatArray, csr_array], NDArray[Any]] = find_hits,
) -> MetricCounts:
    """Return (n, 6) counts: a row for each image, and a column for each of `DIRECTIONS` at each of `RECALL_KS`.

    A text that several images share matches them all, and counts as one query for each.

    Args:
        images: (n, d) embeddings.
        texts: (m, d) embeddings.
        positive_pairs: (n, m), positive where a text describes an image.
        compute_hits: `find_hits`, or a function that returns the probability of each hit.
    """
    matches = csr_array(positive_pairs > 0)
    text_hits = matches @ compute_hits(texts, images, matches.T.tocsr())
    caption_counts = matches.sum(1)
    has_caption = caption_counts > 0
    image_hits = compute_hits(images, texts, matches) * has_caption[:, None]
    query_counts = np.stack([caption_counts, has_caption], 1).repeat(len(RECALL_KS), 1)
    return MetricCounts(np.hstack([text_hits, image_hits]), query_counts)


def group_recalls(percentages: list[float]) -> Recalls:
    """Key the six columns of `count_recall_hits` by direction and k."""
    values = iter(percentages)
    return {direction: {f"r{k}": next(values) for k in RECALL_KS} for direction in DIRECTIONS}


def compute_recalls(images: FloatArray, texts: FloatArray, positive_pairs: csr_array) -> Recalls:
    """Return recall@k in percent, in both directions. The arguments are those of `count_recall_hits`."""
    return group_recalls(count_recall_hits(images, texts, positive_pairs).compute_percentages())


def compute_mean_recall(recalls: Recalls) -> float:
    """Return the mean over both directions and every k."""
    return float(np.mean([value for direction in recalls.values() for value in direction.values()]))
