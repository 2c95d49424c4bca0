"""The `clip-distill` entry point: process setup, dispatch and exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from clip_distill.cli.output import ignore_closed_pipes
from clip_distill.cli.parser import parse_arguments
from clip_distill.errors import ClipDistillError
from clip_distill.logging import escape_control_characters


class _TerminationRequest(KeyboardInterrupt):
    """SIGTERM, raised as a `KeyboardInterrupt` so that it gets the same cleanup as Ctrl-C."""


def _raise_termination_request(*_: object) -> NoReturn:
    raise _TerminationRequest


def _silence_libraries() -> None:
    """Limit third-party logging to errors, without importing the libraries."""
    # transformers sets its logger's level and its progress bars from these variables when it is imported.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Importing ONNX Runtime's quantizer sets the root logger to INFO, which these loggers would inherit.
    for name in ("timm", "httpx", "httpx2", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)


@ignore_closed_pipes()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (by default `sys.argv[1:]`), and return its exit status."""
    _silence_libraries()
    previous_handler = signal.signal(signal.SIGTERM, _raise_termination_request)
    try:
        command, positional_values, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        return command.execute(*positional_values, **options)
    except (ClipDistillError, OSError) as error:
        print(escape_control_characters(f"clip-distill: {error}".replace("\n", " ")), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("clip-distill: interrupted. Run the same command to resume.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interrupt, _TerminationRequest) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
