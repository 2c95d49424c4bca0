"""The type that declares a command, and the arguments and key patterns that commands share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

ArgumentSpecs = Mapping[str, Mapping[str, Any]]
"""The keyword arguments of `add_argument`, by argument name."""


class Command(NamedTuple):
    """A subcommand of `clip-distill`."""

    summary: str
    usage: str
    execute: Callable[..., int]
    """Takes the positional arguments in order and the options that were set as keywords. Returns the exit status."""
    arguments: ArgumentSpecs
    """Positional arguments have uppercase names. An option replaces the recipe key of the same name."""
    shown_keys: Sequence[str] = ()
    """Glob patterns of the recipe keys that the help lists. A command with any pattern accepts every recipe key."""
    hidden_keys: Sequence[str] = ()
    """Glob patterns of the exceptions to `shown_keys`."""
    base_recipe: str | None = None
    """The packaged recipe that holds the command's defaults."""


MODEL_HELP = "An export, a student or a teacher: its directory, or its name on the hub."
RECIPE_ARGUMENT: ArgumentSpecs = {"RECIPE": {"nargs": "?", "help": "A packaged recipe's name, or a YAML file."}}
MODEL_ARGUMENT: ArgumentSpecs = {"MODEL": {"help": MODEL_HELP}}
OUTPUT_DIRECTORY_OPTION: ArgumentSpecs = {
    "--out": {"required": True, "metavar": "DIR", "help": "The output directory."}
}
JSON_OPTION: ArgumentSpecs = {"--json": {"action": "store_true", "help": "Print JSON Lines."}}
DRY_RUN_OPTION: ArgumentSpecs = {
    "--dry-run": {"action": "store_true", "help": "Print the plan and its estimated time, and write nothing."}
}
TEACHER_MINUTES_OPTION: ArgumentSpecs = {"--minutes": {"metavar": "X", "help": "The time limit for teacher inference."}}

IMAGE_READING_KEYS = ("data", "cache", "image_column", "image_root", "encoding", "exclude", "max_unreadable")
DATASET_READING_KEYS = (*IMAGE_READING_KEYS, "caption_column", "classes", "folders")
INFERENCE_KEYS = ("device", "threads")
