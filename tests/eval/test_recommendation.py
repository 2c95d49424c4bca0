import pytest

from clip_distill.eval.recommendation import (
    can_text_tower_qualify,
    evaluate_criterion,
    evaluate_gate,
    is_equivalent_on_texts,
    recommend_deployment,
)
from clip_distill.eval.report.sections import format_percent
from clip_distill.eval.report.verdict import format_gate, format_recommendation

TOWER_PAIRS = ("student", "student_text", "student_image")


def create_estimate(retention, half_width=0.0, count=100):
    interval = [retention - half_width, retention + half_width]
    return {"kept": retention, "interval": interval, "count": count, "min_count": 30, "unit": "images", "gallery": 1000}


def create_metrics(retentions, half_width=0.0):
    """Within the set itself, every model equals the teacher. Only the estimates differ."""
    return {
        "kept": dict.fromkeys(retentions, 1.0),
        "intervals": {"retrieval": {pair: {"kept": [1.0, 1.0]} for pair in retentions}},
        "estimates": {pair: create_estimate(retention, half_width) for pair, retention in retentions.items()},
    }


def create_report(*retentions_by_set, half_width=0.0, queries=None, **latencies):
    """Each set maps a model to its retention for each of `TOWER_PAIRS`. `latencies` are (image, text) in ms.

    `queries` maps a query group to every model's retention on it.
    """
    groups = {name: dict.fromkeys(TOWER_PAIRS, create_estimate(value)) for name, value in (queries or {}).items()}
    latencies = {"Teacher": (100, 40), **latencies}
    sets = [
        {
            "name": str(index),
            "measure": "retrieval",
            "drift_only": False,
            "results": {"Teacher": create_metrics({"teacher": 1.0})}
            | {
                name: create_metrics(dict(zip(TOWER_PAIRS, values, strict=False)), half_width)
                for name, values in models.items()
            },
        }
        for index, models in enumerate(retentions_by_set)
    ]
    speed = {
        name: {"image": {"whole": {"p50_ms": image_ms}, "bytes": 1}, "text": {"whole": {"p50_ms": text_ms}, "bytes": 2}}
        for name, (image_ms, text_ms) in latencies.items()
    }
    quality = {"sets": sets, "query_estimates": dict.fromkeys(latencies, groups)}
    return {
        **quality,
        "drift": {name: {"own": {"top_images": 70}, "Food": {"top_images": 20}} for name in latencies},
        "verdict": recommend_deployment(quality, speed, None),
    }


@pytest.mark.parametrize(
    ("student", "int8", "expected"),
    [
        ((0.91, 0.96, 0.93), (0.99, 0.99, 0.99), "Pick: Student, both towers"),
        ((0.7, 0.96, 0.75), (0.99, 0.99, 0.99), "Pick: Student, text only"),
        ((0.7, 0.899, 0.75), (0.99, 0.99, 0.99), "Pick: Int8, both towers"),
        ((0.7, 0.8, 0.75), (0.5, 0.6, 0.7), "Keep the teacher"),
    ],
)
def test_recommends_fastest_option_above_min_retention(student, int8, expected):
    report = create_report({"Student": student, "Int8": int8}, Student=(4, 4), Int8=(50, 20))
    assert format_recommendation(report)[0] == expected


def test_recommends_teacher_when_speedup_is_small():
    assert create_report({"Int8": (1, 1, 1)}, Int8=(95, 38))["verdict"]["pick"]["model"] == "Teacher"


def test_gate_uses_worst_set_and_fails_unsupported_mode():
    sets = {"A": (0.95, 0.99, 0.95), "B": (0.95,)}, {"A": (0.5, 0.92, 0.5), "B": (0.95,)}
    options = create_report(*sets, A=(4, 4), B=(4, 4))["verdict"]["options"]
    assert evaluate_gate(options, ["A", "B"], "both", 0.9)["failed"] == {"A": 0.5}
    assert evaluate_gate(options, ["A", "B"], "text", 0.9)["failed"] == {"B": None}
    assert evaluate_gate(options, ["A"], "text", 0.9)["passed"]


