"""Helpers that write and read the files of test datasets."""

import functools
import io
import json
import os
import tarfile

import tiny

from clip_distill.config.data import ReadingConfig
from clip_distill.data.sources import read_rows


@functools.cache
def encode_png(seed):
    stream = io.BytesIO()
    tiny.create_image(seed).save(stream, "PNG")
    return stream.getvalue()


def encode_content(content):
    """Encode a string as UTF-8, a list or a dict as JSON, and an integer as the PNG image of that seed."""
    match content:
        case int():
            return encode_png(content)
        case list() | dict():
            return json.dumps(content).encode()
        case str():
            return content.encode()
    return content


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_content(content))
    return directory


def write_shard(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(encode_content(content))
            archive.addfile(member, io.BytesIO(encode_content(content)))
    return path


def format_json_lines(records):
    return "\n".join(map(json.dumps, records))


def read_fields(path, *fields, with_metadata=False, problems=None, **settings):
    """Return each row's image name, relative to `path` or its directory, followed by the row's `fields`."""
    root = path if path.is_dir() else path.parent
    rows = read_rows(
        [path], ReadingConfig(**settings), root.parent / "cache", with_metadata=with_metadata, problems=problems
    )
    return [(os.path.relpath(str(row.image), root), *(getattr(row, field) for field in fields)) for row in rows]
