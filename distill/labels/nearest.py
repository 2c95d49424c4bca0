"""Blockwise cosine similarities and exact nearest-neighbor search, on the run's device."""

from collections.abc import Iterator

import numpy as np
import torch
from accelerate import PartialState
from numpy.typing import NDArray
from torch import Tensor

from clip_distill.data.dataset import Indices
from clip_distill.embeddings.store import Embeddings

_MAX_BLOCK_ELEMENTS = 1 << 24


def iterate_similarities(
    embeddings: Embeddings, indices: Indices, candidates: NDArray[np.float32]
) -> Iterator[tuple[Indices, Tensor]]:
    """Yield blocks of `indices`, each with its cosines (block, m) to the unit-norm `candidates` (m, embedding_dim)."""
    device = PartialState().device
    candidate_tensor = torch.from_numpy(candidates).to(device)
    block_size = max(1, _MAX_BLOCK_ELEMENTS // max(candidates.shape))
    for start in range(0, len(indices), block_size):
        block = indices[start : start + block_size]
        yield block, torch.from_numpy(embeddings.get_float16(block)).to(device).float() @ candidate_tensor.T


def find_nearest(
    embeddings: Embeddings, indices: Indices, candidates: NDArray[np.float32], top_k: int
) -> tuple[NDArray[np.float32], Indices]:
    """Find the `top_k` nearest `candidates` (m, embedding_dim) of each of the n items in `indices`.

    Returns the cosines and the candidate indices, both (n, min(top_k, m)), in descending order of cosine.
    """
    top_k = min(top_k, len(candidates))
    results = [similarities.topk(top_k) for _, similarities in iterate_similarities(embeddings, indices, candidates)]
    if not results:
        return np.zeros((0, top_k), np.float32), np.zeros((0, top_k), np.intp)
    cosines, candidate_indices = (torch.cat(blocks).cpu().numpy() for blocks in zip(*results, strict=True))
    return cosines, candidate_indices


def sample_indices(indices: Indices, max_count: int) -> Indices:
    """Return a sorted, deterministic sample of at most `max_count` of `indices`."""
    return np.sort(np.random.default_rng(0).permutation(indices)[:max_count])
