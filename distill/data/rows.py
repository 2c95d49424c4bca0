"""The row type that every reader yields."""

from collections.abc import Mapping
from enum import IntEnum
from types import MappingProxyType
from typing import Any, NamedTuple

from clip_distill.errors import wrap_errors


class PairOrigin(IntEnum):
    """The source of an image-text pair: the user's captions or classes, or the teacher's pseudo-labels."""

    CAPTION = 0
    CLASS = 1
    TEACHER = 2
    TEACHER_CLASS = 3


class ImageRef(NamedTuple):
    """An image file, or a byte range in an archive."""

    path: str
    member: str = ""
    """The display name of a byte range: `archive::name`."""
    offset: int = 0
    size: int = -1

    def __str__(self) -> str:
        return self.member or self.path

    def read_byte_range(self) -> bytes:
        """Return the encoded image. Raises OSError on failure."""
        with open(self.path, "rb") as stream:
            stream.seek(self.offset)
            return stream.read(self.size)

    def read_bytes(self) -> bytes:
        """Return the encoded bytes of an image that passed validation. Raises ClipDistillError on failure."""
        with wrap_errors(f"Cannot read {self} any more", "Restore the file and run the command again."):
            return self.read_byte_range()


class Row(NamedTuple):
    """One image-text pair as read, before validation."""

    image: ImageRef | None
    text: str | None
    """None if the source has no captions; empty if it has captions and this one is missing."""
    location: str
    """The file and the position in it, for messages."""
    group: str = ""
    origin: PairOrigin = PairOrigin.CAPTION
    weight: float = 1.0
    split: str = ""
    """The split that the source declares: "train", "val" or "test". Empty if it declares none."""
    id: str = ""
    """The value in `--id-column`. Empty if there is none."""
    metadata: Mapping[str, Any] = MappingProxyType({})
    """The non-empty cells other than the image and the ID. Filled only by `read_rows(with_metadata=True)`."""
