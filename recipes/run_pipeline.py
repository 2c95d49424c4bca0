"""The stages of a distillation run, in order. Each is skipped or resumed as far as the run directory allows."""

import time
import uuid
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from clip_distill.clock import Clock
from clip_distill.device import release_memory
from clip_distill.embeddings.cache import create_dataset_items
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.errors import ClipDistillError
from clip_distill.eval.report.training_summary import TrainingSummary
from clip_distill.eval.suite import PLACEHOLDER_TEXT_COUNT
from clip_distill.exporting.directory import is_export, require_replaceable
from clip_distill.exporting.selection import build_variant_table
from clip_distill.filesystem import require_disk_space, write_atomically
from clip_distill.labels.vocabulary import get_phrases
from clip_distill.logging import logger, show_elapsed_time
from clip_distill.recipes.auto_stage import choose_towers, warn_of_exceeded_limits
from clip_distill.recipes.corpus_stage import run_corpus_stage
from clip_distill.recipes.device_defaults import get_device_defaults, require_supported_augmentation
from clip_distill.recipes.external_embeddings import import_external_embeddings
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.plan_summary import describe_plan
from clip_distill.recipes.process_setup import require_shared_directory
from clip_distill.recipes.report_stage import write_run_report
from clip_distill.recipes.routing_stage import attach_router
from clip_distill.recipes.run_directory import RunDirectory
from clip_distill.recipes.schema import Recipe, build_recipe
from clip_distill.recipes.student_setup import create_student
from clip_distill.recipes.teacher_budget import plan_teacher_budget
from clip_distill.recipes.teacher_setup import create_precomputer
from clip_distill.recipes.time_estimate import measure_towers
from clip_distill.recipes.training_stage import TrainingInputs, run_training_stage, start_run
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.students.model import Student
from clip_distill.students.routed_text import RoutedTextTower
from clip_distill.students.serialization import load_student, save_student
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.checkpoints import Checkpoints
from clip_distill.training.objective import import_custom_loss
from clip_distill.training.plan import Plan

_SELECTION_EMBEDDINGS_NAME = "selection.npy"


class PlannedRun(NamedTuple):
    student: Student
    precomputer: Precomputer[Teacher]
    plan: Plan
    clock: Clock
    description: str


def plan_run(
    inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator, dry_run: bool = False
) -> PlannedRun:
    """Load the models, check the recipe against them, and only then claim the run directory."""
    if run_directory.recipe.loss.custom:
        import_custom_loss(run_directory.recipe.loss.custom)
    precomputer = _open_precomputer(run_directory.recipe, inputs, accelerator)
    teacher = precomputer.teacher
    run_directory.apply_defaults(get_device_defaults(run_directory.recipe, accelerator.device, teacher))
    require_supported_augmentation(run_directory.recipe, teacher)
    search_seconds = 0.0
    if run_directory.recipe.chooses_towers and not run_directory.is_claimed:
        tower_settings, search_seconds = choose_towers(run_directory.recipe, inputs, precomputer, accelerator, dry_run)
        chosen = build_recipe(run_directory.recipe.overrides, tower_settings)
        run_directory.apply_defaults(tower_settings | get_device_defaults(chosen, accelerator.device, teacher))
    recipe, train = run_directory.recipe, inputs.splits.train
    with accelerator.local_main_process_first(), show_elapsed_time("Building the student"):
        student = create_student(recipe, inputs, teacher)
    if recipe.export.extras:
        from clip_distill.exporting.exporter import require_supported_formats

        require_supported_formats(student, recipe.export)
    missing_count = sum(len(precomputer.cache.find_missing(create_dataset_items(train, name))) for name in MODALITIES)
    require_disk_space(recipe.cache, missing_count * precomputer.cache.stores["image"].row_bytes, "--cache")
    plan, clock = start_run(student, inputs, run_directory, teacher.cache_id, accelerator, search_seconds)
    precomputer.clock, search_seconds = clock, run_directory.state.search_seconds
    if plan.seconds:
        precomputer.deadline = search_seconds + recipe.teacher_share * max(plan.seconds - search_seconds, 0)
    item_seconds = measure_towers(teacher, inputs)
    if run_directory.state.teacher_budget is None:
        budget = plan_teacher_budget(recipe, plan, student, inputs, precomputer, accelerator, item_seconds)
        run_directory.update_state(teacher_budget=broadcast_object_list([budget])[0])
    description = describe_plan(run_directory.state, recipe, inputs, precomputer, accelerator, student, item_seconds)
    logger.info(description)
    return PlannedRun(student, precomputer, plan, clock, description)


