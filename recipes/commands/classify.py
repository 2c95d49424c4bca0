"""The `classify` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clip_distill.recipes.commands.resolve import resolve_recipe
from clip_distill.recipes.loading import ModelSource

# ruff: noqa: UP037
if TYPE_CHECKING:  # Public signatures quote these names, or inspect.signature would fail on them.
    from clip_distill.runtime.preprocessing import ImageInput
    from clip_distill.searching.entries import Hit


def classify(
    model: ModelSource,
    images: "Iterable[ImageInput]",
    /,
    examples: ModelSource | None = None,
    top: int = 1,
    **settings: Any,
) -> list[list["Hit"]]:
    """Classify images by the names in --classes (zero-shot) or the images in --examples (few-shot).

    Args:
        model: An export, a student or a teacher.
        images: Paths, file contents, PIL images or uint8 arrays.
        examples: A directory with one subdirectory of images per class.
        top: The number of classes to return for each image.
        **settings: Recipe keys, such as `classes`, `label.templates` and `device`.

    Returns:
        For each image, its classes in descending order of cosine similarity. An unreadable image has none.
    """
    from clip_distill.recipes.search_models import load_model
    from clip_distill.searching.classifier import Classifier, read_class_set
    from clip_distill.searching.searcher import validate_top

    validate_top(top)
    recipe = resolve_recipe(None, settings)
    classes = read_class_set(recipe, None if examples is None else Path(examples).expanduser(), recipe.cache)
    return Classifier(load_model(model, recipe.device, recipe.threads), classes, recipe.label, recipe.cache).classify(
        images, top
    )
