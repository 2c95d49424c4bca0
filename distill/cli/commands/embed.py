"""`clip-distill embed`."""

from typing import Any

import clip_distill
from clip_distill.cli.commands.index import IMAGE_ENCODER_OPTION
from clip_distill.cli.declaration import (
    DATASET_READING_KEYS,
    INFERENCE_KEYS,
    MODEL_HELP,
    RECIPE_ARGUMENT,
    TEACHER_MINUTES_OPTION,
    Command,
)


def execute_command(recipe: str | None = None, /, **options: Any) -> int:
    clip_distill.embed(recipe, **options)
    return 0


COMMAND = Command(
    summary="Precompute the teacher's embeddings into the cache, or with --out into a Parquet file.",
    usage="[RECIPE] --data PATH [options]",
    arguments={
        **RECIPE_ARGUMENT,
        "--out": {"metavar": "FILE", "help": "The Parquet file to write."},
        "--model": {"help": f"The encoder for --out, by default the teacher. {MODEL_HELP}"},
        **IMAGE_ENCODER_OPTION,
        **TEACHER_MINUTES_OPTION,
    },
    shown_keys=[*DATASET_READING_KEYS, *INFERENCE_KEYS, "id_column", "val", "texts", "teacher", "train.precision"],
    execute=execute_command,
)
