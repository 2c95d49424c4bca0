"""Read a directory: its tables or shards, then the images that those do not list, with sidecars or classes."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from clip_distill.data.classes import get_class_key, normalize_class_name
from clip_distill.data.listing import DirectoryListing, scan_directory
from clip_distill.data.paths import is_image_path
from clip_distill.data.readers.columns import STANDARD_TABLE
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.discovery import TableFinder, Tables
from clip_distill.data.readers.omissions import format_counts, report_unused_files
from clip_distill.data.readers.sidecars import Sidecars
from clip_distill.data.rows import ImageRef, PairOrigin, Row
from clip_distill.data.split_names import find_directory_splits, find_file_splits
from clip_distill.data.text_files import read_lines
from clip_distill.data.validation import UNREADABLE_DIRECTORIES
from clip_distill.errors import ClipDistillError, wrap_errors

_GENERIC_NAME_PATTERN = re.compile(
    r"[\W\d_]*|.*\d{3}.*|"  # no letters; a year, a date or a camera directory such as 100APPLE
    r"(train(ing)?|val(id(ation)?)?|test|dev|dcim|camera roll|images?|imgs?|photos?|pictures?|part|batch|new folder)"
    r"[\W\d_]*",
    re.IGNORECASE,
)
_PHOTO_LIBRARY_PATTERN = re.compile(
    r"/(Google [PF]h?otos?|Photos from \d{4}|iCloud Photos|[^/]*\.photoslibrary)/|\.supp[\w-]*(\(\d+\))?\.json$"
)
"""Matches a file of Google Takeout or Apple Photos, whose directories are albums and not classes."""


def read_directory(directory: Path, context: ReaderContext) -> Iterator[Row]:
    """Yield the rows of every image under `directory`, and report what is skipped."""
    config, root = context.config, Path(os.path.abspath(directory))
    with wrap_errors(f"Cannot read {directory}", "Check the permissions of the directory and its files."):
        listing = scan_directory(directory, config.exclude, has_class_names=config.folders == "classes")
    _report_skipped_directories(directory, listing, context)
    image_paths = list(filter(is_image_path, listing.files))
    other_paths = [path for path in listing.files if not is_image_path(path)]
    finder = TableFinder(root, other_paths, image_paths, context)
    tables = finder.find_tables()
    splits = find_directory_splits(root, map(os.path.dirname, [*image_paths, *map(str, tables)]))
    unlisted_paths = dict.fromkeys(image_paths)
    # Without captions, a table only describes the directory's files, so a row of a deleted file is no error.
    skip_missing = bool(image_paths) and config.caption_column == "none"
    for row in _read_tables(tables, splits, skip_missing, context):
        if row.image:
            unlisted_paths.pop(os.path.normpath(row.image.path), None)
        yield row

    table_paths = set(map(str, tables))
    other_paths = [path for path in other_paths if path not in table_paths]
    read_sidecar_lines = partial(_read_sidecar_lines, encoding=config.encoding)
    sidecars = Sidecars(directory, list(unlisted_paths), other_paths, read_sidecar_lines, context)
    classes = {}
    if 2 * sidecars.captioned_count < len(unlisted_paths):  # a few sidecars do not discard every class
        classes = _infer_classes(
            directory, image_paths, any(map(_PHOTO_LIBRARY_PATTERN.search, listing.files)), context
        )
    if unlisted_paths or not tables:
        subject = f"{len(unlisted_paths):,} images{' that no table lists' if tables else ''}"
        context.log_layout(f"{directory}: {subject}, {_describe_texts(sidecars.captioned_count, classes)}")
    unused_paths = [path for path in other_paths if path not in sidecars.used_files]
    report_unused_files(directory, unused_paths, image_paths, finder.rejections, context)
    if finder.rejections and not (image_paths or tables) and config.caption_column != "none":
        names = ", ".join(os.path.relpath(path, root) for path in list(finder.rejections)[:5])
        raise ClipDistillError(
            f"{directory} contains no images, and no known layout in {names}. "
            f"Pass one of these files for details, or convert the data to {STANDARD_TABLE}."
        )
    for path in unlisted_paths:
        parent = os.path.dirname(path)
        for row in sidecars.build_rows(ImageRef(path)):
            if not row.text and (class_name := classes.get(parent)):
                row = row._replace(text=class_name, origin=PairOrigin.CLASS)
            yield row._replace(split=splits[parent])


def _read_tables(
    tables: Tables, directory_splits: dict[str, str], skip_missing: bool, context: ReaderContext
) -> Iterator[Row]:
    """Yield the rows of `tables`. A row without a split takes that of its table's location or its image's directory."""
    file_splits = find_file_splits(tables)
    for table_path, rows in tables.items():
        table_split = directory_splits[str(table_path.parent)] or file_splits.get(table_path, "")
        missing_count = 0
        for row in rows:
            path = os.path.normpath(row.image.path) if row.image else ""
            if skip_missing and not os.path.exists(path.partition("::")[0]):
                missing_count += 1
            else:
                yield row._replace(split=row.split or table_split or directory_splits.get(os.path.dirname(path), ""))
        if missing_count:
            context.log_layout(f"{table_path}: skipped {missing_count:,} rows without an existing image")


def _read_sidecar_lines(path: str, encoding: str | None) -> list[str]:
    with wrap_errors(f"Cannot read {path}", "Check its permissions, or skip it with --exclude."):
        return list(read_lines(Path(path), encoding))


def _describe_texts(captioned_count: int, classes: dict[str, str]) -> str:
    parts = []
    if captioned_count:
        parts.append(f"{captioned_count:,} with captions in sidecar files")
    if classes:
        parts.append(f"{len(set(classes.values())):,} class directories")
    return ", ".join(parts) or "no captions"


def _report_skipped_directories(directory: Path, listing: DirectoryListing, context: ReaderContext) -> None:
    context.add_problems(UNREADABLE_DIRECTORIES, listing.unreadable_directories)
    if listing.skipped_directories:
        context.log_layout(f"{directory}: skipped directories: {format_counts(listing.skipped_directories)}")
    if listing.excluded_count:
        context.log_layout(f"{directory}: {listing.excluded_count:,} files and directories match --exclude")


def _infer_classes(directory: Path, image_paths: list[str], is_library: bool, context: ReaderContext) -> dict[str, str]:
    """Return the class name of each parent directory, or an empty dict if the directories are not classes."""
    names = {parent: os.path.basename(parent) for parent in map(os.path.dirname, image_paths)}
    has_top_level_images = names.pop(os.path.abspath(directory), None) is not None
    listed_classes = {parent: context.classes.get(get_class_key(name)) for parent, name in names.items()}
    generic_count = sum(
        not listed_classes[parent] and bool(_GENERIC_NAME_PATTERN.fullmatch(name)) for parent, name in names.items()
    )
    has_class_layout = not has_top_level_images and len(set(names.values())) >= 2 and 4 * generic_count <= len(names)
    mode = context.config.folders
    if mode == "ignore" or (mode == "auto" and (is_library or not has_class_layout)):
        return {}
    return {parent: listed_classes[parent] or normalize_class_name(name) for parent, name in names.items()}
