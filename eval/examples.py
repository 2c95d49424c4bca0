"""The queries on which a model and the teacher differ most. They contain the user's images and texts."""

import base64
import io
from dataclasses import dataclass
from functools import cache

import numpy as np

from clip_distill.eval.agreement import TopKIndices, find_top_k, get_subsample_slice
from clip_distill.eval.comparison import SetEmbeddings
from clip_distill.eval.suite import EvaluationSet
from clip_distill.runtime.preprocessing import open_image

_QUERY_COUNT = 12
_RESULTS_PER_QUERY = 5
_THUMBNAIL_SIZE = 160


@dataclass(frozen=True)
class Thumbnail:
    jpeg_base64: str
    is_positive: bool
    """Whether the query is a label of the image."""


@dataclass(frozen=True)
class QueryExample:
    query: str
    teacher_results: list[Thumbnail]
    model_results: list[Thumbnail]


def find_worst_queries(
    evaluation_set: EvaluationSet, teacher: SetEmbeddings, model: SetEmbeddings
) -> list[QueryExample]:
    """Return the queries where the model's top images score furthest below the teacher's, by the teacher's scores."""
    texts, positive_pairs = evaluation_set.texts, evaluation_set.positive_pairs
    text_indices = np.arange(len(texts))[get_subsample_slice(len(texts))]
    k = min(_RESULTS_PER_QUERY, len(teacher.images))
    teacher_top, model_top = (find_top_k(towers.texts[text_indices], towers.images, k) for towers in (teacher, model))
    teacher_scores, model_scores = (
        np.einsum("qkd,qd->q", teacher.images[top], teacher.texts[text_indices]) for top in (teacher_top, model_top)
    )

    @cache
    def encode_thumbnail(image_index: int) -> str:
        image = open_image(evaluation_set.dataset.image_refs[image_index].read_bytes(), _THUMBNAIL_SIZE)
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        image.info.clear()
        image.save(buffer := io.BytesIO(), "JPEG")
        return base64.b64encode(buffer.getvalue()).decode()

    def build_thumbnails(top: TopKIndices, row: int) -> list[Thumbnail]:
        return [
            Thumbnail(
                encode_thumbnail(index), positive_pairs is not None and positive_pairs[index, text_indices[row]] > 0
            )
            for index in top[row]
        ]

    return [
        QueryExample(texts[text_indices[row]], build_thumbnails(teacher_top, row), build_thumbnails(model_top, row))
        for row in np.argsort(model_scores - teacher_scores, kind="stable")[:_QUERY_COUNT]
    ]
