"""Tiny real architectures with random weights, and synthetic images that they can learn."""

import csv
import itertools
import json
import string

import numpy as np
import open_clip
import sentencepiece
import timm
import torch
import transformers as hf
from PIL import Image, ImageDraw
from safetensors.torch import save_file

COLORS = ["red", "green", "blue", "yellow", "black", "orange"]
SHAPES = ["circle", "square"]
POSITIONS = ["left", "right"]
WORDS = ["a", "the", "on", "cat", "photo", "of", *COLORS, *SHAPES, *POSITIONS]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}


def _save_pretrained(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return directory


def write_clip(directory, seed=0, vision=VISION):
    torch.manual_seed(seed)
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    text = {**LAYERS, "vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    config = hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16, logit_scale_init_value=4.0)
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32})
    return _save_pretrained(directory, hf.CLIPModel(config), hf.CLIPTokenizer(vocab=vocab, merges=[]), processor)


def _create_siglip_text_config(vocab_size):
    return {**LAYERS, "vocab_size": vocab_size, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 1}


def _create_gemma_vocabulary():
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "!", *string.ascii_letters]
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": []}


def _write_fixed_resolution_siglip(directory, tokenizer):
    torch.manual_seed(0)
    model = hf.SiglipModel(
        hf.SiglipConfig(text_config=_create_siglip_text_config(len(tokenizer)), vision_config=VISION)
    )
    return _save_pretrained(directory, model, tokenizer, hf.SiglipImageProcessorPil(size={"height": 32, "width": 32}))


def write_siglip(directory):
    sentences = iter([" ".join(WORDS), string.ascii_lowercase])
    with (directory / "spiece.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=model, vocab_size=40, hard_vocab_limit=False, minloglevel=2
        )
    return _write_fixed_resolution_siglip(directory, hf.SiglipTokenizer(str(directory / "spiece.model")))


def write_siglip2(directory):
    """Write the published layout: the SigLIP architecture, with a tokenizer that neither lowercases nor pads."""
    return _write_fixed_resolution_siglip(directory, hf.GemmaTokenizer(**_create_gemma_vocabulary()))


def write_naflex(directory):
    torch.manual_seed(0)
    tokenizer = hf.GemmaTokenizer(**_create_gemma_vocabulary())
    vision = {**LAYERS, "patch_size": 8, "num_patches": 16}
    model = hf.Siglip2Model(
        hf.Siglip2Config(text_config=_create_siglip_text_config(len(tokenizer)), vision_config=vision)
    )
    return _save_pretrained(directory, model, tokenizer, hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16))


OPEN_CLIP_TEXT = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
OPEN_CLIP_VIT = {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8}
OPEN_CLIP_RESNET = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}


def write_open_clip(directory, vision=OPEN_CLIP_VIT, resize_mode="shortest"):
    torch.manual_seed(0)
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": OPEN_CLIP_TEXT}
    hub_config = {"model_cfg": config, "preprocess_cfg": {"resize_mode": resize_mode}}
    (directory / "open_clip_config.json").write_text(json.dumps(hub_config))
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    return directory


def write_image_backbone(directory, architecture="mobilenetv3_small_050"):
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    size = 32 if architecture.startswith("mobilenet") else model.pretrained_cfg["input_size"][-1]
    for module in model.modules():  # match the BatchNorm statistics to the weights, as in a pretrained model
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.randn(16, 3, size, size) + 2 * torch.randn(16, 3, 1, 1))
    model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, size, size)}
    timm.models.save_for_hf(model, str(directory), safe_serialization=True)
    return directory


def write_text_backbone(directory, kind="distilbert", layers=1):
    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase[1:]]
    tokens += [f"##{letter}" for letter in string.ascii_lowercase]
    tokenizer = hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    dimensions = {
        "distilbert": {"dim": 32, "hidden_dim": 64, "n_layers": layers, "n_heads": 2},
        "bert": {**LAYERS, "num_hidden_layers": layers},
        "t5": {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2},
    }
    config = hf.AutoConfig.for_model(kind, vocab_size=len(tokens), **dimensions[kind])
    return _save_pretrained(directory, hf.AutoModel.from_config(config), tokenizer)


def create_image(seed, size=(48, 40)):
    """Return smooth noise whose perceptual hash differs for each `seed`."""
    noise = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def write_table(path, rows, header=("image", "caption")):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


def write_captioned_images(directory, count=72, first_seed=0):
    """Write `count` images of colored shapes on noise, with two captions each. Return the CSV file's path."""
    directory.mkdir(exist_ok=True)
    rows = []
    combinations = itertools.cycle(itertools.product(COLORS, SHAPES, POSITIONS))
    for seed, (color, shape, position) in enumerate(itertools.islice(combinations, count), first_seed):
        image, left = create_image(seed), 2 if position == "left" else 30
        draw = ImageDraw.Draw(image)
        (draw.ellipse if shape == "circle" else draw.rectangle)((left, 12, left + 16, 28), fill=color)
        image.save(directory / f"{seed}.png")
        rows += [(f"{seed}.png", f"a {color} {shape} on the {position}"), (f"{seed}.png", f"{color} {shape}")]
    return write_table(directory / "captions.csv", rows)
