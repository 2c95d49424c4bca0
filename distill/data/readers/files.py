"""Select a file's reader by its suffix."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from clip_distill.data.paths import is_image_path
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.delimited import read_delimited
from clip_distill.data.readers.json_records import read_json, read_json_lines
from clip_distill.data.readers.parquet import read_parquet
from clip_distill.data.readers.webdataset import read_shard
from clip_distill.data.rows import ImageRef, Row
from clip_distill.errors import ClipDistillError, wrap_errors

_READERS_BY_SUFFIX: dict[str, Callable[[Path, ReaderContext], Iterator[Row]]] = {
    "": read_delimited,
    ".csv": read_delimited,
    ".tab": read_delimited,
    ".token": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
    ".tar": read_shard,
}
_FORMAT_HINT = "Use a directory, or a CSV, TSV, JSON Lines, COCO, Parquet or uncompressed tar file."


def read_file(path: Path, context: ReaderContext) -> Iterator[Row]:
    """Yield the rows of a table, a shard or a single image."""
    with wrap_errors(f"Cannot read {path}", _FORMAT_HINT):
        if is_image_path(path.name):
            yield Row(ImageRef(os.path.abspath(path)), None, str(path))
        elif reader := _READERS_BY_SUFFIX.get(path.suffix.lower()):
            yield from reader(path, context)
        else:
            raise ClipDistillError(f"Cannot read {path.suffix} files such as {path}. {_FORMAT_HINT}")
