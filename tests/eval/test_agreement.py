import numpy as np

from clip_distill.eval.agreement import compute_overlap, find_top_k


def test_top_k_overlap_matches_hand_computed_values():
    gallery = np.eye(4, dtype=np.float32)
    actual, expected = (find_top_k(np.float32([query]), gallery, 2) for query in ([1, 2, 3, 4], [1, 3, 2, 4]))
    assert actual.tolist() == [[3, 2]]
    assert compute_overlap(actual, expected).tolist() == [0.5]
    assert compute_overlap(actual, expected[:, :1]).tolist() == [1]
