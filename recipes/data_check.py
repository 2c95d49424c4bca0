"""Validate and summarize the datasets for the `check` command, without loading a model."""

from typing import Any

import numpy as np

from clip_distill.data.dataset import PairDataset
from clip_distill.data.rows import PairOrigin
from clip_distill.data.sources import inspect_dataset, require_readable
from clip_distill.data.splits import split_dataset
from clip_distill.data.validation import LEAKED_IMAGES, UNREADABLE_IMAGES, merge_problems
from clip_distill.errors import ClipDistillError
from clip_distill.recipes.inputs import read_text_lists
from clip_distill.recipes.schema import Recipe

_EXAMPLE_COUNT = 3
_MAX_LAYOUT_LINES = 10


def check_data(recipe: Recipe, all_rows: bool) -> dict[str, Any]:
    """Return the result of `clip_distill.check`. If `all_rows` is set, list every row and skip the split."""
    text_lists = read_text_lists(recipe)
    layouts: list[str] = []
    dataset, problems = inspect_dataset(recipe.data, recipe, recipe.cache, layouts.append)
    val_dataset, val_problems = inspect_dataset(recipe.val, recipe, recipe.cache, layouts.append)
    result: dict[str, Any] = {
        "layouts": layouts,
        "counts": {
            **_compute_counts(dataset),
            "images in --val": len(val_dataset.image_refs),
            "classes in --classes": len(text_lists.classes),
            "texts in --texts": len(text_lists.pool),
        },
        "problems": merge_problems(problems, val_problems),
        "refusal": None,
        "rows": [*_list_rows(dataset), *_list_rows(val_dataset)] if all_rows else _list_rows(dataset, _EXAMPLE_COUNT),
    }
    try:
        require_readable(recipe.data, len(dataset.image_refs), problems.get(UNREADABLE_IMAGES, []), recipe)
        if recipe.val:
            require_readable(recipe.val, len(val_dataset.image_refs), val_problems.get(UNREADABLE_IMAGES, []), recipe)
        if not all_rows:
            splits = split_dataset(dataset, val_dataset if recipe.val else None, recipe.split, recipe.cache)
            result["split"] = {name: len(getattr(splits, name).image_refs) for name in ("train", "selection", "val")}
            if splits.leaked_images:
                result["problems"][LEAKED_IMAGES] = list(map(str, splits.leaked_images))
    except ClipDistillError as error:
        result["refusal"] = str(error)
    return result


def _compute_counts(dataset: PairDataset) -> dict[str, int]:
    return {
        "images": len(dataset.image_refs),
        "with captions": int(dataset.get_paired_mask("image", dataset.filter_pairs(PairOrigin.CAPTION)).sum()),
        "with no text, for the teacher to label": len(_find_unlabeled_images(dataset)),
        "distinct texts": len(dataset.texts),
        "classes in the data": int(dataset.get_paired_mask("text", dataset.filter_pairs(PairOrigin.CLASS)).sum()),
    }


def _find_unlabeled_images(dataset: PairDataset) -> list[int]:
    return np.flatnonzero(~dataset.get_paired_mask("image", dataset.positive_pairs)).tolist()


def _list_rows(dataset: PairDataset, limit: int | None = None) -> list[dict[str, str | None]]:
    """List the pairs, then the unlabeled images. With `limit`, sample the pairs at a regular stride."""
    pairs = dataset.positive_pairs
    if limit:
        pairs = pairs[:: max(1, len(pairs) // limit)]
    entries = [(image, dataset.texts[text]) for image, text in pairs[["image", "text"]].tolist()]
    unlabeled = [(image, None) for image in _find_unlabeled_images(dataset)]
    return [
        {"image": str(dataset.image_refs[image]), "caption": text} for image, text in [*entries, *unlabeled][:limit]
    ]


def format_check_result(result: dict[str, Any]) -> str:
    """Format the result of `check_data` for the terminal."""
    lines = result["layouts"][:_MAX_LAYOUT_LINES]
    if (omitted_count := len(result["layouts"]) - _MAX_LAYOUT_LINES) > 0:
        lines.append(f"... and {omitted_count:,} more lines")
    lines += [f"{count:>9,}  {name}" for name, count in result["counts"].items() if count or name == "images"]
    if result["rows"]:
        lines += ["For example:", *(f"  {row['image']}  {(row['caption'] or '')[:100]}" for row in result["rows"])]
    if sizes := result.get("split"):
        lines.append(
            f"{'With' if result['counts']['images in --val'] else 'Without'} --val, "
            f"a run trains on {sizes['train']:,} images, "
            f"selects on {sizes['selection']:,} and reports on {sizes['val']:,}."
        )
    for category, occurrences in result["problems"].items():
        lines.append(f"{category.capitalize()}: {len(occurrences):,}")
        lines += [f"  {occurrence}" for occurrence in occurrences[:_EXAMPLE_COUNT]]
    if not result["problems"]:
        lines.append("No problems.")
    return "\n".join(lines)
