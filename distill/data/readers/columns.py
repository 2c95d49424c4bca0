"""Detect the columns of a table in any format, and parse its cells."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from clip_distill.errors import ClipDistillError

IMAGE_COLUMN_PATTERN = r"(image|img|photo|picture)s?(file)?(path|name)?|file(path|name)?|path|jpg"
CAPTION_COLUMN_PATTERN = r"(captions?|texts?|txt|title|description|sentences?|alt|alttext)\d*"
STANDARD_TABLE = "a CSV table with the columns image (a file path) and caption, or image and class"
LABEL_HEADER = ("image", "caption", "label_weight", "label_origin")
"""The header that `clip-distill label` writes. The prefix avoids a catalog's own `weight` and `origin` columns."""


class UnknownLayoutError(ClipDistillError):
    """A file is not a table of local images. In a directory, such a file is reported and skipped."""


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_matching_columns(names: Sequence[str], requested_name: str | None, default_pattern: str) -> list[str]:
    """Return the `names` that match `requested_name`, or else `default_pattern`, ignoring case and punctuation."""
    if requested_name in names:
        return [name for name in names if name == requested_name]
    pattern = re.escape(_normalize_column_name(requested_name)) if requested_name else default_pattern
    return [name for name in names if re.fullmatch(pattern, _normalize_column_name(name))]


def select_columns(
    path: Path, names: Sequence[str], role: str, hint: str, requested_name: str | None, default_pattern: str
) -> list[str]:
    """Return the matching columns, or raise a ClipDistillError that names `role` and ends with `hint`.

    Several may match only if they differ by a numeric suffix: `title` with `description` is ambiguous.
    """
    matches = find_matching_columns(names, requested_name, default_pattern)
    if not matches:
        raise ClipDistillError(
            f"{path} has no column {repr(requested_name) if requested_name else f'of {role}s'}; "
            f"its columns are {', '.join(filter(None, names))[:200] or 'missing'}. {hint}"
        )
    normalized_names = set(map(_normalize_column_name, matches))
    if len({name.rstrip("0123456789") for name in normalized_names}) > 1 or len(normalized_names) < len(matches):
        raise ClipDistillError(f"{path} has several columns that could hold the {role}: {', '.join(matches)}. {hint}")
    return matches


def escape_formula(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it as a formula. `unescape_formula` is the inverse."""
    return f"'{text}" if re.match(r"'*[=+\-@\t\r]", text) else text


def unescape_formula(cell: str) -> str:
    return re.sub(r"^'(?='*[=+\-@\t\r])", "", cell)


def parse_captions(value: Any, location: str) -> list[str]:
    """Return the non-empty captions in a cell or JSON value, which may be null, a scalar or a list."""
    if isinstance(value, list):
        return [caption for item in value for caption in parse_captions(item, location)]
    if isinstance(value, dict):
        raise ClipDistillError(f"{location} has an object as a caption. Use a string or a list of strings.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return []
    caption = value.decode() if isinstance(value, bytes) else str(value)
    return [caption] if caption.strip() else []


def format_cell(value: Any) -> str:
    """Return a group or an ID as text. Null and NaN, which pandas writes for a missing value, become empty."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    return "" if value is None else str(value)


def convert_metadata(record: Mapping[str, Any], omitted_columns: Sequence[str | None]) -> dict[str, JsonValue]:
    """Return the named, non-empty cells of `record` as JSON values, without `omitted_columns`."""
    values = {name: _convert_to_json(value) for name, value in record.items() if name and name not in omitted_columns}
    return {name: value for name, value in values.items() if value not in (None, "")}


def _convert_to_json(value: Any) -> JsonValue:
    match value:
        case None | bytes():
            return None
        case float():
            return value if math.isfinite(value) else None
        case int():
            return value
        case list() | tuple():
            return list(map(_convert_to_json, value))
        case dict():
            return {str(name): _convert_to_json(item) for name, item in value.items()}
        case _:  # also a date or a decimal; a JSON string can contain a lone surrogate
            return str(value).encode(errors="replace").decode()
