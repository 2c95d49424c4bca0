"""Zero-shot and few-shot classification, with cached class embeddings."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from filelock import FileLock

from clip_distill.config.data import ReadingConfig
from clip_distill.config.labels import LabelConfig
from clip_distill.data.classes import compute_class_embeddings, get_class_key
from clip_distill.data.dataset import PairDataset
from clip_distill.data.hashing import hash_bytes
from clip_distill.data.lists import read_class_names
from clip_distill.data.rows import PairOrigin
from clip_distill.data.sources import read_dataset
from clip_distill.errors import ClipDistillError
from clip_distill.eval.suite import encode_dataset_images
from clip_distill.filesystem import write_atomically
from clip_distill.runtime.encoder import Encoder, FloatArray, is_single_image
from clip_distill.runtime.preprocessing import ImageInput
from clip_distill.searching.catalog import log_skipped_images
from clip_distill.searching.entries import Hit
from clip_distill.searching.model import Model
from clip_distill.searching.providers import find_decoding_error

_BATCH_SIZE = 64
_HALF_WEIGHT_SHOTS = 2
"""The number of examples per class at which their centroid has half of its maximum weight."""


@dataclass(frozen=True)
class ClassSet:
    """Class names, with optional few-shot examples."""

    names: list[str]
    examples: PairDataset | None
    """Images paired with class names. Every name in `names` has at least one."""


def read_class_set(config: ReadingConfig, examples_directory: Path | None, cache_directory: Path) -> ClassSet:
    """Read the names in `config.classes`, and the examples in `examples_directory`, one subdirectory per class."""
    names = read_class_names(config.classes, config.encoding)
    if examples_directory is None:
        if not names:
            raise ClipDistillError("No classes were given. Pass a list with --classes, or images with --examples.")
        return ClassSet(names, None)
    dataset, _ = read_dataset([examples_directory], config.model_copy(update={"folders": "classes"}), cache_directory)
    dataset = dataset.select_pairs(dataset.filter_pairs(PairOrigin.CLASS))
    name_by_key = {get_class_key(name): name for name in dataset.texts}
    if not name_by_key:
        raise ClipDistillError(
            f"{examples_directory} has no class directories. Put each class's images in a subdirectory with its name."
        )
    if missing := [name for name in names if get_class_key(name) not in name_by_key]:
        raise ClipDistillError(f"{examples_directory} has no images of {missing[0]!r}. Add a directory for each class.")
    return ClassSet(names or list(name_by_key.values()), dataset)


class Classifier:
    """Ranks classes by cosine similarity, with prompt ensembling as in CLIP (Radford et al., 2021).

    Args:
        model: Encodes the prompts, the examples and the images to classify.
        classes: The classes to rank.
        config: Provides the prompt templates.
        cache_directory: The root of the cache.
    """

    def __init__(self, model: Model, classes: ClassSet, config: LabelConfig, cache_directory: Path) -> None:
        self._encoder = model.encoder
        self._names = classes.names
        path = cache_directory / "classes-v1" / f"{_compute_cache_key(model, classes, config.templates)}.npy"
        if not path.exists():
            if classes.examples is None:
                for name in classes.names:
                    model.require_known_characters(name)
            embeddings = _encode_classes(model.encoder, classes, config.templates)
            with FileLock(path.with_suffix(".lock")), write_atomically(path) as temporary_path:
                np.save(temporary_path, embeddings)
        self._class_embeddings: FloatArray = np.load(path)

    def classify(self, images: Iterable[ImageInput], top: int) -> list[list[Hit]]:
        """Return the `top` classes of each image, in descending order of score.

        An unreadable image is logged and has no classes. Raises ClipDistillError if no image is readable.
        """
        if is_single_image(images):
            raise ClipDistillError("classify takes a list of images. For a single image, pass [image].")
        results: list[list[Hit]] = []
        errors: dict[str, str] = {}
        for batch in batched(images, _BATCH_SIZE, strict=False):
            try:
                results += self._rank_classes(batch, top)
            except ClipDistillError:
                for image in batch:
                    if reason := find_decoding_error(image):
                        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"images[{len(results)}]"
                        errors[name] = reason
                    results += [[]] if reason else self._rank_classes([image], top)
        if errors and not any(results):
            name, reason = next(iter(errors.items()))
            raise ClipDistillError(f"Cannot read {name} ({reason}). Pass at least one readable image.")
        log_skipped_images(errors)
        return results

    def _rank_classes(self, images: Sequence[ImageInput], top: int) -> list[list[Hit]]:
        return [
            [Hit(self._names[index], float(scores[index])) for index in (-scores).argsort(kind="stable")[:top]]
            for scores in self._encoder.encode_images(images) @ self._class_embeddings.T
        ]


def _compute_cache_key(model: Model, classes: ClassSet, templates: list[str]) -> str:
    examples_fingerprint = classes.examples and classes.examples.compute_fingerprint()
    return hash_bytes(ascii((model.fingerprint, classes.names, templates, examples_fingerprint)).encode()).hex()


def _encode_classes(encoder: Encoder, classes: ClassSet, templates: list[str]) -> FloatArray:
    """Return the weighted mean of each class's prompt embedding and example centroid: (class_count, embedding_dim)."""
    prompt_embeddings = compute_class_embeddings(classes.names, templates, encoder.encode_texts)
    if classes.examples is None:
        return prompt_embeddings
    membership = classes.examples.get_pair_weights("text")
    sums = membership @ encode_dataset_images(encoder, classes.examples)
    row_by_key = {get_class_key(name): row for row, name in enumerate(classes.examples.texts)}
    rows = [row_by_key[get_class_key(name)] for name in classes.names]
    centroids = (sums / np.linalg.norm(sums, axis=1, keepdims=True))[rows]
    # All classes share one weight: image-image similarity exceeds image-text similarity, so a larger one would win.
    shots = float(np.median(membership.sum(1)))
    weight = shots / (shots + _HALF_WEIGHT_SHOTS)
    return (prompt_embeddings + weight * centroids) / (1 + weight)
