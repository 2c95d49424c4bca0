"""Derive keyword queries and misspellings from held-out texts, in any language and without a word list."""

import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from clip_distill.eval.agreement import get_subsample_slice

_MAX_KEYWORDS = 3
_MIN_KEYWORD_BYTES = 3


def derive_keyword_queries(texts: Sequence[str], query_count: int) -> list[str]:
    """Return `query_count` queries, each of one to three words of one text. The result is deterministic.

    Only the rarer half of a text's words qualify, which excludes stop words.
    """
    documents = [_split_words(text) for text in texts[get_subsample_slice(len(texts))]]
    frequencies = Counter(word for words in documents for word in words)
    rng, queries = np.random.default_rng(0), []
    for index in np.resize(rng.permutation(len(documents)), query_count):
        words = documents[index]
        # Where there are no stop words, as in a class name of two words, all of them qualify.
        keywords = sorted(words, key=frequencies.__getitem__)[: max(2, len(words) // 2)]
        selected = set(rng.permutation(keywords)[: rng.integers(1, _MAX_KEYWORDS + 1)])
        queries.append(" ".join(word for word in words if word in selected))
    return queries


def add_typos(queries: Sequence[str]) -> list[str]:
    """Return `queries` with one deletion, repetition or transposition in the longest word of each."""
    rng, misspelled = np.random.default_rng(0), []
    for query in queries:
        word = max(query.split(" "), key=len)
        edits = [word[: index + 1] + word[index:] for index in range(len(word))]
        edits += [word[:index] + word[index + 1 :] for index in range(1, len(word))]
        edits += [
            word[:index] + word[index + 1] + word[index] + word[index + 2 :]
            for index in range(len(word) - 1)
            if word[index] != word[index + 1]
        ]
        misspelled.append(query.replace(word, edits[rng.integers(len(edits))], 1))
    return misspelled


def _split_words(text: str) -> list[str]:
    """Return the distinct lowercase words of `text`, or `text` itself if it has none."""
    words = []
    for token in text.lower().split():
        word = token.strip(string.punctuation)
        if word and unicodedata.east_asian_width(word[0]) == "W":  # Chinese and Japanese have no spaces
            words += [word[start : start + 2] for start in range(0, len(word), 2)]
        else:
            words.append(word)
    return [word for word in dict.fromkeys(words) if len(word.encode()) >= _MIN_KEYWORD_BYTES] or [
        " ".join(text.split())
    ]
