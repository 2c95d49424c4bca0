"""Copies between the host and a device that do not wait for the device's queued work."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_CUDA_DELAY_STEPS = 2
_RESIDENT_MEMORY_FRACTION = 0.4


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def fits_on_gpu(byte_count: int, device: torch.device) -> bool:
    """Return whether `byte_count` bytes can stay on `device` and leave room for training. False unless it is CUDA."""
    return device.type == "cuda" and byte_count <= _RESIDENT_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]


class DelayedReader[Tag]:
    """Reads each step's scalars two steps later on CUDA, so that the GPU always has work queued; elsewhere at once."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._pending: deque[tuple[Tag, Tensor, torch.cuda.Event | None]] = deque()

    def submit_values(self, tag: Tag, values: Tensor) -> None:
        copy = values.to("cpu", non_blocking=self._is_cuda)
        self._pending.append((tag, copy, torch.cuda.current_stream().record_event() if self._is_cuda else None))

    def read_values(self, flush: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        """Yield the values that are due, in order, or all of them with `flush`."""
        while len(self._pending) > (_CUDA_DELAY_STEPS if self._is_cuda and not flush else 0):
            tag, copy, event = self._pending.popleft()
            if event is not None:
                event.synchronize()
            yield tag, copy.tolist()
