"""Find the tables and shards in a directory that describe its images."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from clip_distill.data.readers.columns import UnknownLayoutError
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.files import read_file
from clip_distill.data.readers.records import SAMPLE_SIZE
from clip_distill.data.readers.sidecars import get_sample_key
from clip_distill.data.rows import Row
from clip_distill.data.split_names import find_file_splits, parse_split_name
from clip_distill.errors import ClipDistillError

_METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", "captions.txt", ".token", ".token.txt")

Tables = dict[Path, Iterator[Row]]
"""The rows of each selected file."""


class TableFinder:
    """Selects among `file_paths`, the files of the absolute directory `root` that are not in `image_paths`."""

    def __init__(
        self, root: Path, file_paths: Sequence[str], image_paths: Sequence[str], context: ReaderContext
    ) -> None:
        self._root, self._image_paths, self._context = root, image_paths, context
        self._files = list(map(Path, file_paths))
        config = context.config
        self._needs_columns = config.caption_column != "none" or bool(config.group or config.id_column)
        self._layouts: dict[Path, list[str]] = {}
        self.rejections: dict[str, str] = {}
        """The error message of each candidate that is not used."""

    def find_tables(self) -> Tables:
        """Return the shards of a directory without images, or else its `metadata` files and its caption table."""
        if not self._image_paths:
            for suffix in (".tar", ".parquet"):
                if shards := [path for path in self._files if path.suffix.lower() == suffix]:
                    return {path: read_file(path, self._context) for path in shards}
        metadata_paths = [path for path in self._files if path.name.lower() in _METADATA_FILE_NAMES]
        tables = self._open_tables(metadata_paths, () if self._needs_columns else (ClipDistillError,))
        if (self._needs_columns or self._context.with_metadata) and self._root not in (path.parent for path in tables):
            tables |= self._open_caption_tables(allow_ambiguity=bool(tables))
        for line in chain.from_iterable(self._layouts[path] for path in tables):
            self._context.log_layout(line)
        return tables

    def _open_caption_tables(self, allow_ambiguity: bool) -> Tables:
        """Open the one table in the root or in annotations/, or one table for each split."""
        unopened_paths = [path for path in self._files if path not in self._layouts and not _is_download_log(path)]
        candidates = [path for path in unopened_paths if path.parent in (self._root, self._root / "annotations")]
        paths = [path for path in candidates if _is_named_like_table(path.name.lower())]
        tables = self._open_tables(paths, (UnknownLayoutError if self._needs_columns else ClipDistillError,))
        if not tables:  # any other JSON file can be unrelated, so no error in it is fatal
            paths = [path for path in candidates if path.suffix.lower() == ".json" and path not in self._layouts]
            sample_keys = set(map(get_sample_key, self._image_paths if paths else []))
            tables = self._open_tables(
                [p for p in paths if get_sample_key(str(p)) not in sample_keys], (ClipDistillError,)
            )
        if not (tables or allow_ambiguity):
            return self._open_split_directory_tables(unopened_paths)
        if len(tables) <= 1 or len(set(find_file_splits(tables).values())) == len(tables):
            return tables
        if allow_ambiguity or not self._needs_columns:
            return {}
        raise ClipDistillError(
            f"{self._root} contains several tables: {', '.join(path.name for path in list(tables)[:5])}. "
            "Pass one of them instead of the directory, or use only the images with --caption-column none."
        )

    def _open_split_directory_tables(self, candidates: list[Path]) -> Tables:
        """Open train/captions.csv, val/captions.csv and so on, unless a split has several tables."""
        paths = [
            path
            for path in candidates
            if _is_named_like_table(path.name.lower())
            and path.parent.parent == self._root
            and parse_split_name(path.parent.name)
        ]
        tables = self._open_tables(paths, (ClipDistillError,))
        return tables if len({path.parent for path in tables}) == len(tables) else {}

    def _open_tables(self, paths: list[Path], tolerated_errors: tuple[type[ClipDistillError], ...]) -> Tables:
        """Read the leading rows of each path. A file that raises one of `tolerated_errors` is rejected."""
        tables: Tables = {}
        for path in paths:
            rows = read_file(path, replace(self._context, log_layout=self._layouts.setdefault(path, []).append))
            try:
                sample = list(islice(rows, SAMPLE_SIZE))
                if ClipDistillError in tolerated_errors and not any(_has_image_file(row) for row in sample):
                    raise ClipDistillError(f"{path} starts with no path of an existing image. Set --image-root.")
            except tolerated_errors as error:
                self.rejections[str(path)] = str(error)
            else:
                tables[path] = chain(sample, rows)
        return tables


def _is_download_log(path: Path) -> bool:
    """Recognize 00000.parquet and 00000_stats.json, which img2dataset writes beside the directory 00000/."""
    match = re.fullmatch(r"(\d+)(\.parquet|_stats\.json)", path.name)
    return match is not None and (path.parent / match[1]).is_dir()


def _is_named_like_table(name: str) -> bool:
    return name.endswith(_TABLE_SUFFIXES) or (name.startswith("caption") and name.endswith(".json"))


def _has_image_file(row: Row) -> bool:
    return row.image is not None and os.path.isfile(row.image.path)
