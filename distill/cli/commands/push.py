"""`clip-distill push`."""

from typing import Any

import clip_distill
from clip_distill.cli.declaration import Command


def execute_command(directory: str, repository: str, /, **options: Any) -> int:
    if url := clip_distill.push(directory, repository, **options)["url"]:
        print(url)
    return 0


COMMAND = Command(
    summary="Upload a student or an export to the Hugging Face Hub, privately by default.",
    usage="DIRECTORY REPOSITORY [options]",
    arguments={
        "DIRECTORY": {"help": "An export, a student, or a run directory for its student."},
        "REPOSITORY": {"help": "OWNER/NAME. It is created if it does not exist."},
        "--public": {"action": "store_true", "help": "Create a public repository, or update one."},
        "--dry-run": {"action": "store_true", "help": "List the files, and upload nothing."},
    },
    execute=execute_command,
)
