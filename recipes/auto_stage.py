"""The first stage of a run with `--student auto`: choose its two towers."""

import math
from contextlib import suppress
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from clip_distill.clock import Clock
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.errors import ClipDistillError
from clip_distill.eval.recommendation import DEFAULT_MIN_RETENTION
from clip_distill.eval.report.schema import VariantBenchmark
from clip_distill.exporting.model_size import fits_one_graph
from clip_distill.logging import logger
from clip_distill.recipes.auto_selection import Request, describe_pair, forecast_pair, select_towers
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.student_setup import load_fp32_teacher, load_sample_images
from clip_distill.recipes.time_estimate import measure_item_seconds
from clip_distill.recipes.training_stage import create_run_plan
from clip_distill.runtime.encoder import Modality
from clip_distill.students.presets import REDUCED_TEACHER_TOWER, TEACHER_TOWER
from clip_distill.students.search_space import TowerOption, get_pair_settings, list_image_options, list_text_options
from clip_distill.students.teacher_text_conversion import convert_text_tower
from clip_distill.students.vit_factory import copy_teacher_tower
from clip_distill.teachers.teacher import Teacher

_MIN_HEAD_ITEM_COUNT, _MAX_HEAD_ITEM_COUNT = 128, 768
_HEAD_BUDGET_FRACTION = 0.15
_TRAINING_BUDGET_FRACTION = 0.5
"""What the teacher's pass and the calibration leave of the time after the search."""
_MARGIN_COEFFICIENT = 0.5
"""The half-width of a retention's confidence interval is about this, over the square root of the holdout's size."""


def choose_towers(
    recipe: Recipe, inputs: RunInputs, precomputer: Precomputer[Teacher], accelerator: Accelerator, dry_run: bool
) -> tuple[dict[str, Any], float]:
    """Return the chosen towers' recipe defaults, and the seconds that the search took. Every process must call it."""
    clock, result = Clock(), None
    if accelerator.is_main_process:
        try:
            result = _search_towers(recipe, inputs, precomputer, accelerator, dry_run), clock.get_elapsed()
        except ClipDistillError as error:
            broadcast_object_list([error])
            raise
    (result,) = broadcast_object_list([result])
    if isinstance(result, ClipDistillError):
        raise result
    return result


def _search_towers(
    recipe: Recipe, inputs: RunInputs, precomputer: Precomputer[Teacher], accelerator: Accelerator, dry_run: bool
) -> dict[str, Any]:
    from clip_distill.recipes.auto_probe import TowerProbe  # ONNX is slow to import

    clock, options = Clock(), _list_options(recipe, inputs)
    if dry_run:
        logger.info("A run first probes the towers, within its time budget. This plan assumes the most accurate ones.")
        return get_pair_settings(options["image"][-1], options["text"][-1], recipe.overrides)
    plan, head_item_count = create_run_plan(recipe, inputs, accelerator), _MAX_HEAD_ITEM_COUNT
    if plan.seconds:
        count = _HEAD_BUDGET_FRACTION * plan.seconds / measure_item_seconds(precomputer.teacher, inputs, "image")
        head_item_count = min(max(round(count), _MIN_HEAD_ITEM_COUNT), _MAX_HEAD_ITEM_COUNT)

    def count_samples(sample_seconds: float) -> float:
        if plan.seconds:
            remaining_seconds = max(plan.seconds - clock.get_elapsed(), 0)
            return _TRAINING_BUDGET_FRACTION * remaining_seconds * accelerator.num_processes / sample_seconds
        return (plan.epochs or 0) * len(inputs.splits.train.image_refs) or (plan.steps or 0) * plan.batch_size / 2

    has_limits = recipe.max_latency_ms or recipe.max_size_mb
    request = Request(
        min_retention=recipe.min_kept or (None if has_limits else DEFAULT_MIN_RETENTION),
        margin=_MARGIN_COEFFICIENT / math.sqrt(len(inputs.splits.val.image_refs)),
        max_latency_ms=recipe.max_latency_ms,
        max_size_mb=recipe.max_size_mb,
        is_required=recipe.min_kept is not None,
    )
    logger.info("Choosing the towers.")
    probe = TowerProbe(recipe, inputs, precomputer, head_item_count, count_samples)
    pair = select_towers(options, request, probe)
    logger.info(f"Chose {describe_pair(pair)}, which together are expected to keep {forecast_pair(pair, probe):.0%}.")
    return get_pair_settings(*pair, recipe.overrides)


def _list_options(recipe: Recipe, inputs: RunInputs) -> dict[Modality, list[TowerOption]]:
    """A tower that the recipe names is its modality's only option. The teacher's must be copyable and exportable."""
    teacher = load_fp32_teacher(recipe)
    options: dict[Modality, list[TowerOption]] = {}
    if recipe.image_model or recipe.image_size:
        name = recipe.image_model or REDUCED_TEACHER_TOWER
        is_from_teacher = name in (TEACHER_TOWER, REDUCED_TEACHER_TOWER)
        options["image"] = [TowerOption(name, "image", is_from_teacher, {"image_model": name})]
    else:
        patch_size = None
        if fits_one_graph(teacher.image.count_parameters()):
            with suppress(ClipDistillError):
                patch_size = copy_teacher_tower(teacher, load_sample_images(inputs, teacher)).backbone.config.patch_size
        options["image"] = list_image_options(teacher.image.preprocess.size, patch_size)
    if recipe.text_model:
        options["text"] = [TowerOption(recipe.text_model, "text", recipe.text_model == TEACHER_TOWER, {})]
    else:
        config = None
        if fits_one_graph(teacher.text.count_parameters()):
            with suppress(ClipDistillError):
                config = convert_text_tower(teacher, recipe.teacher, recipe.max_tokens).backbone.config
        options["text"] = list_text_options(config)
    return options


def warn_of_exceeded_limits(result: VariantBenchmark, recipe: Recipe) -> None:
    """The search assumes each tower's smallest variant, which the export rejects if it loses too much recall."""
    towers = [result["forms"][modality][name] for modality, name in result["kept"].items()]
    latency_ms, size_mb = max(tower["ms"] for tower in towers), sum(tower["bytes"] for tower in towers) / 1e6
    if latency_ms > (recipe.max_latency_ms or math.inf) or size_mb > (recipe.max_size_mb or math.inf):
        logger.warning(
            f"The export exceeds a limit: it takes {size_mb:.0f} MB, and up to {latency_ms:.1f} ms for a tower. If it "
            "did not select int8, run again with a higher --export.tolerance, or with --export.form int8."
        )
