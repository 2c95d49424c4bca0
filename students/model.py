"""The student: two towers and a learned logit scale."""

from typing import Any

import torch
from torch import nn

from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.encoder import Modality
from clip_distill.students.backbones import ProjectionHead
from clip_distill.students.towers import StudentImageTower, StudentTextTower, StudentTower


class Student(DualEncoder):
    image: StudentImageTower
    text: StudentTextTower

    def __init__(
        self, image: StudentImageTower, text: StudentTextTower, space: str, sources: dict[str, str | None]
    ) -> None:
        """`sources` maps "teacher", "image" and "text" to public model names, or to None for local models."""
        super().__init__(image, text, text.embedding_dim, space)
        self.sources = sources
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.module = nn.ModuleDict({"image": image, "text": text})
        self.module.register_parameter("log_scale", self.log_scale)

    @property
    def architecture(self) -> dict[str, Any]:
        """The description of the image tower. For an open_clip architecture it covers both towers."""
        return self.image.architecture

    @property
    def towers(self) -> dict[Modality, StudentTower]:
        return {"image": self.image, "text": self.text}

    @property
    def trainable_towers(self) -> dict[Modality, StudentTower]:
        """The towers that train, which excludes a text-only student's image tower."""
        return {modality: tower for modality, tower in self.towers.items() if tower.is_trainable}

    def set_text_tower(self, tower: StudentTextTower) -> None:
        self.text = self.module["text"] = tower.eval()

    def get_head(self, modality: Modality) -> ProjectionHead | None:
        """Return the projection head on a pretrained backbone, or None for a tower that has none."""
        return getattr(self.get_tower(modality), "head", None)

    def freeze_pretrained_layers(self, frozen_fraction: float) -> None:
        """Freeze the first `frozen_fraction` of an image backbone's stages, and the text embedding tables."""
        for tower in self.towers.values():
            tower.freeze_pretrained_layers(frozen_fraction)
