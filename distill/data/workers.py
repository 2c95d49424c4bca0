"""Worker processes for work that holds the GIL.

`multiprocessing` would import the caller's `__main__` in each worker, and so rerun a script that has no main guard.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from clip_distill.errors import ClipDistillError


class WorkerProcesses:
    """One process for each thread that calls `call_function`, started on first use."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def call_function[Argument, Result](self, function: Callable[[Argument], Result], argument: Argument) -> Result:
        """Return `function(argument)` from this thread's process. `function` must be importable and must not raise."""
        if (thread_id := threading.get_ident()) not in self._processes:
            self._processes[thread_id] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C reaches only the parent, which closes the pipes
            )
        process = self._processes[thread_id]
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump((function, argument), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (BrokenPipeError, EOFError) as error:
            raise ClipDistillError(
                f"A worker process exited with status {process.wait()}. Run the command again."
            ) from error

    def close(self) -> None:
        for process in self._processes.values():
            process.communicate()


def _serve_requests() -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, argument = pickle.load(sys.stdin.buffer)
            pickle.dump(function(argument), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_requests()
