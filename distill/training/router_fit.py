"""Fit a routed text tower's router to the small tower's errors on texts that it did not train on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from clip_distill.eval.performance import sample_evenly
from clip_distill.labels.queries import add_typo, generate_query
from clip_distill.logging import create_progress_bar, logger
from clip_distill.students.routed_text import RoutedTextTower

_MAX_TRAINING_TEXTS = 4096
_MAX_HELD_OUT_TEXTS = 256
_QUERY_COUNT = 384
_BATCH_SIZE = 16
_COVARIANCE_SHRINKAGE = 0.02
_FEATURE_PENALTY = 300.0
_STATISTIC_PENALTY = 1e-2


@torch.no_grad()
def fit_router(
    tower: RoutedTextTower,
    training_texts: Sequence[str],
    held_out_texts: Sequence[str],
    max_error: float,
    withheld: Sequence[str],
) -> None:
    """Fit on `held_out_texts`, new generated queries, and misspellings of both.

    Args:
        tower: Its small tower is trained.
        training_texts: The user's texts, which define what is familiar.
        held_out_texts: Texts like `training_texts`. There may be none.
        max_error: The largest 1 - cosine to the fallback, as a fraction of that of the mean text embedding.
        withheld: Phrases that no generated query may contain.
    """
    router, small, rng = tower.backbone.router, tower.small, np.random.default_rng([*b"router"])
    sample = sample_evenly(training_texts, min(len(training_texts), _MAX_TRAINING_TEXTS))
    features = torch.cat([small.extract_features(*inputs) for inputs in _prepare_batches(tower, sample)]).cpu().double()
    variances, axes = torch.linalg.eigh(features.T.cov(correction=0))
    whitening = (axes / (variances + _COVARIANCE_SHRINKAGE * variances.mean() + 1e-9).sqrt()).T
    router.whitening.load_state_dict({"weight": whitening, "bias": -whitening @ features.mean(0)})

    familiar = sample_evenly(held_out_texts or sample, min(len(held_out_texts or sample), _MAX_HELD_OUT_TEXTS))
    texts = [*familiar, *(generate_query(sample, rng, withheld) for _ in range(_QUERY_COUNT))]
    texts += [add_typo(text, rng) for text in texts[::3]]
    batches, rows, errors, targets = _prepare_batches(tower, texts), [], [], []
    for inputs in create_progress_bar("Fitting the router", len(batches), iterable=batches, leave=False):
        features = small.extract_features(*inputs)
        outputs = small.head(features)
        targets.append(tower.fallback(*inputs))
        rows.append(router.describe_queries(features, outputs, inputs[1]))
        errors.append(1 - (normalize(outputs) * targets[-1]).sum(1))
    # Short texts lie close to the mean and to each other, so the same distance is a larger error for them.
    baseline_errors = 1 - torch.cat(targets) @ normalize(torch.cat(targets).mean(0), dim=0)
    scores = (torch.cat(errors).clamp(min=1e-4) / (max_error * baseline_errors.clamp(min=1e-4))).log()
    weight, bias = _fit_regression(torch.cat(rows).cpu().double(), scores.cpu().double(), features.shape[1])
    router.regression.load_state_dict({"weight": weight[None], "bias": bias[None]})

    is_routed = torch.cat([tower.backbone(*inputs)[:, -1] > 0 for inputs in _prepare_batches(tower, familiar)])
    logger.info(f"The router sends {is_routed.float().mean():.0%} of texts like yours to the teacher's text tower.")


def _prepare_batches(tower: RoutedTextTower, texts: Sequence[str]) -> list[list[Tensor]]:
    ordered = sorted(texts, key=len)
    batches = (ordered[start : start + _BATCH_SIZE] for start in range(0, len(ordered), _BATCH_SIZE))
    return [[tensor.to(tower.device) for tensor in tower.prepare_inputs(batch)] for batch in batches]


def _fit_regression(inputs: Tensor, targets: Tensor, feature_dim: int) -> tuple[Tensor, Tensor]:
    """Return the weight and bias. The last `feature_dim` inputs are shrunk, since only the others extrapolate."""
    mean, std = inputs.mean(0), inputs.std(0) + 1e-6
    standardized = (inputs - mean) / std
    penalties = torch.full_like(mean, _STATISTIC_PENALTY)
    penalties[-feature_dim:] = _FEATURE_PENALTY
    weight = torch.linalg.solve(standardized.T @ standardized + penalties.diag(), standardized.T @ targets) / std
    return weight, targets.mean() - mean @ weight
