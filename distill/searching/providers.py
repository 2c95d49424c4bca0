"""Select the one encoder of a set of entries, and provide its embeddings."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from clip_distill.data.hashing import KEY_DTYPE, describe_read_error, read_image_file
from clip_distill.embeddings.cache import EmbeddingCache, find_teacher_stores
from clip_distill.embeddings.store import EmbeddingStore
from clip_distill.errors import ClipDistillError
from clip_distill.logging import create_progress_bar, logger
from clip_distill.runtime.encoder import FloatArray, Modality, encode_items
from clip_distill.runtime.preprocessing import ImageInput, decode_image
from clip_distill.searching.entries import Entry
from clip_distill.searching.index_format import EncoderId
from clip_distill.searching.index_writer import COPY_BATCH_SIZE
from clip_distill.searching.model import Model

EncoderChoice = Literal["auto", "teacher", "student"]

_ENCODE_BATCH_SIZES = {"image": 64, "text": 1024}
_MIN_TEACHER_COVERAGE = 0.5


def validate_encoder_choice(choice: str) -> None:
    if choice not in get_args(EncoderChoice):
        raise ClipDistillError(f"image_encoder must be one of {', '.join(get_args(EncoderChoice))}, got {choice!r}.")


def read_entry_image(entry: Entry, read_stored_image: Callable[[bytes], bytes]) -> bytes:
    """Return the bytes that have the key of `entry`. Raises OSError or ValueError if its file no longer has them."""
    if entry.ref is None:
        return read_stored_image(entry.key)
    file = read_image_file(entry.ref)
    if file.key != entry.key:
        raise ValueError("the file changed after it was listed")
    return file.content


def find_decoding_error(image: ImageInput) -> str | None:
    """Return the reason why `image` cannot be decoded, or None if it can."""
    try:
        decode_image(image, 64)
    except Exception as error:  # decoders raise arbitrary exception types on a corrupt file
        return describe_read_error(error)
    return None


@dataclass
class Items:
    """The distinct contents of a list of entries."""

    modality: Modality
    entries: Sequence[Entry]
    read_stored_image: Callable[[bytes], bytes] = dict[bytes, bytes]().__getitem__
    """Returns, by key, the content of an image that has no file."""
    errors: dict[bytes, str] = field(default_factory=dict)
    """By key, the reason why an image could not be read or decoded."""

    def __post_init__(self) -> None:
        self.entries_by_key: dict[bytes, list[Entry]] = {}
        for entry in self.entries:
            self.entries_by_key.setdefault(entry.key, []).append(entry)

    def read_image(self, key: bytes) -> bytes | None:
        """Return the content from any entry with `key`, or record the error and return None."""
        for entry in self.entries_by_key[key]:
            try:
                return read_entry_image(entry, self.read_stored_image)
            except (OSError, ValueError) as error:
                reason = describe_read_error(error)
        self.errors[key] = reason
        return None

    def is_encodable(self, key: bytes) -> bool:
        """Decode the image with `key`, and record the error if that fails."""
        content = self.read_image(key) if self.modality == "image" else None
        if content is not None and (reason := find_decoding_error(content)):
            self.errors[key] = reason
        return key not in self.errors

    def format_errors(self) -> dict[str, str]:
        """Return `errors` by item."""
        return {entry.item: reason for key, reason in self.errors.items() for entry in self.entries_by_key[key]}


@dataclass(frozen=True)
class EmbeddingProvider:
    """The embeddings of one encoder: from its cache if it is a teacher, and otherwise computed."""

    encoder_id: EncoderId
    store: EmbeddingStore | None
    model: Model | None
    """None if every readable item is known to be in `store` or in the index."""

    def find_cached_keys(self, keys: Sequence[bytes]) -> set[bytes]:
        if self.store is None:
            return set()
        valid_mask = self.store.find_embeddings(np.array(keys, KEY_DTYPE)).valid_mask
        return {keys[index] for index in np.flatnonzero(valid_mask).tolist()}

    def read_cached_batches(self, keys: Sequence[bytes]) -> Iterator[tuple[list[bytes], FloatArray]]:
        """Yield batches of those `keys` that are cached, with embeddings of shape (batch_size, embedding_dim)."""
        if self.store is not None:
            cached = self.store.find_embeddings(np.array(keys, KEY_DTYPE))
            for indices in batched(np.flatnonzero(cached.valid_mask).tolist(), COPY_BATCH_SIZE, strict=False):
                yield [keys[index] for index in indices], cached[np.array(indices)]

    def compute_batches(self, items: Items, keys: Sequence[bytes]) -> Iterator[tuple[list[bytes], FloatArray]]:
        """Like `read_cached_batches`, but encode. Unreadable images are omitted, and recorded in `items.errors`."""
        keys, modality = [key for key in keys if key not in items.errors], items.modality
        with create_progress_bar(f"Encoding {modality}s", len(keys), unit=modality) as progress_bar:
            for batch in batched(keys, _ENCODE_BATCH_SIZES[modality], strict=False):
                encoded_keys, embeddings = self._encode_batch(items, batch)
                if not np.isfinite(embeddings).all():
                    raise ClipDistillError(f"The {modality} embeddings are not finite. Try --device cpu.")
                if self.store is not None:
                    self.store.add_embeddings(np.array(encoded_keys, KEY_DTYPE), embeddings)
                if encoded_keys:
                    yield encoded_keys, embeddings
                progress_bar.update(len(batch))

    def _encode_batch(self, items: Items, keys: Sequence[bytes]) -> tuple[list[bytes], FloatArray]:
        assert self.model
        if items.modality == "text":
            texts = [items.entries_by_key[key][0].item for key in keys]
            return list(keys), encode_items(self.model.encoder, "text", texts)
        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            results = zip(keys, executor.map(items.read_image, keys), strict=True)
            contents = {key: content for key, content in results if content is not None}
        valid_keys = [key for key in keys if key in contents]
        try:
            return valid_keys, self.model.encoder.encode_images([contents[key] for key in valid_keys])
        except ClipDistillError:  # validating only now means that a batch of valid images is decoded once
            valid_keys = list(filter(items.is_encodable, valid_keys))
            return valid_keys, self.model.encoder.encode_images([contents[key] for key in valid_keys])


@dataclass(frozen=True)
class EncoderSelector:
    """Selects between a model and its teacher."""

    model: Model
    load_teacher: Callable[[], Model]
    """Raises ClipDistillError if the teacher is unknown or cannot be loaded."""
    cache_directory: Path

    def select_provider(
        self, items: Items, choice: EncoderChoice, stored_keys: Mapping[EncoderId, Collection[bytes]]
    ) -> EmbeddingProvider:
        """Return the provider for `items`.

        Args:
            items: Everything that one ranking will contain.
            choice: With `auto`, the teacher if it has embedded most of `items` and can embed the rest.
            stored_keys: The keys that an index already has embeddings of, by encoder, the most recent last.
        """
        if self.model.teacher_cache_id:
            return self._create_teacher_provider(self.model, items.modality)
        if choice != "student" and (provider := self._find_teacher_provider(items, choice == "teacher", stored_keys)):
            return provider
        return EmbeddingProvider(EncoderId("student", self.model.get_fingerprint(items.modality)), None, self.model)

    def _create_teacher_provider(self, teacher: Model, modality: Modality) -> EmbeddingProvider:
        assert teacher.teacher_cache_id
        store = EmbeddingCache(teacher.encoder, teacher.teacher_cache_id, self.cache_directory).stores[modality]
        return EmbeddingProvider(EncoderId("teacher", teacher.teacher_cache_id), store, teacher)

    def _find_teacher_provider(
        self, items: Items, is_required: bool, stored_keys: Mapping[EncoderId, Collection[bytes]]
    ) -> EmbeddingProvider | None:
        """Load the teacher only if something is not cached, or if the current preprocessing version is unknown."""
        keys = list(items.entries_by_key)

        def find_missing_keys(provider: EmbeddingProvider) -> list[bytes]:
            reusable = [known for encoder, known in stored_keys.items() if is_reusable(encoder, provider.encoder_id)]
            new_keys = [key for key in keys if not any(key in known for known in reusable)]
            cached_keys = provider.find_cached_keys(new_keys)
            return [key for key in new_keys if key not in cached_keys]

        def is_acceptable(provider: EmbeddingProvider) -> bool:
            return is_required or len(find_missing_keys(provider)) < (1 - _MIN_TEACHER_COVERAGE) * len(keys)

        # The cache has one store for each version of the teacher's preprocessing, in a directory named by cache id.
        stores = {
            store.directory.parent.name: store
            for store in find_teacher_stores(self.cache_directory, self.model.encoder, items.modality)
            if len(store)
        }
        known_ids = [
            encoder.fingerprint for encoder in stored_keys if encoder.kind == "teacher" and encoder.fingerprint
        ]
        cache_id = known_ids[-1] if known_ids else next(iter(stores)) if len(stores) == 1 else ""
        provider, *versions = (
            EmbeddingProvider(EncoderId("teacher", name), stores.get(name), None) for name in (cache_id, *stores)
        )
        if not any(map(is_acceptable, (provider, *versions))):
            return None
        if not (missing_keys := find_missing_keys(provider)):
            return provider
        try:
            provider = self._create_teacher_provider(self.load_teacher(), items.modality)
        except ClipDistillError as error:
            if not any(map(items.is_encodable, missing_keys)):
                return provider
            problem = f"{len(missing_keys):,} of {len(keys):,} {items.modality}s need the teacher. {error}"
            if is_required:
                raise ClipDistillError(
                    f"{problem} To re-encode everything with {self.model.source}, pass --image-encoder student."
                ) from error
            logger.info(problem)
            return None
        return provider if is_acceptable(provider) else None


def is_reusable(stored: EncoderId, target: EncoderId) -> bool:
    """Return whether keyed embeddings from `stored` can serve as `target`'s. Those from format 1 are a teacher's."""
    return stored == target or (target.kind == "teacher" and not stored.fingerprint)


def log_encoder(provider: EmbeddingProvider, model: Model, modality: Modality) -> None:
    if provider.encoder_id.kind == "teacher":
        logger.info(f"The {modality} encoder is the teacher.")
    else:
        logger.info(f"The {modality} encoder is the student, {model.source}.")
