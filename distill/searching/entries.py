"""The records that an index stores and returns."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from clip_distill.data.rows import ImageRef

PYTHON_SOURCE = ""
"""The source of the entries that `Searcher.add` creates."""

type EntryIdentity = tuple[str, str, str]


class Entry(NamedTuple):
    """One image or text, as one source lists it. Several entries can share an id, an item or a key."""

    id: str
    """The user's id, or else `item`."""
    item: str
    """An image's absolute path, or a text."""
    source: str
    """The directory or file that listed it."""
    key: bytes
    """The content hash."""
    ref: ImageRef | None = None
    """Where to read the image. None for a text, and for an image whose content the index stores."""
    metadata: str = "{}"
    """The result of `serialize_metadata`."""
    mount_point: str = ""
    """The mount point above the image, unless that is the root directory."""

    @property
    def identity(self) -> EntryIdentity:
        return self.id, self.item, self.source


class Hit(NamedTuple):
    """A search or classification result."""

    id: str
    score: float
    """The cosine similarity to the query."""


class SearchHit(Hit):
    """A search result. It unpacks to (id, score)."""

    metadata: dict[str, Any]
    path: str | None
    """The image that matched. None for a text, and for an image that was not added from a file."""


def serialize_metadata(metadata: Mapping[str, Any] | None) -> str:
    """Return `metadata` as strict JSON. NaN and infinity become null, and a type that JSON lacks becomes a string."""
    if not metadata:
        return "{}"
    return json.dumps(json.loads(json.dumps(dict(metadata), default=str), parse_constant=lambda _: None))


def format_filter_values(value: Any) -> list[str]:
    """Return the strings by which a metadata or filter value is compared: one per list element, with 42 as "42"."""
    elements = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return [
        json.dumps(element) if element is None or isinstance(element, bool) else str(element) for element in elements
    ]


def is_within(path: str, parent: str) -> bool:
    """Return whether the absolute `path` is `parent`, or lies in that directory or archive."""
    return path == parent or path.startswith(get_child_prefixes(parent))


def get_child_prefixes(parent: str) -> tuple[str, str]:
    """Return what the paths in a directory, and the names in an archive, start with."""
    return os.path.join(parent, ""), f"{parent}::"