def train_student(inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator) -> TrainingSummary:
    """Run the stages up to the saved student, or check that a finished run had the same inputs."""
    require_shared_directory(run_directory.path, "--out")
    if (run_directory.path / "student").exists():
        run_directory.claim(inputs, _open_precomputer(run_directory.recipe, inputs, accelerator).teacher.cache_id)
    else:
        training = _prepare_training(inputs, run_directory, accelerator)
        routed_tower = training.student.text if isinstance(training.student.text, RoutedTextTower) else None
        if routed_tower:
            training.student.set_text_tower(routed_tower.small)
        run_training_stage(training, inputs, run_directory, accelerator)
        if accelerator.is_main_process:
            if routed_tower:
                attach_router(routed_tower, training.student, training.corpus, inputs, run_directory)
            if not run_directory.recipe.follows_teacher:  # so that nothing mixes its embeddings with the teacher's
                training.student.space = uuid.uuid4().hex[:16]
            save_student(training.student, run_directory.path / "student")
            Checkpoints(run_directory.path).delete_checkpoints()
        accelerator.wait_for_everyone()
    assert run_directory.state.training
    return run_directory.state.training


def run_all_stages(inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator) -> dict[str, Any]:
    """Train, export and score a student, and return the report."""
    export_directory, was_trained = run_directory.path / "export", (run_directory.path / "student").exists()
    export_config = run_directory.recipe.export
    # Decided before the main process changes the directory, so that all processes agree.
    is_exported = was_trained and export_directory.exists()
    is_exported = is_exported and run_directory.state.export_settings == export_config.model_dump()
    needs_export = export_config.form != "none" and not is_exported
    needs_report = not was_trained or needs_export or not run_directory.is_reported
    train_student(inputs, run_directory, accelerator)
    export_error = None
    if needs_export and accelerator.is_main_process:
        try:
            _export_student(inputs, run_directory)
        except ClipDistillError as error:  # the student still gets its report
            export_error = error
    if needs_report:
        release_memory()
        models = [run_directory.path / "student"]
        if is_export(export_directory) and not export_error:
            models.append(export_directory)
        precomputer = _open_precomputer(run_directory.recipe, inputs, accelerator)
        write_run_report(precomputer, models, inputs, run_directory, accelerator)
        run_directory.mark_reported()
    accelerator.wait_for_everyone()
    if export_error:
        raise export_error
    return run_directory.read_report()


def _open_precomputer(recipe: Recipe, inputs: RunInputs, accelerator: Accelerator) -> Precomputer[Teacher]:
    precomputer = create_precomputer(recipe, accelerator)
    with accelerator.main_process_first():
        import_external_embeddings(recipe, inputs, precomputer)
    return precomputer


def _prepare_training(inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator) -> TrainingInputs:
    """Do all that needs the teacher, which is then freed unless it is online."""
    student, precomputer, plan, clock, _ = plan_run(inputs, run_directory, accelerator)
    recipe = run_directory.recipe
    precomputer.cache.on_save = lambda: run_directory.update_state(teacher_seconds=clock.get_elapsed())
    selection_images = None
    if recipe.text_only:  # the export needs these too, when the teacher is no longer loaded
        selection_images = precomputer.embed_dataset(inputs.splits.selection, "image")[:]
        if accelerator.is_main_process:
            with write_atomically(run_directory.path / _SELECTION_EMBEDDINGS_NAME) as temporary_path:
                np.save(temporary_path, selection_images)
    corpus = run_corpus_stage(inputs, precomputer, run_directory, accelerator)
    online_teacher = precomputer.teacher if recipe.train.online_teacher else None
    return TrainingInputs(student, corpus, plan, clock, online_teacher, selection_images)


def _export_student(inputs: RunInputs, run_directory: RunDirectory) -> None:
    from clip_distill.exporting import exporter

    start_time, recipe, directory = time.monotonic(), run_directory.recipe, run_directory.path / "export"
    require_replaceable(directory)
    release_memory()
    student = load_student(run_directory.path / "student", torch.device("cpu"), "fp32")
    exporter.require_supported_formats(student, recipe.export)
    texts = run_directory.state.held_out_pseudo_labels or inputs.get_fallback_texts() or get_phrases()
    images = np.load(run_directory.path / _SELECTION_EMBEDDINGS_NAME) if recipe.text_only else None
    samples = exporter.collect_validation_samples(
        inputs.splits.selection, texts[:PLACEHOLDER_TEXT_COUNT], student.image.preprocess.size, images
    )
    manifest = exporter.export_model(student, student.sources, samples, recipe.export, directory, recipe.threads)
    logger.info(f"\n{build_variant_table(manifest['trial']).render_text()}\n")
    warn_of_exceeded_limits(manifest["trial"], recipe)
    run_directory.update_state(
        export_settings=recipe.export.model_dump(), export_seconds=time.monotonic() - start_time, report_settings=None
    )
