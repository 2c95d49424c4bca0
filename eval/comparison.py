"""The metrics of one model relative to the teacher on one evaluation set."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from clip_distill.data.classes import compute_class_embeddings
from clip_distill.errors import ClipDistillError
from clip_distill.eval.agreement import (
    TopKIndices,
    choose_k,
    compute_mean_cosine,
    compute_overlap,
    find_top_k,
    get_subsample_slice,
    scale_k,
)
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.extrapolation import estimate_hits
from clip_distill.eval.intervals import (
    MetricCounts,
    compute_intervals,
    estimate_retentions,
    widen_for_unobserved_failures,
)
from clip_distill.eval.report.schema import (
    AgreementMetrics,
    ClassAccuracy,
    Measure,
    ModelMetrics,
    SampleSize,
    TowerPair,
    ZeroShotMetrics,
)
from clip_distill.eval.retrieval import compute_mean_recall, compute_ranks, count_recall_hits, group_recalls
from clip_distill.eval.suite import EvaluationSet
from clip_distill.runtime.encoder import FloatArray

_WORST_CLASS_COUNT = 10
_MIN_SAMPLE_SIZE = 30
_MIN_GALLERY_FRACTION = 0.03
"""An estimate from a smaller fraction of the target gallery is inconclusive."""
_SCORE_COLUMNS: dict[Measure, slice] = {"retrieval": slice(None), "zero_shot": slice(1), "agreement": slice(1)}
"""The metrics whose mean is a measure's score: all six recalls, top-1 accuracy, or `best_image`."""


@dataclass(frozen=True)
class SetEmbeddings:
    """One model's (count, embedding_dim) embeddings of an evaluation set."""

    space: str
    images: FloatArray
    texts: FloatArray
    classes: FloatArray


def embed_set(candidate: Candidate, evaluation_set: EvaluationSet, prompt_templates: list[str]) -> SetEmbeddings:
    """Embed the images, texts and classes of `evaluation_set`. A class is the mean over `prompt_templates`."""
    images, texts = candidate.embed_images(evaluation_set.dataset), candidate.embed_texts(evaluation_set.texts)
    if evaluation_set.class_labels is None:
        classes = texts[:0]
    else:
        classes = compute_class_embeddings(evaluation_set.class_names, prompt_templates, candidate.embed_texts)
    if not all(np.isfinite(embeddings).all() for embeddings in (images, texts, classes)):
        raise ClipDistillError(f"{candidate.name} returns NaN or infinite embeddings. Train or export it again.")
    return SetEmbeddings(candidate.encoder.space, images, texts, classes)


def combine_towers[Tower](
    teacher: tuple[Tower, Tower], model: tuple[Tower, Tower], *, same_space: bool
) -> dict[TowerPair, tuple[Tower, Tower]]:
    """Return every valid (image, text) combination of two models' (image, text) towers."""
    pairs: dict[TowerPair, tuple[Tower, Tower]] = {"teacher": teacher, "student": model}
    if same_space:
        pairs |= {"student_text": (teacher[0], model[1]), "student_image": (model[0], teacher[1])}
    return pairs


@dataclass(frozen=True)
class _PairCounts:
    """The counts of one tower pair."""

    by_measure: dict[Measure, MetricCounts]
    best_text: MetricCounts
    """Kept apart from the other agreement metrics, because its units are images and theirs are texts."""
    in_target_gallery: MetricCounts
    """The counts of the set's measure, extrapolated if the set is smaller than the target gallery."""


