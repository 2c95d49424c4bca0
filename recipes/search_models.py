"""Load a model for indexing or searching, and find its teacher. An export loads without torch."""

import hashlib
import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.directory import is_export
from clip_distill.recipes.loading import ModelSource, load, resolve_model
from clip_distill.runtime.encoder import BatchedEncoder, Modality
from clip_distill.runtime.onnx_encoder import OnnxEncoder, read_manifest
from clip_distill.searching.index import Index
from clip_distill.searching.index_format import is_index
from clip_distill.searching.model import Model

if TYPE_CHECKING:
    from clip_distill.models.towers import DualEncoder
    from clip_distill.recipes.schema import Recipe
    from clip_distill.searching.providers import EncoderSelector


def load_model(source: ModelSource, device: str | None, threads: int | None = None) -> Model:
    """Load `source` as `clip_distill.load` does."""
    return create_model(cast(BatchedEncoder, load(source, device, threads)), os.fspath(source))


def create_model(encoder: BatchedEncoder, source: str) -> Model:
    """Describe an export, a student or a teacher that was loaded from `source`."""
    if isinstance(encoder, OnnxEncoder):
        preprocess, get_tokenizer, hash_weights = encoder.preprocess, lambda: encoder.tokenizer, encoder.hash_graph
    else:
        towers = cast("DualEncoder", encoder)
        preprocess, get_tokenizer = towers.image.preprocess, towers.text.get_portable_tokenizer

        def hash_weights(modality: Modality) -> str:
            return _hash_tower(towers, modality)

    cache_id = getattr(encoder, "cache_id", None)

    @cache
    def get_fingerprint(modality: Modality) -> str:
        if cache_id:
            return cache_id
        preprocessing = json.dumps(preprocess.to_json()) if modality == "image" else get_tokenizer().to_str()
        return hashlib.sha256((hash_weights(modality) + preprocessing).encode()).hexdigest()[:32]

    return Model(encoder, source, get_fingerprint, get_tokenizer, cache_id)


def _hash_tower(encoder: DualEncoder, modality: Modality) -> str:
    digest = hashlib.sha256()
    for tensor in encoder.get_tower(modality).state_dict().values():
        digest.update(tensor.cpu().float().contiguous().numpy().tobytes())
    return digest.hexdigest()


def create_selector(model: Model, recipe: Recipe, index_directory: Path | None = None) -> EncoderSelector:
    """Return a selector between `model` and its teacher, which is loaded once, on first use."""
    from clip_distill.searching.providers import EncoderSelector

    @cache
    def load_teacher() -> Model:
        problem = f"{model.source} does not name its teacher."
        is_explicit = "teacher" in recipe.model_fields_set
        for name in [recipe.teacher] if is_explicit else dict.fromkeys(_find_teacher_names(model, index_directory)):
            try:
                teacher = load_model(name, recipe.device)
            except ClipDistillError as error:
                problem = str(error)
                continue
            if teacher.teacher_cache_id and teacher.encoder.space == model.encoder.space:
                return teacher
            problem = f"{name} is not the teacher of {model.source}."
        raise ClipDistillError(f"{problem} The teacher needs the full install, and --teacher sets its name or path.")

    return EncoderSelector(model, load_teacher, recipe.cache)


def _find_teacher_names(model: Model, index_directory: Path | None) -> Iterator[str]:
    """Yield the teacher that the index last loaded, the one that `model` names, and the one of its run."""
    import yaml

    if index_directory and is_index(index_directory) and (location := Index(index_directory).read_state().teacher):
        yield location.resolve(index_directory)
    directory = Path(os.path.abspath(os.path.expanduser(resolve_model(model.source))))
    sources = read_manifest(directory).get("sources") if is_export(directory) else getattr(model.encoder, "sources", {})
    if sources and sources.get("teacher"):
        yield sources["teacher"]
    for recipe_path in filter(Path.exists, (directory / "recipe.yaml", directory.parent / "recipe.yaml")):
        if name := yaml.safe_load(recipe_path.read_bytes()).get("teacher"):
            yield name
