"""Student towers that put a projection head on a pretrained timm or transformers backbone."""

import math
from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
from timm.models import group_parameters
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from clip_distill.config.students import PruningConfig
from clip_distill.models.teacher_towers import strip_private_keys
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students import pruning
from clip_distill.students.towers import StudentImageTower, StudentTextTower


class HubnessCorrection(nn.Module):
    """Shifts each embedding along `axis`, by an offset that a two-layer MLP predicts from the embedding."""

    axis: Tensor

    def __init__(self, embedding_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(embedding_dim, hidden_dim), nn.Linear(hidden_dim, 1)
        self.register_buffer("axis", torch.zeros(embedding_dim))

    def predict_offset(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` (n, embedding_dim) to offsets (n, 1)."""
        return self.out(self.hidden(embeddings).relu())

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings - self.predict_offset(embeddings) * self.axis


class ProjectionHead(nn.Module):
    """A linear map of standardized features, so that one learning rate suits any backbone's scale."""

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, feature_dim: int, embedding_dim: int) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(feature_dim))
        self.register_buffer("feature_std", torch.ones(feature_dim))
        self.linear = nn.Linear(feature_dim, embedding_dim)
        self.hubness_correction: HubnessCorrection | None = None

    def forward(self, features: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        """Map `features` (n, feature_dim) to fp32 (n, embedding_dim). `dropout_mask` has the shape of `features`."""
        with torch.autocast(features.device.type, enabled=False):
            standardized = (features.float() - self.feature_mean) / self.feature_std
            embeddings = self.linear(standardized if dropout_mask is None else standardized * dropout_mask)
            return self.hubness_correction(embeddings) if self.hubness_correction else embeddings


class HeadedImageTower(StudentImageTower):
    """A backbone's pooled features under a projection head, which calibration may extend."""

    head: ProjectionHead

    def to_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"image": self.architecture}
        if self.head.hubness_correction:
            config["leveller"] = self.head.hubness_correction.hidden.out_features
        return config

    def restore_calibration_layers(self, config: dict[str, Any]) -> None:
        if hidden_dim := config.get("leveller"):
            self.head.hubness_correction = HubnessCorrection(config["width"], hidden_dim)

    def reset_calibration(self) -> None:
        self.head.hubness_correction = None

    def extract_features(self, *inputs: Tensor) -> Tensor:
        """Return the backbone's pooled features, (n, feature_dim)."""
        raise NotImplementedError

    def project(self, *inputs: Tensor) -> Tensor:
        pixels, *dropout_mask = inputs
        return self.head(self.extract_features(pixels), *dropout_mask)


class TimmImageTower(HeadedImageTower):
    def __init__(
        self, backbone: Any, architecture: dict[str, Any], preprocess: PreprocessConfig, embedding_dim: int
    ) -> None:
        """`backbone` has the layers of `timm.create_model(**architecture, num_classes=0)`."""
        super().__init__(preprocess)
        self.architecture = architecture
        # Layers after the pooling are fitted to ImageNet's classes, and the features before them transfer better.
        self.uses_pre_head_features = (
            hasattr(backbone, "conv_head") and backbone.head_hidden_size != backbone.num_features
        )
        if self.uses_pre_head_features:
            backbone.conv_head = backbone.norm_head = nn.Identity()
        self.backbone = backbone.eval().to(memory_format=torch.channels_last)
        with torch.no_grad():
            probe = torch.zeros(1, preprocess.size, preprocess.size, 3, dtype=torch.uint8)
            self.head = ProjectionHead(self.extract_features(probe).shape[1], embedding_dim)

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return "model_name" in config.get("image", {})

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        backbone = timm.create_model(**config["image"], num_classes=0)
        tower = cls(backbone, config["image"], PreprocessConfig.from_json(config["preprocess"]), config["width"])
        tower.restore_calibration_layers(config)
        return tower

    def freeze_pretrained_layers(self, frozen_fraction: float) -> None:
        """Freeze the first `frozen_fraction` of the backbone's stages."""
        stages = group_parameters(self.backbone, self.backbone.group_matcher(coarse=True), return_values=True)
        for index in sorted(stages)[: math.floor(frozen_fraction * len(stages))]:
            for parameter in stages[index]:
                parameter.requires_grad_(False)

    def extract_features(self, *inputs: Tensor) -> Tensor:
        feature_maps = self.backbone.forward_features(self.normalize_pixels(*inputs))
        if self.uses_pre_head_features:
            return feature_maps.mean((2, 3))
        return self.backbone.forward_head(feature_maps, pre_logits=True)


class TransformersTextTower(StudentTextTower):
    def __init__(self, model: Any, tokenizer: Tokenizer, embedding_dim: int) -> None:
        """`model` is a transformers model. Of an encoder-decoder, only the encoder is used."""
        super().__init__(model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer, embedding_dim)
        self.config = model.config
        if getattr(self.backbone, "pooler", None) is not None:
            self.backbone.pooler = None
        self.head = ProjectionHead(model.config.hidden_size, embedding_dim)

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return "model_type" in config.get("text", {})

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        model = AutoModel.from_config(AutoConfig.for_model(**config["text"]), trust_remote_code=False)
        return cls(model, tokenizer, config["width"])

    def to_config(self) -> dict[str, Any]:
        return {"text": strip_private_keys(self.config.to_dict())}

    def prune(self, config: PruningConfig, texts: Sequence[str]) -> None:
        if config.layers:
            pruning.prune_layers(self, config.layers)
        if config.vocabulary is not None:
            pruning.prune_vocabulary(self, config.vocabulary, texts)
        if config.width < 1:
            pruning.prune_feed_forward_units(self, config.width, texts)

    def extract_features(self, *inputs: Tensor) -> Tensor:
        """Return the mean of the last hidden states over unmasked tokens, (n, hidden_size)."""
        token_ids, mask = inputs
        hidden_states = self.backbone(input_ids=token_ids, attention_mask=mask).last_hidden_state.float()
        return (hidden_states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    def project(self, *inputs: Tensor) -> Tensor:
        return self.head(self.extract_features(*inputs))
