"""The deployment options, the recommended one, and the release gate."""

import math
from collections.abc import Iterator, Mapping, Sequence

from clip_distill.eval.intervals import TAIL_PROBABILITY
from clip_distill.eval.report.schema import (
    Criterion,
    CriterionSource,
    DeploymentMode,
    DeploymentOption,
    GateResult,
    ModelPerformance,
    Outcome,
    QualityResults,
    Recommendation,
    RetentionEstimate,
    TowerPair,
)
from clip_distill.runtime.encoder import MODALITIES, Modality

TEACHER_NAME = "Teacher"

DEFAULT_MIN_RETENTION = 0.9
_MIN_SPEEDUP = 1.25
_MIN_MARGIN = 0.01
"""A required sample size resolves the retention to this precision at best, so it is finite at the threshold."""
_MIN_EQUIVALENT_COSINE = 0.99
_OUTCOME_ORDER: list[Outcome] = ["fail", "inconclusive", "pass"]
_GATE_SOURCES = ("set", "texts")
"""The gate tests only the user's own data."""


def get_tower_pairs(model_name: str) -> dict[DeploymentMode, TowerPair]:
    """Return the key in a model's metrics for each of its deployment modes."""
    if model_name == TEACHER_NAME:
        return {"both": "teacher"}
    return {"both": "student", "text": "student_text", "image": "student_image"}


def get_deployed_modalities(mode: DeploymentMode) -> list[Modality]:
    """Return the modalities whose tower `mode` replaces."""
    return [modality for modality in MODALITIES if mode in ("both", modality)]


def recommend_deployment(
    quality: QualityResults, performance: Mapping[str, ModelPerformance], min_retention: float | None
) -> Recommendation:
    """Recommend the fastest option that passes all its criteria at `min_retention`, or else the teacher.

    The teacher is the first model in `performance`. Drift sets are ignored.
    """
    threshold = _get_threshold(min_retention)
    options = list(_build_options(quality, performance, threshold))
    passing = (option for option in rank_faster_options(options) if option["outcome"] == "pass")
    return {"enough": threshold, "pick": next(passing, options[0]), "options": options}


def _get_threshold(min_retention: float | None) -> float:
    return DEFAULT_MIN_RETENTION if min_retention is None else min_retention


def can_text_tower_qualify(quality: QualityResults, model_name: str, min_retention: float | None) -> bool:
    """Return whether an option with the model's text tower has enough data on every set, and fails on none."""
    threshold, pairs = _get_threshold(min_retention), quality["sets"][0]["results"][model_name]["estimates"]
    return any(
        all(
            criterion["outcome"] != "fail" and criterion["count"] >= criterion["min_count"]
            for criterion in _build_set_criteria(quality, model_name, pair, threshold)
        )
        for pair in pairs
        if pair != "student_image"
    )


def is_equivalent_on_texts(quality: QualityResults, model_name: str, min_retention: float | None) -> bool:
    """Return whether a quantized teacher is so close to the teacher on every subject that it needs no derived queries.

    Those detect a tower that learned only its training texts. Above the default minimum, even this one needs them.
    """
    cosines = [group["cosine"] or 0 for group in quality["drift"][model_name].values()]
    return _get_threshold(min_retention) <= DEFAULT_MIN_RETENTION and min(cosines) >= _MIN_EQUIVALENT_COSINE


def rank_faster_options(options: Sequence[DeploymentOption]) -> list[DeploymentOption]:
    """Return the options that are clearly faster than the teacher, fastest first."""
    faster = [option for option in options if _compute_speedup(option) >= _MIN_SPEEDUP]
    return sorted(faster, key=_compute_speedup, reverse=True)


def evaluate_gate(
    options: Sequence[DeploymentOption], model_names: Sequence[str], mode: DeploymentMode, min_retention: float
) -> GateResult:
    """Fail each model that does not pass on every set and on the user's queries in `mode`, or does not support it."""
    criteria = {
        option["model"]: find_worst_criterion([item for item in option["criteria"] if item["source"] in _GATE_SOURCES])
        for option in options
        if option["way"] == mode and option["model"] in model_names
    }
    failed = {
        name: criteria[name]["kept"] if name in criteria else None
        for name in model_names
        if name not in criteria or criteria[name]["outcome"] != "pass"
    }
    return {"min_kept": min_retention, "way": mode, "passed": not failed, "failed": failed, "criteria": criteria}


