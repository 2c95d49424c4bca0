"""Thumbnails of indexed images."""

import io
from contextlib import suppress

from clip_distill.runtime.preprocessing import open_image
from clip_distill.searching.index import Index
from clip_distill.searching.providers import read_entry_image

_THUMBNAIL_SIZE = 320


def create_thumbnail(index: Index, entry_id: str) -> bytes | None:
    """Return a JPEG of the first image with `entry_id` whose content is still what was indexed, or None."""
    if index.read_state().modality == "image":
        for entry in index.find_entries([entry_id]):
            with suppress(OSError, ValueError):
                image = open_image(read_entry_image(entry, index.read_stored_image), _THUMBNAIL_SIZE)
                image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
                image.info.clear()  # Pillow would copy a JPEG comment
                stream = io.BytesIO()
                image.save(stream, "JPEG", quality=85)
                return stream.getvalue()
    return None
