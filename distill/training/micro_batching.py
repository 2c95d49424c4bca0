"""The micro-batch size of a process, which halves whenever its device runs out of memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from accelerate.utils.memory import clear_device_cache

from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger
from clip_distill.training.batch import TowerInputs


def is_out_of_memory(error: RuntimeError) -> bool:
    """MPS raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


@dataclass
class MicroBatcher:
    size: int

    def split_inputs(self, inputs: TowerInputs) -> Iterator[TowerInputs]:
        part_count = math.ceil(len(inputs[0]) / self.size)
        return zip(*(tensor.tensor_split(part_count) for tensor in inputs), strict=True)

    def run_with_retry[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`, which must not communicate with other processes, until it fits in memory."""
        while True:
            try:
                return function()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1:
                    raise ClipDistillError(
                        "One item does not fit in the GPU's memory. Free some, or set --train.gradient-checkpointing."
                    ) from None
            self.size //= 2
            logger.info(f"Out of memory. Continuing with the same batch size, in micro-batches of {self.size}.")
            clear_device_cache(garbage_collection=True)
