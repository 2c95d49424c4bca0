"""Read CSV and TSV files, including the variants that Excel, pandas and manual editing produce."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from clip_distill.data.paths import IMAGE_SUFFIXES
from clip_distill.data.readers.columns import IMAGE_COLUMN_PATTERN, UnknownLayoutError, find_matching_columns
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.records import convert_records, format_download_hint
from clip_distill.data.rows import Row
from clip_distill.data.text_files import MAX_LINE_LENGTH, read_lines
from clip_distill.errors import ClipDistillError

_HEADER_SEARCH_LINES = 50
_IMAGE_NAME_PATTERN = rf"\w({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b"
_TOKEN_LINE_PATTERN = re.compile(rf"[^\t,;]*{_IMAGE_NAME_PATTERN}#\d+[\" ]*(?P<delimiter>[\t,;])", re.IGNORECASE)
"""A line of Flickr8k.token.txt or of Flickr30k's results_20130124.token, which have no header."""
_URL_COLUMN_PATTERN = r"\w{0,20}(url|src|link)s?\d*"


@dataclass(frozen=True)
class Header:
    line_number: int
    """1-based. Title lines and `sep=` lines may precede the header. 0 if the file has none."""
    delimiter: str
    names: list[str]


def read_delimited(path: Path, context: ReaderContext) -> Iterator[Row]:
    """Return the rows of a delimited table with a header that names an image column, or of a Flickr token file."""
    config = context.config
    first_line = next(filter(None, map(str.strip, read_lines(path, config.encoding))), "")
    if token_match := _TOKEN_LINE_PATTERN.match(first_line):
        names = ["image", "caption"]
        cells = read_cells(path, config.encoding, Header(0, token_match["delimiter"], names))
        return convert_records(path, "a token file", names, cells, context)
    if re.fullmatch(r"https?://[^\s,;]+", first_line):
        raise UnknownLayoutError(f"{path} is a list of URLs. {format_download_hint(path, 'txt', [])}")
    header = _find_header_with_column(path, config.encoding, config.image_column, IMAGE_COLUMN_PATTERN)
    # `convert_records` explains how to download a table of URLs.
    header = header or _find_header_with_column(path, config.encoding, None, _URL_COLUMN_PATTERN)
    if header is None:
        raise UnknownLayoutError(
            f"{path} has no column {repr(config.image_column) if config.image_column else 'of images'}: "
            f"its first line is {first_line[:80]!r}. Start it with a header such as 'image,caption', "
            "where image is a file path, or set --image-column."
        )
    return convert_records(path, "a table", header.names, read_cells(path, config.encoding, header), context)


def _find_header_with_column(path: Path, encoding: str | None, name: str | None, pattern: str) -> Header | None:
    return find_header(path, encoding, lambda names: bool(find_matching_columns(names, name, pattern)))


def find_header(path: Path, encoding: str | None, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the leading line with the most cells among those that satisfy `is_header`, or None."""
    candidates: list[Header] = []
    for line_number, line in enumerate(islice(read_lines(path, encoding), _HEADER_SEARCH_LINES), 1):
        if candidates and re.search(_IMAGE_NAME_PATTERN, line, re.IGNORECASE):
            break
        try:
            delimiter = csv.Sniffer().sniff(line[:2000].strip("\r\n"), delimiters=",;\t|").delimiter
        except csv.Error:
            delimiter = "\t"  # a single column
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
        if is_header(names := [cell.strip() for cell in cells]):
            candidates.append(Header(line_number, delimiter, names))
    # A title line such as "Photo" can also satisfy `is_header`.
    return max(candidates, key=lambda header: sum(map(bool, header.names)), default=None)


def read_cells(path: Path, encoding: str | None, header: Header) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location and the cells, by column name, of each non-empty row after `header`."""
    lines = list(islice(read_lines(path, encoding), header.line_number, None))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    try:
        rows = _parse_quoted_rows(path, lines, header)
    except ClipDistillError:
        if header.delimiter != "\t":
            raise
        # Most programs write TSV without quoting, so a quote is a literal character.
        rows = [(line_number, line.split("\t")) for line_number, line in enumerate(lines, header.line_number + 1)]
    del lines
    column_count = max(index for index, name in enumerate(header.names, 1) if name)
    for line_number, raw_cells in rows:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells[column_count:]):
            raise ClipDistillError(
                f"{path} line {line_number} has more cells than the header's {column_count} columns. "
                f"Quote any text that contains {header.delimiter!r}, or name the last column."
            )
        if any(cells) and cells != header.names:  # concatenated files repeat the header
            yield f"{path} line {line_number}", dict(zip(header.names, cells, strict=False))


def _parse_quoted_rows(path: Path, lines: list[str], header: Header) -> list[tuple[int, list[str]]]:
    """Return the first line number and the cells of each row."""
    delimiter = re.escape(header.delimiter)
    # Spaces after a closing quote are allowed. A quote inside a cell is doubled, so those occur in pairs.
    padded_quote = re.compile(rf'(?<=[^"{delimiter} ])((?:"")*") +(?={delimiter}|\r?$)')
    trimmed_lines = (padded_quote.sub(r"\1", line) if '" ' in line else line for line in lines)
    reader = csv.reader(trimmed_lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    embedded_row = re.compile(rf"[\r\n].*{_IMAGE_NAME_PATTERN}({delimiter}|\r?$)", re.IGNORECASE | re.MULTILINE)
    rows, line_number = [], header.line_number + 1
    try:
        for cells in reader:
            is_multiline = header.line_number + reader.line_num > line_number
            if is_multiline and any(embedded_row.search(cell) for cell in cells):
                raise csv.Error("the quoted cell includes the following rows")
            rows.append((line_number, cells))
            line_number = header.line_number + reader.line_num + 1
    except csv.Error as error:
        raise ClipDistillError(
            f"{path} line {line_number} has an unbalanced quote or an oversized cell ({error}). "
            'Quote the whole cell, and escape a quote inside it as "".'
        ) from error
    return rows
