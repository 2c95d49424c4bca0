"""Estimate how long a run's export and report take, from short measurements of its models on this machine."""

import functools
import time
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from clip_distill.data.classes import build_prompts
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.cache import EmbeddingCache, KeyedItems, create_dataset_items, create_text_items
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.eval.drift import build_subject_groups
from clip_distill.eval.leakage import TrainingHashes
from clip_distill.eval.performance import estimate_timing_seconds, sample_evenly
from clip_distill.eval.queries import DERIVED_QUERY_COUNT, SHORT_DERIVED_QUERY_COUNT, build_query_groups
from clip_distill.eval.suite import PLACEHOLDER_TEXT_COUNT
from clip_distill.exporting.directory import is_export
from clip_distill.exporting.model_size import get_quantizable_towers, is_large_model
from clip_distill.exporting.selection import LARGE_MODEL_SAMPLE_COUNTS
from clip_distill.labels.vocabulary import get_phrases
from clip_distill.models.towers import DualEncoder
from clip_distill.recipes.candidates import (
    get_int8_cache_directory,
    has_int8_baseline,
    open_int8_embeddings,
    open_result_cache,
)
from clip_distill.recipes.inputs import RunInputs, select_ground_truth
from clip_distill.recipes.schema import Recipe
from clip_distill.runtime.encoder import MODALITIES, BatchedEncoder, Modality, encode_items
from clip_distill.students.model import Student
from clip_distill.teachers.loading import load_teacher
from clip_distill.teachers.teacher import Teacher

ItemSeconds = Mapping[Modality, float]

_MIN_MEASURED_SECONDS = 0.15
# ONNX Runtime's time, as a fraction of PyTorch's.
_ONNX_FRACTION, INT8_FRACTION = 0.85, 0.5
# Single-threaded work, in seconds on a CPU that runs `_measure_interpreter_slowdown`'s loop in _REFERENCE_LOOP_SECONDS.
_REFERENCE_LOOP_SECONDS = 0.0032
_TRACE_SECONDS, _TRACE_SECONDS_PER_MODULE = 3.5, 0.018
_GRAPH_SECONDS_PER_PARAMETER = 1.1e-7
"""Saving, verifying, quantizing and loading a graph."""
_TORCH_PROCESS_SECONDS = 8.0
_REPORT_SECONDS = 5.0
"""Loading the models, the metrics, the plots, and the memory of the exports."""


@dataclass(frozen=True)
class TimeEstimate:
    export_seconds: float
    report_seconds: float
    query_seconds: float
    """More for the report if the student's text tower can qualify, since it then gets all the derived queries."""


def measure_item_seconds(encoder: BatchedEncoder, inputs: RunInputs, modality: Modality) -> float:
    """Return the seconds for one item of a batch. The batch doubles until it is full, or slow enough to be typical."""
    batch_size = encoder.get_batch_size(modality)
    for item_count in (2**exponent for exponent in range(batch_size.bit_length())):
        items: Sequence[bytes | str]
        if modality == "image":
            items = [ref.read_bytes() for ref in sample_evenly(inputs.available_images, item_count)]
        else:
            items = sample_evenly(inputs.splits.train.texts or get_phrases(), item_count)
        start = time.monotonic()
        encode_items(encoder, modality, items)
        seconds = time.monotonic() - start
        if item_count > 1 and seconds > _MIN_MEASURED_SECONDS:  # the first call initializes kernels
            break
    return seconds / item_count


def estimate_export_and_report(
    student: Student,
    precomputer: Precomputer[Teacher],
    teacher_seconds: ItemSeconds,
    inputs: RunInputs,
    recipe: Recipe,
) -> TimeEstimate:
    """`student` is on the CPU. `teacher_seconds` are on the teacher's own device."""
    teacher, slowdown = precomputer.teacher, _measure_interpreter_slowdown()
    cpu_teacher_seconds = teacher_seconds
    if teacher.text.device.type != "cpu":  # exports run, and by default all models are timed, on the CPU
        cpu_teacher_seconds = measure_towers(
            load_teacher(recipe.teacher, torch.device("cpu"), "auto", recipe.cache), inputs
        )
    items, derived_texts = _list_report_items(inputs, recipe)
    short_queries = create_text_items(derived_texts[SHORT_DERIVED_QUERY_COUNT])
    teacher_query_seconds = {
        count: _estimate_missing(precomputer.cache, [create_text_items(texts)], teacher_seconds)
        for count, texts in derived_texts.items()
    }
    query_seconds = teacher_query_seconds[DERIVED_QUERY_COUNT] - teacher_query_seconds[SHORT_DERIVED_QUERY_COUNT]
    report_seconds = slowdown * _REPORT_SECONDS + _estimate_timing(cpu_teacher_seconds, recipe)
    report_seconds += _estimate_missing(precomputer.cache, [*items, short_queries], teacher_seconds)

    int8_directory = get_int8_cache_directory(teacher, recipe)
    if has_int8_baseline(recipe):
        int8_seconds = _scale_seconds(cpu_teacher_seconds, INT8_FRACTION)
        report_seconds += _estimate_timing(int8_seconds, recipe)
        report_seconds += _estimate_missing(open_int8_embeddings(teacher, int8_directory), items, int8_seconds)
        if not is_export(int8_directory / "export"):
            report_seconds += _estimate_conversion(teacher, cpu_teacher_seconds, slowdown)
    if recipe.report.memory:
        # The teacher is measured once, and a student once for its architecture, which may be new.
        is_first_report = not open_result_cache(recipe.cache, torch.device("cpu"), reuse=True).directory.exists()
        expected_fraction = 1 if is_first_report or not recipe.report.reuse else 0.5
        report_seconds += slowdown * _TORCH_PROCESS_SECONDS * expected_fraction

    student_seconds, export_seconds = measure_towers(student, inputs), 0.0
    scored_fractions, has_export = [], recipe.export.form != "none"
    if has_export:
        export_seconds = _estimate_conversion(student, student_seconds, slowdown)
        export_seconds += _estimate_selection(student, student_seconds, inputs)
        scored_fractions.append(INT8_FRACTION)
    if not (has_export and is_large_model(student)):
        scored_fractions.append(1)
    for fraction in scored_fractions:
        seconds = _scale_seconds(student_seconds, fraction)
        report_seconds += _estimate_timing(seconds, recipe)
        if fraction == 1:  # PyTorch scores on the teacher's device
            seconds = {key: seconds[key] * teacher_seconds[key] / cpu_teacher_seconds[key] for key in MODALITIES}
        scored_items = [part for part in [*items, short_queries] if part.modality in student.trainable_towers]
        report_seconds += sum(len(part.keys) * seconds[part.modality] for part in scored_items)
        query_seconds += (len(derived_texts[DERIVED_QUERY_COUNT]) - len(short_queries.keys)) * seconds["text"]
    return TimeEstimate(export_seconds, report_seconds, query_seconds)


