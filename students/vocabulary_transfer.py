"""Make a pretrained text encoder read another tokenizer's ids (Gee et al. 2022, "Fast Vocabulary Transfer")."""

import torch
from tokenizers import Tokenizer
from torch import nn

from clip_distill.students.backbones import TransformersTextTower


@torch.no_grad()
def transfer_vocabulary(tower: TransformersTextTower, tokenizer: Tokenizer) -> None:
    """Replace the tokenizer of `tower`. Each new token starts as the mean of the old tokens that spell it."""
    original = Tokenizer.from_str(tower.tokenizer.to_str())
    original.no_padding()
    pieces = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
    # A special token decodes to nothing, and starts as the old end-of-text token.
    end_ids = original.encode("").ids[-1:] or [0]
    spellings = [encoding.ids or end_ids for encoding in original.encode_batch_fast(pieces, add_special_tokens=False)]
    offsets = torch.tensor([0, *map(len, spellings[:-1])]).cumsum(0)
    table = tower.backbone.get_input_embeddings()
    old_ids = torch.tensor([token_id for spelling in spellings for token_id in spelling])
    table.weight = nn.Parameter(nn.functional.embedding_bag(old_ids, table.weight, offsets, mode="mean"))
    table.num_embeddings = tower.config.vocab_size = len(pieces)
    max_length = min(tokenizer.truncation["max_length"], original.truncation["max_length"])
    tower.tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tower.tokenizer.enable_truncation(max_length)
