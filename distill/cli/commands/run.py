"""`clip-distill run`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import DRY_RUN_OPTION, RECIPE_ARGUMENT, Command
from clip_distill.cli.output import print_report


def execute_command(recipe: str | None = None, /, **options: Any) -> int:
    return print_report(clip_distill.run(recipe, **options), dry_run="dry_run" in options)


COMMAND = Command(
    summary="Distill, export and evaluate a student. The same command resumes.",
    usage="[RECIPE] --data PATH --out DIR [options]",
    arguments={**RECIPE_ARGUMENT, **DRY_RUN_OPTION},
    shown_keys=["*"],
    execute=execute_command,
)
