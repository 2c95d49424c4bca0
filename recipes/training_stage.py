"""Wire a model and its corpus to the `Trainer`. A student and a teacher from scratch both come through here."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from clip_distill.clock import Clock
from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset
from clip_distill.device import resolve_dtype
from clip_distill.embeddings.precompute import sample_dataset
from clip_distill.eval.leakage import TrainingHashes, read_training_hashes
from clip_distill.eval.report.training_summary import TrainingSummary
from clip_distill.eval.retrieval import compute_mean_recall, compute_recalls
from clip_distill.eval.suite import encode_dataset_images
from clip_distill.exporting.model_size import is_large_model
from clip_distill.filesystem import require_disk_space
from clip_distill.models.towers import DualEncoder
from clip_distill.recipes.candidates import find_run_directory
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.process_setup import open_trackers
from clip_distill.recipes.run_directory import RunDirectory
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.time_estimate import measure_towers
from clip_distill.runtime.encoder import MODALITIES, FloatArray
from clip_distill.students.model import Student
from clip_distill.training.batch_source import BatchConfig
from clip_distill.training.calibration_search import calibrate_student, can_calibrate
from clip_distill.training.checkpoints import Checkpoints
from clip_distill.training.corpus import Corpus
from clip_distill.training.cuda_graph import CudaGraphs
from clip_distill.training.device_batch_source import DeviceBatchSource
from clip_distill.training.host_batch_source import HostBatchSource
from clip_distill.training.micro_batching import MicroBatcher
from clip_distill.training.objective import compute_loss_terms
from clip_distill.training.phase_model import create_autocast, enable_gradient_checkpointing
from clip_distill.training.plan import Plan, RunLength, create_plan
from clip_distill.training.staged_pruning import create_pruner
from clip_distill.training.targets import CachedTargets, OnlineTargets
from clip_distill.training.trainer import ExecutionConfig, Trainer

_CPU_CALIBRATION_SECONDS = 12
_GPU_CALIBRATION_SECONDS = 3
_CALIBRATION_SAMPLE_SIZE = 500
_LARGE_MODEL_SELECTION_SIZE = 96


@dataclass(frozen=True)
class TrainingInputs:
    student: Student
    corpus: Corpus
    plan: Plan
    clock: Clock
    online_teacher: DualEncoder | None = None
    selection_image_embeddings: FloatArray | None = None
    """The teacher's, for a student that keeps the teacher's image tower."""


def create_run_plan(recipe: Recipe, inputs: RunInputs, accelerator: Accelerator) -> Plan:
    length, image_count = RunLength(recipe.minutes, recipe.epochs, recipe.steps), len(inputs.splits.train.image_refs)
    return create_plan(length, recipe.train, image_count, accelerator.device.type, accelerator.num_processes)


def start_run(
    student: Student,
    inputs: RunInputs,
    run_directory: RunDirectory,
    teacher_cache_id: str,
    accelerator: Accelerator,
    search_seconds: float = 0.0,
) -> tuple[Plan, Clock]:
    """Claim the run directory. A resume gets the plan that it started with, and the time that it has spent."""
    if run_directory.is_writable:
        # Two checkpoints stay while a third is written, each with the weights and up to two moments of each.
        checkpoint_bytes = 12 * (student.image.count_parameters() + student.text.count_parameters())
        require_disk_space(run_directory.path, (1 if run_directory.is_claimed else 3) * checkpoint_bytes, "--out")
    run_directory.claim(inputs, teacher_cache_id)
    recipe, plan = run_directory.recipe, run_directory.state.plan
    if plan is None:
        plan = create_run_plan(recipe, inputs, accelerator)
        run_directory.update_state(plan=plan, search_seconds=search_seconds, teacher_seconds=search_seconds)
    return plan, Clock(run_directory.state.teacher_seconds)


def run_training_stage(
    training: TrainingInputs, inputs: RunInputs, run_directory: RunDirectory, accelerator: Accelerator
) -> None:
    """Train and calibrate `training.student`, and store the summary in the run's state."""
    recipe, student, corpus = run_directory.recipe, training.student, training.corpus
    if not recipe.from_scratch:  # every layer of a pruned ViT needs repair
        student.freeze_pretrained_layers(0 if any(recipe.prune.image_limits) else training.plan.frozen_stages)
    if recipe.train.gradient_checkpointing:
        enable_gradient_checkpointing(student)
    student.module.to(accelerator.device)
    selection, sample_size = inputs.splits.selection, _CALIBRATION_SAMPLE_SIZE
    calibrates = recipe.train.calibrate and recipe.follows_teacher and can_calibrate(student, corpus, selection)
    reserved_seconds: float = _CPU_CALIBRATION_SECONDS if accelerator.device.type == "cpu" else _GPU_CALIBRATION_SECONDS
    if is_large_model(student):
        selection, sample_size = sample_dataset(selection, _LARGE_MODEL_SELECTION_SIZE), sample_size // 2
    if training.plan.seconds and calibrates:  # the selection split is encoded after the last phase, and again here
        seconds = measure_towers(student, inputs)
        reserved_seconds += sample_size * seconds["image"]
        reserved_seconds += 2 * sum(selection.count_items(name) * seconds[name] for name in MODALITIES)
        (reserved_seconds,) = broadcast_object_list([reserved_seconds])
    trainer = _create_trainer(training, selection, run_directory, accelerator, reserved_seconds if calibrates else 0)
    with open_trackers(accelerator, recipe):
        phases = trainer.train_phases()
    del trainer
    calibration = None
    if accelerator.is_main_process:
        _save_training_hashes(inputs, corpus, run_directory)
        if calibrates:
            autocast = create_autocast(accelerator.device, recipe.train.precision)
            calibration = calibrate_student(student, corpus, selection, autocast, sample_size)
    summary = TrainingSummary(
        images=len(corpus.dataset.image_refs),
        texts=len(corpus.dataset.texts),
        embedded={modality: int(corpus.embeddings[modality].valid_mask.sum()) for modality in MODALITIES},
        processes=accelerator.num_processes,
        phases=phases,
        widening=calibration,
    )
    run_directory.update_state(training=summary, budgeted_seconds=training.clock.get_elapsed())


