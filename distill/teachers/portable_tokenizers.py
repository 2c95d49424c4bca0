"""Convert teachers' tokenizers to `tokenizers` pipelines, which an export can run with no other library."""

import re
import string
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, processors
from transformers import CLIPTokenizer
from transformers.convert_slow_tokenizer import SpmConverter

LOWERCASE = [normalizers.Lowercase()]
_COLLAPSE_WHITESPACE = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
_CANONICALIZE = [
    *LOWERCASE,
    normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), ""),
    *_COLLAPSE_WHITESPACE,
]


class _SiglipConverter(SpmConverter):
    handle_byte_fallback = True

    def post_processor(self) -> Any:
        eos = self.original_tokenizer.eos_token, self.original_tokenizer.eos_token_id
        return processors.TemplateProcessing(single=["$A", eos[0]], special_tokens=[eos])


def convert_transformers_tokenizer(
    wrapper: Any, extra_normalizers: list[Any], max_length: int, pad_to_max_length: bool, pad_id: int
) -> Tokenizer:
    """Convert the transformers tokenizer `wrapper`, prepending `extra_normalizers` to its own normalizers.

    Texts are truncated at `max_length`, and padded to it if `pad_to_max_length`, otherwise to the longest in the batch.
    """
    if hasattr(wrapper, "backend_tokenizer"):
        tokenizer = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
    else:  # SigLIP 1 uses SentencePiece, and normalizes in Python
        tokenizer, extra_normalizers = _SiglipConverter(wrapper).converted(), extra_normalizers + _CANONICALIZE
    # A Sequence taken from a tokenizer cannot be nested in another, so its steps are listed one by one.
    existing: Any = tokenizer.normalizer
    steps = [] if existing is None else list(existing) if hasattr(existing, "__getitem__") else [existing]
    tokenizer.normalizer = normalizers.Sequence([*extra_normalizers, *steps])
    tokenizer.enable_truncation(max_length)
    tokenizer.enable_padding(pad_id=pad_id, length=max_length if pad_to_max_length else None)
    return tokenizer


def convert_open_clip_tokenizer(original: Any) -> Tokenizer:
    """Convert an open_clip tokenizer, without its repair of HTML entities and mojibake."""
    extra_normalizers = {
        "_clean_canonicalize": [normalizers.Replace("_", " "), *_CANONICALIZE],
        "_clean_lower": LOWERCASE + _COLLAPSE_WHITESPACE,
    }.get(original.clean_fn.__name__, _COLLAPSE_WHITESPACE)
    if hasattr(original, "tokenizer"):
        wrapper, pad_id = original.tokenizer, original.tokenizer.pad_token_id
    else:
        bos, eos = (original.decoder[token_id] for token_id in (original.sot_token_id, original.eot_token_id))
        special_tokens = {"bos_token": bos, "eos_token": eos, "unk_token": eos, "pad_token": eos}
        wrapper, pad_id = CLIPTokenizer(vocab=original.encoder, merges=list(original.bpe_ranks), **special_tokens), 0
    return convert_transformers_tokenizer(wrapper, extra_normalizers, original.context_length, True, pad_id)
