"""`clip-distill train-teacher`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import DATASET_READING_KEYS, DRY_RUN_OPTION, INFERENCE_KEYS, RECIPE_ARGUMENT, Command
from clip_distill.cli.output import print_report


def execute_command(recipe: str | None = None, /, **options: Any) -> int:
    return print_report(clip_distill.train_teacher(recipe, **options), dry_run="dry_run" in options)


COMMAND = Command(
    summary="Train a CLIP model from random weights on captioned images. Its --out is then a valid --teacher.",
    usage="[RECIPE] --data PATH --out DIR [options]",
    arguments={**RECIPE_ARGUMENT, **DRY_RUN_OPTION},
    shown_keys=[
        *DATASET_READING_KEYS,
        *INFERENCE_KEYS,
        "group",
        "val",
        "out",
        "architecture",
        "minutes",
        "epochs",
        "steps",
        "log_with",
        "split.*",
        "label.templates",
        "loss.contrastive",
        "loss.custom",
        "loss.debias",
        "augment.*",
        "train.*",
        "report.*",
    ],
    hidden_keys=[
        "augment.features",
        "augment.views",
        "train.calibrate",
        "train.frozen_stages",
        "train.online_teacher",
        "train.phases",
        "train.ridge",
        "report.teacher_int8",
    ],
    base_recipe="teacher",
    execute=execute_command,
)
