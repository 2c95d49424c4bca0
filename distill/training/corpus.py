"""The training dataset with the teacher's embeddings, as many as there was time for."""

from dataclasses import dataclass

import numpy as np

from clip_distill.config.training import Phase
from clip_distill.data.dataset import Indices, Mask, PairDataset
from clip_distill.embeddings.store import Embeddings
from clip_distill.runtime.encoder import OTHER_MODALITY, Modality
from clip_distill.training.balance import BalanceWeights


@dataclass(frozen=True)
class Corpus:
    dataset: PairDataset
    embeddings: dict[Modality, Embeddings]
    view_embeddings: list[Embeddings]
    """Those of each fixed view of the images."""
    balance: BalanceWeights
    kl_scale: float
    """The logit scale of the teacher's similarities."""
    directional_mask: Mask | None = None
    """The images that must not be flipped."""

    def can_flip(self, image_indices: Indices) -> Mask:
        if self.directional_mask is None:
            return np.ones(len(image_indices), bool)
        return ~self.directional_mask[image_indices]

    def get_anchors(self, phase: Phase, online_teacher: bool = False) -> Indices:
        """Return the items that `phase` can learn from: those with an embedding, or with a positive that has one."""
        if phase == "joint" or (phase == "image" and online_teacher):
            return np.arange(len(self.dataset.image_refs))
        has_positive = self.dataset.get_pair_weights(phase) @ self.embeddings[OTHER_MODALITY[phase]].valid_mask > 0
        return np.flatnonzero(self.embeddings[phase].valid_mask | has_positive)
