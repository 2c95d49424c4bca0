"""The last two checkpoints of a run, and its log of metrics."""

import json
import os
import pickle
import shutil
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from clip_distill.eval.report.training_summary import PhaseSummary
from clip_distill.filesystem import wrap_write_errors, write_atomically
from clip_distill.logging import logger

_MAX_CURVE_POINTS = 200


@dataclass
class TrainerState:
    phase_index: int = 0
    step: int = 0
    """The number of steps taken in this phase."""
    phase_start_seconds: float = 0.0
    anchor_count: int = 0
    text_count: int = 0
    finished_phases: list[PhaseSummary] = field(default_factory=list)


_STORED_STATE_KEYS = {
    "phase_index": "phase",
    "step": "step",
    "phase_start_seconds": "began",
    "anchor_count": "seen",
    "text_count": "texts",
    "finished_phases": "finished",
}


@dataclass
class Checkpoint:
    state: TrainerState
    elapsed_seconds: float
    weights: dict[str, Tensor]
    """Under their stored names."""
    moments: dict[int, Any] | None
    """The optimizer's per-parameter state. None between phases."""
    scaler_state: dict[str, Any] | None
    metrics_bytes: int = 0
    """The size of the metrics log when it was saved."""

    def to_stored(self) -> dict[str, Any]:
        return {
            "position": {key: getattr(self.state, name) for name, key in _STORED_STATE_KEYS.items()},
            "seconds": self.elapsed_seconds,
            "student": self.weights,
            "optimizer": {"state": self.moments} if self.moments else None,
            "scaler": self.scaler_state,
            "logged": self.metrics_bytes,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        state = TrainerState(**{name: stored["position"][key] for name, key in _STORED_STATE_KEYS.items()})
        moments = stored["optimizer"]["state"] if stored["optimizer"] else None
        return cls(state, stored["seconds"], stored["student"], moments, stored["scaler"], stored["logged"])


class Checkpoints:
    def __init__(self, run_directory: Path) -> None:
        self.directory, self._metrics_path = run_directory / "checkpoints", run_directory / "metrics.jsonl"

    def log_metrics(self, **values: Any) -> None:
        with wrap_write_errors(self._metrics_path), self._metrics_path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(values) + "\n")

    def read_loss_curves(self) -> dict[str, dict[str, list[float]]]:
        """Return each phase's loss against the elapsed time, averaged down to at most 200 points."""
        lines = map(json.loads, self._metrics_path.read_bytes().splitlines() if self._metrics_path.exists() else [])
        curves = {}
        for phase, phase_lines in groupby((line for line in lines if "loss" in line), lambda line: line["phase"]):
            points = np.array([(line["seconds"], line["loss"]) for line in phase_lines])
            means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MAX_CURVE_POINTS))])
            curves[phase] = {"seconds": means[:, 0].tolist(), "loss": means[:, 1].tolist()}
        return curves

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        earlier_paths = self._list_newest_first()
        number = int(earlier_paths[0].stem) + 1 if earlier_paths else 0
        checkpoint.metrics_bytes = self._get_metrics_size()
        with write_atomically(self.directory / f"{number:06}.pt") as temporary_path:
            torch.save(checkpoint.to_stored(), temporary_path)
        for path in earlier_paths[1:]:
            path.unlink()

    def load_newest(self) -> Checkpoint | None:
        """Return the newest checkpoint that is not damaged."""
        for path in self._list_newest_first():
            try:
                return Checkpoint.from_stored(torch.load(path, map_location="cpu", weights_only=True))
            except RuntimeError, OSError, EOFError, pickle.UnpicklingError:
                logger.info(f"{path} is damaged, so the run resumes from before it.")
        return None

    def truncate_metrics(self, checkpoint: Checkpoint | None) -> None:
        """Drop the metrics of the steps after `checkpoint`, which are about to be repeated."""
        if self._metrics_path.exists():
            size = min(checkpoint.metrics_bytes, self._get_metrics_size()) if checkpoint else 0
            os.truncate(self._metrics_path, size)

    def delete_checkpoints(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def _get_metrics_size(self) -> int:
        return self._metrics_path.stat().st_size if self._metrics_path.exists() else 0

    def _list_newest_first(self) -> list[Path]:
        return sorted(self.directory.glob("[0-9]*.pt"), reverse=True)
