from collections import Counter
from types import SimpleNamespace

import pytest

from clip_distill.config.report import ReportConfig
from clip_distill.eval import performance
from clip_distill.eval.performance import Deployment, measure_performance
from clip_distill.eval.result_cache import ResultCache
from clip_distill.runtime.encoder import BatchedEncoder


class SimulatedEncoder(BatchedEncoder):
    """Advances `clock` by `item_seconds` for each item."""

    def __init__(self, clock, item_seconds):
        self.clock, self.item_seconds, self.item_counts = clock, item_seconds, Counter()

    def prepare_inputs(self, modality, items):
        return items

    def run_inference(self, modality, inputs):
        self.clock.seconds += self.item_seconds * len(inputs)
        self.item_counts[modality] += len(inputs)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(performance, "time", SimpleNamespace(perf_counter=lambda: clock.seconds, sleep=lambda _: None))
    return clock


def measure_encoders(encoders, cache=None, memory=False):
    """`encoders` are keyed by content id, and named by their position."""
    deployments = [
        Deployment(
            SimpleNamespace(name=f"Model {index}", description="", content_id=content_id),
            encoder,
            "cpu",
            "",
            {"image": index, "text": 1},
        )
        for index, (content_id, encoder) in enumerate(encoders.items())
    ]
    results = measure_performance(deployments, {"image": [b"a"], "text": ["a"]}, ReportConfig(memory=memory), cache)
    return list(results.values())


def test_slow_tower_is_timed_on_fewer_items_and_a_smaller_batch(clock):
    encoders = {"slow": SimulatedEncoder(clock, 0.4), "fast": SimulatedEncoder(clock, 0.004)}
    slow, fast = (result["image"] for result in measure_encoders(encoders))
    assert (slow["samples"], slow["batch"], fast["samples"], fast["batch"]) == (5, 2, 30, 16)
    assert encoders["slow"].item_counts["image"] == 1 + 5 + 2  # a warm-up, five rounds and one batch
    assert (slow["whole"]["p50_ms"], slow["whole"]["per_second"]) == pytest.approx((400, 2.5))
    assert (fast["whole"]["p50_ms"], fast["whole"]["per_second"]) == pytest.approx((4, 250))


def test_timings_are_reused_only_for_the_same_models_and_memory_for_the_same_architecture(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(performance, "_measure_memory", lambda deployment: 1000)

    def measure_teacher(item_seconds, student_id="first", environment="CPU", reuse=True):
        encoders = {"teacher": SimulatedEncoder(clock, item_seconds), student_id: SimulatedEncoder(clock, 0.001)}
        teacher, _ = measure_encoders(encoders, ResultCache(tmp_path, environment, reuse), memory=True)
        assert teacher["memory_bytes"] == 1000
        return round(teacher["text"]["whole"]["p50_ms"]), teacher["reused"]

    assert measure_teacher(0.1) == (100, [])
    assert measure_teacher(0.2) == (100, ["timings", "memory"])
    assert measure_teacher(0.3, student_id="second") == (300, ["memory"])
    assert measure_teacher(0.4, environment="another CPU") == (400, [])
    assert measure_teacher(0.5, reuse=False) == (500, [])
    assert measure_teacher(0.6) == (500, ["timings", "memory"])
