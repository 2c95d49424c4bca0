"""Exclusion rules: remove captions that contain a word, optionally only for images that show a concept."""

import re
from collections.abc import Sequence

import numpy as np

from clip_distill.data.dataset import Mask, PairDataset
from clip_distill.errors import ClipDistillError
from clip_distill.labels.vocabulary import get_slots

CONCEPT_SLOTS = ("subject", "action", "location")


def split_words(text: str) -> list[str]:
    """Return the case-folded alphabetic words of `text`."""
    return re.findall(r"[^\W\d_]+", text.casefold())


def parse_rules(rules: Sequence[str]) -> list[tuple[str, str]]:
    """Parse each `WORD` or `WORD=CONCEPT` into (word, concept). The concept is empty if the rule has none."""
    parsed_rules = []
    for rule in rules:
        raw_word, _, raw_concept = rule.partition("=")
        word, concept = " ".join(split_words(raw_word)), raw_concept.strip().lower()
        if not word or (concept and not any(concept in get_slots()[slot] for slot in CONCEPT_SLOTS)):
            raise ClipDistillError(
                f"Cannot exclude {rule!r}: --clean.exclude must be WORD, or WORD=CONCEPT with a concept that "
                "--clean.associations lists."
            )
        parsed_rules.append((word, concept))
    return parsed_rules


def apply_exclusion_rules(
    dataset: PairDataset, rules: Sequence[tuple[str, str]], concept_masks: dict[str, Mask]
) -> PairDataset:
    """Return `dataset` without the texts and pairs that match `rules`.

    `concept_masks` maps each concept to the images that show it. A text that loses all its pairs is removed too.
    """
    pairs = dataset.positive_pairs
    normalized_texts = [f" {' '.join(split_words(text))} " for text in dataset.texts]
    excluded_texts, excluded_pairs = np.zeros(len(normalized_texts), bool), np.zeros(len(pairs), bool)
    for word, concept in rules:
        contains_word = np.array([f" {word} " in text for text in normalized_texts], bool)
        if concept:
            excluded_pairs |= contains_word[pairs["text"]] & concept_masks[concept][pairs["image"]]
        else:
            excluded_texts |= contains_word
    remaining_pairs = pairs[~excluded_pairs]
    affected_texts = dataset.get_paired_mask("text", pairs[excluded_pairs])
    excluded_texts |= affected_texts & ~dataset.get_paired_mask("text", remaining_pairs)
    return dataset.select_subset(text_mask=~excluded_texts, pairs=remaining_pairs)