def _list_report_items(inputs: RunInputs, recipe: Recipe) -> tuple[list[KeyedItems], dict[int, list[str]]]:
    """Return what every model embeds for the report, and the derived queries for each size of their groups.

    Held-out pseudo-labels and queries are chosen later, so as many other texts take their place.
    """
    datasets = [select_ground_truth(dataset) for dataset in (inputs.splits.val, inputs.drift) if dataset]
    set_texts = [
        dataset.texts or (inputs.get_fallback_texts() or get_phrases())[:PLACEHOLDER_TEXT_COUNT] for dataset in datasets
    ]
    queries = inputs.text_lists.pool[: min(PLACEHOLDER_TEXT_COUNT, len(inputs.text_lists.pool) // 10)]
    groups = [*set_texts, queries, *build_subject_groups(set_texts[0], TrainingHashes()).values()]
    for dataset in datasets:
        if class_names := dataset.select_pairs(dataset.filter_pairs(PairOrigin.CLASS)).texts:
            groups.append(build_prompts([*class_names, *inputs.text_lists.classes], recipe.label.templates))
    items = [create_dataset_items(dataset, "image") for dataset in datasets]
    items.append(create_text_items(list({text for group in groups for text in group})))
    derived_texts = {}
    for count in (SHORT_DERIVED_QUERY_COUNT, DERIVED_QUERY_COUNT):
        query_groups = build_query_groups(queries, set_texts[0], count).values()
        derived_texts[count] = list({text for group in query_groups for text in group.texts} - set(queries))
    return items, derived_texts


@functools.cache
def _measure_interpreter_slowdown() -> float:
    """Return this CPU's time for Python code, relative to the CPU that the constants were measured on."""
    # CPU time, since one preemption would outweigh so short a loop.
    timer = timeit.Timer(lambda: {str(number): [number] for number in range(20_000)}, timer=time.thread_time)
    return min(timer.repeat(repeat=15, number=1)) / _REFERENCE_LOOP_SECONDS


def measure_towers(encoder: BatchedEncoder, inputs: RunInputs) -> ItemSeconds:
    return {modality: measure_item_seconds(encoder, inputs, modality) for modality in MODALITIES}


def _scale_seconds(item_seconds: ItemSeconds, fraction: float) -> ItemSeconds:
    return {modality: fraction * seconds for modality, seconds in item_seconds.items()}


def _estimate_missing(cache: EmbeddingCache, items: list[KeyedItems], item_seconds: ItemSeconds) -> float:
    return sum(len(cache.find_missing(part)) * item_seconds[part.modality] for part in items)


def _estimate_timing(item_seconds: ItemSeconds, recipe: Recipe) -> float:
    return sum(estimate_timing_seconds(seconds, recipe.report.samples) for seconds in item_seconds.values())


def _estimate_conversion(model: DualEncoder, item_seconds: ItemSeconds, slowdown: float) -> float:
    """Besides the single-threaded work, each tower encodes about 20 items to verify and to time its variants."""
    towers = [model.get_tower(modality) for modality in MODALITIES]
    seconds = sum(_TRACE_SECONDS + _TRACE_SECONDS_PER_MODULE * len(list(tower.modules())) for tower in towers)
    seconds += _GRAPH_SECONDS_PER_PARAMETER * sum(tower.count_parameters() for tower in towers)
    return slowdown * seconds + 20 * sum(item_seconds.values())


def _estimate_selection(student: Student, item_seconds: ItemSeconds, inputs: RunInputs) -> float:
    """Assume that each tower is scored in fp32 and in its first variant, which is then selected."""
    selection = inputs.splits.selection
    counts = {"image": len(selection.image_refs), "text": len(selection.texts) or PLACEHOLDER_TEXT_COUNT}
    if is_large_model(student):
        counts = {modality: min(counts[modality], limit) for modality, limit in LARGE_MODEL_SAMPLE_COUNTS.items()}
    seconds = sum(counts[modality] * item_seconds[modality] for modality in get_quantizable_towers(student))
    return (_ONNX_FRACTION + INT8_FRACTION) * seconds
