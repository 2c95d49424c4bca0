"""A frozen teacher, independent of its back end."""

from collections.abc import Sequence
from pathlib import Path

import torch

from clip_distill.data.hashing import hash_bytes, hash_files
from clip_distill.models.towers import DualEncoder, ImageTower, TextTower
from clip_distill.runtime.preprocessing import PreprocessConfig

_PREPROCESSING_VERSION = 1
"""Increment when the same input would give different pixels or tokens, to invalidate cached embeddings."""


class Teacher(DualEncoder):
    def __init__(
        self,
        image: ImageTower,
        text: TextTower,
        logit_scale: float,
        backend: str,
        weight_files: Sequence[Path],
        config_files: Sequence[Path],
        cache_directory: Path | None,
    ) -> None:
        """`space` hashes `weight_files`. `cache_id` also covers `backend`, `config_files` and the preprocessing."""
        with torch.no_grad():
            embedding_dim = text.eval()(*text.prepare_inputs(["a"])).shape[1]
        super().__init__(image, text, embedding_dim, space=hash_files(weight_files, cache_directory).hex()[:16])
        self.logit_scale = logit_scale
        self.cache_id = _compute_cache_id(
            self.space, backend, image.preprocess, hash_files(config_files, cache_directory)
        )

    def move_to_device(self, device: torch.device, dtype: torch.dtype) -> None:
        # The towers run only under no_grad. Clearing requires_grad as well would send nn.MultiheadAttention
        # down a path that copies its weights for every token, and slow SigLIP by a third.
        for tower in (self.image, self.text):
            tower.to(device, dtype)


def _compute_cache_id(space: str, backend: str, preprocess: PreprocessConfig, config_hash: bytes) -> str:
    """Return the name of a teacher's cache directory. The hashed string is a stored format and must not change."""
    keys = ("size", "mean", "std", "fit", "interpolation", "crop_from", "round_crop")
    fields = ", ".join(f"{key}={preprocess.to_json()[key]!r}" for key in keys)
    identity = f"({space!r}, {backend!r}, {_PREPROCESSING_VERSION}, Preprocess({fields}), {config_hash!r})"
    return hash_bytes(identity.encode()).hex()


def find_config_files(directory: Path) -> list[Path]:
    """Return the config and tokenizer files in a model's `directory`."""
    patterns = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "*.model")
    return sorted({path for pattern in patterns for path in directory.glob(pattern)})
