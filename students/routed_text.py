"""A small text tower with the teacher's as a fallback, for the queries on which its predicted error is large."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.config.students import PruningConfig
from clip_distill.models.towers import TextTower, normalize_embeddings
from clip_distill.students.backbones import TransformersTextTower
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.towers import StudentTextTower

_CONFIG_KEY = "routed_text"
_STATISTIC_COUNT = 3


class Router(nn.Module):
    """A linear regression of the small tower's log error. It holds moments and coefficients, and no text or token."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.whitening = nn.Linear(feature_dim, feature_dim)
        self.regression = nn.Linear(_STATISTIC_COUNT + feature_dim, 1)

    def describe_queries(self, features: Tensor, outputs: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the regression's inputs (n, 3 + feature_dim).

        They are the logarithms of the squared Mahalanobis distance to the training texts, of the output's squared norm
        and of the token count, and then the small tower's `features`.
        """
        statistics = self.whitening(features).square(), outputs.square(), attention_mask.float()
        return torch.cat([*((values.sum(1, keepdim=True) + 1e-6).log() for values in statistics), features], 1)

    def forward(self, features: Tensor, outputs: Tensor, attention_mask: Tensor) -> Tensor:
        """Return log(predicted error / maximum error), (n,). A query is routed if that is positive."""
        return self.regression(self.describe_queries(features, outputs, attention_mask))[:, 0]


class ScoredTextTower(TextTower):
    """The small tower and the router. Its output is each embedding, followed by the router's score."""

    def __init__(self, tower: TransformersTextTower) -> None:
        super().__init__()
        self.tower, self.router = tower, Router(tower.head.linear.in_features)

    def prepare_inputs(self, items: Sequence[str]) -> tuple[Tensor, ...]:
        return self.tower.prepare_inputs(items)

    def forward(self, *inputs: Tensor) -> Tensor:
        features = self.tower.extract_features(*inputs)
        outputs = self.tower.head(features)
        return torch.cat([normalize_embeddings(outputs), self.router(features, outputs, inputs[1])[:, None]], 1)


class RoutedTextTower(StudentTextTower):
    """Both towers read the teacher's token ids. Only the small one trains, on its own."""

    backbone: ScoredTextTower

    def __init__(self, small: TransformersTextTower, fallback: TeacherTextTower) -> None:
        super().__init__(ScoredTextTower(small), small.tokenizer, small.embedding_dim)
        self.fallback = fallback

    @property
    def small(self) -> TransformersTextTower:
        return self.backbone.tower

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return _CONFIG_KEY in config

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        parts = config | config[_CONFIG_KEY]
        return cls(TransformersTextTower.from_config(parts, tokenizer), TeacherTextTower.from_config(parts, tokenizer))

    def to_config(self) -> dict[str, Any]:
        return {_CONFIG_KEY: self.small.to_config() | self.fallback.to_config()}

    def prune(self, config: PruningConfig, texts: Sequence[str]) -> None:
        """The fallback loses only vocabulary, which the two towers must share."""
        self.small.prune(config, texts)
        self.fallback.prune(PruningConfig(vocabulary=config.vocabulary), texts)
        self.tokenizer = self.small.tokenizer

    def project(self, *inputs: Tensor) -> Tensor:
        scored = self.backbone(*inputs)
        embeddings, is_routed = scored[:, :-1], scored[:, -1] > 0
        if not is_routed.any():
            return embeddings
        return embeddings.index_put((is_routed,), self.fallback(*(tensor[is_routed] for tensor in inputs)))
