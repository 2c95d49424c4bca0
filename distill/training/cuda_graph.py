"""Replay whole training steps as CUDA graphs, since a small student's step is otherwise bound by kernel launches."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from clip_distill.logging import logger
from clip_distill.training.batch import StudentBatch, Targets
from clip_distill.training.grad_cache import GradCacheStep

_WARMUP_STEPS = 2

type _Shapes = tuple[torch.Size, ...]


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    terms: dict[str, Tensor]


class CudaGraphs:
    """Captures one graph for each set of shapes, after eager steps have created the optimizer's state and chosen the
    kernels. After a failed capture, every step of the run is eager."""

    def __init__(self) -> None:
        self._is_enabled = True
        self._stream = torch.cuda.Stream()
        self.reset_graphs()

    def reset_graphs(self) -> None:
        """Free the graphs of a phase."""
        self._captured: dict[_Shapes, _CapturedStep] = {}
        self._eager_step_counts: Counter[_Shapes] = Counter()
        # The graphs can share memory, since they never run at once and none reads what another wrote.
        self._pool = torch.cuda.graph_pool_handle()

    def run_step(self, step: GradCacheStep, batch: StudentBatch, targets: Targets, seed: int) -> dict[str, Tensor]:
        """Do what `step.run_step` does. The next call overwrites the returned tensors."""
        if not self._is_enabled or step.needs_grad_cache(batch):
            return step.run_step(batch, targets, seed)
        torch.cuda.manual_seed(seed)  # a graph reads the generator at each replay
        inputs = tree_leaves((batch, targets))
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captured:
            self._eager_step_counts[shapes] += 1
            if self._eager_step_counts[shapes] <= _WARMUP_STEPS:
                with self._use_capture_stream():
                    return step.run_step(batch, targets, seed)
            try:
                self._captured[shapes] = self._capture_step(step, batch, targets)
            except RuntimeError as error:
                logger.info(f"Training continues without CUDA graphs, since the capture failed: {error}".split("\n")[0])
                self._is_enabled = False
                self.reset_graphs()
                step.optimizer.zero_grad()
                return step.run_step(batch, targets, seed)
        captured = self._captured[shapes]
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        captured.graph.replay()
        return captured.terms

    def _capture_step(self, step: GradCacheStep, batch: StudentBatch, targets: Targets) -> _CapturedStep:
        graph, (batch, targets) = torch.cuda.CUDAGraph(), tree_map(torch.clone, (batch, targets))
        # thread_local: the data loader's thread pins memory meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with self._use_capture_stream(), capture, forbid_synchronization():
            terms = step.run_step(batch, targets, None)
        return _CapturedStep(graph, tree_leaves((batch, targets)), terms)

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Make a synchronizing call raise `RuntimeError`. In a capture, it then fails before it invalidates the stream."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
