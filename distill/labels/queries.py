"""Generate queries as people type them: keywords and phrases of the user's texts, general texts, and typos."""

import re
import string
from collections.abc import Sequence
from functools import cache

import numpy as np

from clip_distill.labels.vocabulary import add_article, generate_sentence, get_nouns, get_slots, get_stop_words

_DERIVED_FRACTION = 0.35
"""The fraction of queries that come from the user's texts. The rest are general."""
_MAX_SOURCE_LENGTH = 500
_MAX_ATTEMPTS = 20
_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_WORD_PATTERN = re.compile(r"\w+(?:['-]\w+)*")


def generate_query(texts: Sequence[str], rng: np.random.Generator, withheld: Sequence[str] = ()) -> str:
    """Return a part of one of `texts`, or a general text. It is empty if every attempt had a `withheld` phrase."""
    for _ in range(_MAX_ATTEMPTS):
        if texts and rng.random() < _DERIVED_FRACTION:
            query = _shorten_text(texts[int(rng.integers(len(texts)))], rng)
        else:
            query = _generate_general_text(rng)
        if query and not (withheld and _compile_phrases(tuple(withheld)).search(query)):
            return query
    return ""


def generate_queries(texts: Sequence[str], count: int, withheld: Sequence[str] = ()) -> list[str]:
    """Return up to `count` unique queries. A larger `count` extends the list, so a longer run reuses the cache."""
    queries = (generate_query(texts, np.random.default_rng(index), withheld) for index in range(count))
    return list(dict.fromkeys(filter(None, queries)))


def add_typo(text: str, rng: np.random.Generator) -> str:
    """Delete, double, transpose or mistype one letter in a word of at least four letters, but not its first."""
    words = list(re.finditer(r"[^\W\d_]{4,}", text[:_MAX_SOURCE_LENGTH]))
    if not words:
        return text
    word = words[rng.integers(len(words))]
    index = int(rng.integers(word.start() + 1, word.end()))
    letter, start, end = text[index], text[:index], text[index + 1 :]
    edits = [start + end, start + 2 * letter + end]
    if index > word.start() + 1:
        edits.append(start[:-1] + letter + start[-1] + end)
    if letter in string.ascii_lowercase:
        row = next(row for row in _KEYBOARD_ROWS if letter in row)
        column = row.index(letter)
        edits.append(start + rng.choice(list(row[max(0, column - 1) : column + 2].replace(letter, ""))) + end)
    return edits[rng.integers(len(edits))]


@cache
def _compile_phrases(phrases: tuple[str, ...]) -> re.Pattern[str]:
    """Match any of `phrases` as whole words, in any case, with any separator, in the singular or a regular plural."""
    stems = (re.findall(r"[^\W_]+", phrase.lower().removesuffix("s")) for phrase in phrases)
    return re.compile(rf"\b(?:{'|'.join(r'[\W_]*'.join(words) for words in stems if words)})s?(?:es)?\b", re.IGNORECASE)


def _shorten_text(text: str, rng: np.random.Generator) -> str:
    """Return up to four keywords of `text` in their order, or a phrase that starts and ends with a keyword."""
    words = _WORD_PATTERN.findall(text[:_MAX_SOURCE_LENGTH].lower())
    if len(words) == 1:  # such as Chinese, which has no spaces
        start = rng.integers(max(1, len(words[0]) - 3))
        return words[0] if words[0].isascii() else words[0][start : start + rng.integers(4, 9)]
    keyword_indices = [index for index, word in enumerate(words) if word not in get_stop_words()]
    if not keyword_indices:
        return ""
    count = min(int(rng.integers(1, 5)), len(keyword_indices))
    if rng.random() < 0.5:
        return " ".join(words[index] for index in sorted(rng.choice(keyword_indices, count, replace=False)))
    first = rng.integers(len(keyword_indices) - count + 1)
    return " ".join(words[keyword_indices[first] : keyword_indices[first + count - 1] + 1])


def _generate_general_text(rng: np.random.Generator) -> str:
    """Return a noun, or a sentence about a noun or an everyday subject. The templates give billions of them."""

    def sample_phrase(slot: str) -> str:
        return get_slots()[slot][rng.integers(len(get_slots()[slot]))]

    # The nouns are sorted by frequency. Squaring favors the frequent ones, and still reaches all.
    noun, kind = get_nouns()[int(rng.random() ** 2 * len(get_nouns()))], rng.random()
    if kind < 0.4:
        return noun
    return generate_sentence(add_article(noun) if kind < 0.85 else sample_phrase("subject"), sample_phrase, rng)
