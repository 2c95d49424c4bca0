"""Read the .txt and .json files that accompany each image in a directory or a WebDataset shard."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from clip_distill.data.readers.columns import (
    CAPTION_COLUMN_PATTERN,
    convert_metadata,
    find_matching_columns,
    format_cell,
    parse_captions,
)
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.rows import ImageRef, Row
from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger

SIDECAR_SUFFIXES = (".txt", ".caption", ".json", ".xml", ".cls")

_DIRECTORY_CAPTION_PATTERN = r"captions?\d*"
"""Stricter than in a shard, because photo software writes the file name to `title`."""
_LETTER_PATTERN = re.compile(r"[^\W\d_]")


def get_sample_key(name: str) -> str:
    """Return `name` up to the first dot of its base name, which is WebDataset's sample key."""
    start = max(name.rfind("/"), name.rfind("::")) + 1  # a shard's member is named `archive::name`
    return (name[:start] + name[start:].partition(".")[0]).lower()


class Sidecars:
    """The captions, groups, IDs and metadata of a source's images.

    Args:
        source: The directory or the shard, for messages.
        image_names: The images.
        file_names: The other files.
        read_lines: Returns the lines of one of `file_names`.
        context: Selects the JSON fields. A field that no sidecar has is an error in a shard, as in a table.
    """

    def __init__(
        self,
        source: Path,
        image_names: Sequence[str],
        file_names: Sequence[str],
        read_lines: Callable[[str], list[str]],
        context: ReaderContext,
    ) -> None:
        config = context.config
        self.used_files: set[str] = set()
        self._source, self._is_shard, self._read_lines = source, not source.is_dir(), read_lines
        self._files_by_name = {name.lower(): name for name in file_names}
        self._files_by_key = {(get_sample_key(name), name.lower().rpartition(".")[2]): name for name in file_names}
        self._image_counts = Counter(map(get_sample_key, image_names if file_names else []))
        self._field_names: dict[str, None] = {}
        self._config = config
        # In a directory, a JSON sidecar is often a photo library's private data, such as a location.
        self._with_metadata = context.with_metadata and (self._is_shard or bool(config.id_column))
        self._captions: dict[str, list[str]] = {}
        self._fields: dict[str, dict[str, Any]] = {}
        if image_names:
            self._read_images(image_names, config.caption_column)
            if config.caption_column not in (None, "none") and not self._captions:
                self._read_default_captions(image_names, config.caption_column)
            self._require_field("--group", config.group)
            self._require_field("--id-column", config.id_column)
        self.captioned_count = len(self._captions)

    def build_rows(self, image: ImageRef) -> Iterator[Row]:
        """Yield one row per caption of `image`, or a single row if it has none."""
        image_name = str(image)
        captions: Sequence[str | None] = self._captions.get(image_name, [""]) if self._captions else [None]
        for caption in captions:
            yield Row(image, caption, image_name, **self._fields.get(image_name, {}))

    def _read_default_captions(self, image_names: Sequence[str], caption_field: str | None) -> None:
        """Handle a `caption_field` that no sidecar has. It can describe a table among the other sources."""
        has_sidecars = any(name.endswith(SIDECAR_SUFFIXES) for name in self._files_by_name)
        if has_sidecars and not self._has_field(caption_field):
            if caption_field not in ("caption", "text"):  # these also denote the .txt sidecars
                self._require_field("--caption-column", caption_field)
            self._read_images(image_names, None)

    def _read_images(self, image_names: Sequence[str], caption_field: str | None) -> None:
        if not self._files_by_name:
            return
        config = self._config
        default_pattern = CAPTION_COLUMN_PATTERN if self._is_shard else _DIRECTORY_CAPTION_PATTERN
        for image_name in image_names:
            captions = [] if caption_field == "none" else self._read_text(image_name, caption_field)
            needs_captions = not captions and caption_field != "none"
            json_name = self._find_sidecar(image_name, "json", by_sample_key=True)
            if json_name and (needs_captions or config.group or config.id_column or self._with_metadata):
                record = self._read_record(json_name)
                names = list(record)
                caption_names = find_matching_columns(names, caption_field, default_pattern) if needs_captions else []
                captions += parse_captions([record[name] for name in caption_names], json_name)
                fields: dict[str, Any] = {
                    row_field: format_cell(record[name])
                    for row_field, requested_name in (("group", config.group), ("id", config.id_column))
                    if requested_name
                    for name in find_matching_columns(names, requested_name, "")[:1]
                }
                if self._with_metadata and record:
                    fields["metadata"] = convert_metadata(record, [config.id_column])
                if fields:
                    self._fields[image_name] = fields
                if fields or caption_names:
                    self.used_files.add(json_name)
            if captions:
                self._captions[image_name] = captions

    def _find_sidecar(self, image_name: str, extension: str, by_sample_key: bool) -> str | None:
        """Find a.EXT or a.png.EXT, or with `by_sample_key` any a.*.EXT, if no other image has that key."""
        for stem in (os.path.splitext(image_name)[0], image_name):
            if name := self._files_by_name.get(f"{stem}.{extension}".lower()):
                return name
        sample_key = get_sample_key(image_name)
        if by_sample_key and self._image_counts[sample_key] == 1:
            return self._files_by_key.get((sample_key, extension))
        return None

    def _read_text(self, image_name: str, caption_field: str | None) -> list[str]:
        extensions = (caption_field, f"{caption_field}.txt") if caption_field else ("txt", "caption")
        for extension in extensions:
            if name := self._find_sidecar(image_name, extension, by_sample_key=self._is_shard):
                captions = parse_captions(self._read_lines(name), name)
                # In a directory, a file without a letter holds bounding boxes or a class index.
                if self._is_shard or not captions or any(map(_LETTER_PATTERN.search, captions)):
                    self.used_files.add(name)
                    return captions
        return []

    def _read_record(self, name: str) -> dict[str, Any]:
        """Return an empty record unless the file is a JSON object. The file is then reported as unused."""
        record = None
        with suppress(json.JSONDecodeError, ClipDistillError, OSError):
            record = json.loads("".join(self._read_lines(name)))
        if not isinstance(record, dict):
            return {}
        self._field_names |= dict.fromkeys(record)
        return record

    def _has_field(self, requested_name: str | None) -> bool:
        return bool(find_matching_columns(list(self._field_names), requested_name, ""))

    def _require_field(self, option: str, requested_name: str | None) -> None:
        if not requested_name or self._has_field(requested_name):
            return
        message = f"{self._source} has no .json sidecar with the field {requested_name!r} of {option}"
        if self._field_names:
            message += f"; their fields are {', '.join(self._field_names)[:200]}"
        if self._is_shard:
            raise ClipDistillError(f"{message}. Correct or remove {option}.")
        logger.warning(f"{message}. The option does not apply to the images that no table lists.")
