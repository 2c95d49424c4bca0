"""List the images or texts for an index or a Parquet file, and key them by content without decoding them."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import batched
from pathlib import Path

from clip_distill.config.data import ReadingConfig
from clip_distill.data.hashing import (
    describe_read_error,
    find_image_keys,
    hash_bytes,
    read_image_file,
    record_image_keys,
)
from clip_distill.data.lists import read_list
from clip_distill.data.rows import ImageRef
from clip_distill.data.sources import read_rows, require_readable
from clip_distill.data.validation import UNREADABLE_DIRECTORIES, Problems
from clip_distill.errors import ClipDistillError
from clip_distill.logging import create_progress_bar, logger
from clip_distill.runtime.encoder import Modality
from clip_distill.searching.entries import Entry, EntryIdentity, serialize_metadata
from clip_distill.searching.mounts import find_mount_point

_HASH_BATCH_SIZE = 512
_MAX_LOGGED_IMAGES = 10


@dataclass
class Catalog:
    """What a set of sources lists now."""

    modality: Modality
    sources: list[str]
    """Absolute paths."""
    entries: list[Entry] = field(default_factory=list)
    absent_sources: set[str] = field(default_factory=set)
    """Those of `sources` that do not exist or list nothing, like the mount point of an absent disk."""
    errors: dict[str, str] = field(default_factory=dict)
    """By item, the reason why a listed image is not in `entries`."""
    inaccessible_paths: set[str] = field(default_factory=set)
    """The directories and images that exist but cannot be read."""

    def require_existing_sources(self, known_sources: Iterable[str] = ()) -> None:
        """Raise if a source does not exist, unless it is in `known_sources` and so is not a typo."""
        for source in sorted(self.absent_sources.difference(known_sources)):
            if not os.path.exists(source):
                raise ClipDistillError(f"{source} does not exist. Check the path.")


def read_catalog(
    image_sources: Sequence[Path], texts_path: Path | None, config: ReadingConfig, cache_directory: Path
) -> Catalog:
    """Read either the images in `image_sources` or the texts in `texts_path`."""
    if bool(image_sources) == bool(texts_path):
        raise ClipDistillError("Pass either images with --data, or a list of texts with --texts.")
    if texts_path:
        source = os.path.abspath(texts_path)
        if not texts_path.exists():
            return Catalog("text", [source], absent_sources={source})
        texts = read_list(texts_path, config.encoding)
        return Catalog("text", [source], [Entry(text, text, source, hash_bytes(text.encode())) for text in texts])

    catalog = Catalog("image", list(map(os.path.abspath, image_sources)))
    entries: list[Entry] = []
    problems: Problems = {}
    for path, source in zip(image_sources, catalog.sources, strict=True):
        source_entries = _list_images(path, config, cache_directory, problems) if path.exists() else []
        entries += source_entries
        if not source_entries:
            catalog.absent_sources.add(source)
    catalog.inaccessible_paths.update(problems.get(UNREADABLE_DIRECTORIES, []))
    catalog.entries, errors = update_image_keys(entries, cache_directory)
    for item, error in errors.items():
        catalog.errors[item] = describe_read_error(error)
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            catalog.inaccessible_paths.add(item)
    return catalog


def _list_images(path: Path, config: ReadingConfig, cache_directory: Path, problems: Problems) -> list[Entry]:
    """Return one entry, without a key, for each id and image. Its first row provides the metadata."""
    config = config.model_copy(update={"caption_column": config.caption_column or "none", "folders": "ignore"})
    entries: dict[EntryIdentity, Entry] = {}
    source, get_mount_point, missing_id_count = os.path.abspath(path), cache(find_mount_point), 0
    for row in read_rows([path], config, cache_directory, with_metadata=True, problems=problems):
        if row.image:
            ref = row.image._replace(path=os.path.abspath(row.image.path))
            metadata, mount_point = serialize_metadata(row.metadata), get_mount_point(os.path.dirname(str(ref)))
            entry = Entry(row.id or str(ref), str(ref), source, b"", ref, metadata, mount_point)
            entries.setdefault(entry.identity, entry)
            missing_id_count += not row.id
    if config.id_column and missing_id_count:
        logger.warning(f"{path}: {missing_id_count:,} rows have no {config.id_column!r}, so their id is their path.")
    return list(entries.values())


def update_image_keys(entries: Sequence[Entry], cache_directory: Path) -> tuple[list[Entry], dict[str, Exception]]:
    """Return the readable `entries` with their files' current keys, and the error of every other item."""

    def try_hash_file(ref: ImageRef) -> tuple[bytes, bytes] | Exception:
        try:
            file = read_image_file(ref)
        except (OSError, ValueError) as error:
            return error
        return file.signature, file.key

    refs = list(dict.fromkeys(entry.ref for entry in entries if entry.ref))
    keys = {ref: key for ref, key in zip(refs, find_image_keys(refs, cache_directory), strict=True) if key}
    new_refs = [ref for ref in refs if ref not in keys]
    errors: dict[str, Exception] = {}
    with (
        create_progress_bar("Reading images", len(new_refs), unit="image") as progress_bar,
        ThreadPoolExecutor(os.process_cpu_count()) as executor,
    ):
        for batch in batched(new_refs, _HASH_BATCH_SIZE, strict=False):
            records = []
            for ref, result in zip(batch, executor.map(try_hash_file, batch), strict=True):
                if isinstance(result, Exception):
                    errors[str(ref)] = result
                else:
                    keys[ref] = result[1]
                    records.append(result)
            record_image_keys(records, cache_directory)
            progress_bar.update(len(batch))
    return [entry._replace(key=keys[entry.ref]) for entry in entries if entry.ref in keys], errors


def require_enough_readable(catalog: Catalog, errors: dict[str, str], config: ReadingConfig) -> None:
    """Raise if `catalog` has no readable item, or if `errors`, by item, exceed `config.max_unreadable`."""
    readable_count = len({entry.item for entry in catalog.entries} - errors.keys())
    require_readable(list(map(Path, catalog.sources)), readable_count, _format_errors(errors), config)


def log_skipped_images(errors: dict[str, str]) -> None:
    """Log the number of unreadable images, and the first of their `errors`, which are by item."""
    if errors:
        lines = _format_errors(errors)[:_MAX_LOGGED_IMAGES]
        logger.warning("\n  ".join([f"Skipped {len(errors):,} unreadable images:", *lines]))


def _format_errors(errors: dict[str, str]) -> list[str]:
    return [f"{item}: {reason}" for item, reason in errors.items()]
