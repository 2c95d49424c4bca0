"""Synthetic inputs for verifying a converted tower and for an export's reference outputs."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from clip_distill.runtime.encoder import Modality

MIN_PROBE_COSINE = 0.999
"""The cosine similarity to the original's embeddings that a converted tower must exceed."""
PROBE_TEXTS = [
    "a dog",
    "Two People, sitting on a red sofa!",
    "a close-up of a wooden chair_leg beside the window, " * 20,  # exceeds every tower's context length
]


def create_probe_image(seed: int = 0) -> Image.Image:
    """Return a non-square, asymmetric image, which exposes a wrong crop, flip or channel order."""
    patches = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    image = Image.fromarray(patches).resize((400, 300), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    draw.ellipse((60 + 40 * seed, 50, 200 + 40 * seed, 190), fill="red")
    draw.rectangle((240, 170, 360, 270), fill="navy")
    return image


def create_probe_inputs(modality: Modality) -> list[Any]:
    """Return three synthetic texts or images."""
    return PROBE_TEXTS if modality == "text" else [create_probe_image(seed) for seed in range(3)]
