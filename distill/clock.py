"""The elapsed time of a run, on which all of its processes can agree."""

import time
from collections.abc import Callable

import torch
from accelerate import PartialState
from accelerate.utils import broadcast


class Clock:
    """The seconds that a run has spent, summed over its resumes."""

    def __init__(self, elapsed_seconds: float = 0.0) -> None:
        self.set_elapsed(elapsed_seconds)

    def set_elapsed(self, elapsed_seconds: float) -> None:
        self._start_time = time.monotonic() - elapsed_seconds

    def get_elapsed(self) -> float:
        return time.monotonic() - self._start_time

    def create_deadline_check(self, deadline: float) -> Callable[[], bool]:
        """Return a function that is true until `deadline` seconds have elapsed."""
        return lambda: self.get_elapsed() < deadline

    def broadcast_elapsed(self) -> float:
        """Return the main process's elapsed time. Every process must call it."""
        state = PartialState()
        if state.num_processes == 1:
            return self.get_elapsed()
        return broadcast(torch.tensor([self.get_elapsed()], device=state.device)).item()
