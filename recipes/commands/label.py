"""The `label` command."""

from pathlib import Path
from typing import Any

from clip_distill.errors import ClipDistillError
from clip_distill.filesystem import require_writable
from clip_distill.logging import is_main_process, logger
from clip_distill.recipes.commands.resolve import resolve_recipe_with_data
from clip_distill.recipes.loading import ModelSource


def label(recipe: ModelSource | None = None, /, **settings: Any) -> Path:
    """Write the teacher's pseudo-labels to a CSV file, which you can correct and pass as --data."""
    from clip_distill.data.sources import read_rows, require_readable
    from clip_distill.data.validation import UNREADABLE_IMAGES, validate_rows
    from clip_distill.labels.table import write_labels
    from clip_distill.recipes.inputs import read_text_lists

    config = resolve_recipe_with_data(recipe, settings)
    if config.out is None or config.out.suffix.lower() != ".csv":
        raise ClipDistillError(f"--out must be a CSV file, such as labels.csv, got {config.out or 'no value'}.")
    associations_path = config.out.with_suffix(".associations.csv")
    output_paths = [config.out, associations_path] if config.clean.associations else [config.out]
    for path in output_paths:
        if path.exists():
            raise ClipDistillError(f"{path} already exists and may contain your corrections. Choose another --out.")
    require_writable(config.out.parent)
    text_lists = read_text_lists(config)
    rows = list(read_rows(config.data, config, config.cache))
    dataset, problems = validate_rows(rows, config.cache)
    require_readable(config.data, len(dataset.image_refs), problems.get(UNREADABLE_IMAGES, []), config)
    # An image's first row determines its group, as in `validate_rows`.
    key_columns = {
        column: {row.image: getattr(row, field) for row in reversed(rows) if row.image}
        for column, field in ((config.group, "group"), (config.id_column, "id"))
        if column
    }

    # These import torch, so invalid input is reported first.
    from clip_distill.labels.pipeline import label_and_clean
    from clip_distill.recipes.teacher_setup import create_labeler, open_precomputer

    with open_precomputer(config) as precomputer:
        labeler = create_labeler(config, text_lists, precomputer)
        dataset = label_and_clean(
            dataset, labeler, config.clean, precomputer, associations_path if is_main_process() else None
        )
    if is_main_process():
        write_labels(config.out, dataset, key_columns)
    logger.info(f"Wrote {len(dataset.positive_pairs):,} labels for {len(dataset.image_refs):,} images to {config.out}.")
    return config.out
