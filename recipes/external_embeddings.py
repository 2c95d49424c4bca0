"""Validate the embeddings of `--image-vectors` against the teacher, and use them instead of computing them."""

import math

import numpy as np

from clip_distill.data.hashing import hash_files
from clip_distill.data.rows import ImageRef
from clip_distill.embeddings.cache import create_dataset_items
from clip_distill.embeddings.external import ExternalEmbeddings
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.embeddings.store import EmbeddingStore
from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.schema import Recipe
from clip_distill.teachers.teacher import Teacher

_VALIDATION_SAMPLE_SIZE = 8
_MIN_MEAN_COSINE = 0.95
"""A different JPEG decoder, resampler or precision stays above this. A different image's embedding rarely does."""
_ROWS_PER_BLOCK = 65_536


def import_external_embeddings(recipe: Recipe, inputs: RunInputs, precomputer: Precomputer[Teacher]) -> None:
    """Replace the image store of `precomputer` with one that holds `inputs.external_embeddings`, if there are any.

    Only a sample is validated, so they never enter the store that all runs share.
    """
    external, teacher = inputs.external_embeddings, precomputer.teacher
    if external is None:
        return
    _validate_embeddings(external, inputs.available_images, teacher, recipe.teacher)

    source_paths = [external.path]
    if external.path.suffix.lower() == ".npy":
        source_paths.append(external.path.with_suffix(".txt"))
    store_directory = recipe.cache / "given-v1" / teacher.cache_id / hash_files(source_paths, recipe.cache).hex()[:32]
    store = precomputer.cache.stores["image"] = EmbeddingStore(store_directory, teacher.embedding_dim)
    for dataset in (inputs.splits.train, inputs.splits.selection, inputs.splits.val):
        matches = [
            (index, row)
            for index in precomputer.cache.find_missing(create_dataset_items(dataset, "image"))
            if (row := external.rows.get(dataset.image_refs[index])) is not None
        ]
        for start in range(0, len(matches), _ROWS_PER_BLOCK):
            image_indices, rows = np.array(matches[start : start + _ROWS_PER_BLOCK]).T
            store.add_embeddings(dataset.get_keys("image")[image_indices], external.get_normalized(rows))
        if matches:
            logger.info(f"Imported {len(matches):,} embeddings from {external.path}.")


def _validate_embeddings(
    external: ExternalEmbeddings, available_images: list[ImageRef], teacher: Teacher, teacher_name: str
) -> None:
    """Raise unless `external` matches the teacher's embeddings of an evenly spaced sample of `available_images`."""
    if external.embeddings.shape[1] != teacher.embedding_dim:
        raise ClipDistillError(
            f"{external.path} has embeddings of dimension {external.embeddings.shape[1]}, but {teacher_name} has "
            f"dimension {teacher.embedding_dim}. Set --teacher to the model that computed them."
        )
    matches = [(ref, row) for ref in available_images if (row := external.rows.get(ref)) is not None]
    if not matches:
        raise ClipDistillError(
            f"No id in {external.path}, such as {external.ids[0]!r}, matches an image in --data, so the embeddings "
            "cannot be validated. An id must be an image's path, the end of its path, or its name without the suffix."
        )
    refs, rows = zip(*matches[:: math.ceil(len(matches) / _VALIDATION_SAMPLE_SIZE)], strict=True)
    expected = teacher.encode_images([ref.read_bytes() for ref in refs])
    mean_cosine = (expected * external.get_normalized(list(rows))).sum(1).mean()
    if mean_cosine < _MIN_MEAN_COSINE:
        raise ClipDistillError(
            f"The embeddings in {external.path} do not match those of {teacher_name} (mean cosine {mean_cosine:.2f}, "
            f"expected at least {_MIN_MEAN_COSINE}). Set --teacher to the model that computed them, and check that "
            "the ids and the embeddings are in the same order."
        )
