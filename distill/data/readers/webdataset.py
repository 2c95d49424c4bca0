"""Read WebDataset shards."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from clip_distill.data.paths import is_hidden, is_image_path
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.omissions import report_unused_files
from clip_distill.data.readers.sidecars import Sidecars
from clip_distill.data.rows import ImageRef, Row
from clip_distill.data.text_files import MAX_LINE_LENGTH, read_stream_lines
from clip_distill.errors import ClipDistillError


def read_shard(path: Path, context: ReaderContext) -> Iterator[Row]:
    """Yield the rows of an uncompressed tar file. Images are referenced by byte offset, not extracted."""
    absolute_path = os.path.abspath(path)
    with tarfile.open(path, "r:") as shard:
        members = [
            ImageRef(absolute_path, f"{absolute_path}::{member.name}", member.offset_data, member.size)
            for member in shard
            if member.isfile() and not any(map(is_hidden, PurePosixPath(member.name).parts))
        ]
    images = [ref for ref in members if is_image_path(ref.member)]
    other_members = {ref.member: ref for ref in members if not is_image_path(ref.member)}

    def read_member_lines(name: str) -> list[str]:
        if other_members[name].size > MAX_LINE_LENGTH:
            raise ClipDistillError(f"{name} is over the limit of {MAX_LINE_LENGTH:,} bytes. Shorten it.")
        stream = io.BytesIO(other_members[name].read_byte_range())
        return list(read_stream_lines(stream, name, context.config.encoding))

    image_names = [ref.member for ref in images]
    sidecars = Sidecars(path, image_names, list(other_members), read_member_lines, context)
    context.log_layout(
        f"{path}: a WebDataset shard, {len(images):,} images, {sidecars.captioned_count:,} with captions"
    )
    unused_names = [name for name in other_members if name not in sidecars.used_files]
    report_unused_files(path, unused_names, image_names, {}, context)
    for ref in images:
        yield from sidecars.build_rows(ref)
