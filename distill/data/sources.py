"""Read data paths into rows or a dataset."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from clip_distill.config.data import ReadingConfig
from clip_distill.data.dataset import PairDataset
from clip_distill.data.listing import ExcludeFilter
from clip_distill.data.lists import read_classes
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.directory import read_directory
from clip_distill.data.readers.files import read_file
from clip_distill.data.rows import ImageRef, Row
from clip_distill.data.validation import (
    UNREADABLE_IMAGES,
    UNUSED_ANNOTATIONS,
    PlaceholderHasher,
    Problems,
    merge_problems,
    validate_rows,
)
from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger

_MAX_LOGGED_ANNOTATIONS = 10


def read_dataset(
    paths: Sequence[Path],
    config: ReadingConfig,
    cache_directory: Path,
    log_layout: Callable[[str], None] = logger.info,
    placeholder_hasher: PlaceholderHasher | None = None,
) -> tuple[PairDataset, Problems]:
    """Read and validate `paths` as one dataset. Raises ClipDistillError if too few images are readable."""
    dataset, problems = inspect_dataset(paths, config, cache_directory, log_layout, placeholder_hasher)
    require_readable(paths, len(dataset.image_refs), problems.get(UNREADABLE_IMAGES, []), config)
    return dataset, problems


def inspect_dataset(
    paths: Sequence[Path],
    config: ReadingConfig,
    cache_directory: Path,
    log_layout: Callable[[str], None],
    placeholder_hasher: PlaceholderHasher | None = None,
) -> tuple[PairDataset, Problems]:
    """Read and validate `paths` as one dataset, however many images are unreadable."""
    source_problems: Problems = {}
    rows = read_rows(paths, config, cache_directory, log_layout, problems=source_problems)
    dataset, problems = validate_rows(rows, cache_directory, placeholder_hasher)
    return dataset, merge_problems(source_problems, problems)


def read_rows(
    paths: Sequence[Path],
    config: ReadingConfig,
    cache_directory: Path,
    log_layout: Callable[[str], None] = logger.info,
    *,
    with_metadata: bool = False,
    problems: Problems | None = None,
) -> Iterator[Row]:
    """Yield the unvalidated rows of `paths`. Unused annotation files and unreadable directories are always logged.

    Args:
        paths: Directories and files.
        config: The parsing options.
        cache_directory: Receives the images that are extracted from Parquet files.
        log_layout: Receives the lines that describe each source's layout and skipped files.
        with_metadata: Fill `Row.metadata`. A table then needs no unambiguous caption column.
        problems: Receives `UNUSED_ANNOTATIONS`, and the absolute paths of `UNREADABLE_DIRECTORIES`. It is complete
            when the iterator is exhausted.
    """
    classes = read_classes(config.classes, config.encoding) if config.classes else {}
    context = ReaderContext(
        config, cache_directory, classes, log_layout, with_metadata, {} if problems is None else problems
    )
    members_by_archive: dict[str, dict[str, ImageRef]] = {}
    for path in paths:
        if not path.exists():
            raise ClipDistillError(f"{path} does not exist. Check the path.")
        exclude_filter = ExcludeFilter(path if path.is_dir() else config.image_root or path.parent, config.exclude)
        excluded_count, logged_count = 0, len(context.problems.get(UNUSED_ANNOTATIONS, []))
        for row in read_directory(path, context) if path.is_dir() else read_file(path, context):
            # A label table refers to an image inside a shard or a Parquet file as `archive::name`.
            if row.image and "::" in row.image.path and not os.path.exists(row.image.path):
                archive, _, name = row.image.path.partition("::")
                archive = os.path.abspath(archive)
                if archive not in members_by_archive and os.path.isfile(archive):
                    members_by_archive[archive] = _list_archive(Path(archive), cache_directory)
                row = row._replace(image=members_by_archive.get(archive, {}).get(f"{archive}::{name}", row.image))
            if config.exclude and row.image and exclude_filter.is_excluded(str(row.image).replace("::", "/")):
                excluded_count += 1
            else:
                yield row
        if excluded_count:
            log_layout(f"{path}: {excluded_count:,} rows match --exclude")
        _log_unused_annotations(path, context.problems.get(UNUSED_ANNOTATIONS, [])[logged_count:])


def _log_unused_annotations(source: Path, entries: list[str]) -> None:
    lines = entries[:_MAX_LOGGED_ANNOTATIONS]
    if len(entries) > len(lines):
        lines.append(f"... and {len(entries) - len(lines):,} more")
    if lines:
        logger.warning("\n  ".join([f"Annotation files in {source} that were not used:", *lines]))


def _list_archive(path: Path, cache_directory: Path) -> dict[str, ImageRef]:
    context = ReaderContext(ReadingConfig(caption_column="none"), cache_directory, {}, lambda _: None)
    return {row.image.member: row.image for row in read_file(path, context) if row.image}


def require_readable(
    paths: Sequence[Path], readable_count: int, unreadable_images: list[str], config: ReadingConfig
) -> None:
    """Raise if no image is readable, or if more than `config.max_unreadable` are not, which suggests a wrong path."""
    path_list = ", ".join(map(str, paths))
    image_count = len(unreadable_images) + readable_count
    if len(unreadable_images) > config.max_unreadable * image_count:
        raise ClipDistillError(
            f"{len(unreadable_images):,} of {image_count:,} images in {path_list} cannot be read, "
            f"such as {unreadable_images[0]}. Correct the paths or set --image-root; "
            f"to skip these images, raise --max-unreadable from {config.max_unreadable}."
        )
    if not readable_count:
        raise ClipDistillError(f"{path_list} contains no images. Check the path.")
