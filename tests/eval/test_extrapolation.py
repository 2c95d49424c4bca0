from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array, eye_array

from clip_distill.eval import extrapolation
from clip_distill.eval.comparison import SetEmbeddings, TeacherComparison
from clip_distill.eval.extrapolation import estimate_hits
from clip_distill.eval.retrieval import find_hits


def add_noise(embeddings, scale, seed):
    noisy = embeddings + scale * np.random.default_rng(seed).standard_normal(embeddings.shape, np.float32) / 8
    return noisy / np.linalg.norm(noisy, axis=1, keepdims=True)


IMAGES = add_noise(np.zeros((1000, 64), np.float32), 1, seed=0)
TEXTS = add_noise(IMAGES, 1.5, seed=1)
STUDENT_IMAGES = add_noise(IMAGES, 0.9, seed=2)


def compute_metrics(indices, measure="retrieval", min_gallery_size=1000):
    is_labeled = measure == "retrieval"
    positive_pairs = eye_array(len(indices), format="csr") if is_labeled else None
    evaluation_set = SimpleNamespace(measure=measure, positive_pairs=positive_pairs, class_labels=None)
    teacher, student = (
        SetEmbeddings("space", images[indices], TEXTS[indices if is_labeled else slice(300)], TEXTS[:0])
        for images in (IMAGES, STUDENT_IMAGES)
    )
    return TeacherComparison(evaluation_set, teacher, min_gallery_size).compute_metrics(student)


def test_small_holdout_estimates_the_retention_in_the_full_gallery():
    expected = compute_metrics(np.arange(1000))["kept"]["student"]
    holdouts = [compute_metrics(indices) for indices in np.arange(1000).reshape(20, 50)]
    estimates = [metrics["estimates"]["student"] for metrics in holdouts]
    assert np.mean([metrics["kept"]["student"] for metrics in holdouts]) > expected + 0.15
    assert np.mean([estimate["kept"] for estimate in estimates]) == pytest.approx(expected, abs=0.03)
    assert max(estimate["interval"][0] for estimate in estimates) < expected + 0.05  # 85% does not pass at 90%
    assert {(estimate["count"], estimate["gallery"]) for estimate in estimates} == {(50, 1000)}


def test_large_holdout_is_not_extrapolated():
    metrics = compute_metrics(np.arange(300), min_gallery_size=200)
    estimate = metrics["estimates"]["student"]
    assert (estimate["kept"], estimate["gallery"]) == (metrics["kept"]["student"], 300)
    assert estimate["interval"] == metrics["intervals"]["retrieval"]["student"]["kept"]


def test_agreement_in_a_small_holdout_is_estimated_at_a_smaller_k():
    metrics = compute_metrics(np.arange(100), "agreement")
    top_7 = np.argsort(-TEXTS[:300] @ STUDENT_IMAGES[:100].T)[:, :7]
    expected = (top_7 == (TEXTS[:300] @ IMAGES[:100].T).argmax(1)[:, None]).any(1).mean()
    assert metrics["agreement"]["k"] == 10
    assert metrics["estimates"]["student"]["kept"] == pytest.approx(expected)


def test_min_count_grows_with_the_target_gallery():
    assert compute_metrics(np.arange(100), min_gallery_size=100_000)["estimates"]["student"]["min_count"] == 3000


def test_scale_factor_of_one_gives_the_measured_hits():
    arguments = TEXTS[:100], STUDENT_IMAGES[:100], eye_array(100, format="csr")
    np.testing.assert_array_equal(estimate_hits(*arguments, scale_factor=1), find_hits(*arguments))


def test_chunking_barely_changes_the_estimate(monkeypatch):
    arguments = TEXTS[:300], IMAGES[:300], eye_array(300, format="csr"), 3
    expected = estimate_hits(*arguments).mean(0)
    monkeypatch.setattr(extrapolation, "MAX_SCORES_PER_CHUNK", 300 * 100)
    assert estimate_hits(*arguments).mean(0) == pytest.approx(expected, abs=0.02)


@pytest.mark.filterwarnings("error")
def test_constant_embeddings_score_zero_and_a_gallery_without_negatives_scores_one():
    constant = IMAGES[:1].repeat(40, 0)
    assert not estimate_hits(constant, constant, eye_array(40, format="csr"), 25).any()
    assert estimate_hits(TEXTS[:1], IMAGES[:2], csr_array(np.ones((1, 2))), 500) == pytest.approx(1)
