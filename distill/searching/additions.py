"""Convert the arguments of `Searcher.add` to entries."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

from clip_distill.data.hashing import compute_image_key, hash_bytes, read_image_file
from clip_distill.data.rows import ImageRef
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.runtime.encoder import Modality
from clip_distill.runtime.preprocessing import ImageInput, open_image
from clip_distill.searching.entries import PYTHON_SOURCE, Entry, serialize_metadata
from clip_distill.searching.index_format import encode_blob
from clip_distill.searching.mounts import find_mount_point


def create_entries(
    modality: Modality,
    items: Sequence[ImageInput],
    ids: Sequence[str | int] | None,
    metadata: Sequence[Mapping[str, Any]] | None,
) -> tuple[list[Entry], dict[bytes, bytes]]:
    """Return an entry for each of `items`, and by key the content of the images that have no file."""
    for name, values in {"ids": ids, "metadata": metadata}.items():
        if values is not None and (isinstance(values, str | Mapping) or len(values) != len(items)):
            raise ClipDistillError(f"{name} must be a list with one element for each of the {len(items):,} items.")
    entries, images = [], {}
    for index, item in enumerate(items):
        if modality == "text":
            if not (isinstance(item, str) and item.strip()):
                raise ClipDistillError(f"The index holds texts, and items[{index}] is not a non-empty string.")
            entry = Entry(item, item, PYTHON_SOURCE, hash_bytes(encode_blob(item)))
        elif isinstance(item, str | os.PathLike):
            entry = _create_file_entry(os.path.abspath(os.path.expanduser(item)))
        elif ids is None:
            raise ClipDistillError(f"items[{index}] is an image without a path, so it needs an id. Pass ids.")
        else:
            content = item if isinstance(item, bytes) else _encode_png(item)
            key = compute_image_key(content)
            entry, images[key] = Entry("", key.hex(), PYTHON_SOURCE, key), content
        entry_id = entry.id if ids is None else str(ids[index])
        entries.append(entry._replace(id=entry_id, metadata=serialize_metadata(metadata[index] if metadata else None)))
    return entries, images


def _create_file_entry(path: str) -> Entry:
    with wrap_errors(f"Cannot read {path}", "Check the path."):
        key = read_image_file(ImageRef(path)).key
    return Entry(path, path, PYTHON_SOURCE, key, ImageRef(path), mount_point=find_mount_point(os.path.dirname(path)))


def _encode_png(image: ImageInput) -> bytes:
    stream = io.BytesIO()
    open_image(image, 1).save(stream, "PNG")
    return stream.getvalue()
