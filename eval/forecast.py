"""Estimate a tower's retention from its errors on a few dozen items.

Recall on so few items would be noise. Instead, errors with the measured shrinkage and covariance are added to the
teacher's embeddings of a whole set, several times over, and those are scored. That overstates the agreement with the
teacher, so an image tower's agreement is measured on the whole set.
"""

from dataclasses import replace

import numpy as np

from clip_distill.eval.comparison import SetEmbeddings, TeacherComparison
from clip_distill.runtime.encoder import FloatArray, Modality

_REPLICA_COUNT = 6


def _normalize_rows(embeddings: FloatArray) -> FloatArray:
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def _score_model(comparison: TeacherComparison, model: SetEmbeddings) -> float:
    metrics = comparison.compute_metrics(replace(model, space=""))  # so that no towers are mixed
    return metrics["estimates"]["student"]["kept"] or 0


def measure_image_retention(comparison: TeacherComparison, teacher: SetEmbeddings, images: FloatArray) -> float:
    """Return the retention of a tower's embeddings of all the set's `images`, with their constant offset corrected."""
    corrected = _normalize_rows(images - images.mean(0) + teacher.images.mean(0))
    return _score_model(comparison, replace(teacher, images=corrected))


def simulate_retention(
    comparison: TeacherComparison, teacher: SetEmbeddings, modality: Modality, actual: FloatArray, expected: FloatArray
) -> float:
    """Return the retention, at most 1, of a tower whose constant offset is corrected, with the teacher's other tower.

    Args:
        comparison: The set to score on.
        teacher: The teacher's embeddings of that set.
        modality: The tower's modality.
        actual: (n, d), the tower's embeddings of some items.
        expected: (n, d), the teacher's embeddings of the same items.
    """
    rng, mean = np.random.default_rng(0), expected.mean(0)
    actual, expected = actual - actual.mean(0), expected - mean
    slope = (actual * expected).sum() / (np.square(expected).sum() + 1e-12)
    residuals = (actual - slope * expected) / len(actual) ** 0.5

    def add_errors(embeddings: FloatArray) -> FloatArray:
        errors = rng.standard_normal((len(embeddings), len(residuals)), np.float32) @ residuals
        return _normalize_rows(mean + slope * (embeddings - mean) + errors)

    def score_replica() -> float:
        if modality == "image":
            return _score_model(comparison, replace(teacher, images=add_errors(teacher.images)))
        texts, classes = add_errors(teacher.texts), add_errors(teacher.classes)
        return _score_model(comparison, replace(teacher, texts=texts, classes=classes))

    return min(1.0, float(np.mean([score_replica() for _ in range(_REPLICA_COUNT)])))
