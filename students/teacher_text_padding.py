"""Approximate the padding of a bidirectional text encoder, such as SigLIP's.

SigLIP pads every text to its context length, computes in the padding, and pools the last position, so the padding
cannot be cut. Instead, only the text's tokens and some active padding positions are computed. In each layer, the keys
and values of the other positions are predicted: their mean for texts of similar length, plus a linear regression on
the active positions' deviations from theirs.

The computed positions are called slots. Slot 0 is the last position.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from clip_distill.logging import create_progress_bar

_BUCKET_MAX_LENGTHS = (3, 5, 8, 12, 17)
"""Texts in one length bucket share their means. A last bucket holds all longer texts. Stored students depend on it."""
_BUCKET_COUNT = len(_BUCKET_MAX_LENGTHS) + 1
_TEXTS_PER_BUCKET = 24
_BATCH_SIZE = 8
_RIDGE_PENALTY = 1e-2

KeyValueTransform = Callable[[int, Tensor], Tensor]
"""Takes a layer index and the slots' concatenated keys and values, and returns those to attend to."""
ExactEncoder = Callable[[Tensor, KeyValueTransform], Tensor]
"""Maps token ids (n, context_length) to embeddings (n, embedding_dim), computing every position."""


@dataclass(frozen=True)
class PaddingConfig:
    """Its fields are stored in `student.json`."""

    base_count: int
    """The active padding positions of an empty text."""
    token_stride: int
    """A text gets one more for each this many tokens."""

    def count_slots[Count: (int, Tensor)](self, token_count: Count) -> Count:
        return self.base_count + token_count + token_count // self.token_stride


class PaddingStatistics(NamedTuple):
    means: Tensor  # (layers, positions, key_value_size)
    covariances: Tensor  # (layers, positions, positions)
    sensitivities: Tensor  # (layers, positions, positions): the Gram matrices of the embedding's gradients


class _LayerPredictor(nn.Module):
    means: Tensor
    weights: Tensor

    def __init__(self, length_count: int, context_length: int, key_value_size: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(_BUCKET_COUNT * context_length, key_value_size))
        self.register_buffer("weights", torch.zeros(length_count, context_length, context_length))


class PaddingPredictor(nn.Module):
    """Its tables are indexed by a text's own length, so an embedding does not depend on the rest of the batch."""

    slot_positions: Tensor
    mean_offsets: Tensor

    def __init__(self, config: PaddingConfig, context_length: int, layer_count: int, key_value_size: int) -> None:
        super().__init__()
        self.config, self.context_length = config, context_length
        # From the last of these lengths on, every position is computed.
        lengths = range(bisect_left(range(context_length), context_length, key=config.count_slots) + 1)
        self.register_buffer("slot_positions", torch.arange(context_length).roll(1).repeat(len(lengths), 1))
        offsets = [bisect_left(_BUCKET_MAX_LENGTHS, length) * context_length for length in lengths]
        self.register_buffer("mean_offsets", torch.tensor(offsets), persistent=False)
        self.layers = nn.ModuleList(
            _LayerPredictor(len(lengths), context_length, key_value_size) for _ in range(layer_count)
        )

    def forward(self, attention_mask: Tensor) -> tuple[Tensor, KeyValueTransform]:
        """Return the slots' positions (n, slots), and the transform that predicts the other positions."""
        slot_count = torch.sym_min(self.context_length, self.config.count_slots(attention_mask.shape[1]))
        lengths = attention_mask.sum(1).clamp(max=len(self.slot_positions) - 1)
        slots, all_positions = (torch.arange(size, device=lengths.device) for size in (slot_count, self.context_length))
        positions = self.slot_positions[lengths].index_select(1, slots)
        # A text that is shorter than its batch leaves slots unused.
        is_used = slots < self.config.count_slots(lengths[:, None])
        selection = ((all_positions[:, None] == positions[:, None]) & is_used[:, None]).float()
        offsets = self.mean_offsets[lengths][:, None]
        slot_rows, all_rows = offsets + positions, offsets + all_positions

        def predict_keys_values(layer_index: int, keys_values: Tensor) -> Tensor:
            layer = self.layers[layer_index]
            assert isinstance(layer, _LayerPredictor)
            weights = selection + layer.weights.index_select(0, lengths).index_select(2, slots)
            deviations = keys_values - functional.embedding(slot_rows, layer.means)
            return (functional.embedding(all_rows, layer.means) + weights @ deviations).to(keys_values.dtype)

        return positions, predict_keys_values

    def fit_tables(self, statistics: PaddingStatistics) -> None:
        """Choose the active positions and fit the predictions. `statistics` has a leading axis of buckets."""
        for layer, means in zip(self.layers, statistics.means.transpose(0, 1), strict=True):
            layer.get_buffer("means").copy_(means.flatten(0, 1))
        for length in range(len(self.slot_positions) - 1):
            bucket_index = bisect_left(_BUCKET_MAX_LENGTHS, length)
            self._fit_length(length, PaddingStatistics(*(values[bucket_index] for values in statistics)))

    def _fit_length(self, length: int, statistics: PaddingStatistics) -> None:
        active = _select_active_positions(statistics, length, self.config.count_slots(length) - length)
        inactive = [position for position in range(length, self.context_length) if position not in active]
        self.slot_positions[length] = torch.tensor([*active, *range(length), *inactive])
        covariances = statistics.covariances[:, active]
        regularized = covariances[:, :, active] + _RIDGE_PENALTY * torch.eye(len(active))
        coefficients = torch.linalg.solve(regularized, covariances[:, :, inactive]).mT
        for layer, layer_coefficients in zip(self.layers, coefficients, strict=True):
            layer.get_buffer("weights")[length, inactive, : len(active)] = layer_coefficients


