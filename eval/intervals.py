"""Paired percentile bootstrap (Efron, 1979). The queries are resampled and the gallery is fixed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clip_distill.eval.report.schema import ConfidenceIntervals, RetentionEstimate, SampleSize, TowerPair

TAIL_PROBABILITY = 0.025

_RESAMPLE_COUNT = 1000
_RESAMPLES_PER_CHUNK = 50


@dataclass(frozen=True)
class MetricCounts:
    """Two (units, metrics) arrays. A unit is what the bootstrap resamples, such as an image with its captions."""

    hits: NDArray[Any]
    query_counts: NDArray[Any]

    def compute_percentages(self) -> list[float]:
        return (100 * self.hits.sum(0) / self.query_counts.sum(0)).tolist()

    def compute_score(self, score_columns: slice) -> float:
        """Return the mean percentage of the metrics in `score_columns`."""
        return float(np.mean(self.compute_percentages()[score_columns]))

    def drop_empty_units(self) -> MetricCounts:
        has_queries = self.query_counts.any(1)
        return MetricCounts(self.hits[has_queries], self.query_counts[has_queries])


def compute_intervals[Name](
    counts: Mapping[Name, MetricCounts], reference: Name, score_columns: slice
) -> dict[Name, ConfidenceIntervals]:
    """Return the 95% intervals of each model's metrics, score and retention.

    All models get the same resamples, so the retention excludes the variance that they share with the reference.

    Args:
        counts: Each model's counts on the same units.
        reference: The key in `counts` whose score is the denominator of the retention.
        score_columns: The metrics whose mean is the score.
    """
    nonempty_counts = map(MetricCounts.drop_empty_units, counts.values())
    matrix = np.hstack([array for item in nonempty_counts for array in (item.hits, item.query_counts)])
    matrix, rng, unit_count = matrix.astype(np.float32), np.random.default_rng(0), len(matrix)
    chunks = []
    for _ in range(_RESAMPLE_COUNT // _RESAMPLES_PER_CHUNK):
        weights = [
            np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)
            for _ in range(_RESAMPLES_PER_CHUNK)
        ]
        chunks.append(np.array(weights, np.float32) @ matrix)
    totals = np.concatenate(chunks).reshape(_RESAMPLE_COUNT, len(counts), 2, -1)
    metrics = dict(zip(counts, (100 * totals[:, :, 0] / totals[:, :, 1]).swapaxes(0, 1), strict=True))
    scores = {name: values[:, score_columns].mean(1) for name, values in metrics.items()}
    valid_mask = scores[reference] > 0
    return {
        name: {
            "figures": _compute_bounds(metrics[name]),
            "score": _compute_bounds(score),
            "kept": _compute_bounds(score[valid_mask] / scores[reference][valid_mask]) if valid_mask.any() else None,
        }
        for name, score in scores.items()
    }


def estimate_retentions(
    counts: Mapping[TowerPair, MetricCounts], score_columns: slice, sample_size: SampleSize
) -> dict[TowerPair, RetentionEstimate]:
    """Return the retention of each pair in `counts` but the teacher. It is None if the teacher scores zero."""
    intervals = compute_intervals(counts, "teacher", score_columns)
    scores = {pair: pair_counts.compute_score(score_columns) for pair, pair_counts in counts.items()}
    teacher_score = scores.pop("teacher")
    estimates: dict[TowerPair, RetentionEstimate] = {}
    for pair, score in scores.items():
        if teacher_score > 0 and (interval := intervals[pair]["kept"]):
            # A relevance is negative if the results are worse than random.
            bounds = [max(bound, 0.0) for bound in interval]
            estimates[pair] = {**sample_size, "kept": max(score / teacher_score, 0.0), "interval": bounds}
        else:
            estimates[pair] = {**sample_size, "kept": None, "interval": None}
    return estimates


def widen_for_unobserved_failures(estimate: RetentionEstimate) -> RetentionEstimate:
    """Lower the lower bound to at most the exact binomial one for no failure (Clopper and Pearson, 1934).

    If a model matches the teacher on every unit of a small sample, its bootstrap interval has zero width.
    """
    if estimate["kept"] is None or estimate["interval"] is None:
        return estimate
    lower, upper = estimate["interval"]
    return {**estimate, "interval": [min(lower, estimate["kept"] * TAIL_PROBABILITY ** (1 / estimate["count"])), upper]}


def _compute_bounds(resamples: NDArray[Any]) -> list[Any]:
    return np.quantile(resamples, (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY), axis=0).T.tolist()
