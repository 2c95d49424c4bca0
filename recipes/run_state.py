"""`run.json`: what a run started with, and how far it has come."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from clip_distill.errors import wrap_errors
from clip_distill.eval.report.training_summary import TrainingSummary
from clip_distill.runtime.encoder import Modality
from clip_distill.training.plan import Plan

RUN_STATE_NAME = "run.json"
RUN_FORMAT_VERSION = 1


class TeacherBudget(BaseModel):
    int8_modalities: list[Modality] = []
    """The modalities that the teacher's int8 graph embeds."""
    image_count: int | None = None
    """The number of training images that the student has time for, or None for all."""
    text_count: int | None = None
    """The number of captions, and of pseudo-label candidates, that are worth embedding, or None for all."""


class RunState(BaseModel):
    """The aliases are the keys in the file."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format_version: Annotated[int, Field(alias="format")] = RUN_FORMAT_VERSION
    settings: dict[str, Any]
    """The settings that a resume must repeat, by dotted key."""
    override_keys: Annotated[list[str], Field(alias="given")] = []
    fingerprints: Annotated[dict[str, str], Field(alias="contents")]
    """The hashes of the teacher and the data."""
    split_version: int = 1
    """The `SPLIT_VERSION` that the run started with."""
    sizes: dict[str, str] = {}
    plan: Plan | None = None
    search_seconds: float = 0.0
    """The part of the time budget in which `--student auto` chose the towers."""
    teacher_budget: TeacherBudget | None = None
    teacher_seconds: Annotated[float, Field(alias="seconds")] = 0.0
    """The elapsed time at the end of the teacher's pass."""
    held_out_pseudo_labels: Annotated[list[str], Field(alias="queries")] = []
    held_out_queries: Annotated[list[str], Field(alias="searches")] = []
    """The part of `--texts` that is not trained on."""
    training: TrainingSummary | None = None
    budgeted_seconds: Annotated[float, Field(alias="budgeted")] = 0.0
    """The elapsed time at the end of training."""
    export_settings: Annotated[dict[str, Any] | None, Field(alias="export")] = None
    export_seconds: Annotated[float | None, Field(alias="exporting")] = None
    report_settings: Annotated[dict[str, Any] | None, Field(alias="reported")] = None


def read_run_state(run_directory: Path) -> RunState | None:
    """Return None if `run_directory` holds no run."""
    path = run_directory / RUN_STATE_NAME
    if not path.exists():
        return None
    with wrap_errors(f"{run_directory} holds a {RUN_STATE_NAME} that cannot be read", "Choose another --out."):
        stored = json.loads(path.read_bytes())
        if stored["format"] > RUN_FORMAT_VERSION:
            raise ValueError(f"format {stored['format']} is from a newer clip-distill")
        return RunState.model_validate(stored)
