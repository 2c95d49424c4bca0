"""Real architectures with random weights, and synthetic images. Neither affects speed, and no download is needed."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from clip_distill.labels.vocabulary import get_phrases
from clip_distill.recipes.schema import make_recipe

MOBILENET_NAME = "mobilenetv3_large_100"
PRUNING_CONFIG = make_recipe(None, {}).prune
TEXT_LAYER_COUNT, TEXT_INTERMEDIATE_SIZE = PRUNING_CONFIG.layers, round(3072 * PRUNING_CONFIG.width)
CONTEXT_LENGTH = 32
"""open_clip pads every text to this, for student and teacher alike, so a short length favors it."""
WORDS = sorted({word for phrase in get_phrases()[:2000] for word in re.findall("[a-z]+", phrase) if len(word) < 6})


def _write_open_clip_model(directory: Path, config: dict[str, Any]) -> Path:
    directory.mkdir()
    config["text_cfg"]["context_length"] = CONTEXT_LENGTH
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return directory


def write_teacher(directory: Path, layer_count: int = 12) -> Path:
    config = open_clip.get_model_config("ViT-B-16")
    config["vision_cfg"]["layers"] = config["text_cfg"]["layers"] = layer_count
    return _write_open_clip_model(directory, config)


def write_peer_student(directory: Path) -> Path:
    """open_clip needs one tokenizer for teacher and student, so an equal-size CLIP Transformer replaces DistilBERT."""
    vision = {"timm_model_name": MOBILENET_NAME, "timm_pool": "avg", "timm_proj": "", "image_size": 224}
    text = {"width": 768, "heads": 12, "layers": TEXT_LAYER_COUNT, "mlp_ratio": TEXT_INTERMEDIATE_SIZE / 768}
    return _write_open_clip_model(directory, {"embed_dim": 512, "vision_cfg": vision, "text_cfg": text})


def write_mobilenet(directory: Path) -> Path:
    model = timm.create_model(MOBILENET_NAME, bn_momentum=1.0)
    with torch.no_grad():  # Fit the BatchNorm statistics to the weights, as in a pretrained model.
        model(torch.randn(8, 3, 224, 224) + torch.randn(8, 3, 1, 1))
    timm.models.save_for_hf(model, str(directory), safe_serialization=True)
    return directory


def write_distilbert(directory: Path) -> Path:
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    config = transformers.DistilBertConfig(n_layers=TEXT_LAYER_COUNT, hidden_dim=TEXT_INTERMEDIATE_SIZE)
    transformers.DistilBertModel(config).save_pretrained(directory)
    return directory


def write_captioned_images(directory: Path, count: int) -> list[tuple[Path, str]]:
    """Return (path, caption) rows. Captions average 12 words, as in Flickr8k."""
    directory.mkdir()
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        noise = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8))
        noise.resize((320, 240), Image.Resampling.BILINEAR).save(directory / f"{index}.jpg")
        rows.append((directory / f"{index}.jpg", " ".join(rng.choice(WORDS, rng.integers(6, 19)))))
    return rows


def write_table(path: Path, rows: list[tuple[Path, str]]) -> Path:
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([("image", "caption"), *rows])
    return path
