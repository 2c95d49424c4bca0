"""`clip-distill check`."""

import json
import sys
from typing import Any

import clip_distill
from clip_distill.cli.declaration import DATASET_READING_KEYS, RECIPE_ARGUMENT, Command
from clip_distill.errors import ClipDistillError
from clip_distill.logging import escape_control_characters, logger


def execute_command(recipe: str | None = None, /, **options: Any) -> int:
    from clip_distill.recipes.data_check import format_check_result

    result = clip_distill.check(recipe, **options)
    if "rows" in options:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in result["rows"])
        for line in result["layouts"]:
            logger.info(line)
    else:
        print(escape_control_characters(format_check_result(result)))
    if result["refusal"]:
        raise ClipDistillError(result["refusal"])
    return 0


COMMAND = Command(
    summary="Validate a dataset and print its layout, counts and problems. It loads no model.",
    usage="[RECIPE] --data PATH [options]",
    arguments={
        **RECIPE_ARGUMENT,
        "--rows": {"action": "store_true", "help": 'Print {"image", "caption"} for each row instead.'},
    },
    shown_keys=[*DATASET_READING_KEYS, "group", "exclude", "val", "texts", "split.*"],
    execute=execute_command,
)
