"""The `check` command."""

from typing import Any

from clip_distill.recipes.commands.resolve import resolve_recipe_with_data
from clip_distill.recipes.loading import ModelSource


def check(recipe: ModelSource | None = None, /, rows: bool = False, **settings: Any) -> dict[str, Any]:
    """Report the layouts, counts, split and problems of --data and --val. No model is loaded.

    The result's `rows` has a few examples, or every row of `data` and then of `val` if `rows` is set.
    Its `refusal` is the error that a run would raise, or None.
    """
    from clip_distill.recipes.data_check import check_data

    return check_data(resolve_recipe_with_data(recipe, settings), rows)