class TeacherComparison:
    """Computes the teacher's results on a set once, and compares any number of models with them.

    The retention is also estimated for a gallery of `min_gallery_size` images, if the set has fewer.
    """

    def __init__(self, evaluation_set: EvaluationSet, teacher: SetEmbeddings, min_gallery_size: int) -> None:
        self._set, self._teacher, self._k = evaluation_set, teacher, choose_k(teacher.images)
        self._gallery_size = max(min_gallery_size, len(teacher.images))
        self._expected_images, self._expected_texts = self._search(teacher, teacher)
        self._teacher_counts = self._count_hits(teacher, teacher)

    def compute_metrics(self, model: SetEmbeddings | None) -> ModelMetrics:
        """Return the metrics of every valid tower pair, or only the teacher's if `model` is None."""
        teacher = self._teacher
        counts: dict[TowerPair, _PairCounts] = {"teacher": self._teacher_counts}
        if model:
            towers = combine_towers((teacher, teacher), (model, model), same_space=model.space == teacher.space)
            counts |= {pair: self._count_hits(*towers[pair]) for pair in towers if pair != "teacher"}
        by_measure = {
            measure: {pair: pair_counts.by_measure[measure] for pair, pair_counts in counts.items()}
            for measure in self._teacher_counts.by_measure
        }
        columns = _SCORE_COLUMNS[self._set.measure]
        scores = {pair: hits.compute_score(columns) for pair, hits in by_measure[self._set.measure].items()}
        target_counts = {pair: pair_counts.in_target_gallery for pair, pair_counts in counts.items()}
        estimates = estimate_retentions(target_counts, columns, self._get_sample_size())
        metrics: ModelMetrics = {
            "agreement": self._compute_agreement(counts),
            "intervals": {
                measure: compute_intervals(measure_counts, "teacher", _SCORE_COLUMNS[measure])
                for measure, measure_counts in by_measure.items()
            },
            "score": scores,
            "kept": {pair: score / scores["teacher"] if scores["teacher"] else None for pair, score in scores.items()},
            "estimates": {pair: widen_for_unobserved_failures(estimate) for pair, estimate in estimates.items()},
        }
        if model and model.space == teacher.space:
            metrics["cosine"] = {
                "image": compute_mean_cosine(model.images, teacher.images),
                "text": compute_mean_cosine(model.texts, teacher.texts),
            }
        if "retrieval" in by_measure:
            recalls = {
                pair: group_recalls(hits.compute_percentages()) for pair, hits in by_measure["retrieval"].items()
            }
            metrics["retrieval"] = recalls
            metrics["mean_recall"] = {pair: compute_mean_recall(values) for pair, values in recalls.items()}
        if self._set.class_labels is not None:
            metrics["zero_shot"] = self._compute_zero_shot(self._set.class_labels, by_measure["zero_shot"])
        return metrics

    def _search(self, image_tower: SetEmbeddings, text_tower: SetEmbeddings) -> tuple[TopKIndices, TopKIndices]:
        """Return the top-k images for a subsample of the texts, and the top text for a subsample of the images."""
        images, texts = image_tower.images, text_tower.texts
        return (
            find_top_k(texts[get_subsample_slice(len(texts))], images, self._k),
            find_top_k(images[get_subsample_slice(len(images))], texts, 1),
        )

    def _count_hits(self, image_tower: SetEmbeddings, text_tower: SetEmbeddings) -> _PairCounts:
        top_images, top_texts = self._search(image_tower, text_tower)
        counts: dict[Measure, MetricCounts] = {"agreement": _count_overlap(top_images, self._expected_images)}
        if self._set.positive_pairs is not None:
            counts["retrieval"] = count_recall_hits(image_tower.images, text_tower.texts, self._set.positive_pairs)
        if (labels := self._set.class_labels) is not None:
            has_label = (labels.sum(1) > 0)[:, None].repeat(2, 1)
            hits = np.less.outer(compute_ranks(image_tower.images, text_tower.classes, labels), (1, 5))
            counts["zero_shot"] = MetricCounts(hits & has_label, has_label)
        target_counts, scale_factor = counts[self._set.measure], self._gallery_size / len(image_tower.images)
        if scale_factor > 1 and self._set.measure == "agreement":
            k = scale_k(image_tower.images, scale_factor)
            target_counts = _count_overlap(top_images[:, :k], self._expected_images)
        elif scale_factor > 1 and self._set.measure == "retrieval":
            assert self._set.positive_pairs is not None
            compute_hits = partial(estimate_hits, scale_factor=scale_factor)
            target_counts = count_recall_hits(
                image_tower.images, text_tower.texts, self._set.positive_pairs, compute_hits
            )
        return _PairCounts(counts, _count_overlap(top_texts, self._expected_texts), target_counts)

    def _get_sample_size(self) -> SampleSize:
        """Count the labeled images. Agreement has no labels, so the fewer of its images and its texts count."""
        image_count, gallery_size = len(self._teacher.images), self._gallery_size
        unit_count = len(self._teacher_counts.in_target_gallery.drop_empty_units().hits)
        size = SampleSize(count=unit_count, min_count=_MIN_SAMPLE_SIZE, unit="images", gallery=gallery_size)
        if self._set.measure == "zero_shot":
            return {**size, "gallery": len(self._set.class_names)}
        if image_count < (min_image_count := math.ceil(_MIN_GALLERY_FRACTION * gallery_size)):
            return {**size, "count": image_count, "min_count": max(min_image_count, _MIN_SAMPLE_SIZE)}
        if self._set.measure == "agreement":
            return {**size, "unit": "texts"} if unit_count <= image_count else {**size, "count": image_count}
        return size

    def _compute_agreement(self, counts: Mapping[TowerPair, _PairCounts]) -> AgreementMetrics:
        metrics: AgreementMetrics = {"k": self._k}
        for pair, pair_counts in counts.items():
            best_image, top_images = pair_counts.by_measure["agreement"].compute_percentages()
            best_text = pair_counts.best_text.compute_percentages()[0]
            metrics[pair] = {"best_image": best_image, "top_images": top_images, "best_text": best_text}
        return metrics

    def _compute_zero_shot(self, labels: csr_array, counts: Mapping[TowerPair, MetricCounts]) -> ZeroShotMetrics:
        class_sizes = labels.sum(0)
        accuracies = {
            pair: 100 * (labels.T @ pair_counts.hits[:, 0]) / class_sizes.clip(min=1)
            for pair, pair_counts in counts.items()
        }
        order = np.lexsort((-accuracies["teacher"], accuracies.get("student", accuracies["teacher"])))
        worst_classes = []
        for index in order[class_sizes[order] > 0][:_WORST_CLASS_COUNT]:
            row: ClassAccuracy = {"class": self._set.class_names[index], "images": int(class_sizes[index])}
            for pair, class_accuracies in accuracies.items():
                row[pair] = class_accuracies[index]
            worst_classes.append(row)
        image_count = int((labels.sum(1) > 0).sum())
        metrics: ZeroShotMetrics = {"images": image_count, "classes": labels.shape[1], "worst": worst_classes}
        for pair, pair_counts in counts.items():
            top1, top5 = pair_counts.compute_percentages()
            metrics[pair] = {"top1": top1, "top5": top5}
        return metrics


def _count_overlap(actual: TopKIndices, expected: TopKIndices) -> MetricCounts:
    """Return (queries, 2) counts: the overlap with the teacher's top 1, and with its top k.

    The first is the score because it tracks recall. The rest of the teacher's top k are often near ties.
    """
    overlap = np.stack([compute_overlap(actual, expected[:, :1]), compute_overlap(actual, expected)], axis=1)
    return MetricCounts(overlap, np.ones_like(overlap))
