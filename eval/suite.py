"""The data that models are evaluated on."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from clip_distill.data.classes import get_class_key
from clip_distill.data.dataset import PairDataset
from clip_distill.data.rows import ImageRef, PairOrigin
from clip_distill.errors import ClipDistillError
from clip_distill.eval.leakage import TrainingHashes
from clip_distill.eval.report.schema import Measure, SetProperties
from clip_distill.logging import create_progress_bar
from clip_distill.runtime.encoder import BatchedEncoder, Encoder, FloatArray, Modality, encode_items

PLACEHOLDER_TEXT_COUNT = 300
_DEFAULT_BATCH_SIZE = 32


def encode_with_progress(
    encoder: Encoder,
    modality: Modality,
    items: Sequence[Any],
    label: str = "Scoring",
    load_item: Callable[[Any], Any] = lambda item: item,
) -> FloatArray:
    """Return the (items, embedding_dim) embeddings of `items`, calling `load_item` on one batch at a time."""
    embeddings = np.empty((len(items), encoder.embedding_dim), np.float32)
    batch_size = encoder.get_batch_size(modality) if isinstance(encoder, BatchedEncoder) else _DEFAULT_BATCH_SIZE
    order = list(range(len(items)))
    if modality == "text":  # similar lengths need less padding
        order.sort(key=lambda index: len(items[index]))
    with create_progress_bar(f"{label}, {modality}s", len(items), unit=modality, leave=False) as progress_bar:
        for indices in map(list, batched(order, batch_size, strict=False)):
            embeddings[indices] = encode_items(encoder, modality, [load_item(items[index]) for index in indices])
            progress_bar.update(len(indices))
    return embeddings


def encode_dataset_images(encoder: Encoder, dataset: PairDataset, label: str = "Scoring") -> FloatArray:
    """Return the (images, embedding_dim) embeddings of `dataset`, reading one batch of files at a time."""
    return encode_with_progress(encoder, "image", dataset.image_refs, label, ImageRef.read_bytes)


@dataclass(frozen=True)
class EvaluationSet:
    """One dataset without its leaked images, and its ground truth."""

    name: str
    dataset: PairDataset
    texts: Sequence[str]
    """The captions, or else the class names, or else placeholder texts."""
    positive_pairs: csr_array | None
    """(images, texts), or None with placeholder texts."""
    measure: Measure
    """The measure that the retention is computed from."""
    class_names: list[str]
    class_labels: csr_array | None
    """(images, classes)"""
    properties: SetProperties


@dataclass(frozen=True)
class EvaluationSuite:
    """All the inputs of a report, except the models."""

    datasets: dict[str, PairDataset]
    drift_dataset: PairDataset | None
    timing_images: Sequence[ImageRef]
    """Images whose files exist."""
    class_names: Sequence[str]
    """Further classes for zero-shot classification, which need no image in a dataset."""
    prompt_templates: list[str]
    queries: Sequence[str]
    placeholder_texts: Sequence[str]
    """The texts for a dataset without labels."""
    min_gallery_size: int
    """The number of images that the retention on a smaller dataset is estimated for."""

    @property
    def has_image_files(self) -> bool:
        """A text-only run on external embeddings may have none."""
        return all(os.path.isfile(ref.path) for dataset in self.datasets.values() for ref in dataset.image_refs)

    def build_sets(self, training_hashes: TrainingHashes) -> list[EvaluationSet]:
        """Return the evaluation sets without the images in `training_hashes`. The drift set is last."""
        datasets = {**self.datasets, **({"Drift set": self.drift_dataset} if self.drift_dataset else {})}
        return [self._build_set(name, dataset, training_hashes) for name, dataset in datasets.items()]

    def _build_set(self, name: str, dataset: PairDataset, training_hashes: TrainingHashes) -> EvaluationSet:
        leaked_mask = training_hashes.find_leaked_images(dataset)
        if leaked_mask.all():
            raise ClipDistillError(
                f"All {len(leaked_mask):,} images of {name} were trained on, or are near duplicates of training "
                "images. Use held-out images."
            )
        dataset = dataset.select_images(~leaked_mask)
        # The ground truth is the user's labels, never pseudo-labels.
        captioned, classified = (
            dataset.select_pairs(dataset.filter_pairs(origin)) for origin in (PairOrigin.CAPTION, PairOrigin.CLASS)
        )
        labeled = captioned if captioned.texts else classified
        class_names, class_labels = _build_class_labels(classified, self.class_names)
        unseen_placeholders = training_hashes.filter_unseen_texts(self.placeholder_texts)
        return EvaluationSet(
            name=name,
            dataset=dataset,
            texts=labeled.texts or (unseen_placeholders or self.placeholder_texts)[:PLACEHOLDER_TEXT_COUNT],
            positive_pairs=labeled.get_pair_weights("image") if labeled.texts else None,
            measure="retrieval" if captioned.texts else "zero_shot" if classified.texts else "agreement",
            class_names=class_names,
            class_labels=class_labels,
            properties={
                "drift_only": name not in self.datasets,
                "texts_held_out": bool(unseen_placeholders and len(training_hashes.texts)),
                "leaked_images": int(leaked_mask.sum()),
                "seen_captions": len(captioned.texts) - len(training_hashes.filter_unseen_texts(captioned.texts)),
            },
        )


def _build_class_labels(dataset: PairDataset, extra_names: Sequence[str]) -> tuple[list[str], csr_array | None]:
    """Return the distinct class names, and the (images, classes) labels if `dataset` has any class pairs."""
    names_by_key = {get_class_key(name): name for name in [*dataset.texts, *extra_names]}
    names = list(names_by_key.values())
    if not dataset.texts:
        return names, None
    columns_by_key = {key: column for column, key in enumerate(names_by_key)}
    columns = np.array([columns_by_key[get_class_key(name)] for name in dataset.texts])[dataset.positive_pairs["text"]]
    shape = len(dataset.image_refs), len(names)
    return names, csr_array((np.ones(len(columns)), (dataset.positive_pairs["image"], columns)), shape)
