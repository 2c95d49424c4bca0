"""The `training` object of `report.json` and `run.json`. Its keys are part of those formats."""

from typing import TypedDict

from clip_distill.config.training import Phase
from clip_distill.runtime.encoder import Modality


class PhaseSummary(TypedDict):
    phase: Phase
    steps: int
    items: int
    """The number of anchors, summed over all steps."""
    texts: int
    """The number of texts that the student encoded."""
    seconds: float
    selection: dict[str, float]
    """The metrics on the selection split after the phase."""


class TrainingSummary(TypedDict):
    images: int
    texts: int
    embedded: dict[Modality, int]
    """The number of training items that have a teacher embedding."""
    processes: int
    phases: list[PhaseSummary]
    widening: dict[str, float] | None
    """The result of the calibration, if there was one."""
