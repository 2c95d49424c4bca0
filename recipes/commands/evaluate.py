"""The `eval` command."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clip_distill.errors import ClipDistillError
from clip_distill.recipes.commands.resolve import resolve_recipe_with_data
from clip_distill.recipes.loading import ModelSource, resolve_model


def evaluate(models: ModelSource | Sequence[ModelSource], /, out: ModelSource, **settings: Any) -> dict[str, Any]:
    """Compare students, exports and other models with a teacher on held-out data, and write the report.

    Args:
        models: One or more exports, students, run directories or teachers.
        out: The output directory.
        settings: Recipe settings, such as `data`, `teacher` and `min_kept`.

    Returns:
        The contents of `report.json`, and under `next` a message with the report's path.
    """
    from clip_distill.eval.report.writer import validate_output_directory
    from clip_distill.recipes.inputs import read_drift_set, read_evaluation_sets, read_text_lists

    recipe, output_directory = resolve_recipe_with_data(None, settings), Path(out).expanduser()
    if not models:
        raise ClipDistillError("models is empty. Specify a student, an export or a teacher.")
    validate_output_directory(output_directory)
    datasets, drift_dataset, text_lists = read_evaluation_sets(recipe), read_drift_set(recipe), read_text_lists(recipe)
    # Imports torch, so bad input is reported first.
    from clip_distill.recipes.process_setup import open_accelerator
    from clip_distill.recipes.report_stage import write_eval_report

    sources = [str(resolve_model(model)) for model in ([models] if isinstance(models, str | os.PathLike) else models)]
    with open_accelerator(recipe) as accelerator:
        report = write_eval_report(sources, datasets, drift_dataset, text_lists, recipe, output_directory, accelerator)
    return {**(report or {}), "next": f"The report is in {output_directory / 'report.html'}."}
