"""Choose what a run trains on. The choice is stored, so a resume gets the same whatever the cache gained or lost."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np

from clip_distill.config.training import AugmentationConfig
from clip_distill.data.dataset import Mask, PairDataset
from clip_distill.data.hashing import hash_texts
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.cache import KeyedItems, create_dataset_items
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.embeddings.store import Embeddings
from clip_distill.filesystem import write_atomically
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.augmentation import create_view_items

_MIN_HELD_OUT_TEXTS = 10
_MAX_HELD_OUT_TEXTS = 300
_DIRECTION_WORD = re.compile(r"\b(left|right)(most|wards?)?\b|clockwise|[左右]", re.IGNORECASE)


@dataclass(frozen=True)
class HeldOutTexts:
    pseudo_labels: list[str]
    """A run without captions is scored on these."""
    queries: list[str]
    """From `--texts`."""


def hold_out_texts(
    labelled: PairDataset, train: PairDataset, queries: Sequence[str], needs_pseudo_labels: bool
) -> tuple[PairDataset, HeldOutTexts]:
    """Remove a tenth of `queries` and of the pseudo-labels from `labelled`, which is `train` after labelling."""
    keys = labelled.get_keys("text")

    def sample_tenth(candidates: Mask) -> Mask:
        indices = np.flatnonzero(candidates)
        chosen = indices[np.argsort(keys[indices])][: min(_MAX_HELD_OUT_TEXTS, len(indices) // 10)]
        return np.isin(np.arange(len(keys)), chosen if len(chosen) >= _MIN_HELD_OUT_TEXTS else [])

    is_pseudo_label = labelled.get_paired_mask("text", labelled.filter_pairs(PairOrigin.TEACHER))
    label_mask = sample_tenth(is_pseudo_label & needs_pseudo_labels)
    query_mask = sample_tenth(np.isin(keys, hash_texts(queries)) & ~np.isin(keys, train.get_keys("text")))
    held_out = HeldOutTexts(*(list(compress(labelled.texts, mask)) for mask in (label_mask, query_mask)))
    return labelled.select_subset(text_mask=~label_mask & ~query_mask), held_out


@dataclass(frozen=True)
class CorpusSelection:
    dataset: PairDataset
    embedded_masks: list[Mask]
    """Which of the images, of the texts, and of each fixed view have a teacher embedding."""
    directional_mask: Mask
    """The images that have a text with "left" or "right", which a horizontal flip would make wrong."""

    @classmethod
    def embed_remaining(
        cls, dataset: PairDataset, precomputer: Precomputer[Teacher], augmentation: AugmentationConfig
    ) -> Self:
        """Spend the teacher's remaining time on texts, images and then views, and drop what cannot be learned from."""
        embedded = {name: precomputer.embed_dataset(dataset, name, 1).valid_mask for name in reversed(MODALITIES)}
        useful = {name: embedded[name] | dataset.get_paired_mask(name, dataset.positive_pairs) for name in MODALITIES}
        dataset = dataset.select_subset(useful["image"], useful["text"])
        masks = [embedded[name][useful[name]] for name in MODALITIES]
        views = _list_items(dataset, precomputer.teacher, augmentation)[len(MODALITIES) :]
        masks += [precomputer.embed_items(items, 1).valid_mask for items in views]
        return cls(dataset, masks, _find_directional_images(dataset))

    def write_file(self, path: Path, train: PairDataset) -> None:
        """Write `corpus.npz`. It stores the images as a mask into `train`."""
        with write_atomically(path) as temporary_path:
            texts = np.frombuffer(json.dumps(self.dataset.texts).encode(), np.uint8)
            images = np.isin(train.get_keys("image"), self.dataset.get_keys("image"))
            np.savez(
                temporary_path,
                *self.embedded_masks,
                images=images,
                texts=texts,
                links=self.dataset.positive_pairs,
                directional=self.directional_mask,
            )

    @classmethod
    def read_file(cls, path: Path, train: PairDataset) -> Self:
        with np.load(path) as stored:
            subset, texts = train.select_subset(stored["images"]), json.loads(stored["texts"].tobytes())
            dataset = PairDataset(subset.image_refs, subset.image_hashes, texts, stored["links"])
            masks = [stored[name] for name in stored.files if name.startswith("arr_")]
            return cls(dataset, masks, stored.get("directional", np.zeros(len(dataset.image_refs), bool)))

    def load_embeddings(self, precomputer: Precomputer[Teacher], augmentation: AugmentationConfig) -> list[Embeddings]:
        """Return those of the images, of the texts, and of each fixed view. Any that the cache lost are recomputed."""
        all_items = _list_items(self.dataset, precomputer.teacher, augmentation)
        return [
            precomputer.embed_items(items, order=np.flatnonzero(mask)).apply_mask(mask)
            for items, mask in zip(all_items, self.embedded_masks, strict=True)
        ]


def _find_directional_images(dataset: PairDataset) -> Mask:
    is_directional = np.array([bool(_DIRECTION_WORD.search(text)) for text in dataset.texts], bool)
    return dataset.get_pair_weights("image") @ is_directional > 0


def _list_items(dataset: PairDataset, teacher: Teacher, config: AugmentationConfig) -> list[KeyedItems]:
    views = [create_view_items(dataset, index, teacher.image.preprocess, config) for index in range(config.views)]
    return [*(create_dataset_items(dataset, modality) for modality in MODALITIES), *views]
