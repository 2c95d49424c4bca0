"""Decode text files and read their lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO

from clip_distill.errors import ClipDistillError

MAX_LINE_LENGTH = 1_000_000


@contextmanager
def decode_stream(stream: IO[bytes], location: str | Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open `stream` as text. If `encoding` is None, UTF-8, UTF-16 and UTF-32 are detected, and nothing else."""
    detected_encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    try:
        with TextIOWrapper(stream, encoding or detected_encoding, newline="") as text_stream:
            yield text_stream
    except UnicodeError as error:
        raise ClipDistillError(
            f"{location} is not {encoding or 'Unicode'} text, and its encoding cannot be detected reliably. "
            "Set --encoding (Excel's plain CSV is often cp1252), or save the file as UTF-8."
        ) from error


def read_stream_lines(stream: IO[bytes], location: str | Path, encoding: str | None) -> Iterator[str]:
    """Yield the lines of `stream` with their line endings. `location` names the stream in error messages."""
    with decode_stream(stream, location, encoding) as text_stream:
        for line_number, line in enumerate(iter(lambda: text_stream.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise ClipDistillError(
                    f"{location} line {line_number} is over the limit of {MAX_LINE_LENGTH:,} characters. Shorten it."
                )
            yield line.lstrip("\ufeff")  # concatenated files keep their byte-order marks


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the lines of `path` with their line endings."""
    with path.open("rb") as stream:
        yield from read_stream_lines(stream, path, encoding)
