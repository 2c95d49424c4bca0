"""Train a teacher from scratch: the student's `Trainer` without teacher embeddings, and so with only InfoNCE."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from clip_distill.device import describe_device
from clip_distill.embeddings.store import Embeddings
from clip_distill.errors import ClipDistillError
from clip_distill.exporting.formats.open_clip_directory import write_open_clip
from clip_distill.filesystem import write_atomically
from clip_distill.labels.pseudo import add_class_prompts
from clip_distill.logging import logger
from clip_distill.recipes.device_defaults import get_device_defaults, require_supported_augmentation
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.plan_summary import describe_length
from clip_distill.recipes.process_setup import require_shared_directory
from clip_distill.recipes.report_stage import write_run_report
from clip_distill.recipes.run_directory import RunDirectory
from clip_distill.recipes.schema import Recipe, flatten_settings
from clip_distill.recipes.student_setup import create_clip_student
from clip_distill.recipes.teacher_setup import create_precomputer
from clip_distill.recipes.training_stage import TrainingInputs, run_training_stage, start_run
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.training.balance import BalanceWeights
from clip_distill.training.checkpoints import Checkpoints
from clip_distill.training.corpus import Corpus

_NO_TEACHER_ID = "none"
_INITIAL_TEMPERATURE = 0.07
_DISTILLATION_KEYS = ("teacher", "student", "init", "texts", "image_vectors", "augment.views", "train.online_teacher")
_DISTILLATION_PREFIXES = (
    "augment.mixup",
    "augment.general_texts",
    "clean.",
    "balance.",
    "prune.",
    "export.",
    "min_kept",
)


class PlannedTeacherRun(NamedTuple):
    training: TrainingInputs
    description: str


def plan_teacher_run(inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator) -> PlannedTeacherRun:
    _require_teacher_recipe(run_directory.recipe, inputs)
    run_directory.apply_defaults(get_device_defaults(run_directory.recipe, accelerator.device, None))
    recipe = run_directory.recipe
    require_supported_augmentation(recipe, None)
    torch.manual_seed(recipe.train.seed)
    model = create_clip_student(recipe, None)
    model.log_scale.data.fill_(-math.log(_INITIAL_TEMPERATURE))
    plan, clock = start_run(model, inputs, run_directory, _NO_TEACHER_ID, accelerator)
    dataset = add_class_prompts(inputs.splits.train, [], recipe.label.templates)
    dataset = dataset.select_subset(dataset.get_paired_mask("image", dataset.positive_pairs))
    empty_table = np.zeros((0, model.embedding_dim), np.float16)
    embeddings = {name: Embeddings(empty_table, np.full(dataset.count_items(name), -1)) for name in MODALITIES}
    description = (
        f"Plan: {describe_length(plan)} of {recipe.architecture} on {len(dataset.image_refs):,} images and "
        f"{len(dataset.texts):,} texts, in batches of {plan.batch_size}, on {describe_device(accelerator.device)}."
    )
    logger.info(description)
    corpus = Corpus(dataset, embeddings, [], BalanceWeights(), 1.0)
    return PlannedTeacherRun(TrainingInputs(model, corpus, plan, clock), description)


def run_teacher_stages(inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator) -> dict[str, Any]:
    """Train and score a teacher, and return the report."""
    was_trained = (run_directory.path / "teacher").exists()
    needs_report = not (was_trained and run_directory.is_reported)
    require_shared_directory(run_directory.path, "--out")
    if was_trained:
        run_directory.claim(inputs, _NO_TEACHER_ID)
    else:
        _train_teacher(inputs, run_directory, accelerator)
    if needs_report:
        recipe = run_directory.recipe.model_copy(update={"teacher": str(run_directory.path)})
        write_run_report(create_precomputer(recipe, accelerator), [], inputs, run_directory, accelerator)
        run_directory.mark_reported()
    accelerator.wait_for_everyone()
    return run_directory.read_report()


def _require_teacher_recipe(recipe: Recipe, inputs: RunInputs) -> None:
    defaults = flatten_settings(Recipe().model_dump())
    for key, value in flatten_settings(recipe.model_dump()).items():
        if key.startswith(_DISTILLATION_KEYS + _DISTILLATION_PREFIXES) and value != defaults[key]:
            raise ClipDistillError(f"{key} is for distilling, not for train-teacher. Leave it out.")
    if any(fraction for phase, fraction in recipe.train.phases.items() if phase != "joint"):
        raise ClipDistillError("A teacher's towers can only train together. Leave out train.phases.")
    if not len(inputs.splits.train.positive_pairs):
        raise ClipDistillError("A teacher learns from captions or class directories, and --data has neither.")


def _train_teacher(inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator) -> None:
    training = plan_teacher_run(inputs, run_directory, accelerator).training
    run_training_stage(training, inputs, run_directory, accelerator)
    if accelerator.is_main_process:
        training.student.module.cpu()
        with write_atomically(run_directory.path / "teacher") as temporary_path:
            write_open_clip(training.student, temporary_path)
        Checkpoints(run_directory.path).delete_checkpoints()
    accelerator.wait_for_everyone()
