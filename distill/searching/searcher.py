"""Validate and encode queries."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import MODALITIES, FloatArray, encode_items
from clip_distill.runtime.preprocessing import ImageInput
from clip_distill.searching.index_format import IndexState
from clip_distill.searching.model import Model


def validate_top(top: int) -> None:
    """Raise unless `top` is a valid number of results."""
    if top < 1:
        raise ClipDistillError(f"top must be at least 1, got {top}.")


def validate_min_score(min_score: float | None) -> None:
    if min_score is not None and (math.isnan(min_score) or abs(min_score) > 1):
        raise ClipDistillError(f"min_score is a cosine similarity, and must be between -1 and 1, got {min_score}.")


def parse_conditions(conditions: Sequence[str]) -> dict[str, list[str]]:
    """Convert strings of the form COLUMN=VALUE to the allowed values of each column."""
    where: dict[str, list[str]] = {}
    for condition in conditions:
        name, separator, value = condition.partition("=")
        if not separator:
            raise ClipDistillError(f"where must have the form COLUMN=VALUE, got {condition!r}.")
        where.setdefault(name, []).append(value)
    return where


def require_same_space(directory: Path, state: IndexState, model: Model) -> None:
    """Raise unless `model` shares the embedding space of the index in `directory`."""
    if (model.encoder.space, model.encoder.embedding_dim) != (state.space, state.embedding_dim):
        raise ClipDistillError(
            f"{model.source} comes from another teacher than the index {directory}, so their embeddings are not "
            "comparable. Use a model of the index's teacher, or create a new index."
        )


def encode_queries(model: Model, queries: Sequence[ImageInput]) -> FloatArray:
    """Return shape (len(queries), embedding_dim). A string is a text, never a path."""
    for text in (query for query in queries if isinstance(query, str)):
        if not text.strip():
            raise ClipDistillError("The query is empty. Pass a text or an image.")
        model.require_known_characters(text)
    embeddings = np.empty((len(queries), model.encoder.embedding_dim), np.float32)
    for modality in MODALITIES:
        if indices := [index for index, query in enumerate(queries) if isinstance(query, str) == (modality == "text")]:
            embeddings[indices] = encode_items(model.encoder, modality, [queries[index] for index in indices])
    return embeddings
