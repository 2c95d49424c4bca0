"""The `index` command."""

from pathlib import Path
from typing import Any, Literal

from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger
from clip_distill.recipes.commands.resolve import resolve_recipe
from clip_distill.recipes.loading import ModelSource


def index(
    model: ModelSource,
    /,
    out: ModelSource,
    image_encoder: Literal["auto", "teacher", "student"] = "auto",
    remove_absent: bool = False,
    **settings: Any,
) -> dict[str, int]:
    """Create or update an index of the images in --data, or of the lines of --texts.

    Args:
        model: An export, a student or a teacher. It becomes the default model for queries.
        out: The index directory.
        image_encoder: What encodes every entry: the `teacher` of `model`, or `model` itself (`student`). With `auto`,
            an index keeps its choice, and a new one takes the teacher if the cache covers most of the entries.
        remove_absent: Whether to remove the entries of sources that are absent or empty.
        **settings: Recipe keys, such as `data`, `texts`, `id_column`, `exclude`, `teacher`, `cache` and `device`.

    Returns:
        The number of `entries` afterward, and how many were `added`, `updated`, `removed` and `from_teacher`.
    """
    from clip_distill.recipes.search_models import create_selector, load_model
    from clip_distill.searching.catalog import read_catalog
    from clip_distill.searching.index_writer import require_index_or_empty
    from clip_distill.searching.indexer import Indexer
    from clip_distill.searching.providers import validate_encoder_choice

    validate_encoder_choice(image_encoder)
    recipe, directory = resolve_recipe(None, settings), Path(out).expanduser()
    if directory.resolve() in (path.resolve() for path in recipe.data):
        raise ClipDistillError(f"--out and --data are both {out}. Give the index a directory of its own.")
    require_index_or_empty(directory)
    selector = create_selector(load_model(model, recipe.device, recipe.threads), recipe, directory)
    catalog = read_catalog(recipe.data, recipe.texts, recipe, recipe.cache)
    counts = Indexer(directory, selector, recipe, image_encoder, remove_absent).update(catalog)
    summary = "{entries:,} entries: {added:,} added, {updated:,} updated, {removed:,} removed.".format(**counts)
    logger.info(f"{out} holds {summary}")
    return counts
