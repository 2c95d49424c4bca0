"""Format a report's metrics as tables and sentences."""

import math
from collections.abc import Iterable, Iterator, Mapping

from clip_distill.eval.recommendation import TEACHER_NAME, get_tower_pairs
from clip_distill.eval.report.schema import (
    ConfidenceIntervals,
    DeploymentMode,
    Interval,
    ModelMetrics,
    Report,
    SetResult,
    TextGroupMetrics,
    Timing,
    TowerPair,
)
from clip_distill.eval.report.table import Table
from clip_distill.eval.retrieval import RECALL_KS
from clip_distill.runtime.encoder import MODALITIES, Modality


def format_percent(fraction: float | None) -> str:
    """Round down, so that a value just below a threshold is never displayed as equal to it."""
    return "n/a" if fraction is None else f"{math.floor(1000 * fraction + 1e-6) / 10:.1f}%"


def _format_metric(value: float, interval: Interval) -> str:
    return f"{value:.1f}\n{interval[0]:.1f}-{interval[1]:.1f}"


def _format_metrics(values: Iterable[float], intervals: ConfidenceIntervals) -> list[str]:
    return list(map(_format_metric, values, intervals["figures"], strict=True))


def _format_cosine(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def format_megabytes(byte_count: float | None) -> str:
    return f"{byte_count / 1e6:,.{0 if byte_count >= 1e7 else 1}f} MB" if byte_count else "n/a"


def _format_timing(timing: Timing) -> list[str]:
    return [f"{timing['p50_ms']:.1f} ms", f"{timing['p95_ms']:.1f} ms", f"{timing['per_second']:,.1f}"]


def _format_gallery(result: SetResult) -> str:
    return f"{result['gallery']['images']:,} images and {result['gallery']['texts']:,} texts"


def format_option(model_name: str, mode: DeploymentMode) -> str:
    if model_name == TEACHER_NAME:
        return model_name
    return f"{model_name}, both towers" if mode == "both" else f"{model_name}, {mode} only"


def _iterate_rows(result: SetResult) -> Iterator[tuple[str, ModelMetrics, TowerPair]]:
    """Yield each deployment option's label, its model's metrics, and its tower pair."""
    for name, metrics in result["results"].items():
        for mode, pair in get_tower_pairs(name).items():
            if pair in metrics["score"]:
                yield format_option(name, mode), metrics, pair


def _get_compared_models(report: Report) -> list[str]:
    return [name for name in report["speed"] if name != TEACHER_NAME]


def format_overlap(report: Report) -> str:
    """Describe the overlap with the training data. The result is empty if no model was trained locally."""
    overlap, sentences = report["overlap"], []
    if overlap["unchecked"]:
        sentences.append(f"Overlap with the training data is unchecked for {', '.join(overlap['unchecked'])}.")
    if overlap["checked"]:
        image_count = sum(result["leaked_images"] for result in report["sets"])
        sentences.append(
            f"Excluded for overlap with the training data, near duplicates included: {image_count:,} images and "
            f"{overlap['leaked_queries']:,} queries."
        )
        if caption_count := sum(result["seen_captions"] for result in report["sets"]):
            sentences.append(f"{caption_count:,} captions also occur there with other images, and are not excluded.")
    return " ".join(sentences)


def format_reuse(report: Report) -> str:
    """Name the measurements that come from an earlier report. The result is empty if none does."""
    models, parts = report["speed"], []
    if any("timings" in model["reused"] for model in models.values()):
        parts.append("the timings, taken together for these models")
    if names := [name for name, model in models.items() if "memory" in model["reused"]]:
        parts.append(f"the memory of {', '.join(names)}")
    if not parts:
        return ""
    return f"Reused from an earlier report: {'; '.join(parts)}. --report.reuse false measures them again."


def _build_retrieval_table(result: SetResult) -> Table:
    rows = {}
    for label, metrics, pair in _iterate_rows(result):
        intervals = metrics["intervals"]["retrieval"][pair]
        recalls = [value for direction in metrics["retrieval"][pair].values() for value in direction.values()]
        mean_recall = _format_metric(metrics["mean_recall"][pair], intervals["score"])
        rows[label] = [*_format_metrics(recalls, intervals), mean_recall]
    note = f"Recall in percent among {_format_gallery(result)}. T>I is text to image."
    columns = [f"{direction} R@{k}" if k == 1 else f"R@{k}" for direction in ("T>I", "I>T") for k in RECALL_KS]
    return Table("Retrieval", note, [*columns, "Mean"], rows)


def _build_zero_shot_table(result: SetResult) -> Table:
    rows = {}
    for label, metrics, pair in _iterate_rows(result):
        accuracy = metrics["zero_shot"][pair]
        rows[label] = _format_metrics((accuracy["top1"], accuracy["top5"]), metrics["intervals"]["zero_shot"][pair])
    zero_shot = result["results"][TEACHER_NAME]["zero_shot"]
    note = f"Accuracy in percent, on {zero_shot['images']:,} images of {zero_shot['classes']:,} classes."
    return Table("Zero-shot classification", note, ["Top-1", "Top-5"], rows)


def _build_worst_classes_table(result: SetResult, model_name: str) -> Table:
    pairs = {name: get_tower_pairs(name)["both"] for name in (TEACHER_NAME, model_name)}
    rows = {
        row["class"]: [f"{row['images']:,}", *(f"{row[pair]:.0f}" for pair in pairs.values())]
        for row in result["results"][model_name]["zero_shot"]["worst"]
    }
    return Table(f"Worst classes: {model_name}", "Top-1 in percent, with both towers.", ["Images", *pairs], rows)


def _build_agreement_table(result: SetResult) -> Table:
    rows = {}
    for label, metrics, pair in _iterate_rows(result):
        if pair != "teacher":
            agreement, intervals = metrics["agreement"][pair], metrics["intervals"]["agreement"][pair]
            rows[label] = [
                *_format_metrics((agreement["best_image"], agreement["top_images"]), intervals),
                f"{agreement['best_text']:.1f}",
                *(
                    _format_cosine(_get_cosine(metrics, modality)) if pair in ("student", f"student_{modality}") else ""
                    for modality in MODALITIES
                ),
            ]
    note = "How often a model gives the teacher's answer, not how often it is right. "
    note += f"In percent, among {_format_gallery(result)}"
    note += "." if result["measure"] != "agreement" or result["texts_held_out"] else " that it may have trained on."
    k = result["results"][TEACHER_NAME]["agreement"]["k"]
    columns = [f"Best image in top {k}", f"Top {k} shared", "Same best text", "Image cosine", "Text cosine"]
    return Table("Agreement with the teacher", note, columns, rows)


def _get_cosine(metrics: ModelMetrics, modality: Modality) -> float | None:
    return metrics["cosine"][modality] if "cosine" in metrics else None


def build_main_table(result: SetResult) -> Table:
    """Tabulate the measure that the set's retention is computed from."""
    builders = {
        "retrieval": _build_retrieval_table,
        "zero_shot": _build_zero_shot_table,
        "agreement": _build_agreement_table,
    }
    return builders[result["measure"]](result)


def build_set_tables(report: Report, result: SetResult) -> list[Table]:
    """Tabulate every measure that applies to one evaluation set."""
    tables = [_build_retrieval_table(result)] if result["measure"] == "retrieval" else []
    if "zero_shot" in result["results"][TEACHER_NAME]:
        tables.append(_build_zero_shot_table(result))
        tables += [_build_worst_classes_table(result, name) for name in report["subjects"] or [TEACHER_NAME]]
    if _get_compared_models(report):
        tables.append(_build_agreement_table(result))
    return tables


def _build_text_group_rows(
    groups_by_model: Mapping[str, Mapping[str, TextGroupMetrics]], labels: Mapping[str, str]
) -> dict[str, list[str]]:
    return {
        f"{labels.get(name, name)} ({group['texts']:,})": [
            f"{_format_cosine(groups[name]['cosine'])}\n{groups[name]['top_images']:.0f}%"
            for groups in groups_by_model.values()
        ]
        for name, group in next(iter(groups_by_model.values())).items()
    }


def build_drift_tables(report: Report) -> list[Table]:
    """Tabulate the agreement by query length, subject and set. `report` must compare at least one model."""
    names, first_set, tables = _get_compared_models(report), report["sets"][0], []
    k = first_set["results"][TEACHER_NAME]["agreement"]["k"]
    legend = f"The cosine similarity to the teacher's embedding, and below it the overlap with the teacher's top {k} "
    legend += f"images in {first_set['name']}. In parentheses, the number of texts."
    if rows := _build_text_group_rows(report["queries"], {"short": "Up to about four words", "long": "Longer"}):
        tables.append(Table("Your held-out queries", legend, names, rows))
    note = f"The first row is in-domain. The further the others fall below it, the less the model generalizes. {legend}"
    rows = _build_text_group_rows(report["drift"], {"own": first_set["name"]})
    tables.append(Table("Texts on other subjects", note, names, rows))
    if len(report["sets"]) > 1:
        rows = {
            f"{result['name']} ({result['gallery']['images']:,})": [
                _format_cosine(_get_cosine(result["results"][name], "image")) for name in names
            ]
            for result in report["sets"]
        }
        tables.append(Table("Images of each set", "The cosine similarity to the teacher's embedding.", names, rows))
    return tables


def build_performance_tables(report: Report) -> list[Table]:
    """Tabulate each tower's speed and size, then each model's memory."""
    tables = []
    for modality in MODALITIES:
        rows = {}
        for name, model in report["speed"].items():
            tower = model[modality]
            timings = map("\n".join, zip(_format_timing(tower["whole"]), _format_timing(tower["model"]), strict=True))
            rows[name] = [*timings, str(tower["batch"]), format_megabytes(tower["bytes"])]
        preprocessing = "decoding and resizing" if modality == "image" else "tokenization"
        sample_counts = [model[modality]["samples"] for model in report["speed"].values()]
        count_range = " to ".join(map(str, sorted({min(sample_counts), max(sample_counts)})))
        note = f"With {preprocessing}, and below without. p50 and p95 are of {count_range} single items."
        columns = ["p50", "p95", "Items/s", "Batch", "Size"]
        tables.append(Table(f"{modality.capitalize()} tower", note, columns, rows))
    rows = {
        name: [format_megabytes(model["memory_bytes"]), model["runtime"]] for name, model in report["speed"].items()
    }
    note = "The resident memory of a process that has loaded the model and encoded one image and one text."
    return [*tables, Table("Memory", note, ["Memory", "Runtime"], rows)]
