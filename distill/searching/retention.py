"""Decide which stored entries remain, among those that a catalog does not list."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from clip_distill.searching.catalog import Catalog
from clip_distill.searching.entries import PYTHON_SOURCE, Entry, is_within
from clip_distill.searching.mounts import find_absent_parent, is_absent


@dataclass
class Retention:
    retained: list[Entry] = field(default_factory=list)
    absent_counts: Counter[str] = field(default_factory=Counter)
    """The number of retained entries of each absent source or disk."""
    absent_items: set[str] = field(default_factory=set)
    """The items on absent disks, whether retained or not."""


def select_retained(unlisted: Iterable[Entry], catalog: Catalog, remove_absent: bool) -> Retention:
    """Retain the entries that `catalog` did not cover or could not access, and those of absent sources."""
    scanned_sources = set(catalog.sources) - catalog.absent_sources
    scanned_directories = list(filter(os.path.isdir, scanned_sources))
    get_absent_parent, is_absent_source = cache(find_absent_parent), cache(is_absent)

    def is_scanned(path: str) -> bool:
        return any(is_within(path, directory) for directory in scanned_directories)

    def is_covered(entry: Entry) -> bool:
        """A scan of a directory also covers the directories in it that were once indexed separately."""
        is_nested = is_scanned(entry.source) and is_within(entry.item, entry.source)
        return entry.source in scanned_sources or is_nested

    def find_absent_path(entry: Entry) -> str | None:
        if entry.source in catalog.absent_sources:
            return entry.source
        if entry.ref and (parent := get_absent_parent(os.path.dirname(entry.item), entry.mount_point)):
            return parent
        if entry.source != PYTHON_SOURCE and not is_covered(entry) and is_absent_source(entry.source):
            return entry.source
        return None

    retention = Retention()
    for entry in unlisted:
        if absent_path := find_absent_path(entry):
            retention.absent_items.add(entry.item)
            if not remove_absent:
                retention.retained.append(entry)
                retention.absent_counts[absent_path] += 1
        elif any(is_within(entry.item, path) for path in catalog.inaccessible_paths) or not (
            is_covered(entry) or (is_scanned(entry.item) and is_deleted(entry))
        ):
            retention.retained.append(entry)
    return retention


def is_deleted(entry: Entry) -> bool:
    return entry.ref is not None and not os.path.exists(entry.ref.path)
