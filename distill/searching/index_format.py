"""The files of an index directory, and their spelling.

`index.json` is constant. Everything that changes is in `entries.sqlite`, so one transaction changes it as a whole.
Each set of embeddings is an append-only file of float32 rows. A row is synced before it is committed and never
rewritten, so a search needs no lock while it reads the rows, and a killed writer leaves the last commit intact.
"""

import json
import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from clip_distill.data.rows import ImageRef
from clip_distill.errors import ClipDistillError, format_cause, wrap_errors
from clip_distill.filesystem import write_text_atomically
from clip_distill.runtime.encoder import FloatArray, Modality
from clip_distill.searching.entries import Entry

INDEX_FORMAT_VERSION = 2
MANIFEST_NAME = "index.json"
DATABASE_NAME = "entries.sqlite"
LOCK_NAME = ".lock"
EMBEDDINGS_PATTERN = "vectors*.f32"
EMBEDDING_DTYPE = np.dtype("<f4")  # converting float16 on each search costs more than the reads that it saves

SCHEMA = (
    "CREATE TABLE state (json TEXT)",
    # `row` is in the active set.
    """CREATE TABLE entries (number INTEGER PRIMARY KEY, row INTEGER NOT NULL, id BLOB, item BLOB, source BLOB,
        key BLOB, file BLOB, offset INTEGER, size INTEGER, metadata TEXT, mount_point BLOB,
        UNIQUE (id, item, source))""",
    "CREATE INDEX entries_by_row ON entries (row)",
    "CREATE INDEX entries_by_item ON entries (item)",
    # The inverted index of `entries.metadata`.
    """CREATE TABLE attributes (name BLOB, value BLOB, number INTEGER REFERENCES entries ON DELETE CASCADE,
        PRIMARY KEY (name, value, number)) WITHOUT ROWID""",
    "CREATE INDEX attributes_by_number ON attributes (number)",
    "CREATE TABLE embeddings (file TEXT, key BLOB, row INTEGER, PRIMARY KEY (file, key)) WITHOUT ROWID",
    # Encoded images that were added without a file, kept for thumbnails and for re-encoding.
    "CREATE TABLE images (key BLOB PRIMARY KEY, content BLOB)",
    f"PRAGMA user_version = {INDEX_FORMAT_VERSION}",
)
# Present the one table of format 1 to readers as the tables of SCHEMA. Temporary names shadow those in the file.
_FORMAT_1_VIEWS = (
    """CREATE TEMP VIEW entries AS SELECT row AS number, row, id, id AS item, source, key, id AS file, 0 AS offset,
        -1 AS size, '{}' AS metadata, x'' AS mount_point FROM main.entries""",
    "CREATE TEMP TABLE attributes (name, value, number)",
)


class EncoderId(NamedTuple):
    """Identifies the tower that encodes an index's entries."""

    kind: Literal["teacher", "student", "mixed"]
    """Only an index from format 1 can be `mixed`."""
    fingerprint: str
    """The teacher's cache id, or a hash of the student's tower. Empty in format 1, which recorded neither."""


@dataclass(frozen=True)
class EmbeddingSet:
    """A file of embeddings from one encoder."""

    file_name: str
    encoder: EncoderId
    row_count: int = 0
    """The number of committed rows."""

    @classmethod
    def create(cls, encoder: EncoderId) -> Self:
        """Return an empty set. Its file name is unique even among rebuilds of the index."""
        return cls(EMBEDDINGS_PATTERN.replace("*", f"-{uuid.uuid4().hex[:12]}"), encoder)

    def to_json(self) -> dict[str, Any]:
        kind, fingerprint = self.encoder
        return {"file": self.file_name, "encoder": kind, "fingerprint": fingerprint, "rows": self.row_count}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["file"], EncoderId(stored["encoder"], stored["fingerprint"]), stored["rows"])


class ModelLocation(NamedTuple):
    """Where to find a model, whether the index moves with it or alone."""

    name: str
    """An absolute path or a hub name."""
    relative_path: str | None = None
    """The path from the index directory."""

    @classmethod
    def create(cls, model: str, index_directory: Path) -> Self:
        if not os.path.exists(os.path.expanduser(model)):
            return cls(model)
        path = Path(os.path.abspath(os.path.expanduser(model)))
        # The last component stays unresolved, so that a link such as `current` can be pointed at another export.
        return cls(str(path), os.path.relpath(path.parent.resolve() / path.name, index_directory.resolve()))

    def resolve(self, index_directory: Path) -> str:
        """Return the relative path's target if it exists, and otherwise `name`."""
        if self.relative_path is None:
            return self.name
        path = os.path.normpath(index_directory.resolve() / self.relative_path)
        return path if os.path.exists(path) else self.name


@dataclass(frozen=True)
class IndexState:
    """Everything about an index except its entries, as of one commit."""

    space: str
    embedding_dim: int
    modality: Modality
    active: EmbeddingSet
    """The embeddings that searches use."""
    model: ModelLocation
    """The default model for queries."""
    model_fingerprint: str = ""
    teacher: ModelLocation | None = None
    pending: EmbeddingSet | None = None
    """The incomplete replacement of `active`."""
    revision: str = ""
    """Changes with every commit. Empty in format 1."""

    @property
    def model_version(self) -> tuple[str, str]:
        """Changes when a loaded query model must be reloaded."""
        return self.space, self.model_fingerprint

    def to_json(self) -> dict[str, Any]:
        """Return the object in the table `state`."""
        return {
            "active": self.active.to_json(),
            "pending": self.pending.to_json() if self.pending else None,
            "model": self.model,
            "model_fingerprint": self.model_fingerprint,
            "teacher": self.teacher,
            "revision": self.revision,
        }


