"""Class names, their prompts and their zero-shot embeddings."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray


def normalize_class_name(name: str) -> str:
    """Replace underscores, and hyphens between words, with spaces.

    SigLIP's tokenizer deletes both, which would merge `golden_retriever` into one word. Any other hyphen is
    a minus sign, which distinguishes the class `A-` from `A`.
    """
    return " ".join(re.sub(r"(?<=[^\s-])-+(?=[^\s-])|(?<= )-+(?= )", " ", name.replace("_", " ")).split())


def get_class_key(name: str) -> str:
    """Return the case-insensitive lookup key of a class or directory name."""
    return normalize_class_name(name).casefold()


def build_prompts(names: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Substitute each name for `{}` in each template. The prompts are ordered by name, then by template."""
    return [template.replace("{}", name) for name in names for template in templates]


def compute_class_embeddings(
    names: Sequence[str], templates: Sequence[str], encode: Callable[[list[str]], NDArray[np.float32]]
) -> NDArray[np.float32]:
    """Return the L2-normalized mean prompt embedding of each class, shape (class_count, embedding_dim).

    `encode` maps n prompts to shape (n, embedding_dim). This is the prompt ensembling of CLIP (Radford et al., 2021).
    """
    means = encode(build_prompts(names, templates)).reshape(len(names), len(templates), -1).mean(1)
    return means / np.linalg.norm(means, axis=1, keepdims=True)
