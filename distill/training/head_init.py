"""Initialize a projection head by ridge regression from the frozen backbone's features to the teacher's embeddings."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from clip_distill.data.dataset import Indices
from clip_distill.logging import create_progress_bar
from clip_distill.runtime.encoder import FloatArray, Modality
from clip_distill.students.backbones import ProjectionHead
from clip_distill.students.model import Student
from clip_distill.training.batch_source import BatchSource
from clip_distill.training.imputation import impute_image_targets

_MAX_SAMPLE_COUNT = 6144
_MAX_CORRECTION_SAMPLE_COUNT = 192
"""For a pretrained head, which training soon corrects further."""
_MAX_EMBEDDED_FRACTION = 0.25
_CPU_BATCH_SIZE = 64
_GPU_BATCH_SIZE = 256


def initialize_head(
    student: Student,
    modality: Modality,
    batch_source: BatchSource,
    autocast: torch.autocast,
    should_continue: Callable[[], bool],
) -> None:
    """Fit on up to 6,144 items with a teacher embedding, or fewer if `should_continue` returns false."""
    embeddings, is_pretrained = batch_source.corpus.embeddings[modality], student.towers[modality].has_pretrained_head
    max_count = _MAX_CORRECTION_SAMPLE_COUNT if is_pretrained else _MAX_SAMPLE_COUNT
    indices = np.random.default_rng(0).permutation(np.flatnonzero(embeddings.valid_mask))[:max_count]
    _fit_on_items(student, modality, indices, embeddings[indices], batch_source, autocast, should_continue)


def refit_image_head(
    student: Student, batch_source: BatchSource, autocast: torch.autocast, should_continue: Callable[[], bool]
) -> None:
    """Fit again with targets imputed from the images' texts, if few images have a teacher embedding."""
    corpus = batch_source.corpus
    is_embedded, indices = corpus.embeddings["image"].valid_mask, corpus.get_anchors("image")
    indices = np.random.default_rng(0).permutation(indices)
    indices = indices[np.argsort(~is_embedded[indices], stable=True)][:_MAX_SAMPLE_COUNT]
    has_new_head = student.get_head("image") and not student.image.has_pretrained_head
    if has_new_head and 0 < is_embedded.sum() < _MAX_EMBEDDED_FRACTION * len(indices):
        targets = impute_image_targets(corpus, indices)
        _fit_on_items(student, "image", indices, targets, batch_source, autocast, should_continue)


@torch.no_grad()
def _fit_on_items(
    student: Student,
    modality: Modality,
    indices: Indices,
    targets: FloatArray,
    batch_source: BatchSource,
    autocast: torch.autocast,
    should_continue: Callable[[], bool],
) -> None:
    tower, head = student.towers[modality], student.get_head(modality)
    assert head
    batch_size = _CPU_BATCH_SIZE if tower.device.type == "cpu" else _GPU_BATCH_SIZE
    features: list[Tensor] = []
    with (
        create_progress_bar(f"Initializing the {modality} head", len(indices), unit=modality, leave=False) as bar,
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float().cpu())),
        autocast,
    ):
        for start in range(0, len(indices), batch_size):
            tower(*batch_source.load_plain_inputs(modality, indices[start : start + batch_size]))
            bar.update(len(features[-1]))
            if not should_continue():
                break
    if features:
        inputs = torch.cat(features)
        fit_head(head, inputs, torch.from_numpy(targets[: len(inputs)]), tower.has_pretrained_head)


@torch.no_grad()
def fit_head(head: ProjectionHead, features: Tensor, targets: Tensor, is_pretrained: bool = False) -> None:
    """Map `features` (n, f) to roughly unit `targets` (n, d), with the L2 penalty of the least leave-one-out error.

    A head that `is_pretrained` keeps its linear map, and the regression fits only its residual.
    """
    device = head.linear.weight.device if head.linear.weight.is_cuda else "cpu"  # MPS has no float64
    features = features.to(device, torch.float64)
    # Outputs are normalized anyway. At this scale the weights are large relative to an optimizer step.
    targets = targets.to(device, torch.float64) * targets.shape[1] ** 0.5
    prior = features.new_zeros(head.linear.weight.shape)
    if is_pretrained:
        prior = head.linear.weight.to(features)
        prior *= targets.shape[1] ** 0.5 / (features @ prior.T).norm(dim=1).mean()
        targets = targets - features @ prior.T
    mean, std = features.mean(0), features.std(0, correction=0)
    std = std + std.mean() + 1e-6  # halfway to one common scale, so that rare features are not amplified
    inputs, centered_targets = (features - mean) / std, targets - targets.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(inputs.T @ inputs)
    eigenvalues, rotated = eigenvalues.clamp(min=0), inputs @ eigenvectors
    covariance = rotated.T @ centered_targets

    def compute_leave_one_out_error(penalty: float) -> float:
        shrunk = rotated / (eigenvalues + penalty)
        leverage = (shrunk * rotated).sum(1, keepdim=True) + 1 / (len(inputs) + 1e-6)
        return ((centered_targets - shrunk @ covariance) / (1 - leverage)).square().mean().item()

    penalties = (float(eigenvalues.mean() + 1e-9) * 3.0**power for power in range(-5, 3))
    penalty = min(penalties, key=compute_leave_one_out_error)
    head.feature_mean.copy_(mean)
    head.feature_std.copy_(std)
    head.linear.weight.copy_((eigenvectors @ (covariance / (eigenvalues + penalty)[:, None])).T + prior * std)
    head.linear.bias.copy_(targets.mean(0) + prior @ mean)