def add_gate(report, mode="both"):
    return {**report, "gate": evaluate_gate(report["verdict"]["options"], ["Student"], mode, 0.9)}


def test_only_the_lower_bound_qualifies():
    report = add_gate(create_report({"Student": (0.925, 0.925, 0.925)}, half_width=0.05, Student=(4, 4)))
    headline, reason = format_recommendation(report)
    assert (headline, report["verdict"]["pick"]["model"], report["gate"]["passed"]) == ("Cannot tell", "Teacher", False)
    assert "100 images cannot tell: it needs about 400" in reason  # half the interval's width takes 4x the images
    assert "it needs about 400" in format_gate(report)


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (create_estimate(0.96, 0.05), ("pass", None)),
        (create_estimate(0.84, 0.05), ("fail", None)),
        (create_estimate(0.87, 0.05), ("inconclusive", 280)),
        (create_estimate(0.9, 0.0333), ("inconclusive", 1200)),
        (create_estimate(1.0, count=29), ("inconclusive", 40)),
        ({**create_estimate(1.0), "kept": None, "interval": None}, ("fail", None)),
    ],
)
def test_criterion_outcome_and_required_count(estimate, expected):
    criterion = evaluate_criterion("Set 1", "set", estimate, 0.9)
    assert (criterion["outcome"], criterion["required_count"]) == expected


@pytest.mark.parametrize("group", ["keywords", "typos"])
def test_derived_queries_disqualify_the_text_tower_but_do_not_fail_the_gate(group):
    report = add_gate(create_report({"Student": (0.95, 0.99, 0.96)}, queries={group: 0.5}, Student=(4, 4)))
    headline, reason = format_recommendation(report)
    assert headline == "Pick: Student, image only"
    assert report["gate"]["passed"]
    for text in (reason, format_gate(report)):
        assert f"Student, both towers, keeps 50.0% on {group}" in text


def test_user_queries_decide_the_recommendation_and_the_gate():
    report = add_gate(create_report({"Student": (0.95, 0.99, 0.96)}, queries={"texts": 0.5}, Student=(4, 4)))
    assert format_recommendation(report)[0] == "Keep the teacher"
    assert report["gate"]["failed"] == {"Student": 0.5}
    assert "keeps 50.0% on your queries" in format_gate(report)


def test_size_counts_only_the_deployed_towers():
    options = create_report({"Student": (1, 1, 1)}, Student=(4, 4))["verdict"]["options"]
    assert {option["way"]: option["bytes"] for option in options[1:]} == {"both": 3, "text": 2, "image": 1}


def test_percent_just_below_threshold_rounds_down():
    assert (format_percent(0.8999), format_percent(0.9)) == ("89.9%", "90.0%")


@pytest.mark.parametrize(
    ("cosine", "min_retention", "expected"), [(0.997, None, True), (0.98, None, False), (0.997, 0.95, False)]
)
def test_int8_teacher_skips_derived_queries_only_if_it_matches_on_every_subject(cosine, min_retention, expected):
    quality = {"drift": {"Teacher int8": {"own": {"cosine": 0.999}, "Food": {"cosine": cosine}}}}
    assert is_equivalent_on_texts(quality, "Teacher int8", min_retention) == expected


@pytest.mark.parametrize(("text_interval", "expected"), [([0.7, 0.89], False), ([0.7, 0.91], True)])
def test_text_tower_can_qualify_unless_both_of_its_options_fail(text_interval, expected):
    intervals = {"student": [0.5, 0.6], "student_text": text_interval, "student_image": [0.95, 0.99]}
    estimates = {
        pair: {"kept": sum(interval) / 2, "interval": interval, "count": 100, "min_count": 30}
        for pair, interval in intervals.items()
    }
    quality = {"sets": [{"name": "Set", "drift_only": False, "results": {"Student": {"estimates": estimates}}}]}
    assert can_text_tower_qualify(quality, "Student", None) == expected
