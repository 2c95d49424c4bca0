"""Follow a phase's steps without waiting for the device: log and check their losses, and agree on when to stop."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from clip_distill.clock import Clock
from clip_distill.config.training import Phase
from clip_distill.errors import ClipDistillError
from clip_distill.training.transfer import DelayedReader, upload_array

_LOG_INTERVAL_STEPS = 10


class _StepRecord(NamedTuple):
    step: int
    learning_rate: float
    term_names: list[str]


class StepMonitor:
    """On CUDA its attributes lag two steps behind, by the same number of steps on every process."""

    def __init__(
        self,
        accelerator: Accelerator,
        phase: Phase,
        clock: Clock,
        is_interrupted: Callable[[], bool],
        log_step: Callable[[int, dict[str, float]], None],
    ) -> None:
        """`log_step` gets every tenth step's number and metrics, on the main process."""
        self._accelerator, self._phase, self._clock = accelerator, phase, clock
        self._is_interrupted, self._log_step = is_interrupted, log_step
        self._reader = DelayedReader[_StepRecord](accelerator.device)
        self.elapsed_seconds = clock.broadcast_elapsed()
        """The main process's."""
        self.should_stop = False
        """Whether any process was interrupted."""
        self.loss = math.nan

    def record_step(self, step: int, learning_rate: float, log_scale: Tensor, terms: dict[str, Tensor]) -> None:
        """Every process must call it. Raises `ClipDistillError` once a loss is found not to be finite."""
        accelerator = self._accelerator
        elapsed_seconds = self._clock.get_elapsed() if accelerator.is_main_process else 0
        control = upload_array(np.array([elapsed_seconds, self._is_interrupted()], np.float32), accelerator.device)
        values = [accelerator.reduce(control), torch.stack([log_scale.detach().exp(), *terms.values()])]
        self._reader.submit_values(_StepRecord(step, learning_rate, list(terms)), torch.cat(values))
        self.read_pending(flush=False)

    def read_pending(self, flush: bool) -> None:
        """With `flush`, wait for all recorded steps. Every process must then do the same."""
        for record, (elapsed_seconds, interruptions, logit_scale, *terms) in self._reader.read_values(flush):
            self.elapsed_seconds, self.should_stop, self.loss = elapsed_seconds, interruptions > 0, sum(terms)
            if not math.isfinite(self.loss):
                raise ClipDistillError(
                    f"The loss is {self.loss} at step {record.step} of the {self._phase} phase. Start another run "
                    "with lower --train.image-rate and --train.text-rate, or with --train.precision fp32."
                )
            if record.step % _LOG_INTERVAL_STEPS == 0 and self._accelerator.is_main_process:
                metrics = {"rate": record.learning_rate, "logit_scale": logit_scale, "loss": self.loss}
                self._log_step(record.step, metrics | dict(zip(record.term_names, terms, strict=True)))
