"""A loaded model, with what indexing and searching need to know about it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import MAX_TEXT_LENGTH, MODALITIES, BatchedEncoder, Modality

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MAX_UNKNOWN_FRACTION = 0.25
"""BERT's English vocabulary has a few hundred Chinese characters, so a Chinese text is rarely all unknown."""


@dataclass(frozen=True)
class Model:
    encoder: BatchedEncoder
    source: str
    """The path or hub name that it was loaded from."""
    get_fingerprint: Callable[[Modality], str]
    """Returns a hash of one loaded tower, with its preprocessing."""
    get_tokenizer: Callable[[], Tokenizer]
    teacher_cache_id: str | None = None
    """None unless the model is a teacher."""

    @property
    def fingerprint(self) -> str:
        """Identifies both towers."""
        return ":".join(map(self.get_fingerprint, MODALITIES))

    @cached_property
    def _unknown_token_id(self) -> int | None:
        config = json.loads(self._tokenizer.to_str())["model"]
        return self._tokenizer.token_to_id(config["unk_token"]) if config.get("unk_token") else config.get("unk_id")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self.get_tokenizer()

    def require_known_characters(self, text: str) -> None:
        """Raise if much of `text` becomes the unknown token, since its embedding would be meaningless."""
        if text.isascii():
            return
        text = text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()
        encoding = self._tokenizer.encode(text)
        is_unknown = {
            index: token_id == self._unknown_token_id
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            for index in range(start, end)
            if not text[index].isspace()
        }
        # Punctuation and emoji count only in a text without letters.
        indices = [index for index in is_unknown if text[index].isalpha()] or list(is_unknown)
        unknown_characters = [text[index] for index in indices if is_unknown[index]]
        if len(unknown_characters) > _MAX_UNKNOWN_FRACTION * len(indices):
            raise ClipDistillError(
                f"The vocabulary of {self.source} lacks the characters {''.join(unknown_characters[:20])!r} in "
                f"{text[:80]!r}. Use the language that the model was trained on, or a multilingual model."
            )
