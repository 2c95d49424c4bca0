"""The length of a run, and the defaults that depend on its data and its device."""

import math
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from clip_distill.config.training import Phase, TrainingConfig
from clip_distill.data.dataset import PairDataset
from clip_distill.training.sampler import count_steps_per_epoch
from clip_distill.training.schedule import Schedule

_REFERENCE_BATCH_SIZE = 64
_MAX_LEARNING_RATE_SCALE = 2


class RunLength(NamedTuple):
    """At most one is set."""

    minutes: float | None
    epochs: float | None
    steps: int | None


class Plan(BaseModel):
    """Stored in `run.json` under the aliases, so that a resume on other hardware keeps it.

    Exactly one of `seconds`, `epochs` and `steps` is set.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True)

    seconds: float | None
    epochs: float | None
    steps: int | None
    phase_fractions: dict[Phase, float] = Field(validation_alias="shares", serialization_alias="shares")
    batch_size: int
    frozen_stages: float
    learning_rate_scale: float = Field(default=1.0, validation_alias="rate_scale", serialization_alias="rate_scale")

    def get_phase_epochs(self, phase: Phase) -> float:
        return (self.epochs or 0) / (2 if phase == "joint" and len(self.phase_fractions) > 1 else 1)

    def get_phase_steps(self, phase: Phase) -> int:
        return max(1, round((self.steps or 0) * self.phase_fractions[phase]))

    def create_schedule(self, dataset: PairDataset, reserved_seconds: float) -> Schedule:
        """Return the schedule for `dataset`, pseudo-labels included, that leaves `reserved_seconds` unspent."""
        steps = {
            phase: math.ceil(self.get_phase_epochs(phase) * count_steps_per_epoch(dataset, phase, self.batch_size))
            or self.get_phase_steps(phase)
            for phase in self.phase_fractions
        }
        deadline = self.seconds and max(self.seconds - reserved_seconds, 0.8 * self.seconds)
        return Schedule(self.phase_fractions, deadline, steps)


def create_plan(
    length: RunLength, config: TrainingConfig, image_count: int, device_type: str, process_count: int
) -> Plan:
    is_cpu = device_type == "cpu"
    # A GPU's batch grows only while an epoch still has a few dozen steps.
    batch_size = config.batch_size or (64 if is_cpu else min(256 * process_count, max(64, image_count // 48)))
    minutes = length.minutes or min(max(round(image_count / 150), 10), 180) / (1 if is_cpu else 5)
    frozen_stages = config.frozen_stages
    if frozen_stages is None:
        frozen_stages = 0.5 if is_cpu or image_count < 100_000 else 0.0
    # The linear scaling rule holds only so far: beyond it, AdamW's steps destroy a pretrained tower.
    reference_batch_size = config.rate_batch or max(_REFERENCE_BATCH_SIZE, batch_size / _MAX_LEARNING_RATE_SCALE)
    total = sum(config.phases.values())
    return Plan(
        seconds=None if length.epochs or length.steps else 60 * minutes,
        epochs=length.epochs,
        steps=length.steps,
        phase_fractions={phase: weight / total for phase, weight in config.phases.items() if weight},
        batch_size=batch_size,
        frozen_stages=frozen_stages,
        learning_rate_scale=batch_size / reference_batch_size,
    )
