"""Split a batch among the processes, and join it again."""

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather
from torch import Tensor
from torch.nn.functional import pad

from clip_distill.data.dataset import Indices


def get_shard_indices(item_count: int) -> Indices:
    """Return this process's indices into a batch. Shards are equally long: the last one wraps around to the start."""
    state = PartialState()
    shard_size = -(-item_count // state.num_processes)
    return (state.process_index * shard_size + np.arange(shard_size)) % item_count


def gather_shards(shard: Tensor, item_count: int) -> Tensor:
    """Return the batch (item_count, d) from each process's `shard`, without gradients."""
    return gather(shard.detach())[:item_count]


def select_shard(rows: Tensor) -> Tensor:
    """Return this process's shard of `rows` (n, d), with zeros where the last shard wraps around."""
    state = PartialState()
    return pad(rows, (0, 0, 0, -len(rows) % state.num_processes)).chunk(state.num_processes)[state.process_index]
