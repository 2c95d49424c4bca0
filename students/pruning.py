"""Structured pruning of a text tower: layers, feed-forward units and vocabulary."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.errors import ClipDistillError
from clip_distill.students.towers import StudentTextTower

_ACTIVATION_SAMPLE_SIZE = 256
_FREQUENCY_SAMPLE_SIZE = 200_000
_PRUNABLE_MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "electra")
_FEED_FORWARD_DIM_KEYS = ("intermediate_size", "hidden_dim")


def _get_layers(tower: StudentTextTower) -> nn.ModuleList:
    depth = tower.backbone.config.num_hidden_layers
    return next(
        module for module in tower.backbone.modules() if isinstance(module, nn.ModuleList) and len(module) == depth
    )


def _require_prunable(tower: StudentTextTower) -> None:
    if (model_type := tower.backbone.config.model_type) not in _PRUNABLE_MODEL_TYPES:
        raise ClipDistillError(
            f"A {model_type} text model cannot be pruned. Set --text-model to a model of the BERT family."
        )


def prune_layers(tower: StudentTextTower, layer_count: int) -> None:
    """Keep the first `layer_count` layers. The last ones are the most specific to the pretraining task."""
    _require_prunable(tower)
    layers = _get_layers(tower)
    del layers[layer_count:]
    tower.backbone.config.num_hidden_layers = len(layers)


def sample_texts(texts: Sequence[str], count: int) -> list[str]:
    """Return about `count` evenly spaced `texts`, each cut to 200 characters."""
    return [text[:200] for text in texts[:: max(1, len(texts) // count)]]


def prune_feed_forward_units(tower: StudentTextTower, fraction: float, texts: Sequence[str]) -> None:
    """Apply `prune_projections` to a BERT-family tower."""
    _require_prunable(tower)
    config = tower.backbone.config
    projections = [
        [module for module in layer.modules() if isinstance(module, nn.Linear)][-2:] for layer in _get_layers(tower)
    ]
    prune_projections(tower, projections, fraction, texts)
    setattr(config, next(key for key in _FEED_FORWARD_DIM_KEYS if hasattr(config, key)), projections[0][0].out_features)


@torch.no_grad()
def prune_projections(
    tower: StudentTextTower, projections: Sequence[Sequence[nn.Linear]], fraction: float, texts: Sequence[str]
) -> None:
    """Keep the `fraction` of units, between each pair of `projections`, whose output varies most over `texts`.

    The mean output of the removed units is folded into the next bias.
    """
    token_ids, mask = tower.prepare_inputs(sample_texts(texts, _ACTIVATION_SAMPLE_SIZE))
    statistics: list[tuple[Tensor, Tensor]] = []

    def record_statistics(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A tower that computes other positions than its input's has no masked ones.
        is_aligned = inputs[0].shape[:2] == mask.shape
        statistics.append(torch.std_mean(inputs[0][mask > 0] if is_aligned else inputs[0].flatten(0, 1), 0))

    hooks = [down.register_forward_pre_hook(record_statistics) for _, down in projections]
    tower.project(token_ids, mask)
    for hook in hooks:
        hook.remove()
    for (up, down), (std, mean) in zip(projections, statistics, strict=True):
        unit_count = max(16, round(fraction * up.out_features / 16) * 16)  # fills whole SIMD registers
        ranking = (std * down.weight.norm(dim=0)).argsort(descending=True)
        retained, removed = ranking[:unit_count].sort().values, ranking[unit_count:]
        down.bias.add_(down.weight[:, removed] @ mean[removed])
        up.weight, up.bias = nn.Parameter(up.weight[retained]), nn.Parameter(up.bias[retained])
        down.weight = nn.Parameter(down.weight[:, retained])
        up.out_features = down.in_features = len(retained)


def prune_vocabulary(tower: StudentTextTower, token_count: int, texts: Sequence[str]) -> None:
    """Apply `prune_token_embedding` to a BERT-family tower."""
    _require_prunable(tower)
    table = tower.backbone.get_input_embeddings()
    prune_token_embedding(tower, table, token_count, texts)
    tower.backbone.config.vocab_size = table.num_embeddings


@torch.no_grad()
def prune_token_embedding(tower: StudentTextTower, table: nn.Embedding, token_count: int, texts: Sequence[str]) -> None:
    """Keep `token_count` tokens in `table` and the tokenizer: the most frequent in `texts`, then the lowest ids.

    Single characters, bytes and special tokens are kept in addition, so every word that could be tokenized still can.
    So are the parts from which BPE merges a retained token.
    """
    spec = json.loads(tower.tokenizer.to_str())
    model = spec["model"]
    if model["type"] not in ("WordPiece", "Unigram", "BPE"):
        raise ClipDistillError(f"A {model['type']} vocabulary cannot be pruned. Omit --prune.vocabulary.")
    token_ids = tower.tokenizer.get_vocab()
    required_ids = {token["id"] for token in spec["added_tokens"]} | {spec["padding"]["pad_id"]}
    required_ids |= {token_ids[token] for token in _find_alphabet(model, list(token_ids))}

    frequencies: Counter[int] = Counter()
    for text in texts[:: max(1, len(texts) // _FREQUENCY_SAMPLE_SIZE)]:
        frequencies.update(tower.tokenizer.encode(text[:1000]).ids)
    optional_tokens = [
        token
        for token, token_id in token_ids.items()
        if token_id not in required_ids and not re.match(r"\[unused\d+\]", token)
    ]
    optional_tokens.sort(key=lambda token: (-frequencies[token_ids[token]], token_ids[token]))
    retained_tokens = set(optional_tokens[:token_count])
    if model["type"] == "BPE":
        retained_tokens |= _find_merge_parts(model, retained_tokens)
    retained_ids = sorted(required_ids.union(token_ids[token] for token in retained_tokens))

    _remap_token_ids(spec, {old_id: new_id for new_id, old_id in enumerate(retained_ids)})
    tower.tokenizer = Tokenizer.from_str(json.dumps(spec))
    table.weight, table.num_embeddings = nn.Parameter(table.weight[retained_ids]), len(retained_ids)


def _find_alphabet(model: dict[str, Any], tokens: list[str]) -> set[str]:
    """Return those of `tokens` that the serialized tokenizer `model` cannot compose from others."""
    if model["type"] == "BPE":
        return set(tokens) - {"".join(pair) for pair in model["merges"]}
    marker = model.get("continuing_subword_prefix", "▁")
    continuation_prefix = marker if model["type"] == "WordPiece" else ""
    characters = {token for token in tokens if len(token.removeprefix(marker)) <= 1}
    # A few tokens contain a character that has no token of its own.
    return characters | {
        token
        for token in tokens
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        or any(continuation_prefix + character not in characters for character in token.removeprefix(marker)[1:])
    }


def _find_merge_parts(model: dict[str, Any], tokens: set[str]) -> set[str]:
    """Return every token that the BPE `model` forms while it merges characters into one of `tokens`."""
    ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    suffix, formed = model["end_of_word_suffix"] or "", set()
    for token in tokens:
        symbols = list(token.removesuffix(suffix))
        if token.endswith(suffix):
            symbols[-1] += suffix
        while merges := [(ranks[pair], index) for index, pair in enumerate(pairwise(symbols)) if pair in ranks]:
            _, index = min(merges)
            symbols[index : index + 2] = [symbols[index] + symbols[index + 1]]
            formed.add(symbols[index])
    return formed


def _remap_token_ids(spec: dict[str, Any], new_ids: dict[int, int]) -> None:
    """Reduce the serialized tokenizer `spec`, in place, to the tokens in `new_ids`, which maps old ids to new ones."""
    model, post_processor = spec["model"], spec["post_processor"] or {}
    if model["type"] == "Unigram":
        model["vocab"] = [entry for old_id, entry in enumerate(model["vocab"]) if old_id in new_ids]
        model["unk_id"] = new_ids[model["unk_id"]]
    else:
        model["vocab"] = {token: new_ids[old_id] for token, old_id in model["vocab"].items() if old_id in new_ids}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    for token in spec["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    for token in post_processor.get("special_tokens", {}).values():
        token["ids"] = [new_ids[old_id] for old_id in token["ids"]]
    for name in post_processor.keys() & {"cls", "sep"}:
        post_processor[name][1] = new_ids[post_processor[name][1]]
    spec["padding"]["pad_id"] = new_ids[spec["padding"]["pad_id"]]
