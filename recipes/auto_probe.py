"""The measurements of `--student auto`: a tower's retention before training, and its exported graph's cost."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip_distill.embeddings.precompute import Precomputer, get_embedding_order, sample_dataset
from clip_distill.eval.comparison import TeacherComparison, embed_set
from clip_distill.eval.forecast import measure_image_retention, simulate_retention
from clip_distill.eval.leakage import TrainingHashes
from clip_distill.eval.performance import measure_latencies, sample_evenly
from clip_distill.eval.suite import EvaluationSuite
from clip_distill.exporting import onnx_graph, quantization
from clip_distill.exporting.graph_inspection import is_convolutional
from clip_distill.labels.vocabulary import get_phrases
from clip_distill.logging import logger, show_elapsed_time
from clip_distill.recipes.auto_selection import ExportCost
from clip_distill.recipes.candidates import create_teacher_candidate
from clip_distill.recipes.inputs import RunInputs, select_ground_truth
from clip_distill.recipes.schema import Recipe, build_recipe
from clip_distill.recipes.student_setup import create_tower
from clip_distill.recipes.teacher_budget import FORWARD_PASSES_PER_SAMPLE
from clip_distill.runtime.encoder import Modality
from clip_distill.runtime.onnx_encoder import OnnxEncoder
from clip_distill.students.search_space import TowerOption
from clip_distill.students.towers import StudentTower
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.head_init import fit_head

_SET_SIZE = 128
"""The images that retention is estimated on. A smaller set understates a tower's loss."""
_PROBE_ITEM_COUNT = 48
_BATCH_SIZE = 16


@dataclass(eq=False)
class TowerProbe:
    recipe: Recipe
    inputs: RunInputs
    precomputer: Precomputer[Teacher]
    head_item_count: int
    """The number of training items that a backbone's head is fitted on."""
    count_samples: Callable[[float], float]
    """Maps the seconds of one training sample to the number of samples in the run."""

    def __post_init__(self) -> None:
        self.forecast_retention, self.measure_export = cache(self._forecast_retention), cache(self._measure_export)
        self._teacher = create_teacher_candidate(self.recipe.teacher, self.precomputer.cache)
        splits = self.inputs.splits
        # No tower has trained yet, so training images can replace a selection split that is too small.
        has_selection = len(splits.selection.image_refs) >= _SET_SIZE
        dataset = sample_dataset(splits.selection if has_selection else select_ground_truth(splits.train), _SET_SIZE)
        text_lists, templates = self.inputs.text_lists, self.recipe.label.templates[:1]
        placeholders = (text_lists.classes or text_lists.pool or get_phrases())[: 2 * _SET_SIZE]
        suite = EvaluationSuite({"": dataset}, None, [], [], templates, [], placeholders, self.recipe.report.gallery)
        (self._set,) = suite.build_sets(TrainingHashes())
        self._embeddings = embed_set(self._teacher, self._set, templates)
        self._comparison = TeacherComparison(self._set, self._embeddings, self.recipe.report.gallery)
        self._scores_all_images = self._set.measure == "agreement"

    @cached_property
    def _items(self) -> dict[Modality, tuple[Sequence[Any], Any]]:
        """Each modality's probe items, and the teacher's embeddings of them."""
        image_rows, text_rows = (
            sample_evenly(range(len(rows)), min(len(rows), _PROBE_ITEM_COUNT))
            for rows in (self._embeddings.images, self._embeddings.texts)
        )
        if self._scores_all_images:
            image_rows = list(range(len(self._embeddings.images)))
        text_rows.sort(key=lambda row: len(self._set.texts[row]))
        images = [self._set.dataset.image_refs[row].read_bytes() for row in image_rows]
        texts = [self._set.texts[row] for row in text_rows]
        return {
            "image": (images, self._embeddings.images[image_rows]),
            "text": (texts, self._embeddings.texts[text_rows]),
        }

    def _create_tower(self, option: TowerOption) -> StudentTower:
        recipe = build_recipe(self.recipe.overrides, option.settings)
        return create_tower(option.modality, recipe, self.inputs, self.precomputer.teacher).eval()

    def _forecast_retention(self, option: TowerOption) -> float:
        """Return the retention that `option` is expected to have after the run, with the teacher's other tower."""
        tower, (items, expected) = self._create_tower(option), self._items[option.modality]
        with show_elapsed_time(f"Probing {option.name}"):
            tower.to(self.precomputer.teacher.text.device)
            if not option.is_from_teacher:
                self._fit_head(tower, option.modality)
            start_time = time.monotonic()
            actual = _apply_in_batches(tower, tower, items).numpy()
            sample_seconds = FORWARD_PASSES_PER_SAMPLE * (time.monotonic() - start_time) / len(items)
        if option.modality == "image" and self._scores_all_images:
            retention = measure_image_retention(self._comparison, self._embeddings, actual)
        else:
            retention = simulate_retention(self._comparison, self._embeddings, option.modality, actual, expected)
        forecast = 1 - (1 - retention) * option.learning_curve.get_remaining_fraction(
            self.count_samples(sample_seconds)
        )
        logger.info(f"  {option.name}: keeps {retention:.1%} now, and an expected {forecast:.1%} after this run")
        return forecast

    def _fit_head(self, tower: Any, modality: Modality) -> None:
        train, count = self.inputs.splits.train, self.head_item_count
        # The first items that the teacher's pass would embed, so that training reuses their embeddings.
        items: Sequence[Any]
        if modality == "image":
            subset = sample_dataset(train, count)
            items, targets = [ref.read_bytes() for ref in subset.image_refs], self._teacher.embed_images(subset)
        else:
            indices = get_embedding_order(train, modality)[:count]
            items = sorted([train.texts[index] for index in indices] or get_phrases()[:count], key=len)
            targets = self._teacher.embed_texts(items)
        fit_head(tower.head, _apply_in_batches(tower.extract_features, tower, items), torch.from_numpy(targets))

    def _measure_export(self, option: TowerOption) -> ExportCost:
        """Export the untrained tower in the variant that a run usually selects, and time it on this CPU."""
        tower: Any = self._create_tower(option)
        modality, teacher = option.modality, self.precomputer.teacher
        preprocess = tower.preprocess if modality == "image" else teacher.image.preprocess
        tokenizer = (tower if modality == "text" else teacher.text).get_portable_tokenizer()
        with tempfile.TemporaryDirectory() as directory, show_elapsed_time(f"Timing {option.name}"):
            path = fp32_path = Path(directory, "fp32.onnx")
            onnx_graph.write_graph(tower, modality, True, fp32_path)
            if tower.is_trainable:
                path = Path(directory, "quantized.onnx")
                quantization.write_variant("fp16" if is_convolutional(fp32_path) else "int8", fp32_path, path, None)
            encoder = OnnxEncoder(
                {modality: path}, preprocess, tokenizer, teacher.embedding_dim, "", self.recipe.threads
            )
            latency_ms = measure_latencies({"": encoder}, modality, self._items[modality][0])[""]
            cost = ExportCost(latency_ms, path.stat().st_size / 1e6)
        logger.info(f"  {option.name}: {cost.latency_ms:.1f} ms, {cost.size_mb:.0f} MB")
        return cost


@torch.no_grad()
def _apply_in_batches(function: Callable[..., Tensor], tower: StudentTower, items: Sequence[Any]) -> Tensor:
    batches = map(tower.prepare_inputs, batched(items, _BATCH_SIZE, strict=False))
    return torch.cat([function(*(tensor.to(tower.device) for tensor in inputs)).cpu() for inputs in batches])
