"""The `embed` command."""

from typing import TYPE_CHECKING, Any, Literal

from clip_distill.errors import ClipDistillError
from clip_distill.filesystem import require_writable
from clip_distill.logging import is_main_process, logger
from clip_distill.recipes.commands.resolve import resolve_recipe
from clip_distill.recipes.loading import ModelSource

if TYPE_CHECKING:
    from clip_distill.recipes.schema import Recipe
    from clip_distill.searching.catalog import Catalog
    from clip_distill.searching.model import Model
    from clip_distill.searching.providers import EncoderChoice


def embed(
    recipe: ModelSource | None = None,
    /,
    model: ModelSource | None = None,
    image_encoder: Literal["auto", "teacher", "student"] = "auto",
    **settings: Any,
) -> None:
    """Cache the teacher's embeddings for later runs, or with --out write embeddings to a Parquet file.

    Args:
        recipe: A packaged recipe's name or a YAML file.
        model: A student that can encode the file `out` instead of the teacher.
        image_encoder: Whether `model` (`student`) or its `teacher` encodes the whole file. `auto` takes the teacher
            if the cache covers most of the items.
        **settings: Recipe keys. The cache receives the images and captions of `data` and `val`, and the lines of
            `texts`. The file `out` receives either the images of `data` and `val`, or the lines of `texts`.
    """
    resolved = resolve_recipe(recipe, settings)
    if not (resolved.data or resolved.val or resolved.texts):
        raise ClipDistillError("No data was given. Pass images with --data, or a list of texts with --texts.")
    if image_encoder not in ("auto", "teacher") and not model:
        raise ClipDistillError(f"--image-encoder {image_encoder} needs --model.")
    if model or settings.get("out"):
        _embed_to_file(resolved, model, image_encoder)
    else:
        _embed_to_cache(resolved)


def _embed_to_cache(recipe: Recipe) -> None:
    from clip_distill.data.lists import read_list
    from clip_distill.data.sources import read_dataset
    from clip_distill.runtime.encoder import MODALITIES

    sources = [*recipe.data, *recipe.val]
    texts = read_list(recipe.texts, recipe.encoding) if recipe.texts else []
    dataset = read_dataset(sources, recipe, recipe.cache, logger.info)[0] if sources else None
    # Imported after reading, so that bad data fails before torch loads.
    from clip_distill.recipes.teacher_setup import open_precomputer

    with open_precomputer(recipe) as precomputer:
        budget_fraction = 1  # each step may use all of the remaining --minutes
        if dataset is not None:
            image_count, text_count = (
                precomputer.embed_dataset(dataset, modality, budget_fraction).valid_mask.sum()
                for modality in MODALITIES
            )
            logger.info(
                f"{image_count:,} images and {text_count:,} texts of the data are in the cache, {recipe.cache}."
            )
        if texts:
            text_count = precomputer.embed_texts(texts, budget_fraction).valid_mask.sum()
            logger.info(f"{text_count:,} texts of {recipe.texts} are in the cache, {recipe.cache}.")


def _embed_to_file(recipe: Recipe, source: ModelSource | None, encoder_choice: EncoderChoice) -> None:
    from clip_distill.recipes.search_models import create_selector, load_model
    from clip_distill.searching.catalog import read_catalog, require_enough_readable
    from clip_distill.searching.embedding_file import write_embedding_file
    from clip_distill.searching.providers import validate_encoder_choice

    validate_encoder_choice(encoder_choice)
    if recipe.out is None or recipe.out.suffix.lower() != ".parquet":
        raise ClipDistillError(f"--out must be a Parquet file, such as vectors.parquet, got {recipe.out}.")
    if recipe.out.exists():
        raise ClipDistillError(f"{recipe.out} exists. Choose another --out.")
    if recipe.texts and recipe.val:
        raise ClipDistillError("--out holds either images or texts. Remove --val or --texts.")
    require_writable(recipe.out.parent)
    catalog = read_catalog([*recipe.data, *recipe.val], recipe.texts, recipe, recipe.cache)
    catalog.require_existing_sources()
    require_enough_readable(catalog, catalog.errors, recipe)
    model = load_model(source, recipe.device, recipe.threads) if source else _precompute_catalog(recipe, catalog)
    if is_main_process():
        row_count = write_embedding_file(recipe.out, catalog, create_selector(model, recipe), encoder_choice, recipe)
        logger.info(f"The embeddings of {row_count:,} {catalog.modality}s are in {recipe.out}.")


def _precompute_catalog(recipe: Recipe, catalog: Catalog) -> Model:
    """Fill the cache with every process of `accelerate launch`, and return the teacher."""
    from clip_distill.data.rows import Row
    from clip_distill.data.validation import validate_rows
    from clip_distill.embeddings.cache import create_dataset_items, create_text_items
    from clip_distill.recipes.search_models import create_model
    from clip_distill.recipes.teacher_setup import open_precomputer

    if catalog.modality == "text":
        items = create_text_items([entry.item for entry in catalog.entries])
    else:
        dataset, _ = validate_rows((Row(entry.ref, None, entry.item) for entry in catalog.entries), recipe.cache)
        items = create_dataset_items(dataset, "image")
    with open_precomputer(recipe) as precomputer:
        precomputer.embed_items(items)
    return create_model(precomputer.teacher, recipe.teacher)
