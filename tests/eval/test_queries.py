from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clip_distill.eval.comparison import SetEmbeddings
from clip_distill.eval.derived_queries import add_typos, derive_keyword_queries
from clip_distill.eval.queries import build_query_groups, estimate_query_retentions, measure_relevance

NOUNS = ["kettle", "boots", "drill", "lamp", "sofa", "watch", "scarf", "tent"]
CAPTIONS = [f"The photo of a {noun} with the {noun}maker, for you." for noun in NOUNS]


def test_keyword_queries_are_short_and_omit_stop_words():
    queries = derive_keyword_queries([f"The {noun} and the {noun}maker." for noun in NOUNS], 50)
    assert {len(query.split()) for query in queries} == {1, 2}
    assert {word.removesuffix("maker") for query in queries for word in query.split()} == set(NOUNS)


def test_chinese_text_is_split_into_short_keywords():
    text = "一只黑色的狗在草地上追着球跑"
    for query in derive_keyword_queries([text], 10):
        assert all(len(word) == 2 and word in text for word in query.split())


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_every_text_yields_repeatable_queries_with_one_typo(texts):
    queries = derive_keyword_queries(texts, 6)
    assert queries == derive_keyword_queries(texts, 6)
    for query, misspelled in zip(queries, add_typos(queries), strict=True):
        assert misspelled != query
        assert misspelled.strip()
        assert abs(len(misspelled) - len(query)) <= 1


@pytest.mark.parametrize(
    ("query_count", "expected"), [(0, ["keywords", "typos"]), (99, ["texts", "keywords", "typos"]), (100, ["texts"])]
)
def test_derived_queries_supplement_few_user_queries(query_count, expected):
    assert list(build_query_groups(list(map(str, range(query_count))), CAPTIONS)) == expected


def test_relevance_is_the_teacher_score_above_the_gallery_mean():
    images, teacher_queries = np.eye(4), np.array([[0.6, 0.6, 0, 0]] * 3)
    relevances = measure_relevance(images[:3], images, teacher_queries, images).hits
    assert relevances[:, 0] == pytest.approx([0.3, 0.3, -0.3])  # the first two images are equally relevant


def test_text_tower_that_matches_only_exact_words_loses_on_typos():
    def embed_by_letters(texts):
        scores = np.array([[-len(set(text) ^ set(noun)) for noun in NOUNS] for text in texts])
        return np.eye(len(NOUNS))[scores.argmax(1)]

    def embed_by_words(texts):
        return np.eye(len(NOUNS))[[NOUNS.index(text) if text in NOUNS else 0 for text in texts]]

    teacher, student = SimpleNamespace(embed_texts=embed_by_letters), SimpleNamespace(embed_texts=embed_by_words)
    embeddings = SetEmbeddings("space", np.eye(len(NOUNS)), None, None)
    keywords, typos = (
        estimate_query_retentions(group, student, embeddings, teacher, embeddings)
        for group in build_query_groups([], NOUNS).values()
    )
    assert keywords["student_text"]["kept"] == typos["student_image"]["kept"] == 1
    assert typos["student_text"]["interval"][1] < 0.2
