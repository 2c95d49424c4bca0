"""`clip-distill label`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import (
    DATASET_READING_KEYS,
    INFERENCE_KEYS,
    RECIPE_ARGUMENT,
    TEACHER_MINUTES_OPTION,
    Command,
)


def execute_command(recipe: str | None = None, /, **options: Any) -> int:
    clip_distill.label(recipe, **options)
    return 0


COMMAND = Command(
    summary="Write the teacher's pseudo-labels to a CSV file, which you can correct and pass as --data.",
    usage="[RECIPE] --data PATH --out FILE [options]",
    arguments={
        **RECIPE_ARGUMENT,
        "--out": {"metavar": "FILE", "help": "The CSV file to write."},
        **TEACHER_MINUTES_OPTION,
    },
    shown_keys=[
        *DATASET_READING_KEYS,
        *INFERENCE_KEYS,
        "group",
        "id_column",
        "exclude",
        "texts",
        "teacher",
        "label.*",
        "clean.*",
        "loss.sharpness",
        "train.precision",
    ],
    execute=execute_command,
)
