"""Describe a run's plan to the user, with estimates of its time."""

from accelerate import Accelerator

from clip_distill.device import describe_device
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.logging import format_duration
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.run_state import RunState
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.teacher_budget import count_missing_items, include_int8_embeddings
from clip_distill.recipes.teacher_setup import create_labeler
from clip_distill.recipes.time_estimate import (
    INT8_FRACTION,
    ItemSeconds,
    TimeEstimate,
    estimate_export_and_report,
)
from clip_distill.students.model import Student
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.plan import Plan


def describe_length(plan: Plan) -> str:
    if plan.seconds:
        return format_duration(plan.seconds)
    return f"{plan.epochs:g} epochs" if plan.epochs else f"{plan.steps:,} steps"


def describe_plan(
    state: RunState,
    recipe: Recipe,
    inputs: RunInputs,
    precomputer: Precomputer[Teacher],
    accelerator: Accelerator,
    student: Student,
    item_seconds: ItemSeconds,
) -> str:
    """`item_seconds` are the teacher's."""
    plan, budget, splits, process_count = state.plan, state.teacher_budget, inputs.splits, accelerator.num_processes
    assert plan
    assert budget
    train = splits.train
    label_sources, _, sentence_count = create_labeler(recipe, inputs.text_lists, precomputer).estimate_workload(train)
    tiered_precomputer = include_int8_embeddings(precomputer, budget.int8_modalities, recipe, precomputer.teacher)
    missing = count_missing_items(recipe, inputs, tiered_precomputer)
    if budget.image_count and budget.text_count:
        missing["image"] = max(0, missing["image"] - max(0, len(train.image_refs) - budget.image_count))
        missing["text"] = min(missing["text"], budget.text_count * (2 if sentence_count else 1))
    teacher_seconds = sum(
        count * item_seconds[modality] * (INT8_FRACTION if modality in budget.int8_modalities else 1) / process_count
        for modality, count in missing.items()
    )
    teacher_line = f"{missing['image']:,} images and {'up to ' if sentence_count else ''}{missing['text']:,} texts"
    teacher_line += f" to embed, about {format_duration(teacher_seconds)}"

    title = f"Plan: {describe_length(plan)}"
    if plan.seconds and not recipe.minutes:
        title += ", chosen from the data's size (--minutes sets it)"
    if precomputer.deadline and teacher_seconds > precomputer.deadline - state.search_seconds:
        teacher_seconds = precomputer.deadline - state.search_seconds
        teacher_line += f". It gets {format_duration(teacher_seconds)}; the rest train through their positive pairs"
    estimate = estimate_export_and_report(student, precomputer, item_seconds, inputs, recipe)
    lines = {
        "Device": f"{describe_device(accelerator.device)}; {process_count} process{'es' if process_count > 1 else ''}",
        "Data": f"{len(train.image_refs):,} images and {len(train.texts):,} texts to train on, "
        f"{len(splits.selection.image_refs):,} images for selection, {len(splits.val.image_refs):,} for the report",
        "Labels": label_sources,
        "Teacher": teacher_line if any(missing.values()) else "everything is in the cache",
        "Targets": "the teacher embeds every augmented view" if recipe.train.online_teacher else "",
        "Training": _describe_training(plan, state.search_seconds + teacher_seconds),
        "Scoring": _describe_scoring(estimate),
    }
    return "\n".join([title, *(f"  {name:<10}{text}" for name, text in lines.items() if text)])


def _describe_training(plan: Plan, spent_seconds: float) -> str:
    parts = []
    for phase, fraction in plan.phase_fractions.items():
        if plan.seconds:
            parts.append(f"{phase} {format_duration(fraction * max(plan.seconds - spent_seconds, 0))}")
        elif plan.epochs:
            parts.append(f"{phase} {plan.get_phase_epochs(phase):g} epochs")
        else:
            parts.append(f"{phase} {plan.get_phase_steps(phase):,} steps")
    parts.append(f"in batches of {plan.batch_size}")
    if plan.learning_rate_scale != 1:
        parts.append(f"at {plan.learning_rate_scale:.3g} times the learning rates")
    return ", ".join(parts)


def _describe_scoring(estimate: TimeEstimate) -> str:
    total_seconds = estimate.export_seconds + estimate.report_seconds
    text = f"about {format_duration(total_seconds)} more"
    if estimate.export_seconds:
        text += f", of which {format_duration(estimate.export_seconds)} for the export"
    if estimate.query_seconds > 0.1 * total_seconds:
        text += f"; another {format_duration(estimate.query_seconds)} for queries if the text tower can qualify"
    return text
