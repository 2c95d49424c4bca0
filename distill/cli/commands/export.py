"""`clip-distill export`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import DATASET_READING_KEYS, OUTPUT_DIRECTORY_OPTION, Command


def execute_command(model: str, /, **options: Any) -> int:
    clip_distill.export(model, **options)
    return 0


COMMAND = Command(
    summary="Export a student or a teacher to ONNX, in the best quantization variant that retains recall on --data.",
    usage="MODEL --out DIR [options]",
    arguments={
        "MODEL": {"help": "A student or a teacher: its directory, or its name on the hub."},
        **OUTPUT_DIRECTORY_OPTION,
    },
    shown_keys=[*DATASET_READING_KEYS, "group", "threads", "split.selection", "export.*"],
    execute=execute_command,
)
