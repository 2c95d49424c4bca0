"""The progress of a phase, and the learning rate that follows from it."""

import math
from dataclasses import dataclass

from clip_distill.config.training import Phase

_FIRST_STEP_PROGRESS = 5e-4


@dataclass(frozen=True)
class Schedule:
    phase_fractions: dict[Phase, float]
    deadline: float | None
    """The elapsed seconds at which training ends, or None to count `step_counts`."""
    step_counts: dict[Phase, int]

    def compute_progress(self, phase: Phase, step: int, start_seconds: float, elapsed_seconds: float) -> float:
        """Return the progress from 0 to 1 of a phase that started at `start_seconds`. At 1 it is over."""
        if self.deadline is None:
            return (step + 0.5) / self.step_counts[phase]
        remaining = list(self.phase_fractions.values())[list(self.phase_fractions).index(phase) :]
        duration = max(self.deadline - start_seconds, 1e-3) * remaining[0] / sum(remaining)
        return (elapsed_seconds - start_seconds) / duration if step else _FIRST_STEP_PROGRESS

    def compute_deadline(self, budget_fraction: float, elapsed_seconds: float) -> float:
        """Return the elapsed time at which `budget_fraction` of the remaining budget expires."""
        return elapsed_seconds + budget_fraction * ((self.deadline or math.inf) - elapsed_seconds)


def compute_learning_rate_factor(progress: float, warmup: float) -> float:
    """Return a linear warmup over the first fraction `warmup`, times a cosine decay to zero."""
    return (progress / warmup if progress < warmup else 1) * (1 + math.cos(math.pi * progress)) / 2
