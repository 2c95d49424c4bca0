"""Augment a batch of texts: add typos, and replace words by synonyms and whole texts by generated queries."""

import re
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from torch.nn.functional import pad

from clip_distill.config.training import AugmentationConfig
from clip_distill.data.dataset import Mask
from clip_distill.labels.queries import add_typo, generate_query
from clip_distill.labels.vocabulary import get_synonyms
from clip_distill.training.batch import TowerInputs
from clip_distill.training.sampler import ShardRequest

_TOKEN_BUCKET_SIZE = 8


class TextViews(NamedTuple):
    texts: list[str]  # this process's shard
    changed_mask: Mask  # (items,), over all processes: the cached embedding does not apply
    replaced_mask: Mask  # (items,): nor do the positive pairs


def create_text_views(texts: list[str], request: ShardRequest, config: AugmentationConfig) -> TextViews:
    """`texts` are all of the dataset's. General texts need the text phase, where no image depends on its caption."""
    sampler, step, indices, _ = request
    replaced_mask = np.zeros(len(indices), bool)
    if config.general_texts and sampler.phase == "text":
        replaced_count = int(config.general_texts * len(indices))
        replaced_mask = sampler.create_rng("general texts", step).permutation(len(indices)) < replaced_count

    typo_probability = config.typos if sampler.phase == "text" else 0
    typo_mask = sampler.create_rng("typos", step).random(len(indices)) < typo_probability

    def create_view(position: int) -> str:
        index = indices[position]
        text = texts[index]
        if replaced_mask[position]:
            text = generate_query(texts, sampler.create_rng("general text", step, position), config.withheld)
        elif config.synonyms:
            text = replace_synonyms(text, config.synonyms, sampler.create_rng("words", step, index))
        return add_typo(text, sampler.create_rng("typo", step, position)) if typo_mask[position] else text

    return TextViews(list(map(create_view, request.shard)), replaced_mask | bool(config.synonyms), replaced_mask)


def replace_synonyms(text: str, probability: float, rng: np.random.Generator) -> str:
    def replace_word(word: re.Match[str]) -> str:
        synonyms = get_synonyms().get(word[0].lower())
        return str(rng.choice(synonyms)) if synonyms and rng.random() < probability else word[0]

    return re.sub(r"[\w'-]+", replace_word, text)


def pad_to_bucket(inputs: TowerInputs, tokenizer: Tokenizer) -> TowerInputs:
    """Pad token ids and their attention mask, both (n, tokens), to a multiple of eight tokens or to the maximum."""
    token_ids, *masks = inputs
    length = token_ids.shape[1]
    padding = 0, min(-length % _TOKEN_BUCKET_SIZE, tokenizer.truncation["max_length"] - length)
    return pad(token_ids, padding, value=tokenizer.padding["pad_id"]), *(pad(mask, padding) for mask in masks)