def is_index(directory: Path) -> bool:
    return (directory / MANIFEST_NAME).exists()


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read `index.json` in `directory`, rejecting a newer format version."""
    with wrap_errors(f"{directory} is not an index", "Create one with `clip-distill index`."):
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        if manifest["format"] > INDEX_FORMAT_VERSION:
            raise ClipDistillError(f"{directory} was created by a newer clip-distill. Upgrade to open it.")
        if missing_keys := {"space", "width", "holds"} - manifest.keys():
            raise ValueError(f"{MANIFEST_NAME} lacks {min(missing_keys)!r}")
    return manifest


def write_manifest(directory: Path, fields: dict[str, Any]) -> None:
    """Write `fields` to `index.json`, with the current format version."""
    write_text_atomically(directory / MANIFEST_NAME, json.dumps({**fields, "format": INDEX_FORMAT_VERSION}, indent=2))


def is_format_1(connection: sqlite3.Connection) -> bool:
    """The database decides, not the manifest, because a migration can be killed between the two."""
    return connection.execute("PRAGMA main.user_version").fetchone()[0] == 0


@contextmanager
def read_index(directory: Path) -> Iterator[tuple[sqlite3.Connection, IndexState]]:
    """Open a read transaction on an index of either format. It delays a writer's commit, so keep it short."""
    manifest = read_manifest(directory)
    uri = f"{(directory / DATABASE_NAME).absolute().as_uri()}?mode=rw"  # never creates the database
    try:
        with closing(sqlite3.connect(uri, timeout=60, uri=True, isolation_level=None)) as connection:
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute("BEGIN")
            state = _read_state(connection, manifest)
            row_bytes = state.embedding_dim * EMBEDDING_DTYPE.itemsize
            if state.active.row_count * row_bytes > (directory / state.active.file_name).stat().st_size:
                raise OSError(f"{state.active.file_name} is truncated")
            yield connection, state
    except (sqlite3.DatabaseError, OSError) as error:
        raise ClipDistillError(
            f"Cannot use the index {directory} ({format_cause(error)}). If it is corrupt, delete it and index again."
        ) from error


def _read_state(connection: sqlite3.Connection, manifest: dict[str, Any]) -> IndexState:
    constants = manifest["space"], manifest["width"], manifest["holds"]
    if is_format_1(connection):
        (row_count,) = connection.execute("SELECT coalesce(max(row), -1) + 1 FROM entries").fetchone()
        for statement in _FORMAT_1_VIEWS:
            connection.execute(statement)
        active = EmbeddingSet("vectors.f32", EncoderId("mixed", ""), row_count)
        return IndexState(*constants, active, ModelLocation(manifest["model"]))
    stored = json.loads(connection.execute("SELECT json FROM state").fetchone()[0])
    return IndexState(
        *constants,
        active=EmbeddingSet.from_json(stored["active"]),
        model=ModelLocation(*stored["model"]),
        model_fingerprint=stored["model_fingerprint"],
        teacher=ModelLocation(*stored["teacher"]) if stored["teacher"] else None,
        pending=EmbeddingSet.from_json(stored["pending"]) if stored["pending"] else None,
        revision=stored["revision"],
    )


def map_embeddings(directory: Path, embedding_set: EmbeddingSet, embedding_dim: int) -> FloatArray:
    """Memory-map the committed rows: (row_count, embedding_dim). They stay readable after the file is deleted."""
    shape = (embedding_set.row_count, embedding_dim)
    if not embedding_set.row_count:
        return np.empty(shape, EMBEDDING_DTYPE)
    return np.asarray(np.memmap(directory / embedding_set.file_name, EMBEDDING_DTYPE, "r", shape=shape))


def serialize_entry(entry: Entry) -> tuple[Any, ...]:
    """Return the columns of `entries` from `id` on."""
    location = (encode_blob(entry.ref.path), entry.ref.offset, entry.ref.size) if entry.ref else (None, 0, -1)
    return *map(encode_blob, entry.identity), entry.key, *location, entry.metadata, encode_blob(entry.mount_point)


def parse_entry(columns: tuple[Any, ...], modality: Modality) -> Entry:
    """Parse a row of `SELECT * FROM entries`."""
    _, _, entry_id, item, source, key, file, offset, size, metadata, mount_point = columns
    ref = None
    if modality == "image" and file is not None:
        ref = ImageRef(decode_blob(file), "" if file == item else decode_blob(item), offset, size)
    key = key.ljust(16, b"\0")  # format 1 dropped trailing zero bytes
    return Entry(
        decode_blob(entry_id), decode_blob(item), decode_blob(source), key, ref, metadata, decode_blob(mount_point)
    )


def encode_blob(text: str) -> bytes:
    """Encode `text` for a BLOB column. SQLite's TEXT requires valid UTF-8, which a file name may not be."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise ClipDistillError(f"{text!a} contains an unpaired surrogate. Pass valid Unicode.") from None


def decode_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogateescape")
