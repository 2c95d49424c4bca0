"""One training step: encode, gather, a pure loss on the embeddings, and their gradients back through the towers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import Modality
from clip_distill.training.batch import StudentBatch, Targets, TowerInputs
from clip_distill.training.micro_batching import MicroBatcher
from clip_distill.training.objective import MAX_LOG_SCALE
from clip_distill.training.phase_model import PhaseModel
from clip_distill.training.sharding import gather_shards, select_shard

type Objective = Callable[[dict[Modality, Tensor], Tensor, StudentBatch, Targets], dict[str, Tensor]]
"""From the student's embeddings, its log scale, the batch and its targets to the weighted loss terms."""


@dataclass
class GradCacheStep:
    """A shard above the micro-batch size is encoded without gradients, and then again in micro-batches.

    See Gao et al. 2021, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".
    """

    model: PhaseModel
    distributed_model: nn.Module
    """`model`, wrapped in DDP if there are several processes."""
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    objective: Objective
    batcher: MicroBatcher
    has_fitted_in_memory: bool = False

    def run_step(self, batch: StudentBatch, targets: Targets, seed: int | None) -> dict[str, Tensor]:
        """Update the weights, and return the loss terms. With `seed` None, the caller has seeded the dropout."""
        # On a CPU, the fused attention's backward pass is far slower than the plain one's.
        with sdpa_kernel(SDPBackend.MATH) if batch.positive_pairs.is_cpu else nullcontext():
            terms = self.compute_gradients(batch, targets, seed)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.model.log_scale.data.clamp_(max=MAX_LOG_SCALE)
        return terms

    def needs_grad_cache(self, batch: StudentBatch) -> bool:
        return any(len(inputs[0]) > self.batcher.size for inputs in batch.inputs.values())

    def compute_gradients(self, batch: StudentBatch, targets: Targets, seed: int | None) -> dict[str, Tensor]:
        """Leave the gradient of the whole batch's loss on every process, and return the loss terms."""
        process_count = PartialState().num_processes
        shards = self.batcher.run_with_retry(lambda: self._encode_shards(batch, seed))
        embeddings = {
            modality: gather_shards(shard, len(targets[modality].valid_mask)).requires_grad_()
            for modality, shard in shards.items()
        }
        log_scale = self.model.log_scale.detach().requires_grad_()
        terms = self.objective(embeddings, log_scale, batch, targets)
        loss = self.scaler.scale(torch.stack(list(terms.values())).sum())
        log_scale_gradient, *gradients = torch.autograd.grad(
            loss, [log_scale, *embeddings.values()], materialize_grads=True
        )
        shard_gradients = {  # multiplied to undo DDP's averaging
            modality: process_count * select_shard(gradient)
            for modality, gradient in zip(embeddings, gradients, strict=True)
        }
        if self.has_fitted_in_memory and process_count > 1 and all(shard.requires_grad for shard in shards.values()):
            self._backward_with_overlap(shards, shard_gradients, log_scale_gradient)
        else:
            self.batcher.run_with_retry(lambda: self._backward_locally(batch, shards, shard_gradients, seed))
            self.distributed_model(log_scale_gradient, 0.0).backward()
        self.has_fitted_in_memory = True
        return {name: term.detach() for name, term in terms.items()}

    def _encode_shards(self, batch: StudentBatch, seed: int | None) -> dict[Modality, Tensor]:
        shards = {}
        for modality, inputs in batch.inputs.items():
            with nullcontext() if len(inputs[0]) <= self.batcher.size else no_grad_forward(self.model):
                shards[modality] = torch.cat(list(self._encode_micro_batches(modality, inputs, seed)))
        return shards

    def _backward_with_overlap(
        self, shards: dict[Modality, Tensor], gradients: dict[Modality, Tensor], log_scale_gradient: Tensor
    ) -> None:
        """DDP reduces each bucket as soon as it is ready, so this pass cannot be repeated."""
        surrogate_loss = sum((shards[modality] * gradient).sum() for modality, gradient in gradients.items())
        try:
            self.distributed_model(log_scale_gradient, surrogate_loss).backward()
        except torch.OutOfMemoryError:
            raise ClipDistillError(
                f"Out of memory at a micro-batch size of {self.batcher.size}. "
                "Run the command again with a lower --train.micro-batch, and it resumes from the last checkpoint."
            ) from None

    def _backward_locally(
        self, batch: StudentBatch, shards: dict[Modality, Tensor], gradients: dict[Modality, Tensor], seed: int | None
    ) -> None:
        """Empties `shards`, so that a retry frees their autograd graphs and encodes the inputs again."""
        self.model.zero_grad()  # an attempt that ran out of memory may have left some
        with_graph = {modality: shard for modality in list(shards) if (shard := shards.pop(modality)).requires_grad}
        for modality, gradient in gradients.items():
            if modality in with_graph:
                outputs = iter([with_graph.pop(modality)])
            else:
                outputs = self._encode_micro_batches(modality, batch.inputs[modality], seed)
            start = 0
            for output in outputs:
                output.backward(gradient[start : start + len(output)])
                start += len(output)

    def _encode_micro_batches(self, modality: Modality, inputs: TowerInputs, seed: int | None) -> Iterator[Tensor]:
        if seed is not None:
            torch.manual_seed(hash((seed, modality == "image")))  # both passes sample the same dropout
        return (self.model.encode_inputs(modality, part) for part in self.batcher.split_inputs(inputs))


@contextmanager
def no_grad_forward(model: nn.Module) -> Iterator[None]:
    """Run forward passes that build no autograd graph, and that update no BatchNorm's running statistics."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm2d) and norm.training}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        with torch.no_grad():
            yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
