"""The interface through which evaluation, search and serving use a model."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.preprocessing import ImageInput

Modality = Literal["image", "text"]
MODALITIES: tuple[Modality, Modality] = ("image", "text")
OTHER_MODALITY: dict[Modality, Modality] = {"image": "text", "text": "image"}
FloatArray = NDArray[np.float32]

MAX_TEXT_LENGTH = 4000
"""Texts are truncated to this many characters before tokenization. It exceeds every tower's context length."""


class Encoder(Protocol):
    """Maps images or texts to L2-normalized float32 embeddings of shape (n, embedding_dim)."""

    embedding_dim: int
    space: str
    """Identifies the teacher's embedding space. Only embeddings with the same `space` are comparable."""

    def encode_images(self, images: Sequence[ImageInput]) -> FloatArray: ...

    def encode_texts(self, texts: Sequence[str]) -> FloatArray: ...


def is_single_image(value: object) -> bool:
    """Return whether `value` is one image, as opposed to a collection of images."""
    if isinstance(value, np.ndarray):
        return value.ndim in (2, 3)
    return isinstance(value, str | bytes | os.PathLike | Image.Image)


def encode_items(encoder: Encoder, modality: Modality, items: Sequence[Any]) -> FloatArray:
    """Encode `items` with the tower for `modality`. Returns shape (len(items), embedding_dim)."""
    return encoder.encode_images(items) if modality == "image" else encoder.encode_texts(items)


class BatchedEncoder:
    """Input validation and batching, shared by the PyTorch and ONNX Runtime encoders."""

    embedding_dim: int
    space: str

    def encode_images(self, images: Iterable[ImageInput]) -> FloatArray:
        """Encode paths, file contents, PIL images or uint8 arrays. Returns shape (image_count, embedding_dim)."""
        if is_single_image(images):
            raise ClipDistillError("encode_images takes a list of images. For a single image, pass [image].")
        return self._encode_in_batches("image", list(images))

    def encode_texts(self, texts: Iterable[str]) -> FloatArray:
        """Encode strings. Returns shape (text_count, embedding_dim)."""
        items = list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in items):
            raise ClipDistillError("encode_texts takes a list of strings. For a single text, pass [text].")
        truncated = [text[:MAX_TEXT_LENGTH].encode(errors="replace").decode() for text in items]
        order = np.argsort([len(text) for text in truncated], kind="stable")  # similar lengths need less padding
        return self._encode_in_batches("text", [truncated[index] for index in order])[np.argsort(order)]

    def _encode_in_batches(self, modality: Modality, items: list[Any]) -> FloatArray:
        embeddings = np.empty((len(items), self.embedding_dim), np.float32)
        batch_size = self.get_batch_size(modality)
        for start in range(0, len(items), batch_size):
            inputs = self.prepare_inputs(modality, items[start : start + batch_size])
            embeddings[start : start + batch_size] = self.run_inference(modality, inputs)
        return embeddings

    def get_batch_size(self, modality: Modality, /) -> int:
        """Return the maximum number of items in one `run_inference` call."""
        return 16 if modality == "image" else 32

    def prepare_inputs(self, modality: Modality, items: Sequence[Any], /) -> Any:
        """Decode or tokenize one batch."""
        raise NotImplementedError

    def run_inference(self, modality: Modality, inputs: Any, /) -> FloatArray:
        """Encode the result of `prepare_inputs` into host memory, so timing it needs no device synchronization."""
        raise NotImplementedError
