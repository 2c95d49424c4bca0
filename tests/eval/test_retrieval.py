import numpy as np
import pytest
from scipy.sparse import csr_array

from clip_distill.eval import retrieval
from clip_distill.eval.retrieval import compute_mean_recall, compute_ranks, compute_recalls


def test_perfect_embeddings_score_100_and_constant_embeddings_score_0():
    images = np.eye(2, dtype=np.float32)
    positive_pairs = csr_array(images.repeat(5, axis=1))
    assert compute_mean_recall(compute_recalls(images, images.repeat(5, axis=0), positive_pairs)) == 100
    constant_recalls = compute_recalls(np.ones((2, 2), np.float32), np.ones((10, 2), np.float32), positive_pairs)
    assert constant_recalls["text_to_image"]["r1"] == constant_recalls["image_to_text"]["r5"] == 0


def test_ranks_match_hand_computed_values_across_chunks(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_SCORES_PER_CHUNK", 6)
    scores = np.array([[0.9, 0.5, 0.1], [0.9, 0.5, 0.1], [0.2, 0.3, 0.4]], np.float32)
    positive_pairs = csr_array([[1, 0, 0], [0, 0, 1], [1, 1, 0]])
    assert compute_ranks(scores, np.eye(3, dtype=np.float32), positive_pairs).tolist() == [0, 2, 1]


def test_shared_caption_matches_either_image_and_counts_as_two_queries():
    texts = np.array([[0, 1, 0], [1, 0, 0]], np.float32)
    recalls = compute_recalls(np.eye(3, dtype=np.float32), texts, csr_array([[1, 0], [1, 0], [0, 1]]))
    assert recalls["text_to_image"]["r1"] == pytest.approx(200 / 3)


def test_nan_embeddings_score_0():
    nan_embeddings = np.full((20, 2), np.nan, np.float32)
    assert compute_mean_recall(compute_recalls(nan_embeddings, nan_embeddings, csr_array(np.eye(20)))) == 0
