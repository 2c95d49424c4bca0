"""Prepare batches in worker processes, and upload them from pinned memory on a side stream."""

import gc
import os
import shutil
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

_PREFETCH_FACTOR = 2
_MAX_WORKERS = 16
_ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class PackedBatch:
    """A batch's tensors as one tensor of bytes, since each tensor costs an IPC connection and an upload."""

    layout: Any  # the batch, with its tensors on the meta device
    segment_sizes: list[int]  # each tensor's bytes, and then its alignment padding
    data: Tensor

    @classmethod
    def pack(cls, batch: Any) -> Self:
        segments: list[Tensor] = []

        def append_tensor(tensor: Tensor) -> Tensor:
            content = torch.from_numpy(tensor.numpy().ravel().view("u1"))
            segments.extend([content, content.new_zeros(-len(content) % _ALIGNMENT_BYTES)])
            return tensor.to("meta")

        return cls(tree_map_only(Tensor, append_tensor, batch), list(map(len, segments)), torch.cat(segments))

    def pin_memory(self) -> Self:
        return replace(self, data=self.data.pin_memory())

    def unpack(self, device: torch.device, upload_stream: torch.cuda.Stream | None) -> Any:
        if upload_stream is None:
            data = self.data.to(device)
        else:
            with torch.cuda.stream(upload_stream):
                data = self.data.to(device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(upload_stream)
            data.record_stream(torch.cuda.current_stream())
        segments = iter(data.split(self.segment_sizes)[::2])
        return tree_map_only(Tensor, lambda meta: next(segments).view(meta.dtype).view(meta.shape), self.layout)


class _StepDataset(Dataset[PackedBatch]):
    def __init__(self, prepare_batch: Callable[[int], Any]) -> None:
        self._prepare_batch = prepare_batch

    def __getitem__(self, step: int) -> PackedBatch:
        return PackedBatch.pack(self._prepare_batch(step))


def prefetch_batches[Prepared](
    prepare_batch: Callable[[int], Prepared], first_step: int, worker_count: int | None, device: torch.device
) -> Generator[Prepared]:
    """Yield `prepare_batch(step)` on `device` for each step from `first_step`. It never ends, so close it.

    Args:
        prepare_batch: Returns host tensors in any nesting of tuples and dicts.
        worker_count: The number of worker processes. None takes the idle cores beside a CUDA device.
    """
    dataset, is_cuda = _StepDataset(prepare_batch), device.type == "cuda"
    if sys.platform != "linux":
        worker_count = 0
    elif worker_count is None:
        worker_count = _count_spare_workers(len(dataset[first_step].data)) if is_cuda else 0
    if is_cuda:
        gc.collect()  # a forked worker that collected an unreachable CUDA tensor would crash
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=range(first_step, sys.maxsize),
        num_workers=worker_count,
        prefetch_factor=_PREFETCH_FACTOR if worker_count else None,
        multiprocessing_context="fork" if worker_count else None,  # to share the dataset and the decoded images
        worker_init_fn=lambda _: os.setpgrp(),  # a signal to the process group must not kill them while the run saves
        pin_memory=is_cuda,
    )
    upload_stream = torch.cuda.Stream(device) if is_cuda else None
    return (packed.unpack(device, upload_stream) for packed in loader)


def _count_spare_workers(batch_bytes: int) -> int:
    """Return as many as there are idle cores, and room in the shared memory that carries their batches."""
    free_bytes = shutil.disk_usage("/dev/shm").free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(torch.get_num_threads() - 1, _MAX_WORKERS, int(free_bytes / ((_PREFETCH_FACTOR + 2) * batch_bytes)))
