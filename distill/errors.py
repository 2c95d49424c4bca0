"""The exception type for errors that the user can correct."""

from collections.abc import Iterator
from contextlib import contextmanager


class ClipDistillError(Exception):
    """Invalid input or environment. The message is one line: the cause, then the fix."""


def format_cause(error: BaseException) -> str:
    """Return the whole message of `error` on one line, or its type name if the message is empty."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


@contextmanager
def wrap_errors(problem: str, fix: str) -> Iterator[None]:
    """Re-raise any exception as a `ClipDistillError` with the message "`problem` (cause). `fix`".

    Use it only around a library call that parses a user's file or model name, which can raise any exception type.
    """
    try:
        yield
    except ClipDistillError:
        raise
    except Exception as error:
        raise ClipDistillError(f"{problem} ({format_cause(error)}). {fix}") from error
