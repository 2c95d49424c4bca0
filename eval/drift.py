"""A text tower's agreement with the teacher on the user's queries and on out-of-domain subjects."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from clip_distill.eval.agreement import choose_k, compute_mean_cosine, compute_overlap, find_top_k, get_subsample_slice
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.comparison import SetEmbeddings
from clip_distill.eval.leakage import TrainingHashes
from clip_distill.eval.report.schema import TextGroupMetrics

_MAX_SHORT_QUERY_BYTES = 24
"""About four English words, or eight Chinese characters."""
_MAX_IN_DOMAIN_TEXTS = 200

TextGroups = Mapping[str, Sequence[str]]


def group_by_length(queries: Sequence[str]) -> TextGroups:
    """Split a subsample of `queries` into `short` and `long`."""
    queries = queries[get_subsample_slice(len(queries) or 1)]
    return {
        "short": [query for query in queries if len(query.encode()) <= _MAX_SHORT_QUERY_BYTES],
        "long": [query for query in queries if len(query.encode()) > _MAX_SHORT_QUERY_BYTES],
    }


def build_subject_groups(in_domain_texts: Sequence[str], training_hashes: TrainingHashes) -> TextGroups:
    """Return a subsample of `in_domain_texts` as `own`, then each built-in subject's queries not trained on."""
    subjects = yaml.safe_load(Path(__file__).with_name("subjects.yaml").read_bytes())
    return {
        "own": in_domain_texts[get_subsample_slice(len(in_domain_texts), _MAX_IN_DOMAIN_TEXTS)],
        **{subject: training_hashes.filter_unseen_texts(texts) for subject, texts in subjects.items()},
    }


def compare_text_towers(
    groups: TextGroups,
    set_texts: Sequence[str],
    candidate: Candidate,
    embeddings: SetEmbeddings,
    teacher: Candidate,
    teacher_embeddings: SetEmbeddings,
) -> dict[str, TextGroupMetrics]:
    """Return the cosine similarity and the top-k image overlap with the teacher for each nonempty group.

    A candidate in the teacher's space searches the teacher's image embeddings, so only the text towers differ.
    A group of `set_texts`, whose embeddings are in `embeddings`, is not embedded again.
    """
    same_space, k = embeddings.space == teacher_embeddings.space, choose_k(teacher_embeddings.images)
    gallery = teacher_embeddings.images if same_space else embeddings.images
    rows = {text: row for row, text in enumerate(set_texts)}
    metrics: dict[str, TextGroupMetrics] = {}
    for name, texts in groups.items():
        if texts:
            is_embedded = all(text in rows for text in texts)
            actual = embeddings.texts[[rows[text] for text in texts]] if is_embedded else candidate.embed_texts(texts)
            expected = teacher.embed_texts(texts)
            overlap = compute_overlap(
                find_top_k(actual, gallery, k), find_top_k(expected, teacher_embeddings.images, k)
            )
            metrics[name] = {
                "texts": len(texts),
                "cosine": compute_mean_cosine(actual, expected) if same_space else None,
                "top_images": 100 * float(overlap.mean()),
            }
    return metrics
