"""Measure associations between caption words and the visual concepts that the teacher detects."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from clip_distill.data.dataset import Mask, PairDataset
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.store import Embeddings
from clip_distill.labels.nearest import find_nearest
from clip_distill.labels.pseudo import EmbedTexts
from clip_distill.labels.rules import CONCEPT_SLOTS, split_words
from clip_distill.labels.vocabulary import get_slots

CSV_HEADER = ("word", "concept", "images", "share_with_word", "share_overall", "strength")
"""The columns of associations.csv, in the order of `Association`'s fields."""
_MIN_IMAGE_COUNT = 5


class Association(NamedTuple):
    word: str
    concept: str
    image_count: int
    """The number of images that show the concept and have the word in a caption."""
    conditional_probability: float
    """P(concept | word)."""
    marginal_probability: float
    """P(concept)."""
    npmi: float
    """Normalized pointwise mutual information (Bouma, 2009): 0 for independence, 1 for complete co-occurrence."""


def detect_concepts(image_embeddings: Embeddings, embed_texts: EmbedTexts) -> dict[str, Mask]:
    """Map each phrase of `CONCEPT_SLOTS` to a mask (images,) of the images for which it is its slot's top match."""
    image_indices = np.flatnonzero(image_embeddings.valid_mask)
    concept_masks: dict[str, Mask] = {}
    for slot in CONCEPT_SLOTS:
        concepts = get_slots()[slot]
        _, nearest_indices = find_nearest(image_embeddings, image_indices, embed_texts(concepts, None)[:], 1)
        predictions = np.full(len(image_embeddings.rows), -1)
        predictions[image_indices] = nearest_indices[:, 0]
        concept_masks |= {concept: predictions == index for index, concept in enumerate(concepts)}
    return concept_masks


def find_top_associations(dataset: PairDataset, concept_masks: dict[str, Mask], max_count: int) -> list[Association]:
    """Return up to `max_count` positive associations in descending order of NPMI.

    `concept_masks` is the result of `detect_concepts`. A word that only names its concept is skipped.
    """
    word_indices: dict[str, int] = {}
    occurrences = {
        (word_indices.setdefault(word, len(word_indices)), image)
        for image, text in dataset.filter_pairs(PairOrigin.CAPTION, PairOrigin.CLASS)[["image", "text"]].tolist()
        for word in split_words(dataset.texts[text])
    }
    if not occurrences:
        return []
    total_images, words, concepts = len(dataset.image_refs), list(word_indices), list(concept_masks)
    word_matrix = csr_array(
        (np.ones(len(occurrences)), np.array(list(occurrences)).T), shape=(len(words), total_images)
    )
    concept_matrix = csr_array(np.stack(list(concept_masks.values())))
    joint_counts = (word_matrix @ concept_matrix.T).tocoo()
    conditional = joint_counts.data / word_matrix.sum(1)[joint_counts.row]
    marginal = concept_matrix.sum(1)[joint_counts.col] / total_images
    npmi = np.log(conditional / marginal) / -np.log(joint_counts.data / (total_images + 1))
    associations: list[Association] = []
    for index in np.argsort(-npmi, kind="stable"):
        if len(associations) == max_count or npmi[index] <= 0:
            break
        word, concept = words[joint_counts.row[index]], concepts[joint_counts.col[index]]
        image_count = int(joint_counts.data[index])
        if image_count >= _MIN_IMAGE_COUNT and not _is_concept_name(word, concept):
            metrics = (round(float(values[index]), 3) for values in (conditional, marginal, npmi))
            associations.append(Association(word, concept, image_count, *metrics))
    return associations


def _is_concept_name(word: str, concept: str) -> bool:
    """Return whether `word` shares a stem with `concept`, as "beaches" does with "on a beach"."""
    return any(part[:4] == word[:4] or (len(part) > 2 and word.startswith(part)) for part in split_words(concept))
