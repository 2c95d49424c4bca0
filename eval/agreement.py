"""Label-free metrics: how closely a model's search results and embeddings match the teacher's."""

import numpy as np
from numpy.typing import NDArray

from clip_distill.eval.retrieval import MAX_SCORES_PER_CHUNK
from clip_distill.runtime.encoder import FloatArray

TopKIndices = NDArray[np.intp]

_MAX_QUERIES = 2000


def choose_k(gallery: FloatArray) -> int:
    """Return 10, or less for a gallery so small that any two top-10 lists would overlap."""
    return int(np.clip(len(gallery) // 10, 1, 10))


def scale_k(gallery: FloatArray, scale_factor: float) -> int:
    """Return the k at which agreement in `gallery` approximates that at 10 in one `scale_factor` times as large.

    A larger gallery has more competitors but also a better top image, so k shrinks slowly. The exponent is empirical,
    and errs toward a low estimate.
    """
    return int(np.clip(round(10 / scale_factor ** (1 / 6)), 1, choose_k(gallery)))


def get_subsample_slice(item_count: int, max_count: int = _MAX_QUERIES) -> slice:
    """Return a strided slice that selects at most `max_count` of `item_count` items."""
    return slice(None, None, -(-item_count // max_count))


def find_top_k(queries: FloatArray, gallery: FloatArray, k: int) -> TopKIndices:
    """Return the (n, k) indices into `gallery` (m, d) that score highest for `queries` (n, d), best first."""
    chunks, chunk_size = [], max(1, MAX_SCORES_PER_CHUNK // len(gallery))
    for start in range(0, len(queries), chunk_size):
        scores = queries[start : start + chunk_size] @ gallery.T
        indices = np.argpartition(scores, -k, axis=1)[:, -k:]
        chunks.append(np.take_along_axis(indices, np.argsort(-np.take_along_axis(scores, indices, 1), axis=1), 1))
    return np.concatenate(chunks)


def compute_overlap(actual: TopKIndices, expected: TopKIndices) -> NDArray[np.float64]:
    """Return, for each of n queries, the fraction of `expected` (n, j) that is in `actual` (n, k)."""
    return (actual[:, :, None] == expected[:, None]).any(1).mean(1)


def compute_mean_cosine(embeddings: FloatArray, teacher_embeddings: FloatArray) -> float:
    """Return the mean cosine similarity between the corresponding unit-norm rows of two (n, d) arrays."""
    return float(np.einsum("nd,nd->n", embeddings, teacher_embeddings).mean())
