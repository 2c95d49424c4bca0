"""Evaluate candidates against their teacher on a suite, and assemble the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from clip_distill.eval.candidate import Candidate
from clip_distill.eval.comparison import SetEmbeddings, TeacherComparison, embed_set
from clip_distill.eval.drift import build_subject_groups, compare_text_towers, group_by_length
from clip_distill.eval.examples import QueryExample, find_worst_queries
from clip_distill.eval.leakage import TrainingHashes, read_training_hashes
from clip_distill.eval.performance import sample_evenly
from clip_distill.eval.queries import (
    DERIVED_QUERY_COUNT,
    SHORT_DERIVED_QUERY_COUNT,
    build_query_groups,
    estimate_query_retentions,
)
from clip_distill.eval.recommendation import (
    can_text_tower_qualify,
    evaluate_gate,
    is_equivalent_on_texts,
    recommend_deployment,
)
from clip_distill.eval.report.schema import DeploymentMode, PerformanceResults, QualityResults, Report
from clip_distill.eval.suite import EvaluationSuite
from clip_distill.runtime.encoder import Modality


@dataclass(frozen=True)
class Evaluation:
    quality: QualityResults
    examples: dict[str, list[QueryExample]]
    """By model name."""


class Evaluator:
    """Excludes the training data of all the models from `suite`, so that all are scored on the same items.

    Args:
        teacher: The reference model.
        candidates: The user's models.
        baselines: The teacher's quantized exports. They get no examples, and the gate ignores them.
        suite: The evaluation data.
    """

    def __init__(
        self,
        teacher: Candidate,
        candidates: Sequence[Candidate],
        baselines: Sequence[Candidate],
        suite: EvaluationSuite,
    ) -> None:
        self._teacher, self._candidates, self._baselines, self._suite = teacher, candidates, baselines, suite
        self.primary_model = candidates[0] if candidates else teacher
        self._hashes_by_model = {
            model.name: read_training_hashes(model.run_directory)
            for model in [teacher, *candidates]
            if model.is_locally_trained
        }
        self._training_hashes = reduce(or_, filter(None, self._hashes_by_model.values()), TrainingHashes())
        self._sets = suite.build_sets(self._training_hashes)
        self._queries = self._training_hashes.filter_unseen_texts(suite.queries)

    def evaluate_quality(self, min_retention: float | None = None) -> Evaluation:
        """Score every model on every set. The queries, text drift and the examples use the first set."""
        teacher, templates = self._teacher, self._suite.prompt_templates
        evaluation = Evaluation({"sets": [], "queries": {}, "drift": {}, "query_estimates": {}}, {})
        first_embeddings: dict[Candidate, SetEmbeddings] = {}
        for evaluation_set in self._sets:
            teacher_embeddings = embed_set(teacher, evaluation_set, templates)
            first_embeddings.setdefault(teacher, teacher_embeddings)
            comparison = TeacherComparison(evaluation_set, teacher_embeddings, self._suite.min_gallery_size)
            metrics = {teacher.name: comparison.compute_metrics(None)}
            for model in [*self._candidates, *self._baselines]:
                embeddings = embed_set(model, evaluation_set, templates)
                metrics[model.name] = comparison.compute_metrics(embeddings)
                if evaluation_set is self._sets[0]:
                    first_embeddings[model] = embeddings
                    self._add_text_results(evaluation, model, embeddings, teacher_embeddings)
            evaluation.quality["sets"].append(
                {
                    "name": evaluation_set.name,
                    "measure": evaluation_set.measure,
                    "gallery": {"images": len(evaluation_set.dataset.image_refs), "texts": len(evaluation_set.texts)},
                    **evaluation_set.properties,
                    "results": metrics,
                }
            )
        self._add_query_estimates(evaluation.quality, first_embeddings, min_retention)
        return evaluation

    def read_timing_items(self, image_count: int) -> dict[Modality, Sequence[bytes | str]]:
        """Return the bytes of `image_count` images, and the first set's texts."""
        images = [ref.read_bytes() for ref in sample_evenly(self._suite.timing_images, image_count)]
        return {"image": images, "text": self._sets[0].texts}

    def build_report(
        self,
        quality: QualityResults,
        performance: PerformanceResults,
        min_retention: float | None,
        gate_mode: DeploymentMode,
    ) -> Report:
        """Combine the results and add the recommendation. The report has a gate only if `min_retention` is set."""
        names, first_set = [candidate.name for candidate in self._candidates], quality["sets"][0]
        recommendation = recommend_deployment(quality, performance["speed"], min_retention)
        report: Report = {
            "models": self.primary_model.base_models,
            "gallery": first_set["gallery"],
            **first_set["results"][self.primary_model.name],
            **quality,
            **performance,
            "subjects": names,
            "forms": {model.name: model.variant_benchmark for model in self._candidates if model.variant_benchmark},
            "overlap": {
                "checked": [name for name, hashes in self._hashes_by_model.items() if hashes],
                "unchecked": [name for name, hashes in self._hashes_by_model.items() if not hashes],
                "leaked_queries": len(self._suite.queries) - len(self._queries),
            },
            "verdict": recommendation,
        }
        if min_retention is not None:
            report["gate"] = evaluate_gate(recommendation["options"], names, gate_mode, min_retention)
        return report

    def _add_text_results(
        self, evaluation: Evaluation, model: Candidate, embeddings: SetEmbeddings, teacher_embeddings: SetEmbeddings
    ) -> None:
        first_set = self._sets[0]
        evaluation.quality["queries"][model.name], evaluation.quality["drift"][model.name] = (
            compare_text_towers(groups, first_set.texts, model, embeddings, self._teacher, teacher_embeddings)
            for groups in (group_by_length(self._queries), build_subject_groups(first_set.texts, self._training_hashes))
        )
        if model in self._candidates and self._suite.has_image_files:
            evaluation.examples[model.name] = find_worst_queries(first_set, teacher_embeddings, embeddings)

    def _add_query_estimates(
        self, quality: QualityResults, embeddings: Mapping[Candidate, SetEmbeddings], min_retention: float | None
    ) -> None:
        """The teacher embeds every derived query, so all of them are used only if they can change the outcome."""
        teacher, models = self._teacher, [*self._candidates, *self._baselines]
        exempt = [model for model in self._baselines if is_equivalent_on_texts(quality, model.name, min_retention)]
        is_decisive = any(
            can_text_tower_qualify(quality, model.name, min_retention) for model in models if model not in exempt
        )
        derived_count = DERIVED_QUERY_COUNT if is_decisive else SHORT_DERIVED_QUERY_COUNT
        groups = build_query_groups(self._queries, self._sets[0].texts, derived_count)
        for model in models:
            quality["query_estimates"][model.name] = {
                name: estimate_query_retentions(group, model, embeddings[model], teacher, embeddings[teacher])
                for name, group in groups.items()
                if name == "texts" or model not in exempt
            }
