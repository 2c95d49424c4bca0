"""Pseudo-labels: weighted pairs of each image with its nearest texts in the teacher's embedding space."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from clip_distill.config.labels import LabelConfig
from clip_distill.data.classes import build_prompts, compute_class_embeddings
from clip_distill.data.dataset import Indices, Mask, PairDataset, create_pairs
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.store import Embeddings
from clip_distill.labels.nearest import find_nearest, sample_indices
from clip_distill.labels.vocabulary import add_article, build_vocabulary, generate_sentence, get_nouns, get_slots

EmbedTexts = Callable[[Sequence[str], float | None], Embeddings]
"""Embeds texts in order, within a fraction of the teacher's remaining time budget. None means no time limit."""

_GENERAL_TEXT_COUNT = 3000
"""This many leading vocabulary entries train the text tower even if they are paired with no image."""
_MAX_CANDIDATES = 65_536
_MAX_SENTENCE_IMAGES = 10_000
_PHRASES_PER_SLOT = 4
_MIN_RELATIVE_WEIGHT = 0.05
"""A pseudo-label is dropped if its weight is below this fraction of its image's largest."""
_MAX_UNCAPTIONED_FRACTION = 0.05
"""Up to this fraction, uncaptioned images train on their own embeddings: the vocabulary is not worth its cost."""


