"""A vision transformer for any resolution, as a student's image tower."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students.backbones import HeadedImageTower, ProjectionHead
from clip_distill.students.transformer import BlockConfig, TransformerBlock, compute_attention

type Pooling = Literal["class", "class_and_mean", "attention"]


@dataclass(frozen=True)
class VitConfig:
    """Its fields are stored in `student.json`."""

    patch_size: int
    prefix_token_count: int
    """Class and register tokens."""
    has_input_norm: bool
    pooling: Pooling
    layer_count: int
    block: BlockConfig
    pool_mlp_size: int
    """The MLP size of the attention pooling, which is never pruned."""


class VitShape(NamedTuple):
    """The sizes that pruning reduces."""

    layer_count: int
    head_count: int
    mlp_size: int


class AttentionPool(TransformerBlock):
    """SigLIP's pooling: one learned query attends to all tokens, and an MLP follows."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        del self.attention_norm, self.qkv
        self.query = nn.Parameter(torch.zeros(1, config.head_count, 1, config.head_dim))
        self.key_value = nn.Linear(config.hidden_size, 2 * config.hidden_size)

    def forward(self, states: Tensor, attention_bias: Tensor | None = None) -> Tensor:
        shape = self.config.head_count, self.config.head_dim
        keys, values = (part.unflatten(-1, shape).transpose(1, 2) for part in self.key_value(states).chunk(2, -1))
        attended = compute_attention(self.query.to(keys.dtype).expand(keys.shape[0], -1, -1, -1), keys, values)
        return self.apply_mlp(self.attention_output(attended))[:, 0]


class VisionTransformer(nn.Module):
    """Token i is patch `patch_indices[i]` plus `position_embeddings[i]`, so a patch may feed several tokens."""

    patch_indices: Tensor

    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        self.config, size, eps = config, config.block.hidden_size, config.block.norm_eps
        self.patch_embedding = nn.Conv2d(3, size, config.patch_size, config.patch_size)
        self.prefix_tokens = nn.Parameter(torch.zeros(config.prefix_token_count, size))
        self.position_embeddings = nn.Parameter(torch.zeros(0, size))
        self.register_buffer("patch_indices", torch.zeros(0, dtype=torch.int64))
        self.input_norm = nn.LayerNorm(size, eps) if config.has_input_norm else nn.Identity()
        self.blocks = nn.ModuleList(TransformerBlock(config.block) for _ in range(config.layer_count))
        self.output_norm = nn.LayerNorm(size, eps)
        pool_config = replace(config.block, head_count=size // config.block.head_dim, mlp_size=config.pool_mlp_size)
        self.attention_pool = AttentionPool(pool_config) if config.pooling == "attention" else None
        self.register_load_state_dict_pre_hook(_adopt_stored_sizes)

    @property
    def feature_dim(self) -> int:
        return self.config.block.hidden_size * (2 if self.config.pooling == "class_and_mean" else 1)

    @property
    def token_count(self) -> int:
        return self.config.prefix_token_count + len(self.patch_indices)

    @property
    def shape(self) -> VitShape:
        return VitShape(self.config.layer_count, self.config.block.head_count, self.config.block.mlp_size)

    def set_shape(self, shape: VitShape) -> None:
        """Drop the last blocks and resize the others. A weight that does not have its new size yet is uninitialized."""
        block_config = replace(self.config.block, head_count=shape.head_count, mlp_size=shape.mlp_size)
        self.config = replace(self.config, layer_count=shape.layer_count, block=block_config)
        del self.blocks[shape.layer_count :]
        block: Any
        for block in self.blocks:
            block.resize_layers(block_config)

    def set_tokens(self, patch_indices: Tensor, position_embeddings: Tensor) -> None:
        self.patch_indices = patch_indices.to(self.patch_indices, copy=True)
        self.position_embeddings.data = position_embeddings.detach().to(self.position_embeddings, copy=True)

    @torch.no_grad()
    def scale_attention_logits(self, factor: float) -> None:
        """Multiply every layer's queries by `factor`, in the weights."""
        block: Any
        for block in self.blocks:
            for parameter in block.qkv.parameters():
                parameter[: len(parameter) // 3] *= factor
        if self.attention_pool:
            self.attention_pool.query.mul_(factor)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized `images` (n, 3, size, size) to features (n, feature_dim)."""
        patches = self.patch_embedding(images).flatten(2).transpose(1, 2)
        states = patches.index_select(1, self.patch_indices) + self.position_embeddings
        if self.config.prefix_token_count:
            states = torch.cat([self.prefix_tokens.expand(states.shape[0], -1, -1), states], 1)
        states = self.input_norm(states)
        for block in self.blocks:
            states = block(states)
        states = self.output_norm(states)
        if self.attention_pool:
            return self.attention_pool(states)
        if self.config.pooling == "class":
            return states[:, 0]
        return torch.cat([states[:, 0], states[:, self.config.prefix_token_count :].mean(1)], 1)


def _adopt_stored_sizes(module: VisionTransformer, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A checkpoint may be partly pruned. Its token layout was chosen by measurement, possibly on other hardware."""
    layer_count = sum(f"{prefix}blocks.{index}.qkv.bias" in state_dict for index in range(len(module.blocks)))
    qkv_size, mlp_size = (len(state_dict[f"{prefix}blocks.0.{name}.bias"]) for name in ("qkv", "mlp_input"))
    module.set_shape(VitShape(layer_count, qkv_size // (3 * module.config.block.head_dim), mlp_size))
    module.set_tokens(state_dict[f"{prefix}patch_indices"], state_dict[f"{prefix}position_embeddings"])


class VitImageTower(HeadedImageTower):
    backbone_learning_rate_scale = 0.1

    def __init__(self, backbone: VisionTransformer, preprocess: PreprocessConfig, embedding_dim: int) -> None:
        super().__init__(preprocess)
        self.backbone, self.head = backbone, ProjectionHead(backbone.feature_dim, embedding_dim)

    @property
    def architecture(self) -> dict[str, Any]:  # type: ignore[override]
        return {"vit": asdict(self.backbone.config)}

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return "vit" in config.get("image", {})

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        stored = config["image"]["vit"]
        backbone = VisionTransformer(VitConfig(**{**stored, "block": BlockConfig(**stored["block"])}))
        tower = cls(backbone, PreprocessConfig.from_json(config["preprocess"]), config["width"])
        tower.restore_calibration_layers(config)
        return tower

    def freeze_pretrained_layers(self, frozen_fraction: float) -> None:
        """Freeze the first `frozen_fraction` of the blocks, and the embeddings below them."""
        backbone = self.backbone
        if frozen_count := math.floor(frozen_fraction * len(backbone.blocks)):
            embeddings = backbone.patch_embedding, backbone.prefix_tokens, backbone.position_embeddings
            for part in (*embeddings, backbone.input_norm, backbone.blocks[:frozen_count]):
                part.requires_grad_(False)

    def extract_features(self, *inputs: Tensor) -> Tensor:
        return self.backbone(self.normalize_pixels(*inputs))
