"""The one training loop, for a CPU or many GPUs, and for a student or a teacher from scratch."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from clip_distill.clock import Clock
from clip_distill.config.training import Phase, TrainingConfig
from clip_distill.device import release_memory, resolve_dtype
from clip_distill.eval.report.training_summary import PhaseSummary
from clip_distill.logging import create_progress_bar, logger
from clip_distill.students.model import Student
from clip_distill.students.weight_names import use_stored_weight_names
from clip_distill.training.batch import Batch
from clip_distill.training.batch_source import BatchSource
from clip_distill.training.checkpoints import Checkpoint, Checkpoints, TrainerState
from clip_distill.training.cuda_graph import CudaGraphs
from clip_distill.training.fusion import use_fast_forwards
from clip_distill.training.grad_cache import GradCacheStep, Objective
from clip_distill.training.head_init import initialize_head, refit_image_head
from clip_distill.training.imputation import impute_text_targets
from clip_distill.training.micro_batching import MicroBatcher
from clip_distill.training.monitor import StepMonitor
from clip_distill.training.optimizer import create_optimizer, load_moments, set_learning_rates
from clip_distill.training.phase_model import PhaseModel, create_autocast
from clip_distill.training.sampler import get_anchor_modality
from clip_distill.training.schedule import Schedule, compute_learning_rate_factor
from clip_distill.training.signals import defer_signals
from clip_distill.training.staged_pruning import StagedPruner
from clip_distill.training.targets import TargetProvider

_HEAD_INIT_BUDGET_FRACTION = 0.04
_IMPUTATION_BUDGET_FRACTION = 0.15
_HEAD_REFIT_BUDGET_FRACTION = 0.35
_BAR_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"


@dataclass(frozen=True)
class ExecutionConfig:
    """What follows from the student, the batch size and the machine."""

    learning_rate_scale: float
    from_scratch: bool
    initializes_heads: bool
    batcher: MicroBatcher
    cuda_graphs: CudaGraphs | None
    pruner: StagedPruner | None = None


@dataclass
class Trainer:
    accelerator: Accelerator
    student: Student
    batch_source: BatchSource
    target_provider: TargetProvider
    objective: Objective
    schedule: Schedule
    config: TrainingConfig
    execution: ExecutionConfig
    checkpoints: Checkpoints
    clock: Clock
    score_student: Callable[[], dict[str, float]]
    """Called after each phase, on the main process."""

    def __post_init__(self) -> None:
        device = self.accelerator.device
        self.state = TrainerState()
        self._autocast = create_autocast(device, self.config.precision)
        is_fp16 = resolve_dtype(self.config.precision, device) == torch.float16
        self._scaler = torch.amp.GradScaler(device.type, enabled=is_fp16)

    def train_phases(self) -> list[PhaseSummary]:
        """Train every phase, from the last checkpoint if there is one."""
        with use_fast_forwards(self.student.image, has_frozen_norms=not self.execution.from_scratch):
            moments = self._restore_state()
            with defer_signals() as is_interrupted:
                for phase in list(self.schedule.phase_fractions)[self.state.phase_index :]:
                    if phase == "image" and any(done["phase"] == "text" for done in self.state.finished_phases):
                        self._impute_targets()
                    self._train_phase(phase, moments, is_interrupted)
                    self._finish_phase(phase)
                    moments = None
                    if self.accelerator.reduce(self.student.log_scale.new_tensor(is_interrupted())):
                        self._save_and_stop(None)
        return self.state.finished_phases

    def _restore_state(self) -> dict[int, Any] | None:
        """Return the optimizer's moments, if a checkpoint has them."""
        checkpoint = self.checkpoints.load_newest()
        if self.accelerator.is_main_process:
            self.checkpoints.truncate_metrics(checkpoint)
        if checkpoint is None:
            if self.execution.initializes_heads and self.accelerator.is_main_process:  # DDP broadcasts them
                self._initialize_heads()
            self.state.phase_start_seconds = self.clock.broadcast_elapsed()
            return None
        with use_stored_weight_names(self.student.module):
            self.student.module.load_state_dict(checkpoint.weights)
        self.clock.set_elapsed(checkpoint.elapsed_seconds)
        if checkpoint.scaler_state:
            self._scaler.load_state_dict(checkpoint.scaler_state)
        self.state = checkpoint.state
        logger.info(f"Resuming at step {self.state.step:,} of phase {self.state.phase_index + 1}.")
        return checkpoint.moments

    def _initialize_heads(self) -> None:
        for modality in filter(self.student.get_head, self.student.trainable_towers):
            deadline = self.schedule.compute_deadline(_HEAD_INIT_BUDGET_FRACTION, self.clock.get_elapsed())
            should_continue = self.clock.create_deadline_check(deadline)
            initialize_head(self.student, modality, self.batch_source, self._autocast, should_continue)

    def _impute_targets(self) -> None:
        corpus, clock = self.batch_source.corpus, self.clock
        if corpus.embeddings["text"].valid_mask.all():
            return
        deadline = self.schedule.compute_deadline(_IMPUTATION_BUDGET_FRACTION, clock.broadcast_elapsed())
        with self._autocast:
            corpus = impute_text_targets(corpus, self.student, lambda: clock.broadcast_elapsed() < deadline)
        self.batch_source.set_corpus(corpus)
        self.target_provider.set_corpus(corpus)
        if not self.state.step:
            if self.execution.initializes_heads and self.accelerator.is_main_process:  # DDP broadcasts it
                deadline = self.schedule.compute_deadline(_HEAD_REFIT_BUDGET_FRACTION, clock.get_elapsed())
                refit_image_head(self.student, self.batch_source, self._autocast, clock.create_deadline_check(deadline))
            self.state.phase_start_seconds = clock.broadcast_elapsed()

    def _create_step(self, phase: Phase, moments: dict[int, Any] | None) -> GradCacheStep:
        model = PhaseModel(self.student, phase, self.config)
        model.set_training_mode(self.config.dropout, self.execution.from_scratch)
        optimizer = create_optimizer(model, phase, self.config, self.execution.learning_rate_scale)
        if moments:
            load_moments(optimizer, moments)
            moments.clear()
        distributed_model = self.accelerator.prepare(model)
        # DDP has now copied the buffers. Copying them at each step would modify what a pending backward pass reads.
        distributed_model.broadcast_buffers = False
        return GradCacheStep(model, distributed_model, optimizer, self._scaler, self.objective, self.execution.batcher)

    def _train_phase(self, phase: Phase, moments: dict[int, Any] | None, is_interrupted: Callable[[], bool]) -> None:
        release_memory()
        state, step = self.state, self._create_step(phase, moments)
        monitor = StepMonitor(self.accelerator, phase, self.clock, is_interrupted, partial(self._log_step, phase))
        saved_seconds = monitor.elapsed_seconds

        def compute_progress() -> float:
            return self.schedule.compute_progress(phase, state.step, state.phase_start_seconds, monitor.elapsed_seconds)

        bar_options = {"initial": min(compute_progress(), 1), "bar_format": _BAR_FORMAT}
        with (
            create_progress_bar(f"Training, {phase}", 1.0, **bar_options) as bar,
            closing(self.batch_source.iterate_batches(phase, state.step)) as batches,
        ):
            while (progress := compute_progress()) < 1:
                if self._prune_if_due(phase, progress):
                    self._release_step()
                    step = self._create_step(phase, None)
                factor = compute_learning_rate_factor(progress, self.config.warmup)
                learning_rate = set_learning_rates(step.optimizer, factor)
                terms = self.train_step(phase, next(batches), step)
                monitor.record_step(state.step - 1, learning_rate, self.student.log_scale, terms)
                bar.set_postfix_str(f"loss {monitor.loss:.2f}, step {state.step:,}", refresh=False)
                bar.update(progress - bar.n)
                if monitor.should_stop or monitor.elapsed_seconds - saved_seconds >= self.config.checkpoint_seconds:
                    monitor.read_pending(flush=True)
                    if monitor.should_stop:
                        self._save_and_stop(step.optimizer)
                    self._save_checkpoint(step.optimizer)
                    saved_seconds = self.clock.broadcast_elapsed() if self.config.checkpoint_seconds else 0
            monitor.read_pending(flush=True)
            bar.n = 1.0
        self._release_step()
        step.model.eval()
        self._prune_if_due(phase, 1)  # a phase of a few steps can end before the last stage

    def _prune_if_due(self, phase: Phase, progress: float) -> bool:
        pruner = self.execution.pruner
        return bool(pruner and phase != "text" and pruner.prune_if_due(progress, self.batch_source))

    def _release_step(self) -> None:
        if self.execution.cuda_graphs:
            self.execution.cuda_graphs.reset_graphs()
        self.accelerator.free_memory()

    def train_step(self, phase: Phase, batch: Batch, step: GradCacheStep) -> dict[str, Tensor]:
        """Take one optimizer step, and return its loss terms on the device."""
        state, graphs = self.state, self.execution.cuda_graphs
        seed = hash((self.config.seed, state.phase_index, state.step, self.accelerator.process_index))
        arguments = batch.student, self.target_provider.compute_targets(batch), seed
        terms = graphs.run_step(step, *arguments) if graphs else step.run_step(*arguments)
        state.step += 1
        state.anchor_count += batch.items.counts[get_anchor_modality(phase)]
        state.text_count += batch.items.counts["text"] if "text" in batch.student.inputs else 0
        return terms

    def _log_step(self, phase: Phase, step: int, metrics: dict[str, float]) -> None:
        self.checkpoints.log_metrics(phase=phase, step=step, seconds=self.clock.get_elapsed(), **metrics)
        self._log_to_trackers(phase, step, metrics)

    def _log_to_trackers(self, group: str, step: int, metrics: dict[str, float]) -> None:
        global_step = step + sum(phase["steps"] for phase in self.state.finished_phases)
        self.accelerator.log({f"{group}/{name}": value for name, value in metrics.items()}, global_step)

    def _finish_phase(self, phase: Phase) -> None:
        state, end_seconds, scores = self.state, self.clock.broadcast_elapsed(), {}
        seconds = end_seconds - state.phase_start_seconds
        if self.accelerator.is_main_process:
            scores = self.score_student()
            self.checkpoints.log_metrics(phase=phase, step=state.step, seconds=end_seconds, selection=scores)
            self._log_to_trackers("selection", state.step, scores)
            logger.info(
                f"The {phase} phase took {state.step:,} steps, {state.anchor_count / seconds:.0f} items a second."
                + "".join(f" Selection {name}: {value:.3g}." for name, value in scores.items())
            )
        summary = PhaseSummary(
            phase=phase,
            steps=state.step,
            items=state.anchor_count,
            texts=state.text_count,
            seconds=seconds,
            selection=scores,
        )
        self.state = TrainerState(
            phase_index=state.phase_index + 1,
            phase_start_seconds=self.clock.broadcast_elapsed(),
            finished_phases=[*state.finished_phases, summary],
        )

    def _save_and_stop(self, optimizer: torch.optim.Optimizer | None) -> None:
        self._save_checkpoint(optimizer)
        self.accelerator.wait_for_everyone()  # a launcher kills the other processes once one has exited
        raise KeyboardInterrupt

    def _save_checkpoint(self, optimizer: torch.optim.Optimizer | None) -> None:
        with use_stored_weight_names(self.student.module):
            weights = self.student.module.state_dict()
        # A step can corrupt the weights before any loss shows it, and two such checkpoints would leave no good one.
        if self.accelerator.is_main_process and all(tensor.sum().isfinite() for tensor in weights.values()):
            moments = optimizer.state_dict()["state"] if optimizer else None
            elapsed_seconds, scaler_state = self.clock.get_elapsed(), self._scaler.state_dict()
            self.checkpoints.save_checkpoint(Checkpoint(self.state, elapsed_seconds, weights, moments, scaler_state))
