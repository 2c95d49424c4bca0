"""`clip-distill demo`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import DRY_RUN_OPTION, INFERENCE_KEYS, Command
from clip_distill.cli.output import print_report


def execute_command(**options: Any) -> int:
    return print_report(clip_distill.demo(**options), dry_run="dry_run" in options)


COMMAND = Command(
    summary="Distill a student on Font Awesome's icons and their names. It needs no dataset.",
    usage="[options]",
    arguments={"--out": {"metavar": "DIR", "help": "The run directory. [runs/demo]"}, **DRY_RUN_OPTION},
    shown_keys=["minutes", "teacher", "cache", *INFERENCE_KEYS],
    base_recipe="demo",
    execute=execute_command,
)