@dataclass(frozen=True)
class PseudoLabeler:
    """Labels images with `classes` and `text_pool`, or with the built-in vocabulary if both are empty."""

    config: LabelConfig
    classes: list[str]
    text_pool: list[str]
    logit_scale: float
    """The inverse temperature of the softmax that turns cosines into pair weights."""
    embed_texts: EmbedTexts
    max_text_count: int = sys.maxsize
    """Limits the vocabulary, and separately the generated sentences, for a run that draws only this many texts."""

    def is_needed(self, dataset: PairDataset) -> bool:
        """Return whether `label_dataset` has any label source to apply to `dataset`."""
        return bool(self.classes or self.text_pool) or self._needs_vocabulary(dataset)

    def estimate_workload(self, dataset: PairDataset) -> tuple[str, list[str], int]:
        """Return a description of the label source, the texts to embed, and the maximum generated sentence count."""
        if self._needs_vocabulary(dataset):
            image_count = min(int(self._get_unlabeled_mask(dataset, PairOrigin.TEACHER).sum()), _MAX_SENTENCE_IMAGES)
            sentence_count = min(image_count * self.config.sentences, self.max_text_count)
            return "from the built-in vocabulary", self._get_vocabulary(image_count), sentence_count
        sources = {"classes": self.classes, "texts": self.text_pool}
        description = " and ".join(f"{len(texts):,} {name}" for name, texts in sources.items() if texts)
        return description, build_prompts(self.classes, self.config.templates) + self.text_pool, 0

    def label_dataset(self, dataset: PairDataset, image_embeddings: Embeddings) -> PairDataset:
        """Return `dataset` with the pseudo-label pairs and the unpaired texts that should train the text tower."""
        valid_mask = image_embeddings.valid_mask
        unlabeled_indices = np.flatnonzero(valid_mask & self._get_unlabeled_mask(dataset, PairOrigin.TEACHER))
        needs_vocabulary = self._needs_vocabulary(dataset)
        if self.classes:
            unclassified_mask = self._get_unlabeled_mask(dataset, PairOrigin.CLASS, PairOrigin.TEACHER_CLASS)
            image_indices = np.flatnonzero(valid_mask & unclassified_mask)
            class_embeddings = compute_class_embeddings(
                self.classes, self.config.templates, lambda texts: self.embed_texts(texts, None)[:]
            )
            pairs = self._create_pairs(image_embeddings, image_indices, class_embeddings, PairOrigin.TEACHER_CLASS)
            dataset = dataset.add_texts(self.classes, pairs)
        if self.text_pool:
            texts, text_embeddings = self._embed_within_budget(self.text_pool, 0.8)
            candidates = text_embeddings[:_MAX_CANDIDATES]
            pairs = self._create_pairs(image_embeddings, unlabeled_indices, candidates, PairOrigin.TEACHER)
            dataset = dataset.add_texts(texts, pairs)
        if needs_vocabulary:
            dataset = self._label_from_vocabulary(dataset, image_embeddings, unlabeled_indices)
        return dataset

    def _get_unlabeled_mask(self, dataset: PairDataset, *origins: PairOrigin) -> Mask:
        """Return the images without a pair of `origins`. A caption also counts, unless `config.captioned` is set."""
        label_origins = origins if self.config.captioned else (*origins, PairOrigin.CAPTION)
        return ~dataset.get_paired_mask("image", dataset.filter_pairs(*label_origins))

    def _needs_vocabulary(self, dataset: PairDataset) -> bool:
        if self.classes or self.text_pool:
            return False
        return float(self._get_unlabeled_mask(dataset).mean()) > _MAX_UNCAPTIONED_FRACTION

    def _get_vocabulary(self, image_count: int) -> list[str]:
        entry_count = self.config.vocabulary if image_count else _GENERAL_TEXT_COUNT
        return build_vocabulary()[: min(entry_count, self.max_text_count)]

    def _embed_within_budget(self, texts: Sequence[str], budget_fraction: float) -> tuple[list[str], Embeddings]:
        """Return the texts that were embedded within `budget_fraction` of the remaining time, and their embeddings."""
        embeddings = self.embed_texts(texts, budget_fraction)
        valid_mask = embeddings.valid_mask
        return list(compress(texts, valid_mask)), Embeddings(embeddings.table, embeddings.rows[valid_mask])

    def _label_from_vocabulary(
        self, dataset: PairDataset, image_embeddings: Embeddings, image_indices: Indices
    ) -> PairDataset:
        entries, stored_embeddings = self._embed_within_budget(self._get_vocabulary(len(image_indices)), 0.5)
        entry_embeddings = stored_embeddings[:]
        embeddings_by_entry = dict(zip(entries, entry_embeddings, strict=True))
        sentences, sentence_embeddings = self._embed_within_budget(
            self._generate_sentences(image_embeddings, image_indices, embeddings_by_entry), 1
        )
        candidates = np.concatenate([entry_embeddings, sentence_embeddings[:]])
        pairs = self._create_pairs(image_embeddings, image_indices, candidates, PairOrigin.TEACHER)
        keep_mask = np.ones(len(candidates), bool)
        keep_mask[_GENERAL_TEXT_COUNT : len(entries)] = False
        keep_mask[pairs["text"]] = True
        pairs["text"] = (np.cumsum(keep_mask) - 1)[pairs["text"]]
        return dataset.add_texts(list(compress(entries + sentences, keep_mask)), pairs)

    def _generate_sentences(
        self, image_embeddings: Embeddings, image_indices: Indices, embeddings_by_entry: dict[str, NDArray[np.float32]]
    ) -> list[str]:
        """Compose sentences from each image's nearest phrases, since no fixed list covers every combination."""
        image_indices = sample_indices(image_indices, _MAX_SENTENCE_IMAGES)
        slots = {
            slot: [phrase for phrase in phrases if phrase in embeddings_by_entry]
            for slot, phrases in (get_slots() | {"noun": get_nouns()}).items()
        }
        if not all(slots.values()):  # the budget ended within the first few hundred entries
            return []
        distributions = {}
        for slot, phrases in slots.items():
            candidates = np.stack([embeddings_by_entry[phrase] for phrase in phrases])
            cosines, phrase_indices = find_nearest(image_embeddings, image_indices, candidates, _PHRASES_PER_SLOT)
            distributions[slot] = (softmax(self.logit_scale * cosines.astype(float), axis=1), phrase_indices)
        rng = np.random.default_rng(0)

        def describe_image(image_index: int, round_index: int) -> str:
            def sample_phrase(slot: str) -> str:
                probabilities, phrase_indices = distributions[slot]
                return slots[slot][rng.choice(phrase_indices[image_index], p=probabilities[image_index])]

            subject = add_article(sample_phrase("noun")) if round_index % 3 == 1 else sample_phrase("subject")
            return generate_sentence(subject, sample_phrase, rng)

        image_order = rng.permutation(len(image_indices)).tolist()
        sentences = (
            describe_image(image_index, round_index)
            for round_index in range(self.config.sentences)
            for image_index in image_order
        )
        unique_sentences = dict.fromkeys(islice(sentences, self.max_text_count))
        return [sentence for sentence in unique_sentences if sentence not in embeddings_by_entry]

    def _create_pairs(
        self, image_embeddings: Embeddings, image_indices: Indices, candidates: NDArray[np.float32], origin: PairOrigin
    ) -> NDArray[np.void]:
        """Pair each image with its `config.top` nearest `candidates` (m, embedding_dim), weighted by a softmax."""
        cosines, text_indices = find_nearest(image_embeddings, image_indices, candidates, self.config.top)
        weights = softmax(self.logit_scale * cosines, axis=1) if cosines.size else cosines
        pairs = create_pairs(image_indices.repeat(text_indices.shape[1]), text_indices.ravel(), weights.ravel(), origin)
        return pairs[(weights >= _MIN_RELATIVE_WEIGHT * weights.max(1, keepdims=True, initial=0)).ravel()]


def add_class_prompts(dataset: PairDataset, classes: Sequence[str], templates: Sequence[str]) -> PairDataset:
    """Pair each image with every prompt of its class, so that the text tower trains on all `templates`.

    The prompts of `classes` are added too, whether or not an image belongs to them.
    """
    class_pairs = dataset.filter_pairs(PairOrigin.CLASS, PairOrigin.TEACHER_CLASS)
    if not (len(class_pairs) or classes):
        return dataset
    text_indices, class_indices = np.unique(class_pairs["text"], return_inverse=True)
    prompts = build_prompts([*(dataset.texts[index] for index in text_indices), *classes], templates)
    prompt_pairs = class_pairs.repeat(len(templates))
    prompt_pairs["text"] = (class_indices[:, None] * len(templates) + np.arange(len(templates))).ravel()
    return dataset.add_texts(prompts, prompt_pairs)
