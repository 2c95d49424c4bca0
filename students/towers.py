"""The interface of a student's towers. `serialization.TOWER_TYPES` lists the implementations."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.config.students import PruningConfig
from clip_distill.models.towers import ImageTower, TextTower, Tower
from clip_distill.runtime.encoder import MAX_TEXT_LENGTH


class StudentTower(Tower):
    """A tower that owns its entries in `student.json`. Below, `config` is the content of that file."""

    is_trainable: ClassVar[bool] = True
    backbone_learning_rate_scale: ClassVar[float] = 1.0
    """The learning rate of everything but the projection head, relative to the tower's."""
    has_pretrained_head: bool = False
    """Whether the projection head already maps into the teacher's space, so that ridge regression only corrects it."""

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        """Return whether `config` describes this type. At most one type of each modality may match."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        """Build the tower offline, with random weights. `tokenizer` is the student's saved tokenizer."""
        raise NotImplementedError

    def to_config(self) -> dict[str, Any]:
        """Return this tower's top-level entries in `student.json`."""
        raise NotImplementedError

    def freeze_pretrained_layers(self, frozen_fraction: float) -> None:
        """Freeze the layers that fine-tuning must not update: none by default."""

    def reset_calibration(self) -> None:
        """Remove what was fitted after training, before the tower trains again: nothing by default."""


class StudentImageTower(StudentTower, ImageTower):
    architecture: dict[str, Any]
    """The description from which the tower's library rebuilds it."""


class StudentTextTower(StudentTower, TextTower):
    def __init__(self, backbone: Any, tokenizer: Tokenizer, embedding_dim: int) -> None:
        """`tokenizer` must have truncation and padding enabled."""
        super().__init__()
        self.backbone, self.tokenizer, self.embedding_dim = backbone, tokenizer, embedding_dim

    def prepare_inputs(self, items: Sequence[str]) -> tuple[Tensor, ...]:
        """Return token ids and their attention mask, both (n, sequence_length)."""
        encodings = self.tokenizer.encode_batch_fast([text[:MAX_TEXT_LENGTH] for text in items])
        token_ids = torch.tensor([encoding.ids for encoding in encodings])
        return token_ids, torch.tensor([encoding.attention_mask for encoding in encodings])

    def get_portable_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def freeze_pretrained_layers(self, frozen_fraction: float) -> None:
        """Freeze the embedding tables, regardless of `frozen_fraction`."""
        # Most tokens never appear in the data. Updating only the others would separate the two groups.
        for module in self.backbone.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)

    def prune(self, config: PruningConfig, texts: Sequence[str]) -> None:
        """Prune in place, measuring importance on `texts`, or raise `ClipDistillError` if the type cannot be pruned."""
        raise NotImplementedError
