"""Print results to standard output."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from clip_distill.logging import escape_control_characters, is_main_process

_GATE_FAILED_STATUS = 2


class _PipeWriter:
    """Wraps a stream, and discards its output once the reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._handle_closed_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._handle_closed_pipe():
            self._stream.flush()

    @contextmanager
    def _handle_closed_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the interpreter flushes the stream again at exit, so its descriptor is replaced
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def ignore_closed_pipes() -> Iterator[None]:
    """Let a command finish if standard output or standard error is a closed pipe, so its exit status is its own."""
    # A stream is None if the process started with its descriptor closed.
    stdout, stderr = (stream and _PipeWriter(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            print(end="", flush=True)


def print_report(report: dict[str, Any], dry_run: bool = False) -> int:
    """Print the summary of `report` on rank 0, and return the exit status: 2 if the release gate failed, else 0.

    A dry run has no report, and has already logged its plan.
    """
    if dry_run or not is_main_process():
        return 0
    from clip_distill.eval.report.writer import format_summary

    print(escape_control_characters(format_summary(report)), escape_control_characters(report["next"]), sep="\n\n")
    return _GATE_FAILED_STATUS if "gate" in report and not report["gate"]["passed"] else 0


def print_row(row: dict[str, Any], as_json: bool) -> None:
    """Print `row` on one line, as a JSON object or as tab-separated values."""
    cells = (
        escape_control_characters(value).replace("\n", r"\n") if isinstance(value, str) else f"{value:.4f}"
        for value in row.values()
    )
    print(json.dumps(row) if as_json else "\t".join(cells))
