"""`clip-distill train`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import DRY_RUN_OPTION, RECIPE_ARGUMENT, Command


def execute_command(recipe: str | None = None, /, **options: Any) -> int:
    clip_distill.train(recipe, **options)
    return 0


COMMAND = Command(
    summary="Train and save a student. `run` with the same options then exports and evaluates it.",
    usage="[RECIPE] --data PATH --out DIR [options]",
    arguments={**RECIPE_ARGUMENT, **DRY_RUN_OPTION},
    shown_keys=["*"],
    hidden_keys=["export.*", "report.*", "min_kept", "deploy"],
    execute=execute_command,
)
