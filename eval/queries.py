"""The retention on search queries, which have no labels. The teacher judges the relevance of each result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clip_distill.eval.agreement import find_top_k, get_subsample_slice
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.comparison import SetEmbeddings, combine_towers
from clip_distill.eval.derived_queries import add_typos, derive_keyword_queries
from clip_distill.eval.intervals import MetricCounts, estimate_retentions
from clip_distill.eval.report.schema import QueryGroupName, RetentionEstimate, SampleSize, TowerPair
from clip_distill.runtime.encoder import FloatArray

DERIVED_QUERY_COUNT = 150
"""The size of each derived group. The teacher embeds both groups, at about 7 texts a core-second."""
SHORT_DERIVED_QUERY_COUNT = 20
"""The size when no option can qualify whatever its result on them."""
_MIN_USER_QUERIES = 100
"""Fewer of the user's queries do not replace the derived ones."""
_RESULT_FRACTION = 0.01
"""The fraction of the gallery that is judged. A fixed fraction makes the retention independent of the gallery size."""
_MAX_RESULTS = 10


@dataclass(frozen=True)
class QueryGroup:
    texts: Sequence[str]
    intended_texts: Sequence[str]
    """The correct spelling of each of `texts`, which the results are judged against."""


def build_query_groups(
    user_queries: Sequence[str], held_out_texts: Sequence[str], derived_count: int = DERIVED_QUERY_COUNT
) -> dict[QueryGroupName, QueryGroup]:
    """Return a subsample of `user_queries` and, if they are few, keywords and typos from `held_out_texts`."""
    groups: dict[QueryGroupName, QueryGroup] = {}
    if user_queries:
        subsample = user_queries[get_subsample_slice(len(user_queries))]
        groups["texts"] = QueryGroup(subsample, subsample)
    if len(user_queries) < _MIN_USER_QUERIES:
        keywords = derive_keyword_queries(held_out_texts, derived_count)
        groups["keywords"] = QueryGroup(keywords, keywords)
        groups["typos"] = QueryGroup(add_typos(keywords), keywords)
    return groups


def estimate_query_retentions(
    group: QueryGroup,
    candidate: Candidate,
    embeddings: SetEmbeddings,
    teacher: Candidate,
    teacher_embeddings: SetEmbeddings,
) -> dict[TowerPair, RetentionEstimate]:
    """Return, for each tower pair, the relevance of its top images as a fraction of the teacher's."""
    intended = _embed_distinct(teacher, group.intended_texts)
    towers = combine_towers(
        (teacher_embeddings.images, _embed_distinct(teacher, group.texts)),
        (embeddings.images, _embed_distinct(candidate, group.texts)),
        same_space=embeddings.space == teacher_embeddings.space,
    )
    counts = {
        pair: measure_relevance(queries, images, intended, teacher_embeddings.images)
        for pair, (images, queries) in towers.items()
    }
    sample_size = SampleSize(count=len(group.texts), min_count=1, unit="queries", gallery=len(embeddings.images))
    return estimate_retentions(counts, slice(None), sample_size)


def measure_relevance(
    queries: FloatArray, images: FloatArray, teacher_queries: FloatArray, teacher_images: FloatArray
) -> MetricCounts:
    """Return (n, 1) relevances: the teacher's mean score for a query's top images, minus that for a random image.

    Unlike the overlap of two result lists, it does not penalize a different choice among equally good images.

    Args:
        queries: (n, d) embeddings that search `images`.
        images: (m, d) embeddings.
        teacher_queries: The teacher's (n, e) embeddings of the same queries.
        teacher_images: The teacher's (m, e) embeddings of the same images.
    """
    k = int(np.clip(round(_RESULT_FRACTION * len(images)), 1, _MAX_RESULTS))
    results = teacher_images[find_top_k(queries, images, k)].mean(1) - teacher_images.mean(0)
    relevances = np.einsum("nd,nd->n", results, teacher_queries)[:, None]
    return MetricCounts(relevances, np.ones_like(relevances))


def _embed_distinct(candidate: Candidate, texts: Sequence[str]) -> FloatArray:
    """Embed `texts`, each distinct one once. A few class names yield many equal keyword queries."""
    indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    return candidate.embed_texts(list(indices))[[indices[text] for text in texts]]
