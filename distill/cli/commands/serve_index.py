"""`clip-distill serve-index`."""

from typing import Any

import clip_distill
from clip_distill.cli.commands.search import SEARCHER_ARGUMENTS
from clip_distill.cli.declaration import Command


def execute_command(index: str, /, **options: Any) -> int:
    clip_distill.serve_index(index, **options)
    return 0


COMMAND = Command(
    summary="Serve an index over HTTP, with a search page, until Ctrl-C.",
    usage="INDEX [options]",
    arguments={
        **SEARCHER_ARGUMENTS,
        "--host": {"help": "The address to listen on. Any but loopback needs $CLIP_DISTILL_TOKEN. [127.0.0.1]"},
        "--port": {"type": int, "metavar": "N", "help": "The port. 0 selects a free one. [8000]"},
        "--compare": {
            "metavar": "MODEL",
            "help": "A second query encoder, or a second index, whose results the page shows side by side.",
        },
    },
    execute=execute_command,
)
