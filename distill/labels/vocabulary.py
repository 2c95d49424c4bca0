"""The built-in vocabulary: common phrases, sentences generated from them, and WordNet's nouns for visible objects."""

from collections.abc import Callable
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import yaml

_GENERAL_SENTENCE_COUNT = 2000
_WORDNET_PERSON_OFFSETS = range(9_483_738, 11_408_559)

PhraseSampler = Callable[[str], str]
"""Takes a slot name and returns one of that slot's phrases."""


@cache
def _load_word_lists() -> dict[str, str]:
    return yaml.safe_load(Path(__file__).with_name("words.yaml").read_bytes())


@cache
def get_slots() -> dict[str, list[str]]:
    """Map each slot of the sentence templates to the phrases that can fill it."""
    phrases = {name: text.split(", ") for name, text in _load_word_lists().items() if name != "synonyms"}
    single_colors = [color for color in phrases["colors"] if " " not in color]
    garments = [f"{color} {garment}" for color in single_colors for garment in phrases["garments"]]
    outfits = [f"in {garment if garment.endswith('s') else add_article(garment)}" for garment in garments]
    return {
        "subject": phrases["people"] + phrases["animals"] + phrases["objects"],
        "object": phrases["objects"],
        "motion": phrases["motions"],
        "action": phrases["motions"] + phrases["activities"],
        "location": phrases["locations"],
        "color": phrases["colors"],
        "attribute": phrases["colors"] + phrases["attributes"],
        "outfit": phrases["outfits"] + outfits,
        "style": phrases["styles"],
    }


@cache
def get_stop_words() -> frozenset[str]:
    """Return the English function words, which a keyword query omits."""
    return frozenset(_load_word_lists()["stop_words"].split(", "))


@cache
def get_synonyms() -> dict[str, list[str]]:
    """Map each word to the other words of its synonym group."""
    groups = [group.split() for group in _load_word_lists()["synonyms"].split(";")]
    return {word: [other for other in group if other != word] for group in groups for word in group}


def add_article(noun: str) -> str:
    """Prefix `noun` with its indefinite article."""
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


@cache
def get_nouns() -> list[str]:
    """Return the nouns of timm's ImageNet-12k synsets, the most frequent first.

    WordNet's person synsets are excluded: they contain slurs, and judgments that no image can support.
    """
    # Imported here because both import torch, and `check` uses this module to validate --clean.exclude.
    from open_clip.tokenizer import SimpleTokenizer
    from timm.data import ImageNetInfo

    info, tokenizer = ImageNetInfo("imagenet-12k"), SimpleTokenizer()
    synsets = [synset for synset in info.label_names() if int(synset[1:]) not in _WORDNET_PERSON_OFFSETS]
    nouns = {info.label_name_to_description(synset).partition(",")[0].lower().replace("-", " ") for synset in synsets}

    def estimate_rarity(noun: str) -> tuple[int, int, str]:
        token_ids = tokenizer.encode(noun)  # CLIP's token ids are ordered by frequency in web text
        return len(token_ids), max(token_ids), noun

    return sorted(nouns, key=estimate_rarity)


def generate_sentence(subject: str, sample: PhraseSampler, rng: np.random.Generator) -> str:
    """Generate a caption or a query from a random template.

    Args:
        subject: A phrase of the subject slot, or a noun with its article.
        sample: Fills the template's other slots.
        rng: Selects the template and its function words.
    """
    article, _, noun = subject.partition(" ")
    is_singular = article in ("a", "an") and " and " not in noun
    verb = rng.choice(["", " is" if is_singular else " are"])

    def add_adjective(slot: str) -> str:
        adjective = sample(slot)
        return add_article(f"{adjective} {noun}") if is_singular else f"{article} {adjective} {noun}"

    def sample_wearing_phrase() -> str:
        return sample("outfit").replace("in ", "wearing ", 1)

    if subject in _load_word_lists()["people"].split(", "):
        templates: list[Callable[[], str]] = [
            lambda: f"{subject}{verb} {sample('action')} {sample('location')}",
            lambda: f"{subject} {sample('outfit')}{verb} {sample('action')}",
            lambda: f"{subject} {sample_wearing_phrase()}{verb} {sample('action')} {sample('location')}",
            lambda: f"{subject}{verb} {sample('action')} {rng.choice(['with', 'near'])} {sample('object')}",
            lambda: f"{subject} {sample('outfit')} {sample('location')}",
        ]
    elif subject in _load_word_lists()["animals"].split(", "):
        templates = [
            lambda: f"{add_adjective('color')}{verb} {sample('motion')} {sample('location')}",
            lambda: f"{subject}{verb} {sample('motion')} {sample('location')}",
            lambda: f"{add_adjective('color')} with {sample('object')}",
        ]
    else:
        templates = [
            lambda: f"{sample('attribute')} {noun}",
            lambda: f"{sample('style')} {subject}",
            lambda: f"{sample('style')} the {noun}",
            lambda: f"{add_adjective('attribute')} {sample('location')}",
            lambda: f"{subject} {sample('location')}",
        ]
    return templates[rng.integers(len(templates))]()


def get_phrases() -> list[str]:
    """Return the unique phrases of all slots."""
    return list(dict.fromkeys(chain.from_iterable(get_slots().values())))


@cache
def build_vocabulary() -> list[str]:
    """Return the slots' phrases, then nouns and sentences interleaved 2:1, so that a prefix is a usable vocabulary."""
    rng = np.random.default_rng(0)

    def sample_phrase(slot: str) -> str:
        return get_slots()[slot][rng.integers(len(get_slots()[slot]))]

    sentences = [
        generate_sentence(sample_phrase("subject"), sample_phrase, rng) for _ in range(_GENERAL_SENTENCE_COUNT)
    ]
    interleaved = chain.from_iterable(zip_longest(get_nouns()[::2], get_nouns()[1::2], sentences))
    return list(dict.fromkeys(filter(None, chain(get_phrases(), interleaved))))
