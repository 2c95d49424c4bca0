"""`clip-distill eval`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import (
    DATASET_READING_KEYS,
    INFERENCE_KEYS,
    MODEL_HELP,
    OUTPUT_DIRECTORY_OPTION,
    Command,
)
from clip_distill.cli.output import print_report


def execute_command(models: list[str], /, **options: Any) -> int:
    return print_report(clip_distill.evaluate(models, **options))


COMMAND = Command(
    summary="Compare students, exports and other models with a teacher on held-out data, and write the report.",
    usage="MODEL... --data PATH... --out DIR [options]",
    arguments={
        "MODELS": {"nargs": "+", "metavar": "MODEL", "help": MODEL_HELP},
        **OUTPUT_DIRECTORY_OPTION,
        "--teacher": {"metavar": "MODEL", "help": "The reference model. By default the first student's teacher."},
    },
    shown_keys=[
        *DATASET_READING_KEYS,
        *INFERENCE_KEYS,
        "texts",
        "min_kept",
        "deploy",
        "label.templates",
        "train.precision",
        "report.*",
    ],
    execute=execute_command,
)
