"""Impute the targets that the teacher had no time for: texts' with the student, and images' from their texts.

The student's trained text tower is tens of times faster, and the image tower then learns from every caption.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clip_distill.data.dataset import Indices
from clip_distill.embeddings.precompute import get_embedding_order
from clip_distill.embeddings.store import Embeddings
from clip_distill.labels.nearest import sample_indices
from clip_distill.logging import create_progress_bar
from clip_distill.runtime.encoder import Encoder, FloatArray
from clip_distill.training.corpus import Corpus

_MAX_IMPUTED_TEXTS = 200_000
_BLOCK_SIZE = 1024
_MOMENT_SAMPLE_SIZE = 8192
_COVARIANCE_REGULARIZATION = 2.0
"""In mean eigenvalues."""


def impute_text_targets(corpus: Corpus, student: Encoder, should_continue: Callable[[], bool]) -> Corpus:
    """Return `corpus` with the student's embeddings for texts that have none, until `should_continue` is false."""
    cached, order = corpus.embeddings["text"], get_embedding_order(corpus.dataset, "text")
    missing, blocks = order[~cached.valid_mask[order]][:_MAX_IMPUTED_TEXTS], []
    with create_progress_bar("Student, texts", len(missing), unit="text", leave=False) as bar:
        for start in range(0, len(missing), _BLOCK_SIZE):
            texts = [corpus.dataset.texts[index] for index in missing[start : start + _BLOCK_SIZE]]
            blocks.append(student.encode_texts(texts).astype(np.float16))
            bar.update(len(texts))
            if not should_continue():
                break
    imputed, rows = np.concatenate(blocks), np.full_like(cached.rows, -1)
    rows[missing[: len(imputed)]] = np.arange(len(imputed))
    return replace(corpus, embeddings={**corpus.embeddings, "text": cached.fill_missing(Embeddings(imputed, rows))})


def impute_image_targets(corpus: Corpus, indices: Indices) -> FloatArray:
    """Return regression targets (len(indices), d): each image's teacher embedding, or else one from its texts.

    An imputed target is the teacher's mean image embedding plus the linear discriminant of the image's mean text,
    inverse(covariance) @ (text - mean text) / kl_scale. For Gaussian texts, its logits are then log-likelihood ratios.
    Without the inverse covariance, the texts' few principal directions would decide every ranking. An imputed target is
    noisy and not a unit vector, so it suits a regression but not a loss.

    Args:
        corpus: It has at least one embedded image and one embedded text.
        indices: Images that have an embedding, or a text that has one.
    """
    images, texts = corpus.embeddings["image"], corpus.embeddings["text"]
    image_sample, text_sample = (
        embeddings[sample_indices(np.flatnonzero(embeddings.valid_mask), _MOMENT_SAMPLE_SIZE)]
        for embeddings in (images, texts)
    )
    weights = corpus.dataset.get_pair_weights("image")[indices]
    text_indices = np.intersect1d(weights.indices, np.flatnonzero(texts.valid_mask))
    weights, mean_text = weights[:, text_indices], text_sample.mean(0)
    deviations = weights @ (texts[text_indices] - mean_text) / weights.sum(1).clip(min=1e-12)[:, None]
    covariance = np.cov(text_sample.T, bias=True)
    covariance += (_COVARIANCE_REGULARIZATION * covariance.diagonal().mean() + 1e-9) * np.eye(len(covariance))
    discriminants = np.linalg.solve(covariance, deviations.T).T / corpus.kl_scale
    # A component along the mean text would add a different constant to each image's scores.
    discriminants -= np.outer(discriminants @ mean_text, mean_text) / (mean_text @ mean_text)
    is_embedded = images.valid_mask[indices, None]
    return np.where(is_embedded, images[indices], image_sample.mean(0) + discriminants).astype(np.float32)
