"""Calibrate the image head after training, as far as a labelled selection split shows a gain."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from clip_distill.data.dataset import PairDataset
from clip_distill.eval.retrieval import compute_mean_recall, compute_recalls
from clip_distill.eval.suite import encode_dataset_images
from clip_distill.labels.nearest import sample_indices
from clip_distill.logging import logger
from clip_distill.students.backbones import HubnessCorrection, ProjectionHead
from clip_distill.students.model import Student
from clip_distill.training.calibration import center_head, fit_hubness_correction
from clip_distill.training.corpus import Corpus

_MIN_TRAINING_IMAGES = 200
_TEXT_SAMPLE_SIZE = 8192
_MIN_LABELLED_IMAGES = 50
"""With fewer in the selection split, a choice would be noise."""
_CENTERING_FRACTIONS = (0.0, 0.15, 0.3, 0.45, 0.6)
_DEFAULT_CENTERING_FRACTION = 0.3


def _has_labels(selection: PairDataset) -> bool:
    return int(selection.get_paired_mask("image", selection.positive_pairs).sum()) >= _MIN_LABELLED_IMAGES


def can_calibrate(student: Student, corpus: Corpus, selection: PairDataset) -> bool:
    """A copy of the teacher's tower seldom gains, so it is calibrated only if `selection` can show that it does."""
    if student.image.has_pretrained_head and not _has_labels(selection):
        return False
    has_data = len(corpus.dataset.image_refs) >= _MIN_TRAINING_IMAGES and corpus.embeddings["text"].valid_mask.any()
    return bool(has_data and student.get_head("image"))


def calibrate_student(
    student: Student, corpus: Corpus, selection: PairDataset, autocast: torch.autocast, sample_size: int
) -> dict[str, float]:
    """Return the `widening` object of the report: the centering fraction, and the selection split's mean recalls.

    The corrections are fitted on `sample_size` training images.
    """
    head, text_embeddings = student.get_head("image"), corpus.embeddings["text"]
    assert head
    indices = np.arange(len(corpus.dataset.image_refs))
    sample = corpus.dataset.select_subset(np.isin(indices, sample_indices(indices, sample_size)))
    with autocast:
        outputs = _compute_head_outputs(student, head, sample)
    text_indices = sample_indices(np.flatnonzero(text_embeddings.valid_mask), _TEXT_SAMPLE_SIZE)
    texts, mean = torch.from_numpy(text_embeddings[text_indices]).to(outputs.device), outputs.mean(0)

    def apply_corrections(fraction: float) -> HubnessCorrection:
        center_head(head, mean, fraction)
        head.hubness_correction = fit_hubness_correction(outputs - fraction * mean, texts, corpus.kl_scale)
        return head.hubness_correction

    if not _has_labels(selection):
        apply_corrections(_DEFAULT_CENTERING_FRACTION)
        return {"share": _DEFAULT_CENTERING_FRACTION}

    with autocast:
        held_out, queries = _compute_head_outputs(student, head, selection), student.encode_texts(selection.texts)

    def score_outputs(outputs: Tensor) -> float:
        images = normalize(outputs.detach()).cpu().numpy()
        return compute_mean_recall(compute_recalls(images, queries, selection.get_pair_weights("image")))

    scores = {fraction: score_outputs(held_out - fraction * mean) for fraction in _CENTERING_FRACTIONS}
    fraction = max(scores, key=scores.__getitem__)
    correction = apply_corrections(fraction)
    corrected_score = score_outputs(correction(held_out - fraction * mean))
    head.hubness_correction = correction if corrected_score > scores[fraction] else None
    logger.info(f"Calibrated the image head. Selection mean recall: {max(corrected_score, scores[fraction]):.3g}.")
    return {"share": fraction, "before": scores[0], "after": scores[fraction], "levelled": corrected_score}


def _compute_head_outputs(student: Student, head: ProjectionHead, dataset: PairDataset) -> Tensor:
    """Return the image embeddings (n, d) before their normalization."""
    outputs: list[Tensor] = []
    with head.register_forward_hook(lambda _, __, output: outputs.append(output)):
        encode_dataset_images(student, dataset)
    return torch.cat(outputs)
