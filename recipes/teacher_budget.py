"""Decide how much the teacher embeds within `--minutes`, and whether its int8 graph does the work."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accelerate import Accelerator

from clip_distill.data.dataset import Mask, PairDataset
from clip_distill.embeddings.cache import EmbeddingCache, create_dataset_items, create_text_items
from clip_distill.embeddings.precompute import Precomputer, get_embedding_order
from clip_distill.embeddings.tiered_cache import TieredCache
from clip_distill.eval.agreement import compute_mean_cosine
from clip_distill.eval.performance import sample_evenly
from clip_distill.labels.vocabulary import get_phrases
from clip_distill.logging import logger
from clip_distill.recipes.candidates import (
    create_teacher_candidate,
    get_int8_cache_directory,
    load_int8_teacher,
    open_int8_embeddings,
)
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.run_state import TeacherBudget
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.teacher_setup import create_labeler
from clip_distill.recipes.time_estimate import INT8_FRACTION, ItemSeconds, measure_item_seconds
from clip_distill.runtime.encoder import MODALITIES, BatchedEncoder, Modality, encode_items
from clip_distill.students.model import Student
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.augmentation import create_view_items
from clip_distill.training.plan import Plan

FORWARD_PASSES_PER_SAMPLE = 3
"""The cost of training on one item, with its backward pass."""
_TARGET_EPOCHS = 2.5
_MIN_IMAGE_COUNT = 256
_MIN_TEXT_COUNT = 1024
"""Enough for the memory bank and the hubness correction."""
_MIN_INT8_SECONDS = 90
"""A shorter pass would not repay the export."""
_MIN_INT8_COSINE = 0.98


def count_missing_items(recipe: Recipe, inputs: RunInputs, precomputer: Precomputer[Teacher]) -> dict[Modality, int]:
    """Return how many training items, pseudo-label candidates and fixed views the cache lacks, at most."""
    train, cache = inputs.splits.train, precomputer.cache
    _, label_texts, sentence_count = create_labeler(recipe, inputs.text_lists, precomputer).estimate_workload(train)
    counts = {modality: len(cache.find_missing(create_dataset_items(train, modality))) for modality in MODALITIES}
    counts["text"] += len(cache.find_missing(create_text_items(label_texts))) + sentence_count
    for index in range(recipe.augment.views):
        views = create_view_items(train, index, precomputer.teacher.image.preprocess, recipe.augment)
        counts["image"] += len(cache.find_missing(views))
    return counts


def plan_teacher_budget(
    recipe: Recipe,
    plan: Plan,
    student: Student,
    inputs: RunInputs,
    precomputer: Precomputer[Teacher],
    accelerator: Accelerator,
    teacher_item_seconds: ItemSeconds,
) -> TeacherBudget:
    """Only a time budget on a CPU limits the items. `precomputer` has the run's clock and the teacher's deadline."""
    budget = TeacherBudget(int8_modalities=list(MODALITIES) if recipe.teacher_pass == "int8" else [])
    if not (plan.seconds and precomputer.deadline) or accelerator.device.type != "cpu" or recipe.train.online_teacher:
        return budget
    train, elapsed = inputs.splits.train, precomputer.clock.get_elapsed()
    missing = count_missing_items(recipe, inputs, precomputer)
    if not any(missing.values()):
        return budget
    item_seconds = {modality: seconds / accelerator.num_processes for modality, seconds in teacher_item_seconds.items()}
    pass_seconds, image_count = precomputer.deadline - elapsed, len(train.image_refs)
    cached_count = image_count - len(precomputer.cache.find_missing(create_dataset_items(train, "image")))
    is_short_of_time = sum(missing[modality] * item_seconds[modality] for modality in MODALITIES) > pass_seconds
    if recipe.teacher_pass == "auto" and is_short_of_time and pass_seconds >= _MIN_INT8_SECONDS:
        # `index` reuses exact image embeddings if they cover most of the images, and never reuses int8 ones.
        exact_count = cached_count + pass_seconds / 2 / item_seconds["image"]
        budget.int8_modalities = ["text"] if exact_count >= image_count / 2 else list(MODALITIES)

    if "text" not in plan.phase_fractions or isinstance(student.text, TeacherTextTower):
        # A small text tower learns from every caption. Otherwise, texts only serve the image tower's loss.
        teacher_seconds = item_seconds["image"] * (INT8_FRACTION if "image" in budget.int8_modalities else 1)
        forward_seconds = measure_item_seconds(student, inputs, "image") / accelerator.num_processes
        training_seconds = _TARGET_EPOCHS * FORWARD_PASSES_PER_SAMPLE * forward_seconds
        count = (plan.seconds - elapsed + cached_count * teacher_seconds) / (teacher_seconds + training_seconds)
        budget.image_count = max(math.ceil(count), cached_count, _MIN_IMAGE_COUNT)
        budget.text_count = max(min(budget.image_count, image_count), _MIN_TEXT_COUNT)
    return budget


def select_budgeted_items(dataset: PairDataset, modality: Modality, count: int | None, cache: EmbeddingCache) -> Mask:
    """Return a mask of the cached items, and of the next ones to embed until there are `count`. None selects all."""
    is_selected = cache.find_embeddings(create_dataset_items(dataset, modality)).valid_mask
    order = get_embedding_order(dataset, modality)
    is_selected[order[~is_selected[order]][: count and max(0, count - is_selected.sum())]] = True
    return is_selected


def include_int8_embeddings(
    precomputer: Precomputer[Teacher], modalities: Sequence[Modality], recipe: Recipe, encoder: BatchedEncoder
) -> Precomputer[Teacher]:
    """Return a precomputer with the int8 embeddings of `modalities`. For lookups, `encoder` may be the teacher."""
    if not modalities:
        return precomputer
    int8_cache = open_int8_embeddings(encoder, get_int8_cache_directory(precomputer.teacher, recipe))
    return replace(precomputer, cache=TieredCache(precomputer.cache, int8_cache, modalities))


def use_int8_teacher(
    precomputer: Precomputer[Teacher], modalities: Sequence[Modality], recipe: Recipe, inputs: RunInputs
) -> Precomputer[Teacher]:
    """Return a precomputer that embeds `modalities` with the teacher's int8 export, as far as that is accurate."""
    if not modalities:
        return precomputer
    teacher, directory = precomputer.teacher, get_int8_cache_directory(precomputer.teacher, recipe)
    candidate = load_int8_teacher(create_teacher_candidate(recipe.teacher, precomputer.cache), directory)
    if candidate is None:
        return precomputer
    encoder: BatchedEncoder = candidate.encoder

    samples: dict[Modality, Sequence[Any]] = {
        "image": [ref.read_bytes() for ref in sample_evenly(inputs.available_images, 4)],
        "text": sample_evenly(inputs.splits.train.texts or get_phrases(), 16),
    }

    def is_accurate(modality: Modality) -> bool:
        actual, expected = (encode_items(model, modality, samples[modality]) for model in (encoder, teacher))
        return compute_mean_cosine(actual, expected) >= _MIN_INT8_COSINE

    if not (accurate := list(filter(is_accurate, modalities))):
        return precomputer
    logger.info(f"The teacher's int8 graph embeds the training {' and '.join(f'{name}s' for name in accurate)}.")
    return include_int8_embeddings(precomputer, accurate, recipe, encoder)
