"""Read JSON and JSON Lines files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clip_distill.data.paths import is_image_path
from clip_distill.data.readers.coco import read_coco, read_karpathy
from clip_distill.data.readers.columns import STANDARD_TABLE, UnknownLayoutError
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.records import LocatedRecord, collect_column_names, convert_records
from clip_distill.data.rows import Row
from clip_distill.data.text_files import decode_stream, read_lines
from clip_distill.errors import ClipDistillError


def read_json_lines(path: Path, context: ReaderContext) -> Iterator[Row]:
    """Return the rows of a file with one JSON object per line."""

    def iterate_records() -> Iterator[LocatedRecord]:
        for line_number, line in enumerate(read_lines(path, context.config.encoding), 1):
            if line.strip():
                location = f"{path} line {line_number}"
                yield _require_object(location, _parse_json(line, location))

    # A column can first occur in the last record. Two passes keep the records out of memory.
    return convert_records(path, "JSON Lines", collect_column_names(iterate_records()), iterate_records(), context)


def read_json(path: Path, context: ReaderContext) -> Iterator[Row]:
    """Return the rows of a list of objects, an object keyed by image, or a COCO, Karpathy or FiftyOne file."""
    with path.open("rb") as stream, decode_stream(stream, path, context.config.encoding) as text_stream:
        document = _parse_json(text_stream.read(), str(path))
    match document:
        case list():
            records = [_require_object(f"{path} record {number}", value) for number, value in enumerate(document, 1)]
            return convert_records(path, "a JSON list", collect_column_names(records), records, context)
        case {"images": list(), "annotations": list()}:
            return read_coco(path, document, context)
        case {"images": [{"filename": str(), "sentences": list()}, *_]}:
            return read_karpathy(path, document, context)
        case {"classes": list() | None, "labels": dict(labels)} if all(map(_is_class_label, labels.values())):
            records = [(f"{path} key {name!r}", {"image": name, "label": label}) for name, label in labels.items()]
            class_names = {"label": document["classes"]} if document["classes"] else None
            return convert_records(
                path, "FiftyOne labels", ["image", "label"], records, context, class_names=class_names
            )
        case dict() if document and all(_is_image_entry(*entry) for entry in document.items()):
            records = [
                (f"{path} key {name!r}", {**(value if isinstance(value, dict) else {"caption": value}), "image": name})
                for name, value in document.items()
            ]
            return convert_records(path, "JSON keyed by image", collect_column_names(records), records, context)
    raise UnknownLayoutError(f"{path} is neither COCO captions nor a list of records. Convert it to {STANDARD_TABLE}.")


def _is_class_label(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _is_image_entry(name: str, value: Any) -> bool:
    """Recognize an image's captions or record. The metadata of kohya's scripts can omit the image's extension."""
    if isinstance(value, dict):
        return is_image_path(name) or not value.keys().isdisjoint({"caption", "tags"})
    texts = value if isinstance(value, list) else [value]
    return is_image_path(name) and all(isinstance(text, str) for text in texts)


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = "Correct the syntax; a file with one record per line needs the suffix .jsonl."
        raise ClipDistillError(f"{location} is not JSON ({error}). {hint}") from error


def _require_object(location: str, value: Any) -> LocatedRecord:
    if not isinstance(value, dict):
        raise ClipDistillError(f'{location} is not an object. Write it as {{"image": ..., "caption": ...}}.')
    return location, value
