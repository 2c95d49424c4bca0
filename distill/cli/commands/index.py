"""`clip-distill index`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import (
    IMAGE_READING_KEYS,
    INFERENCE_KEYS,
    MODEL_ARGUMENT,
    OUTPUT_DIRECTORY_OPTION,
    ArgumentSpecs,
    Command,
)

IMAGE_ENCODER_OPTION: ArgumentSpecs = {
    "--image-encoder": {
        "choices": ["auto", "teacher", "student"],
        "metavar": "auto|teacher|student",
        "help": "What encodes every entry: the model (student) or its teacher. auto keeps an index's choice, and "
        "otherwise takes the teacher if the cache covers most entries. [auto]",
    }
}


def execute_command(model: str, /, **options: Any) -> int:
    clip_distill.index(model, **options)
    return 0


COMMAND = Command(
    summary="Create or update a search index of the images in --data, or of the lines of --texts.",
    usage="MODEL --data PATH --out DIR [options]",
    arguments={
        **MODEL_ARGUMENT,
        **OUTPUT_DIRECTORY_OPTION,
        "--texts": {"metavar": "PATH", "help": "A file of texts to index instead of --data, one per line."},
        **IMAGE_ENCODER_OPTION,
        "--remove-absent": {"action": "store_true", "help": "Remove the entries of absent or empty sources."},
        "--teacher": {"help": "Where to load the teacher from, if not from where MODEL or the index names it."},
    },
    shown_keys=[*IMAGE_READING_KEYS, "id_column", "exclude", *INFERENCE_KEYS],
    execute=execute_command,
)
