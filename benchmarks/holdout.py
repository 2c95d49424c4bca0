"""Count how often small holdouts pass --min-kept 0.9, for models whose retention on the whole set is known.

python benchmarks/holdout.py flickr8k/val.csv runs/flickr/export

It scores the model's three tower pairs, the int8 teacher, and linear blends of the model's embeddings with the
teacher's whose retention is just under 85% and 97%. The target gallery is the whole set.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from clip_distill.embeddings.cache import EmbeddingCache
from clip_distill.eval.comparison import SetEmbeddings, TeacherComparison, embed_set
from clip_distill.eval.leakage import TrainingHashes
from clip_distill.eval.recommendation import evaluate_criterion
from clip_distill.eval.report.schema import ModelMetrics, TowerPair
from clip_distill.eval.report.table import Table
from clip_distill.eval.suite import PLACEHOLDER_TEXT_COUNT, EvaluationSet, EvaluationSuite
from clip_distill.recipes.candidates import (
    create_teacher_candidate,
    get_int8_cache_directory,
    load_candidate,
    load_int8_teacher,
)
from clip_distill.recipes.commands.resolve import resolve_recipe_with_data
from clip_distill.recipes.inputs import read_evaluation_sets
from clip_distill.runtime.encoder import FloatArray
from clip_distill.teachers.loading import load_teacher

MIN_RETENTION, DRAW_COUNT, HOLDOUT_SIZES, BLEND_RETENTIONS = 0.9, 20, (40, 100, 300), (0.85, 0.97)
CPU = torch.device("cpu")


def blend_embeddings(teacher: SetEmbeddings, model: SetEmbeddings, weight: float) -> SetEmbeddings:
    """Interpolate from `teacher` at `weight` 0 to `model` at 1. A larger weight amplifies the model's errors."""

    def blend(start: FloatArray, end: FloatArray) -> FloatArray:
        blended = start + weight * (end - start)
        return blended / np.linalg.norm(blended, axis=1, keepdims=True)

    return replace(teacher, images=blend(teacher.images, model.images), texts=blend(teacher.texts, model.texts))


def find_blend(
    comparison: TeacherComparison, teacher: SetEmbeddings, model: SetEmbeddings, retention: float
) -> SetEmbeddings:
    """Bisect for the blend whose retention is just under `retention`."""
    low, high = 0.0, 2.0
    for _ in range(9):
        weight = (low + high) / 2
        # In another space, only the pair of both towers is scored.
        blend = replace(blend_embeddings(teacher, model, weight), space="")
        low, high = (low, weight) if get_retention(comparison.compute_metrics(blend)) < retention else (weight, high)
    return replace(blend_embeddings(teacher, model, high), space="")


def get_retention(metrics: ModelMetrics, pair: TowerPair = "student") -> float:
    return metrics["kept"][pair] or 0


def score_holdout(
    full_set: EvaluationSet, teacher: SetEmbeddings, models: dict[str, SetEmbeddings], image_indices: np.ndarray
) -> dict[str, ModelMetrics]:
    """Return each model's metrics on the images at `image_indices` and their captions."""
    holdout, text_indices = full_set, np.arange(len(full_set.texts))
    if full_set.positive_pairs is not None:
        text_indices = np.flatnonzero(full_set.positive_pairs[image_indices].sum(0))
        holdout = replace(full_set, positive_pairs=full_set.positive_pairs[image_indices][:, text_indices])

    def select(embeddings: SetEmbeddings) -> SetEmbeddings:
        return replace(embeddings, images=embeddings.images[image_indices], texts=embeddings.texts[text_indices])

    comparison = TeacherComparison(holdout, select(teacher), len(teacher.images))
    return {name: comparison.compute_metrics(select(model)) for name, model in models.items()}


def summarize_draws(draws: list[ModelMetrics], pair: TowerPair, true_retention: float) -> list[str]:
    estimates = [metrics["estimates"][pair] for metrics in draws]
    outcomes = [evaluate_criterion("", "set", estimate, MIN_RETENTION)["outcome"] for estimate in estimates]
    return [
        f"{true_retention:.1%}",
        f"{np.mean([get_retention(metrics, pair) for metrics in draws]):.1%}",
        str(sum(get_retention(metrics, pair) >= MIN_RETENTION for metrics in draws)),
        f"{np.mean([estimate['kept'] or 0 for estimate in estimates]):.1%}",
        str(sum((estimate["interval"] or [0])[0] > true_retention for estimate in estimates)),
        str(outcomes.count("pass")),
        str(outcomes.count("inconclusive")),
    ]


def print_results(full_set: EvaluationSet, teacher: SetEmbeddings, models: dict[str, SetEmbeddings]) -> None:
    image_count, rng = len(teacher.images), np.random.default_rng(0)
    comparison = TeacherComparison(full_set, teacher, image_count)
    blends = {
        f"Blend {target:.0%}": find_blend(comparison, teacher, models["Model"], target) for target in BLEND_RETENTIONS
    }
    models = models | blends
    full_metrics = {name: comparison.compute_metrics(model) for name, model in models.items()}
    columns = ["Whole set", "In holdout", "Above 90%", "Estimate", "Bound too high", "Passes", "Cannot tell"]
    for size in HOLDOUT_SIZES:
        draws = [
            score_holdout(full_set, teacher, models, rng.choice(image_count, size, replace=False))
            for _ in range(DRAW_COUNT)
        ]
        rows = {
            f"{name}, {pair}": summarize_draws([draw[name] for draw in draws], pair, get_retention(metrics, pair))
            for name, metrics in full_metrics.items()
            for pair in metrics["estimates"]
        }
        note = f"Mean retentions by {full_set.measure}, and counts of {DRAW_COUNT} draws."
        print(Table(f"Holdouts of {size} images", note, columns, rows).render_text(), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("val", type=Path, help="Captioned images that the model did not train on.")
    parser.add_argument("model", help="A student or an export.")
    parser.add_argument("--teacher", default="google/siglip-base-patch16-224")
    arguments = parser.parse_args()
    recipe = resolve_recipe_with_data(None, {"data": arguments.val})
    encoder = load_teacher(arguments.teacher, CPU, "auto")
    teacher = create_teacher_candidate(arguments.teacher, EmbeddingCache(encoder, encoder.cache_id, recipe.cache))
    candidates = {"Model": load_candidate(arguments.model, [], CPU, "auto", recipe.cache)}
    if int8_teacher := load_int8_teacher(teacher, get_int8_cache_directory(encoder, recipe)):
        candidates["Int8 teacher"] = int8_teacher
    suite = EvaluationSuite(read_evaluation_sets(recipe), None, [], [], [], [], [], 1)
    captioned_set = suite.build_sets(TrainingHashes())[0]
    embeddings = {name: embed_set(candidate, captioned_set, []) for name, candidate in candidates.items()}
    teacher_embeddings = embed_set(teacher, captioned_set, [])
    print_results(captioned_set, teacher_embeddings, embeddings)

    # The same images without labels, searched with a sample of the captions.
    sample = slice(None, None, max(1, len(captioned_set.texts) // PLACEHOLDER_TEXT_COUNT))
    print_results(
        replace(captioned_set, measure="agreement", positive_pairs=None, texts=captioned_set.texts[sample]),
        replace(teacher_embeddings, texts=teacher_embeddings.texts[sample]),
        {name: replace(model, texts=model.texts[sample]) for name, model in embeddings.items()},
    )


if __name__ == "__main__":
    main()
