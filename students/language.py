"""Measure whether a tokenizer covers the language of the user's texts."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_SAMPLE_SIZE = 500
_FIRST_IDEOGRAPH = "\u2e80"


def measure_untokenizable_fraction(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    """Return the fraction of `texts` with many unknown tokens, or in an alphabet that splits into single letters."""
    sample = [text[:200] for text in texts[:: max(1, len(texts) // _SAMPLE_SIZE)]]
    failure_count = 0
    for text, encoding in zip(sample, tokenizer.encode_batch(sample), strict=True):
        tokens = [
            ((tokenizer.id_to_token(token_id) or "").strip("[]<>").lower() == "unk", text[start:end])
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if any(map(str.isalpha, text[start:end]))  # emoji do not count
        ]
        unknown_count = sum(is_unknown for is_unknown, _ in tokens)
        letter_count = sum(len(span) == 1 and not span.isascii() and span < _FIRST_IDEOGRAPH for _, span in tokens)
        failure_count += unknown_count > 0.15 * len(tokens) or letter_count > 0.7 * len(tokens)
    return failure_count / max(len(sample), 1)