@torch.no_grad()
def measure_padding(encode: ExactEncoder, token_ids: Tensor, lengths: Tensor) -> PaddingStatistics:
    """Return the statistics of all length buckets, stacked.

    Args:
        encode: The model.
        token_ids: (n, context_length), candidate texts in order of preference. The first is the empty text.
        lengths: (n,), their token counts.
    """
    _, empty_text_means = _record_keys_values(encode, token_ids[:1])
    edges = list(pairwise((-1, *_BUCKET_MAX_LENGTHS, 2 * _BUCKET_MAX_LENGTHS[-1])))
    buckets = []
    for low, high in create_progress_bar("Measuring the teacher's padding", len(edges), iterable=edges, leave=False):
        distances = (lengths[1:] - lengths[1:].clamp(low + 1, high)).abs()
        sample = 1 + distances.argsort(stable=True)[:_TEXTS_PER_BUCKET]
        buckets.append(_measure_bucket(encode, token_ids[sample], lengths[sample], torch.cat(empty_text_means)))
    return PaddingStatistics(*map(torch.stack, zip(*buckets, strict=True)))


def _record_keys_values(encode: ExactEncoder, token_ids: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the embeddings, and each layer's keys and values (n, positions, key_value_size)."""
    recorded = []

    def record_layer(_: int, keys_values: Tensor) -> Tensor:
        recorded.append(keys_values)
        return keys_values

    return encode(token_ids, record_layer), recorded


def _measure_bucket(
    encode: ExactEncoder, token_ids: Tensor, lengths: Tensor, fallback_means: Tensor
) -> PaddingStatistics:
    """Measure the padding of the texts. A position that is padding in none of them gets `fallback_means`."""
    generator = torch.Generator().manual_seed(0)
    is_padding = (torch.arange(token_ids.shape[1]) >= lengths[:, None])[:, None, :, None]
    batches, sensitivities, feature_weights = [], torch.zeros(()), torch.zeros(())
    for batch_ids, batch_mask in zip(token_ids.split(_BATCH_SIZE), is_padding.split(_BATCH_SIZE), strict=True):
        with torch.enable_grad():
            embeddings, recorded = _record_keys_values(encode, batch_ids)
            # A random projection estimates the squared Jacobian in one backward pass.
            directions = torch.randn(embeddings.shape, generator=generator)
            gradients = torch.stack(torch.autograd.grad(functional.normalize(embeddings), recorded, directions), 1)
        gradients *= batch_mask
        sensitivities = sensitivities + (gradients @ gradients.mT).sum(0)
        feature_weights = feature_weights + gradients.square().sum((0, 2))[:, None]
        batches.append(torch.stack(recorded, 1) * batch_mask)
    keys_values, counts = torch.cat(batches), is_padding.sum(0)
    means = torch.where(counts > 0, keys_values.sum(0) / counts, fallback_means)
    deviations = keys_values.sub_(means).mul_(is_padding * feature_weights.sqrt())
    covariances = (deviations @ deviations.mT).sum(0)
    # Unit mean variance, so that one penalty suits every layer. The sensitivities take over the scale.
    variances = covariances.diagonal(0, 1, 2).mean(1)[:, None, None].clamp(min=1e-20)
    scales = variances / feature_weights.sum(2, keepdim=True).clamp(min=1e-20)
    return PaddingStatistics(means, covariances / variances, sensitivities * scales)


def _select_active_positions(statistics: PaddingStatistics, length: int, count: int) -> list[int]:
    """Return the last position, and then greedily those that most reduce the embedding's first-order error."""
    is_padding = torch.arange(statistics.covariances.shape[1]) >= length
    residuals, sensitivities = statistics.covariances, statistics.sensitivities * (is_padding & is_padding[:, None])
    active = [len(is_padding) - 1]
    while len(active) < count:
        column = residuals[:, :, active[-1], None]
        residuals = residuals - column * column.mT / (column[:, active[-1], None] + _RIDGE_PENALTY)
        gains = ((sensitivities @ residuals * residuals).sum(1) / (residuals.diagonal(0, 1, 2) + _RIDGE_PENALTY)).sum(0)
        gains[:length] = gains[active] = -torch.inf
        active.append(int(gains.argmax()))
    return active