def _create_trainer(
    training: TrainingInputs,
    selection: PairDataset,
    run_directory: RunDirectory,
    accelerator: Accelerator,
    reserved_seconds: float,
) -> Trainer:
    recipe, corpus, plan, teacher = run_directory.recipe, training.corpus, training.plan, training.online_teacher
    config, is_cpu = recipe.train, accelerator.device.type == "cpu"
    batcher = MicroBatcher(config.micro_batch or (128 if is_cpu else 512))
    cached_targets = CachedTargets(corpus, accelerator.device)
    # A custom loss sees the batch as it is, without padding.
    static_shapes = config.device_batches and not recipe.loss.custom
    bank_size = recipe.loss.bank_size if recipe.loss.bank else 0
    batch_config = BatchConfig(plan.batch_size, bank_size, static_shapes, config, recipe.augment)
    batch_source_type = DeviceBatchSource if config.device_batches else HostBatchSource
    return Trainer(
        accelerator,
        training.student,
        batch_source_type(corpus, training.student, teacher, batch_config),
        OnlineTargets(cached_targets, teacher, batcher, config.compile) if teacher else cached_targets,
        partial(compute_loss_terms, config=recipe.loss, kl_scale=corpus.kl_scale),
        plan.create_schedule(corpus.dataset, reserved_seconds),
        config,
        ExecutionConfig(
            plan.learning_rate_scale,
            recipe.from_scratch,
            initializes_heads=config.ridge and not (recipe.init or recipe.from_scratch),
            batcher=batcher,
            cuda_graphs=CudaGraphs() if static_shapes and _can_use_cuda_graphs(recipe, accelerator) else None,
            pruner=create_pruner(training.student, recipe.prune),
        ),
        Checkpoints(run_directory.path),
        training.clock,
        partial(_score_selection_split, training, selection, create_autocast(accelerator.device, config.precision)),
    )


def _can_use_cuda_graphs(recipe: Recipe, accelerator: Accelerator) -> bool:
    """DDP, fp16's gradient scaler and gradient checkpointing all keep state on the host from step to step."""
    config, device = recipe.train, accelerator.device
    is_eager_only = config.gradient_checkpointing or resolve_dtype(config.precision, device) == torch.float16
    return config.cuda_graphs and device.type == "cuda" and accelerator.num_processes == 1 and not is_eager_only


def _score_selection_split(
    training: TrainingInputs, selection: PairDataset, autocast: torch.autocast
) -> dict[str, float]:
    if not len(selection.positive_pairs):
        return {}
    images = training.selection_image_embeddings
    with autocast:
        images = encode_dataset_images(training.student, selection) if images is None else images
        texts = training.student.encode_texts(selection.texts)
    return {"mean recall": compute_mean_recall(compute_recalls(images, texts, selection.get_pair_weights("image")))}


def _save_training_hashes(inputs: RunInputs, corpus: Corpus, run_directory: RunDirectory) -> None:
    init = run_directory.recipe.init
    earlier = read_training_hashes(find_run_directory(str(init))) if init else TrainingHashes()
    if earlier:  # without the earlier student's hashes, ours alone would pass for a complete list
        splits = inputs.splits.train, inputs.splits.selection
        images = np.concatenate([split.image_hashes for split in splits], dtype=IMAGE_DTYPE)
        (earlier | TrainingHashes(images, corpus.dataset.get_keys("text"))).save(run_directory.path)
