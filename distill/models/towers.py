"""Base classes: a tower is a module with its preprocessing, and a dual encoder has one for each modality."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.runtime.encoder import BatchedEncoder, FloatArray, Modality
from clip_distill.runtime.preprocessing import ImageInput, PreprocessConfig


def normalize_embeddings(embeddings: Tensor) -> Tensor:
    """Explicit, because `normalize` exports as two operators that Core ML lacks."""
    return embeddings / (embeddings * embeddings).sum(-1, keepdim=True).clamp(min=1e-24).sqrt()


class Tower(nn.Module):
    """`tower(*tower.prepare_inputs(items))` returns L2-normalized float32 embeddings of shape (n, embedding_dim)."""

    def prepare_inputs(self, items: Sequence[Any]) -> tuple[Tensor, ...]:
        """Convert images or texts to the CPU tensors that `forward` takes."""
        raise NotImplementedError

    def project(self, *inputs: Tensor) -> Tensor:
        """Return the embeddings before L2 normalization."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Tensor:
        return normalize_embeddings(self.project(*inputs).float())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


class TextTower(Tower):
    def get_portable_tokenizer(self) -> Tokenizer:
        """Return a tokenizer that reproduces the ids of `prepare_inputs`, including truncation and padding."""
        raise NotImplementedError


class ImageTower(Tower):
    """Takes uint8 pixels of shape (n, size, size, 3), and normalizes them on its own device."""

    def __init__(self, preprocess: PreprocessConfig) -> None:
        super().__init__()
        self.preprocess = preprocess

    def prepare_inputs(self, items: Sequence[ImageInput]) -> tuple[Tensor, ...]:
        return (torch.from_numpy(self.preprocess.load_batch(items, torch.get_num_threads())),)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Return normalized pixels of shape (n, 3, size, size), channels-last in memory."""
        # Filled on the device, since a CUDA graph cannot capture a copy from host memory.
        mean, std = (
            torch.stack([torch.full((1, 1), value, device=pixels.device) for value in values]) * 255
            for values in (self.preprocess.mean, self.preprocess.std)
        )
        # Permuted first: an ONNX graph is slow to broadcast along a last axis of three.
        return pixels.permute(0, 3, 1, 2).float().sub_(mean).div_(std).to(self.dtype)


class DualEncoder(BatchedEncoder):
    """The `Encoder` of a teacher or a student."""

    def __init__(self, image: ImageTower, text: TextTower, embedding_dim: int, space: str) -> None:
        """`space` identifies the embedding space: models with the same value have comparable embeddings."""
        self.image, self.text, self.embedding_dim, self.space = image.eval(), text.eval(), embedding_dim, space

    def get_tower(self, modality: Modality) -> Tower:
        return self.image if modality == "image" else self.text

    def get_batch_size(self, modality: Modality) -> int:
        return super().get_batch_size(modality) * (1 if self.get_tower(modality).device.type == "cpu" else 8)

    def prepare_inputs(self, modality: Modality, items: Sequence[Any]) -> tuple[Tensor, ...]:
        return self.get_tower(modality).prepare_inputs(items)

    @torch.no_grad()
    def run_inference(self, modality: Modality, prepared: tuple[Tensor, ...]) -> FloatArray:
        tower = self.get_tower(modality)
        return tower(*(tensor.to(tower.device) for tensor in prepared)).cpu().numpy()