def find_worst_criterion(criteria: Sequence[Criterion]) -> Criterion:
    """Return the criterion with the worst outcome, then one with too little data, then the lowest retention."""
    return min(
        criteria,
        key=lambda item: (_OUTCOME_ORDER.index(item["outcome"]), item["count"] >= item["min_count"], item["kept"] or 0),
    )


def evaluate_criterion(name: str, source: CriterionSource, estimate: RetentionEstimate, threshold: float) -> Criterion:
    """Pass if the lower bound of `estimate` reaches `threshold`, and fail if its upper bound does not."""
    outcome: Outcome = "inconclusive"
    retention, interval, required_count = estimate["kept"], estimate["interval"], None
    if estimate["count"] < estimate["min_count"]:
        # The sample size at which a model that equals the teacher passes.
        required_count = max(estimate["min_count"], -math.log(TAIL_PROBABILITY) / max(1 - threshold, _MIN_MARGIN))
    elif retention is None or interval is None or interval[1] < threshold:
        outcome = "fail"
    elif interval[0] >= threshold:
        outcome = "pass"
    else:
        # The interval narrows with the square root of the sample size.
        half_width = retention - interval[0] if retention >= threshold else interval[1] - retention
        growth_factor = (half_width / max(abs(retention - threshold), _MIN_MARGIN)) ** 2
        required_count = max(estimate["count"] * growth_factor, estimate["count"] + 1)
    return {
        **estimate,
        "name": name,
        "source": source,
        "outcome": outcome,
        "required_count": None if required_count is None else _round_up(required_count),
    }


def _round_up(count: float) -> int:
    """Round up to two significant digits, and to at least a multiple of 10."""
    step = 10 ** max(1, math.floor(math.log10(count)) - 1)
    return step * math.ceil(count / step)


def _build_set_criteria(
    quality: QualityResults, model_name: str, pair: TowerPair, threshold: float
) -> Iterator[Criterion]:
    for result in quality["sets"]:
        if not result["drift_only"]:
            yield evaluate_criterion(result["name"], "set", result["results"][model_name]["estimates"][pair], threshold)


def _build_criteria(quality: QualityResults, model_name: str, pair: TowerPair, threshold: float) -> Iterator[Criterion]:
    yield from _build_set_criteria(quality, model_name, pair, threshold)
    for group, estimates in quality["query_estimates"][model_name].items():
        if group == "texts" or pair != "student_image":  # derived queries test only a text tower
            yield evaluate_criterion(quality["sets"][0]["name"], group, estimates[pair], threshold)


def _build_options(
    quality: QualityResults, performance: Mapping[str, ModelPerformance], threshold: float
) -> Iterator[DeploymentOption]:
    teacher, sets = performance[TEACHER_NAME], [result for result in quality["sets"] if not result["drift_only"]]
    for name, model in performance.items():
        for mode, pair in get_tower_pairs(name).items():
            if pair not in sets[0]["results"][name]["kept"]:
                continue
            worst_set = min(sets, key=lambda result: result["results"][name]["kept"][pair] or 0)
            metrics, deployed = worst_set["results"][name], get_deployed_modalities(mode)
            latencies = {
                modality: (model if modality in deployed else teacher)[modality]["whole"]["p50_ms"]
                for modality in MODALITIES
            }
            criteria = [] if pair == "teacher" else list(_build_criteria(quality, name, pair, threshold))
            yield {
                "model": name,
                "way": mode,
                "set": worst_set["name"],
                "kept": metrics["kept"][pair],
                "interval": metrics["intervals"][worst_set["measure"]][pair]["kept"],
                "criteria": criteria,
                "outcome": find_worst_criterion(criteria)["outcome"] if criteria else "pass",
                "ms": latencies,
                "faster": {modality: teacher[modality]["whole"]["p50_ms"] / ms for modality, ms in latencies.items()},
                "bytes": sum(model[modality]["bytes"] for modality in deployed),
            }


def _compute_speedup(option: DeploymentOption) -> float:
    """Return the product of the towers' speedups. In a ratio of total times, the slower tower would dominate."""
    return math.prod(option["faster"].values())
