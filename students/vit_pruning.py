"""Structured pruning of a ViT's blocks, attention heads and MLP units, by their importance on sample images.

A structure's importance is the Fisher information of a gate between its output and that output's mean (Molchanov et al.
2019). What removed heads and units contributed is predicted from the retained ones by ridge regression.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from clip_distill.students.vit import VitImageTower, VitShape

_RIDGE_PENALTY = 1e-2


@dataclass
class _Statistics:
    """Sums over the sample, for activations of shape (images, tokens, features)."""

    group_size: int
    """The number of consecutive features that are removed together."""
    has_gram: bool = True
    """Only the regression of removed inputs needs the Gram matrix."""
    row_count: int = 0
    total: Tensor = field(default_factory=lambda: torch.zeros(()))
    gram: Tensor = field(default_factory=lambda: torch.zeros(()))
    importance: Tensor = field(default_factory=lambda: torch.zeros(()))

    @property
    def mean(self) -> Tensor:
        return self.total / self.row_count

    def add_batch(self, activations: Tensor, gradients: Tensor) -> None:
        rows = activations.flatten(0, 1)
        effects = ((activations - rows.mean(0)) * gradients).sum(1).unflatten(1, (-1, self.group_size)).sum(2)
        self.importance = self.importance + effects.square().sum(0)
        self.total, self.row_count = self.total + rows.sum(0), self.row_count + len(rows)
        if self.has_gram:
            self.gram = self.gram + rows.T @ rows


def prune_vit(tower: VitImageTower, target: VitShape, batches: Iterable[Tensor]) -> None:
    """Reduce `tower` in place to `target`, which is nowhere larger. `batches` hold uint8 pixels on its device."""
    backbone = tower.backbone
    blocks: list[Any] = list(backbone.blocks)
    statistics = _measure_statistics(tower, batches)
    # The first block stays, so that every removed one has a predecessor to take over its mean output.
    ranked_blocks = sorted(blocks[1:], key=lambda block: float(statistics[block].importance), reverse=True)
    retained_blocks: list[Any] = []
    with torch.no_grad():
        for block in blocks:
            if block in ranked_blocks[target.layer_count - 1 :]:
                retained_blocks[-1].mlp_output.bias += statistics[block].mean
                continue
            features = _prune_inputs(block.attention_output, statistics[block.attention_output], target.head_count)
            attention_size = block.qkv.out_features // 3
            _select_outputs(block.qkv, torch.cat([features + part * attention_size for part in range(3)]))
            units = _prune_inputs(block.mlp_output, statistics[block.mlp_output], target.mlp_size)
            _select_outputs(block.mlp_input, units)
            retained_blocks.append(block)
    backbone.blocks = nn.ModuleList(retained_blocks)
    backbone.set_shape(target)


def _measure_statistics(tower: VitImageTower, batches: Iterable[Tensor]) -> dict[nn.Module, _Statistics]:
    """Return the statistics of each block's residual, and of the inputs of its two output projections."""
    statistics: dict[nn.Module, _Statistics] = {}
    block: Any
    for block in tower.backbone.blocks:
        statistics[block] = _Statistics(block.config.hidden_size, has_gram=False)
        statistics[block.attention_output] = _Statistics(block.config.head_dim)
        statistics[block.mlp_output] = _Statistics(1)
    generator = torch.Generator().manual_seed(0)
    recorded: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record_activations(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Store the gated activations, and the tensor that has their gradient."""
        recorded[module] = (inputs[0], inputs[0]) if isinstance(module, nn.Linear) else (output - inputs[0], output)

    for pixels in batches:
        with ExitStack() as hooks:
            for module in statistics:
                hooks.enter_context(module.register_forward_hook(record_activations))
            embeddings = tower(pixels)
        # A random projection estimates the squared Jacobian in one backward pass.
        directions = torch.randn(embeddings.shape, generator=generator).to(embeddings)
        gradients = torch.autograd.grad(embeddings, [tensor for _, tensor in recorded.values()], directions)
        for (module, (activations, _)), gradient in zip(recorded.items(), gradients, strict=True):
            statistics[module].add_batch(activations.detach(), gradient)
    return statistics


def _prune_inputs(layer: nn.Linear, statistics: _Statistics, group_count: int) -> Tensor:
    """Keep the `group_count` most important groups of the inputs of `layer`, and return their features' indices."""
    is_retained = torch.zeros_like(statistics.importance, dtype=torch.bool)
    is_retained[statistics.importance.topk(group_count).indices] = True
    is_retained = is_retained.repeat_interleave(statistics.group_size)
    if not is_retained.all():
        mean = statistics.mean.cpu().double()
        covariance, mask = statistics.gram.cpu().double() / statistics.row_count - mean.outer(mean), is_retained.cpu()
        regularized = covariance[mask][:, mask]
        regularized.diagonal().add_(_RIDGE_PENALTY * regularized.diagonal().median() + 1e-12)
        coefficients = torch.linalg.solve(regularized, covariance[mask][:, ~mask]).T.float().to(layer.weight)
        weight = layer.weight[:, is_retained] + layer.weight[:, ~is_retained] @ coefficients
        layer.bias.add_(layer.weight @ statistics.mean - weight @ statistics.mean[is_retained])
        layer.weight = nn.Parameter(weight)
    return is_retained.nonzero()[:, 0]


def _select_outputs(layer: nn.Linear, indices: Tensor) -> None:
    layer.weight, layer.bias = nn.Parameter(layer.weight[indices]), nn.Parameter(layer.bias[indices])
