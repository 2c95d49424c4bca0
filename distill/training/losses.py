"""Pure functions of unit embeddings. Each is 0 at its optimum, and 0 when it has no valid rows.

Rows and columns are excluded by masks instead of by indexing, which keeps shapes static and needs no synchronization.
"""

import torch
from torch import Tensor

_MIN_NEGATIVE_FRACTION = 0.1
_MASKED_LOGIT = -1e4  # finite, so that a fully masked row gives no NaN


def kl_divergence(logits: Tensor, target: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the weighted mean over rows of KL(target || softmax(logits)).

    Args:
        logits: (n, m)
        target: (n, m). Each row is normalized to sum to 1, and a row of zeros is excluded.
        weights: (n,)
    """
    total = target.sum(1, keepdim=True)
    target = target / total.clamp(min=1e-12)
    rows = (torch.xlogy(target, target) - target * logits.log_softmax(1)).sum(1)
    return (rows * weights).sum() / (total > 0).sum().clamp(min=1)


def cosine_loss(student: Tensor, teacher: Tensor, weights: Tensor | float = 1.0, mask: Tensor | None = None) -> Tensor:
    """Return the weighted mean of 1 - cosine between matching rows.

    Args:
        student, teacher: (n, d)
        weights, mask: (n,)
    """
    mask = student.new_ones(len(student)) if mask is None else mask
    return ((1 - (student * teacher).sum(1)) * (weights * mask)).sum() / mask.sum().clamp(min=1)


def contrastive_loss(
    images: Tensor,
    texts: Tensor,
    positive_pairs: Tensor,
    scale: Tensor,
    prior: float = 0.0,
    weights: tuple[Tensor | float, Tensor | float] = (1.0, 1.0),
    mask: Tensor | None = None,
) -> Tensor:
    """Return symmetric InfoNCE (Radford et al. 2021), with any number of positives in a row or a column.

    Args:
        images: (n, d)
        texts: (m, d)
        positive_pairs: (n, m), their weights.
        scale: The logit scale.
        prior: See `debias_logits`.
        weights: Those of the images (n,) and of the texts (m,).
        mask: (n, m), false for the pairs that are neither positives nor negatives.
    """
    mask = torch.ones_like(positive_pairs, dtype=torch.bool) if mask is None else mask
    logits, target = (scale * images @ texts.T).where(mask, _MASKED_LOGIT), positive_pairs * mask
    positives, negatives = target > 0, mask & (target == 0)
    rows = kl_divergence(debias_logits(logits, positives, negatives, prior), target, weights[0])
    columns = kl_divergence(debias_logits(logits.T, positives.T, negatives.T, prior), target.T, weights[1])
    return (rows + columns) / 2


def debias_logits(logits: Tensor, positives: Tensor, negatives: Tensor, prior: float) -> Tensor:
    """Lower each row's negatives by the expected mass of false negatives (Chuang et al. 2020).

    Args:
        logits, positives, negatives: (n, m), the last two as masks.
        prior: The probability that a negative is really a positive.
    """
    if not prior or not logits.numel():
        return logits
    odds = (logits - logits.amax(1, keepdim=True).detach()).exp()
    positive, negative = (
        (odds * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1) for mask in (positives, negatives)
    )
    # The paper's floor is exp(-scale). At CLIP's scales that is zero, and would leave most rows without a gradient.
    fraction = ((1 - prior * positive / negative.clamp(min=1e-12)) / (1 - prior)).clamp(min=_MIN_NEGATIVE_FRACTION)
    return logits + fraction.log() * negatives


def similarity_kl_loss(student: Tensor, teacher: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Return the KL divergence from the teacher's similarities to the student's, over rows and over columns.

    This is the relational term of CLIP-KD (Yang et al. 2024).

    Args:
        student, teacher, mask: (images, texts)
    """
    mask = torch.ones_like(student, dtype=torch.bool) if mask is None else mask

    def compare_rows(student: Tensor, teacher: Tensor, mask: Tensor) -> Tensor:
        target = (scale * teacher).where(mask, _MASKED_LOGIT).softmax(1) * mask
        return kl_divergence((scale * student).where(mask, _MASKED_LOGIT), target)

    return (compare_rows(student, teacher, mask) + compare_rows(student.T, teacher.T, mask.T)) / 2


def memory_bank_kl_loss(
    student: Tensor,
    teacher: Tensor,
    valid_mask: Tensor,
    bank: Tensor,
    positive_pairs: Tensor,
    scale: float,
    weights: Tensor | float = 1.0,
    positive_fraction: float = 0.0,
    bank_mask: Tensor | None = None,
) -> Tensor:
    """Return the KL divergence between the teacher's and the student's similarities to a memory bank.

    Args:
        student, teacher: (n, d)
        valid_mask: (n,), false where `teacher` has no embedding. The positives are then the whole target.
        bank: (b, d), teacher embeddings of the other modality.
        positive_pairs: (n, b), their weights.
        weights: (n,)
        positive_fraction: The fraction of the target that goes to an item's positives.
        bank_mask: (b,), false for padding.
    """
    bank_mask = bank.new_ones(len(bank), dtype=torch.bool) if bank_mask is None else bank_mask
    positives = positive_pairs / positive_pairs.sum(1, keepdim=True).clamp(min=1e-12)
    teacher_target = (scale * teacher @ bank.T).where(bank_mask, _MASKED_LOGIT).softmax(1)
    target = torch.where(valid_mask[:, None], teacher_target.lerp(positives, positive_fraction), positives)
    return kl_divergence((scale * student @ bank.T).where(bank_mask, _MASKED_LOGIT), target, weights)
