"""`clip-distill serve`."""

import argparse
from typing import Any

import clip_distill
from clip_distill.cli.declaration import Command


def execute_command(model: str, /, **options: Any) -> int:
    clip_distill.serve(model, **options)
    return 0


COMMAND = Command(
    summary="Serve an export with Triton Inference Server, until Ctrl-C.",
    usage="MODEL [options]",
    arguments={
        "MODEL": {"help": "An export's directory, or its name on the hub."},
        "--host": {"help": "The address to listen on. Triton has no authentication. [127.0.0.1]"},
        "--port": {"type": int, "help": "The HTTP port. gRPC uses the next port. [8000]"},
        "--batching": {"action": argparse.BooleanOptionalAction, "help": "Batch queued requests dynamically. [on]"},
    },
    execute=execute_command,
)
