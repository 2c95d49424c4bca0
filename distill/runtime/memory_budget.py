"""Limit the memory of concurrent image decoders, over all of a user's threads and processes on one machine."""

import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SLOT_COUNT = 16
_SLOT_BYTES = 160_000_000
_POLL_INTERVAL_SECONDS = 0.02

if sys.platform == "win32":
    _lock = threading.Lock()

    @contextmanager
    def reserve_memory(byte_count: int) -> Iterator[None]:
        """Admit one thread at a time, since Windows has no `flock`."""
        with _lock:
            yield

else:
    import fcntl

    @contextmanager
    def reserve_memory(byte_count: int) -> Iterator[None]:
        """Wait until `byte_count` bytes of the budget are free, or all of it if it is smaller. Not reentrant.

        The budget is a set of lock files, which the kernel releases if their holder is killed.
        """
        directory = Path(tempfile.gettempdir(), f"clip-distill-decoding-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        slot_count = min(math.ceil(byte_count / _SLOT_BYTES), _SLOT_COUNT)
        # Only one waiter collects slots at a time, so two partial reservations cannot deadlock.
        with ExitStack() as slots:
            with _lock_file(directory / "queue", fcntl.LOCK_EX):
                while slot_count:
                    for index in range(_SLOT_COUNT):
                        with suppress(BlockingIOError):
                            slots.enter_context(_lock_file(directory / str(index), fcntl.LOCK_EX | fcntl.LOCK_NB))
                            slot_count -= 1
                            break
                    else:
                        time.sleep(_POLL_INTERVAL_SECONDS)
            yield

    @contextmanager
    def _lock_file(path: Path, operation: int) -> Iterator[None]:
        with path.open("ab") as stream:
            fcntl.flock(stream, operation)
            try:
                yield
            finally:
                fcntl.flock(stream, fcntl.LOCK_UN)  # closing is not enough if a forked worker inherited the descriptor
