"""Convert the records of a table in any format to rows."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from clip_distill.data.classes import get_class_key, normalize_class_name
from clip_distill.data.paths import ImagePathResolver, find_image_root
from clip_distill.data.readers.columns import (
    CAPTION_COLUMN_PATTERN,
    IMAGE_COLUMN_PATTERN,
    LABEL_HEADER,
    STANDARD_TABLE,
    UnknownLayoutError,
    convert_metadata,
    find_matching_columns,
    format_cell,
    parse_captions,
    select_columns,
    unescape_formula,
)
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.rows import ImageRef, PairOrigin, Row
from clip_distill.data.split_names import parse_split_name
from clip_distill.errors import ClipDistillError

SAMPLE_SIZE = 20
"""The number of leading records that are used to detect URLs and to locate the images."""
Record = Mapping[str, Any]
LocatedRecord = tuple[str, Record]
"""A record's location, for messages, and its values by column name."""

_CLASS_COLUMN_PATTERN = r"(class|label|category)(name)?"
_INDEX_COLUMN_PATTERN = r"|unnamed\d+|index(level\d+)?|id"
_CAPTION_HINT = "Set --caption-column to one of them, or pass --caption-column none."


class TableSchema:
    """Selects the columns of a table, and converts its records to rows.

    Args:
        path: The table.
        names: Its column names.
        sample: Its leading records.
        context: The options that name columns.
        class_names: For each column of class indices, the name of each index.
    """

    def __init__(
        self,
        path: Path,
        names: Sequence[str],
        sample: Sequence[Record],
        context: ReaderContext,
        class_names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._path, self._names, self._context, self._class_names = path, names, context, class_names or {}
        label_columns = [(find_matching_columns(names, name, "") or [name])[0] for name in LABEL_HEADER]
        # In a table that `label` wrote, the group column can be named like a column of images or captions.
        self._label_columns = label_columns[2:] if set(label_columns[2:]) & set(names) else []
        default_image, default_caption = (
            name if self._label_columns and name in names else None for name in label_columns[:2]
        )
        self.image_column = self._select_image_column(context.config.image_column or default_image, sample)
        self._group_column = self._select_optional_column("--group", context.config.group)
        self._id_column = self._select_optional_column("--id-column", context.config.id_column)
        self._split_column = next(iter(find_matching_columns(names, "split", "")), None)
        self._key_columns = list(filter(None, (self._group_column, self._id_column, self._split_column)))
        self._text_columns, self._has_classes = self._select_text_columns(
            context.config.caption_column or default_caption
        )
        self.used_columns = [
            name for name in names if name in (*self._text_columns, *self._label_columns, *self._key_columns)
        ]

    def _select_image_column(self, requested_name: str | None, sample: Sequence[Record]) -> str:
        matches = find_matching_columns(self._names, requested_name, IMAGE_COLUMN_PATTERN)
        url_columns = [name for name in matches or self._names if _contains_only_urls(sample, name)]
        if url_columns and (len(url_columns) == len(matches) or not (matches or requested_name)):
            raise UnknownLayoutError(self._format_download_advice(url_columns))
        try:
            hint = "Set --image-column." if matches else f"Set --image-column, or convert it to {STANDARD_TABLE}."
            return select_columns(self._path, self._names, "image", hint, requested_name, IMAGE_COLUMN_PATTERN)[0]
        except ClipDistillError as error:
            if matches:
                raise
            raise UnknownLayoutError(str(error)) from None

    def _format_download_advice(self, url_columns: list[str]) -> str:
        column = (find_matching_columns(url_columns, None, r".*(image|img|photo|picture).*") or url_columns)[0]
        options = ["--url_col", column]
        if captions := find_matching_columns(self._names, self._context.config.caption_column, CAPTION_COLUMN_PATTERN):
            options += ["--caption_col", captions[0]]
        input_format = self._path.suffix.lower().removeprefix(".")
        return (
            f"{self._path} has URLs in the column {column!r}. {format_download_hint(self._path, input_format, options)}"
        )

    def _select_optional_column(self, option: str, requested_name: str | None) -> str | None:
        if not requested_name:
            return None
        return select_columns(self._path, self._names, option, f"Set {option} to one of them.", requested_name, "")[0]

    def _select_text_columns(self, requested_name: str | None) -> tuple[list[str], bool]:
        """Return the columns of captions or classes, and whether they hold classes."""
        names = self._names
        if requested_name == "none":
            return [], False
        if not requested_name:
            captions = find_matching_columns(names, None, CAPTION_COLUMN_PATTERN)
            if self._context.with_metadata:
                return captions if len(captions) == 1 else [], False
            known_columns = {self.image_column, *self._key_columns}
            if known_columns.union(find_matching_columns(names, None, _INDEX_COLUMN_PATTERN)).issuperset(names):
                return [], False
            classes = list(self._class_names) or find_matching_columns(names, None, _CLASS_COLUMN_PATTERN)
            if not captions and len(classes) == 1:
                return classes, True
        columns = select_columns(self._path, names, "caption", _CAPTION_HINT, requested_name, CAPTION_COLUMN_PATTERN)
        return columns, columns[0] in self._class_names

    def create_resolver(
        self, format_name: str, sample: Sequence[Record], search_parent: bool = False
    ) -> ImagePathResolver:
        """Locate the images of the leading records `sample`, and log the table's layout."""
        raw_paths = [value.strip() for record in sample if isinstance(value := record.get(self.image_column), str)]
        root = self._context.config.image_root or find_image_root(self._path, raw_paths, search_parent)
        parts = [format_name, f"images in {self.image_column!r}"]
        if root != self._path.absolute().parent:
            parts[-1] += f" under {root}"
        text_kind = "classes" if self._has_classes else "captions"
        parts.append(
            f"{text_kind} in {', '.join(map(repr, self._text_columns))}" if self._text_columns else "no captions"
        )
        self._context.log_layout(f"{self._path}: {', '.join(parts)}")
        return ImagePathResolver(root)

    def get_image_path(self, record: Record, location: str) -> str:
        value = record.get(self.image_column) or ""
        if not isinstance(value, str):
            raise ClipDistillError(f"{location}: column {self.image_column!r} is not a path. Set --image-column.")
        return unescape_formula(value) if self._label_columns else value.strip()

    def build_rows(self, record: Record, image: ImageRef | None, location: str) -> Iterator[Row]:
        """Yield one row per caption or class in `record`, or a single row if it has none."""
        row = Row(
            image,
            "" if self._text_columns else None,
            location,
            group=self._get_cell(record, self._group_column),
            split=parse_split_name(self._get_cell(record, self._split_column)) if self._split_column else "",
            id=self._get_cell(record, self._id_column),
        )
        if self._context.with_metadata:
            row = row._replace(metadata=convert_metadata(record, [self.image_column, self._id_column]))
        texts = [text for name in self._text_columns for text in parse_captions(record.get(name), location)]
        if self._has_classes:
            texts = list(filter(None, (self._get_class_name(text, location) for text in texts)))
        if not texts:
            yield row
        elif self._has_classes:
            yield from (row._replace(text=text, origin=PairOrigin.CLASS) for text in texts)
        elif self._label_columns:
            origin, weight = self._parse_label(record, location)
            yield from (row._replace(text=unescape_formula(text), origin=origin, weight=weight) for text in texts)
        else:
            yield from (row._replace(text=text) for text in texts)

    def _get_cell(self, record: Record, column: str | None) -> str:
        cell = format_cell(record.get(column)) if column else ""
        return unescape_formula(cell) if self._label_columns else cell

    def _get_class_name(self, value: str, location: str) -> str:
        """Map an index to its name, then through `--classes`. Hugging Face marks an unlabeled row with -1."""
        column = self._text_columns[0]
        value = re.sub(r"^(-?\d+)\.0$", r"\1", value)  # pandas stores integers with missing values as floats
        if (names := self._class_names.get(column)) and re.fullmatch(r"-?\d+", value):
            if int(value) >= len(names):
                raise ClipDistillError(
                    f"{location} has the class index {value}, but only {len(names)} class names. Correct it."
                )
            value = names[int(value)] if int(value) >= 0 else ""
        if name := self._context.classes.get(get_class_key(value)):
            return name
        if column not in self._class_names and re.fullmatch(r"[-\d.\s]+", value):
            raise ClipDistillError(
                f"{location} has the class {value!r} in the column {column!r}, which is a number and not a name. "
                f"Name each number in --classes, with lines such as '{value} = cat', or pass --caption-column none."
            )
        return normalize_class_name(value)

    def _parse_label(self, record: Record, location: str) -> tuple[PairOrigin, float]:
        raw_weight, raw_origin = (format_cell(record.get(name)) for name in self._label_columns)
        try:  # a manually added row may leave both cells empty
            origin = PairOrigin[raw_origin.upper().replace(" ", "_") or "CAPTION"]
            weight = float(raw_weight.replace(",", ".") or 1)
            if not 0 <= weight <= 1:
                raise ValueError(weight)
        except KeyError, ValueError:
            raise ClipDistillError(
                f"{location} has weight {raw_weight!r} and origin {raw_origin!r}. The weight must be between 0 and 1, "
                f"and the origin one of {', '.join(member.name.lower() for member in PairOrigin)}."
            ) from None
        return origin, weight


def format_download_hint(path: Path, input_format: str, column_options: Sequence[str]) -> str:
    """Return the img2dataset command that downloads the URLs in `path` to a directory that `--data` reads."""
    command = ["img2dataset", "--url_list", str(path), "--input_format", input_format, *column_options]
    command += ["--output_format", "files", "--resize_mode", "keep_ratio", "--output_folder", "downloaded"]
    return f"Only local files are read: download them with `{shlex.join(command)}`, then pass --data downloaded."


def _contains_only_urls(sample: Sequence[Record], column: str) -> bool:
    values = [str(record[column]) for record in sample if record.get(column)]
    return bool(values) and all(re.match(r"\s*https?://", value, re.IGNORECASE) for value in values)


def convert_records(
    path: Path,
    format_name: str,
    column_names: Sequence[str],
    records: Iterable[LocatedRecord],
    context: ReaderContext,
    *,
    class_names: Mapping[str, Sequence[str]] | None = None,
    search_parent: bool = False,
) -> Iterator[Row]:
    """Yield the rows of a table whose image column contains paths. See `TableSchema` and `find_image_root`."""
    records = iter(records)
    leading_records = list(islice(records, SAMPLE_SIZE))
    sample = [record for _, record in leading_records]
    schema = TableSchema(path, column_names, sample, context, class_names)
    resolver = schema.create_resolver(format_name, sample, search_parent)
    for location, record in chain(leading_records, records):
        yield from schema.build_rows(record, resolver.resolve_path(schema.get_image_path(record, location)), location)


def collect_column_names(records: Iterable[LocatedRecord]) -> list[str]:
    """Return every key of `records`, in order of first occurrence."""
    return list(dict.fromkeys(name for _, record in records for name in record))
