"""Select the stock version of each tower for sentence-transformers, and verify it against the tower."""

import torch
from torch import Tensor
from torch.nn import functional

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.formats import stock_towers
from clip_distill.exporting.formats.base import create_refusal
from clip_distill.exporting.formats.stock_towers import StockTower
from clip_distill.exporting.probes import MIN_PROBE_COSINE, create_probe_inputs
from clip_distill.models.isolation import silence_transformers
from clip_distill.models.teacher_towers import TeacherImageTower
from clip_distill.models.towers import DualEncoder, ImageTower
from clip_distill.runtime.encoder import MODALITIES, Modality
from clip_distill.students.backbones import TimmImageTower, TransformersTextTower
from clip_distill.students.model import Student
from clip_distill.students.routed_text import RoutedTextTower
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.teacher_text_conversion import convert_text_tower
from clip_distill.students.transformer import copy_linear
from clip_distill.students.vit import VitImageTower
from clip_distill.students.vit_conversion import convert_vit
from clip_distill.students.vit_factory import find_projection

_MIN_FULL_PADDING_COSINE = 0.9
"""For a text tower that predicts its padding. Its stock version computes the padding, as the teacher does."""


def convert_towers(model: DualEncoder) -> dict[Modality, tuple[StockTower, float]]:
    """Return each tower's stock version with its lowest cosine on the probes, or raise with the reason."""
    results = {}
    # The stock models draw initial weights, which must not advance the generator of a run.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), silence_transformers():
        for modality in MODALITIES:
            try:
                stock = _convert_image_tower(model) if modality == "image" else _convert_text_tower(model)
            except ValueError as error:
                reason = f"its {modality} tower has no equivalent in transformers, since {error}"
                raise create_refusal("sentence_transformers", reason) from error
            cosine = _measure_min_cosine(stock, model, modality)
            predicts_padding = getattr(model.get_tower(modality), "padding_predictor", None) is not None
            if not cosine > (_MIN_FULL_PADDING_COSINE if predicts_padding else MIN_PROBE_COSINE):  # also rejects NaN
                reason = f"the embeddings of its {modality} tower differ in transformers (cosine {cosine:.3f})"
                raise create_refusal("sentence_transformers", reason)
            results[modality] = stock, cosine
    return results


def _convert_image_tower(model: DualEncoder) -> StockTower:
    tower = model.image
    if isinstance(tower, TeacherImageTower):
        try:
            vit_tower = VitImageTower(convert_vit(tower.encoder, "class"), tower.preprocess, model.embedding_dim)
            copy_linear(vit_tower.head.linear, find_projection(tower, vit_tower.backbone.feature_dim), None)
        except (
            AttributeError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:  # a part is missing or differs
            raise ValueError("it is neither a timm backbone with a projection head nor a plain ViT") from error
        tower = vit_tower
    if isinstance(tower, TimmImageTower):
        return stock_towers.convert_timm_tower(tower)
    if isinstance(tower, VitImageTower):
        return stock_towers.convert_vit_tower(tower)
    raise ValueError(f"it is a {type(tower).__name__}")


def _convert_text_tower(model: DualEncoder) -> StockTower:
    tower, max_tokens = model.text, model.text.get_portable_tokenizer().truncation["max_length"]
    if not isinstance(model, Student):
        try:
            tower = convert_text_tower(model, "the model", max_tokens)
        except ClipDistillError as error:
            raise ValueError("it is not a plain CLIP or SigLIP transformer") from error
    if isinstance(tower, TransformersTextTower):
        return stock_towers.convert_transformers_text_tower(tower)
    if isinstance(tower, RoutedTextTower):
        raise ValueError("it routes each query to one of two towers, which --route.enabled false turns off")
    if not isinstance(tower, TeacherTextTower):
        raise ValueError(f"it is a {type(tower).__name__}")
    stock = stock_towers.convert_teacher_text_tower(tower)
    if stock.fixed_length not in (None, max_tokens):
        raise ValueError(f"max_tokens is {max_tokens}, and SigLIP truncates at its padded length, {stock.fixed_length}")
    return stock


def _measure_min_cosine(stock: StockTower, model: DualEncoder, modality: Modality) -> float:
    """Run `stock` as sentence-transformers will, and compare it with the tower on the probe inputs."""
    tower, items = model.get_tower(modality), create_probe_inputs(modality)
    inputs, mask = tower.prepare_inputs(items), None
    if isinstance(tower, ImageTower):
        pixels = tower.normalize_pixels(*inputs)
        arguments = [pixels if stock.column_map is None else pixels @ stock.column_map.T]
    elif stock.fixed_length:
        pad_id = model.text.get_portable_tokenizer().padding["pad_id"]
        arguments = [functional.pad(inputs[0], (0, stock.fixed_length - inputs[0].shape[1]), value=pad_id)]
    else:
        arguments, mask = list(inputs), inputs[-1]
    output = getattr(stock.model, stock.method)(*arguments)
    features = _pool_tokens(output.last_hidden_state, mask, stock) if stock.pooling_modes else output.pooler_output
    for index, layer in enumerate(stock.layers):
        features = functional.linear(features.relu() if index else features, *layer)
    return torch.cosine_similarity(features, tower(*inputs)).min().item()


def _pool_tokens(states: Tensor, mask: Tensor | None, stock: StockTower) -> Tensor:
    states = states.flatten(2).mT if states.ndim == 4 else states
    weights = torch.ones(states.shape[:2]) if mask is None else mask
    pooled = {"cls": states[:, 0], "mean": (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)}
    return torch.cat([pooled[mode] for mode in stock.pooling_modes], dim=1)
