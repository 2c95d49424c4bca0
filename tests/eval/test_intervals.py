import numpy as np
import pytest

from clip_distill.eval.intervals import MetricCounts, compute_intervals, widen_for_unobserved_failures

HITS = np.arange(400) < 200


def create_counts(hits, queries_per_unit=1):
    return MetricCounts(hits[:, None] * queries_per_unit, np.full((len(hits), 1), queries_per_unit))


@pytest.mark.parametrize("captions_per_image", [1, 5])
def test_interval_is_binomial_with_each_image_as_one_unit(captions_per_image):
    intervals = compute_intervals({"teacher": create_counts(HITS, captions_per_image)}, "teacher", slice(1))
    assert intervals["teacher"]["score"] == pytest.approx([45.1, 54.9], abs=0.6)  # 1.96 * sqrt(0.25 / 400)


def test_paired_resampling_excludes_shared_variance():
    counts = {"teacher": create_counts(HITS), "identical": create_counts(HITS), "opposite": create_counts(~HITS)}
    intervals = compute_intervals(counts, "teacher", slice(1))
    assert intervals["identical"]["kept"] == [1, 1]
    assert intervals["opposite"]["kept"] == pytest.approx([0.82, 1.22], abs=0.03)


@pytest.mark.parametrize(("lower", "expected"), [(1.0, 0.912), (0.8, 0.8)])
def test_lower_bound_allows_for_unobserved_failures(lower, expected):
    estimate = widen_for_unobserved_failures({"kept": 1.0, "interval": [lower, 1.0], "count": 40})
    assert estimate["interval"] == pytest.approx([expected, 1.0], abs=0.001)  # 0.912 ** 40 is 2.5%


def test_retention_is_undefined_when_reference_scores_0():
    assert compute_intervals({"teacher": create_counts(HITS * 0)}, "teacher", slice(1))["teacher"]["kept"] is None
