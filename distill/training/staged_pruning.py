"""Prune a ViT image tower in stages while it trains, so that distillation repairs each cut before the next."""

import numpy as np

from clip_distill.config.students import PruningConfig
from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger
from clip_distill.students.model import Student
from clip_distill.students.vit import VitImageTower, VitShape
from clip_distill.students.vit_pruning import prune_vit
from clip_distill.training.batch_source import BatchSource

_STAGE_STARTS = (0.0, 0.12, 0.24)
"""The progress of the first phase that trains the tower, at which each of the equal cuts is made."""
_SAMPLE_SIZE = 128
_BATCH_SIZE = 16


class StagedPruner:
    """It has no state of its own: the stage follows from the progress, and a checkpoint restores the tower's shape."""

    def __init__(self, tower: VitImageTower, config: PruningConfig) -> None:
        """`tower` is as it was before any training step."""
        self._tower, self._initial_shape = tower, tower.backbone.shape
        limits = zip(self._initial_shape, config.image_limits, strict=True)
        self._final_shape = VitShape(*(min(size, limit or size) for size, limit in limits))

    def prune_if_due(self, progress: float, batch_source: BatchSource) -> bool:
        """Return whether the tower was pruned, in which case its optimizer must be replaced."""
        fraction = sum(progress >= start for start in _STAGE_STARTS) / len(_STAGE_STARTS)
        sizes = zip(self._initial_shape, self._final_shape, self._tower.backbone.shape, strict=True)
        target = VitShape(*(min(size, round(first + fraction * (last - first))) for first, last, size in sizes))
        if target == self._tower.backbone.shape:
            return False
        image_count = len(batch_source.corpus.dataset.image_refs)
        indices = np.random.default_rng(target).permutation(image_count)[:_SAMPLE_SIZE]
        batches = np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
        prune_vit(self._tower, target, (batch_source.load_plain_inputs("image", batch)[0] for batch in batches))
        logger.info("Pruned the image tower to {} layers, {} heads and {} MLP units.".format(*target))
        return True


def create_pruner(student: Student, config: PruningConfig) -> StagedPruner | None:
    """Return None if `config` leaves the image tower whole."""
    if not any(config.image_limits):
        return None
    if not isinstance(student.image, VitImageTower):
        raise ClipDistillError(
            "prune.image_layers, prune.image_heads and prune.image_units need a ViT image tower. "
            "Use --student accurate or balanced, or --image-model reduced-teacher."
        )
    return StagedPruner(student.image, config)
