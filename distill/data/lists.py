"""Read `--classes` and `--texts`: one entry per line, or one column of a table."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

from clip_distill.data.classes import get_class_key, normalize_class_name
from clip_distill.data.readers.columns import find_matching_columns, select_columns
from clip_distill.data.readers.delimited import find_header, read_cells
from clip_distill.data.text_files import read_lines
from clip_distill.data.validation import clean_text
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.logging import logger

_COLUMN_PATTERN = r"(search)?(query|queries|term|terms)|texts?|captions?|(class|label|category)(es|s|name)?|names?"
_TOTAL_LABEL = re.compile(
    r"\W*((grand )?totals?|sum|summe|gesamt(ergebnis)?|totale|totaal|total g[eé]n[eé]ral|итого|合[计計])\W*",
    re.IGNORECASE,
)
_GROUPED_INTEGER = re.compile(r"(\d{1,3}(?:[,.'\s]\d{3})+)(?:[.,]00?)?")
_FORMAT_HINT = "Use a .txt file with one entry per line, or a .csv file with one column named query, text or class."

_TableRow = tuple[str, dict[str, str]]
"""The location, and the cells by column name."""


def read_list(path: Path, encoding: str | None) -> list[str]:
    """Return the unique non-empty entries of `path`, in file order."""
    if path.suffix.lower() in (".json", ".jsonl", ".parquet", ".xlsx"):
        raise ClipDistillError(f"{path} has the unsupported list format {path.suffix}. {_FORMAT_HINT}")
    with wrap_errors(f"Cannot read {path}", _FORMAT_HINT):
        if path.suffix.lower() in (".csv", ".tsv"):
            header = find_header(
                path, encoding, lambda names: bool(find_matching_columns(names, None, _COLUMN_PATTERN))
            )
            if header is None:
                raise ClipDistillError(f"{path} has no header that names its column. {_FORMAT_HINT}")
            column = select_columns(path, header.names, "text", _FORMAT_HINT, None, _COLUMN_PATTERN)[0]
            rows = [row for row in read_cells(path, encoding, header) if not _is_code_fence("".join(row[1].values()))]
            texts = (clean_text(cells.get(column, ""), location) for location, cells in _drop_total_rows(rows, column))
        else:
            lines = enumerate(read_lines(path, encoding), 1)
            texts = (clean_text(line, f"{path} line {line_number}") for line_number, line in lines)
        entries = list(dict.fromkeys(text for text in texts if text and not _is_code_fence(text)))
    if not entries:
        raise ClipDistillError(f"{path} is empty. {_FORMAT_HINT}")
    return entries


def _is_code_fence(text: str) -> bool:
    """A list that was pasted from a chat can include its Markdown code fence."""
    return bool(re.fullmatch(r"```\w*", text))


def _drop_total_rows(rows: list[_TableRow], text_column: str) -> list[_TableRow]:
    """Drop each final row that is labeled as a total and has a count that is the sum of the earlier rows' counts."""
    if len(rows) < 2 or not _TOTAL_LABEL.fullmatch(rows[-1][1].get(text_column, "")):
        return rows
    *other_rows, (location, last_cells) = rows
    for column, cell in last_cells.items():
        if (total := _parse_count(cell)) and total == sum(
            _parse_count(cells.get(column, "")) for _, cells in other_rows
        ):
            logger.info(f"Skipped {location}, which is the total of the column {column!r}.")
            return _drop_total_rows(other_rows, text_column)
    return rows


def _parse_count(cell: str) -> float:
    """Return the number in `cell`, which may have thousands separators, or 0 if there is none."""
    match = _GROUPED_INTEGER.fullmatch(cell)
    try:
        return float(re.sub(r"\D", "", match[1]) if match else cell.replace(",", "."))
    except ValueError:
        return 0


def read_classes(path: Path, encoding: str | None) -> dict[str, str]:
    """Return the class names by class key. An entry is `name` or `directory = name`; `path` may be `imagenet`."""
    if str(path) == "imagenet" and not path.is_file():
        return _read_imagenet_classes()
    entries = (entry.rpartition("=")[::2] for entry in read_list(path, encoding))
    return {
        get_class_key(directory_name or name): normalize_class_name(name)
        for directory_name, name in entries
        if normalize_class_name(name)
    }


def read_class_names(path: Path | None, encoding: str | None) -> list[str]:
    """Return the unique class names in `path`, or an empty list if `path` is None."""
    return list(dict.fromkeys(read_classes(path, encoding).values())) if path else []


def _read_imagenet_classes() -> dict[str, str]:
    """Return the class names of CLIP's zero-shot evaluation by synset ID, which names ImageNet's directories."""
    with wrap_errors("Cannot read ImageNet's classes", "Install timm and open_clip_torch, or list them in a file."):
        synsets = _find_package_file("timm", "data/_info/imagenet_synsets.txt").read_text().split()
        names = runpy.run_path(str(_find_package_file("open_clip", "zero_shot_metadata.py")))["IMAGENET_CLASSNAMES"]
    return dict(zip(synsets, map(normalize_class_name, names), strict=True))


def _find_package_file(package: str, relative_path: str) -> Path:
    """Locate a file without importing `package`, which would import torch and take seconds."""
    spec = find_spec(package)
    if not (spec and spec.origin):
        raise ModuleNotFoundError(f"{package} is not installed")
    return Path(spec.origin).parent / relative_path
