"""Resolve a command's recipe. pydantic is imported on first use, so that `--help` and `search` start quickly."""

from typing import TYPE_CHECKING, Any

from clip_distill.errors import ClipDistillError
from clip_distill.recipes.loading import ModelSource

if TYPE_CHECKING:
    from clip_distill.recipes.schema import Recipe


def resolve_recipe(source: ModelSource | None, overrides: dict[str, Any], base_recipe: str | None = None) -> Recipe:
    """Merge the base recipe `base_recipe`, the recipe `source` and `overrides`. See `schema.make_recipe`."""
    from clip_distill.recipes.schema import make_recipe

    return make_recipe(source, overrides, base_recipe)


def resolve_recipe_with_data(
    source: ModelSource | None, overrides: dict[str, Any], base_recipe: str | None = None
) -> Recipe:
    """Call `resolve_recipe`, and raise `ClipDistillError` if the recipe's `data` is empty."""
    recipe = resolve_recipe(source, overrides, base_recipe)
    if not recipe.data:
        raise ClipDistillError("data is required. Pass a directory or a table of images with --data.")
    return recipe
