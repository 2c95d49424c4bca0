"""A text tower that starts from the teacher's weights, and is faster because it computes fewer positions."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from clip_distill.config.students import PruningConfig
from clip_distill.students import pruning
from clip_distill.students.teacher_text_padding import (
    KeyValueTransform,
    PaddingConfig,
    PaddingPredictor,
    PaddingStatistics,
    measure_padding,
)
from clip_distill.students.towers import StudentTextTower
from clip_distill.students.transformer import BlockConfig, TransformerBlock, compute_attention

_CONFIG_KEY = "teacher_text"
_LAYER_SAMPLE_SIZE = 16
_MASKED_LOGIT = -1e4


@dataclass(frozen=True)
class TextEncoderConfig:
    """Its fields are stored in `student.json`."""

    vocabulary_size: int
    context_length: int
    is_causal: bool
    """A causal encoder pools its end-of-text token. A bidirectional one pools the last position of its padding."""


class TextEncoder(nn.Module):
    """The weights of a CLIP or SigLIP text encoder."""

    def __init__(self, config: TextEncoderConfig, blocks: Sequence[TransformerBlock], embedding_dim: int) -> None:
        super().__init__()
        size = blocks[0].config.hidden_size
        self.config, self._uses_checkpointing = config, False
        self.token_embedding = nn.Embedding(config.vocabulary_size, size)
        self.position_embedding = nn.Embedding(config.context_length, size)
        self.blocks: Any = nn.ModuleList(blocks)
        self.final_norm = nn.LayerNorm(size, blocks[0].config.norm_eps)
        self.projection = nn.Linear(size, embedding_dim)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        return self.token_embedding(token_ids) + self.position_embedding.weight[: token_ids.shape[1]]

    def set_grad_checkpointing(self, enable: bool) -> None:
        self._uses_checkpointing = enable

    def forward(self, states: Tensor, pooled_slots: Tensor, transform: KeyValueTransform | None = None) -> Tensor:
        """Map `states` (n, slots, hidden_size) to the embeddings (n, embedding_dim) at `pooled_slots` (n,)."""
        apply_block: Any = self._apply_block
        if self._uses_checkpointing:
            apply_block = partial(checkpoint, apply_block, use_reentrant=False)
        for index in range(len(self.blocks)):
            states = apply_block(index, states, pooled_slots, transform)
        return self.projection(self.final_norm(states[:, 0]))

    def _apply_block(
        self, index: int, states: Tensor, pooled_slots: Tensor, transform: KeyValueTransform | None
    ) -> Tensor:
        block, slots = self.blocks[index], torch.arange(states.shape[1], device=states.device)
        size, query_slots, bias = block.attention_output.in_features, slots[None], None
        queries, keys_values = block.qkv(block.attention_norm(states)).split([size, 2 * size], -1)
        if index == len(self.blocks) - 1:  # no later layer reads the other slots
            query_slots = pooled_slots[:, None]
            states, queries = _gather_slots(states, query_slots), _gather_slots(queries, query_slots)
        if self.config.is_causal:
            bias = torch.where(slots > query_slots[:, None, :, None], _MASKED_LOGIT, 0.0).to(queries.dtype)
        parts = queries, *(transform(index, keys_values) if transform else keys_values).split(size, -1)
        queries, keys, values = (part.unflatten(-1, (-1, block.config.head_dim)).transpose(1, 2) for part in parts)
        return block.apply_mlp(states + block.attention_output(compute_attention(queries, keys, values, bias)))


def _gather_slots(states: Tensor, slots: Tensor) -> Tensor:
    """Select `slots` (n, m) from `states` (n, positions, size)."""
    return states.gather(1, slots[:, :, None].expand(-1, -1, states.shape[2]))


class TeacherTextTower(StudentTextTower):
    """It equals the teacher's text tower until `reduce_padding` or `prune` is called."""

    backbone: TextEncoder
    backbone_learning_rate_scale = 0.05

    def __init__(self, backbone: TextEncoder, tokenizer: Tokenizer) -> None:
        super().__init__(backbone, tokenizer, backbone.projection.out_features)
        self.padding_predictor: PaddingPredictor | None = None

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return _CONFIG_KEY in config

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        stored = config[_CONFIG_KEY]
        blocks = [TransformerBlock(BlockConfig(**block)) for block in stored["blocks"]]
        tower = cls(TextEncoder(TextEncoderConfig(**stored["encoder"]), blocks, config["width"]), tokenizer)
        if stored["padding"]:
            tower.padding_predictor = tower._create_padding_predictor(PaddingConfig(**stored["padding"]))
        return tower

    def to_config(self) -> dict[str, Any]:
        return {
            _CONFIG_KEY: {
                "encoder": asdict(self.backbone.config),
                "blocks": [asdict(block.config) for block in self.backbone.blocks],
                "padding": asdict(self.padding_predictor.config) if self.padding_predictor else None,
            }
        }

    def project(self, *inputs: Tensor) -> Tensor:
        token_ids, attention_mask = inputs
        if self.backbone.config.is_causal:
            # Like the teacher, at the first end-of-text token. It is also the last of a text's tokens.
            end_ids = token_ids.gather(1, attention_mask.sum(1, keepdim=True) - 1)
            return self.backbone(self.backbone.embed_tokens(token_ids), (token_ids == end_ids).int().argmax(1))
        if not self.padding_predictor:
            return self._encode_all_positions(self._pad_to_context(token_ids))
        positions, transform = self.padding_predictor(attention_mask)
        states = _gather_slots(self.backbone.embed_tokens(self._pad_to_context(token_ids)), positions)
        return self.backbone(states, torch.zeros_like(positions[:, 0]), transform)

    def measure_padding(self, texts: Sequence[str]) -> PaddingStatistics:
        """Measure on the first `texts` of each length. Only a bidirectional encoder computes its padding."""
        token_ids, attention_mask = self.prepare_inputs(["", *texts])
        return measure_padding(self._encode_all_positions, self._pad_to_context(token_ids), attention_mask.sum(1))

    def reduce_padding(self, config: PaddingConfig, statistics: PaddingStatistics) -> None:
        """Compute only the padding positions of `config`."""
        self.padding_predictor = self._create_padding_predictor(config)
        self.padding_predictor.fit_tables(statistics)

    def prune(self, config: PruningConfig, texts: Sequence[str]) -> None:
        encoder = self.backbone
        if config.layers and config.layers < len(encoder.blocks):
            self._prune_layers(config.layers, pruning.sample_texts(texts, _LAYER_SAMPLE_SIZE))
        if config.vocabulary is not None:
            pruning.prune_token_embedding(self, encoder.token_embedding, config.vocabulary, texts)
            encoder.config = replace(encoder.config, vocabulary_size=encoder.token_embedding.num_embeddings)
        if config.width < 1:
            projections = [(block.mlp_input, block.mlp_output) for block in encoder.blocks]
            pruning.prune_projections(self, projections, config.width, texts)
            for block in encoder.blocks:
                block.config = replace(block.config, mlp_size=block.mlp_input.out_features)

    @torch.no_grad()
    def _prune_layers(self, layer_count: int, texts: Sequence[str]) -> None:
        """Keep the `layer_count` layers whose removal changes the embeddings of `texts` most."""
        inputs = self.prepare_inputs(texts)
        owners = [(self.backbone, "blocks"), *([(self.padding_predictor, "layers")] if self.padding_predictor else [])]
        all_layers = [list(getattr(owner, name)) for owner, name in owners]
        expected, indices = self(*inputs), range(len(self.backbone.blocks))

        def select_layers(retained: Sequence[int]) -> None:
            for (owner, name), layers in zip(owners, all_layers, strict=True):
                setattr(owner, name, nn.ModuleList(layers[index] for index in retained))

        def measure_similarity_without(removed: int) -> float:
            select_layers([index for index in indices if index != removed])
            return float((self(*inputs) * expected).sum())

        select_layers(sorted(sorted(indices, key=measure_similarity_without)[:layer_count]))

    def _create_padding_predictor(self, config: PaddingConfig) -> PaddingPredictor:
        blocks = self.backbone.blocks
        key_value_size = 2 * blocks[0].attention_output.in_features
        return PaddingPredictor(config, self.backbone.config.context_length, len(blocks), key_value_size)

    def _pad_to_context(self, token_ids: Tensor) -> Tensor:
        # Padded by the whole context length and cut, which exports without a constraint on the input's length.
        context_length = self.backbone.config.context_length
        return functional.pad(token_ids, (0, context_length), value=self.tokenizer.padding["pad_id"])[
            :, :context_length
        ]

    def _encode_all_positions(self, token_ids: Tensor, transform: KeyValueTransform | None = None) -> Tensor:
        last_slots = torch.full_like(token_ids[:, 0], token_ids.shape[1] - 1)
        return self.backbone(self.backbone.embed_tokens(token_ids), last_slots, transform)
