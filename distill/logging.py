"""The `clip_distill` logger and progress bars. Both write to standard error, from the main process only."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class _ProgressBar(tqdm):
    _lock = threading.RLock()  # tqdm's default lock is shared between processes, and starts a resource tracker


def is_main_process() -> bool:
    """Return whether this is rank 0, without importing torch."""
    return os.environ.get("RANK", "0") == "0"


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text`, so that users' text cannot control the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


class _TerminalHandler(logging.Handler):
    """Writes records above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            _ProgressBar.write(escape_control_characters(self.format(record)), file=sys.stderr)


logger = logging.getLogger("clip_distill")
logger.addHandler(_TerminalHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def create_progress_bar(description: str, total: float, **options: Any) -> tqdm:
    """Return a bar that appears after one second. In a log file it is redrawn every 10 seconds."""
    return _ProgressBar(
        desc=description,
        total=total,
        disable=not (is_main_process() and logger.isEnabledFor(logging.INFO)),
        mininterval=0.2 if sys.stderr.isatty() else 10,
        maxinterval=10,
        delay=1,
        dynamic_ncols=True,
        **options,
    )


@contextmanager
def show_elapsed_time(description: str) -> Iterator[None]:
    """Show the elapsed time of a block that cannot report its progress, in place of a progress bar."""
    is_finished = threading.Event()
    with create_progress_bar(description, 0, bar_format="{desc}: {elapsed}", miniters=0, leave=False) as progress_bar:

        def redraw_until_finished() -> None:
            while not is_finished.wait(0.5):
                progress_bar.update(0)

        thread = threading.Thread(target=redraw_until_finished, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_finished.set()
            thread.join()


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds below 90, and otherwise in minutes."""
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.1f} min"
