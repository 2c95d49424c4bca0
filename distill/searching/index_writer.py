"""Create, migrate and change an index, under its lock."""

import json
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path

from filelock import FileLock, Timeout

from clip_distill.errors import ClipDistillError
from clip_distill.filesystem import wrap_write_errors
from clip_distill.logging import logger
from clip_distill.runtime.encoder import FloatArray
from clip_distill.searching.entries import Entry, EntryIdentity, format_filter_values
from clip_distill.searching.index_format import (
    DATABASE_NAME,
    EMBEDDING_DTYPE,
    EMBEDDINGS_PATTERN,
    LOCK_NAME,
    MANIFEST_NAME,
    SCHEMA,
    EmbeddingSet,
    EncoderId,
    IndexState,
    encode_blob,
    is_format_1,
    map_embeddings,
    parse_entry,
    read_index,
    read_manifest,
    serialize_entry,
    write_manifest,
)

COPY_BATCH_SIZE = 8192
_MAX_UNUSED_FRACTION = 0.1
"""Unused rows slow every search. Above this fraction, the used rows are copied to a new file."""


def require_index_or_empty(directory: Path) -> None:
    """Raise unless `directory` is absent, empty, an index, or an index whose creation has started."""
    names = set(os.listdir(directory)) if directory.is_dir() else set()
    own_patterns = (LOCK_NAME, f"{DATABASE_NAME}*", f".{MANIFEST_NAME}.*", EMBEDDINGS_PATTERN)
    is_being_created = LOCK_NAME in names and all(any(map(Path(name).match, own_patterns)) for name in names)
    if directory.is_file() or (names and MANIFEST_NAME not in names and not is_being_created):
        raise ClipDistillError(f"{directory} exists and is not an index. Choose another --out.")
    if MANIFEST_NAME in names:
        read_manifest(directory)


@contextmanager
def lock_index(directory: Path) -> Iterator[None]:
    """Hold the lock that every writer needs, waiting for another process if necessary."""
    lock = FileLock(directory / LOCK_NAME)
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info(f"Waiting for another process to finish updating {directory}.")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def create_index(directory: Path, state: IndexState) -> None:
    """Write an empty index. The manifest comes last, so until then `directory` is not an index. Needs the lock."""
    with wrap_write_errors(directory):
        (directory / DATABASE_NAME).unlink(missing_ok=True)
        (directory / state.active.file_name).touch()
    with _open_write_transaction(directory) as connection:
        for statement in SCHEMA:
            connection.execute(statement)
        _store_state(connection, state)
    write_manifest(directory, {"space": state.space, "width": state.embedding_dim, "holds": state.modality})


@contextmanager
def _open_write_transaction(directory: Path) -> Iterator[sqlite3.Connection]:
    with (
        wrap_write_errors(directory),
        closing(sqlite3.connect(directory / DATABASE_NAME, timeout=600, isolation_level=None)) as connection,
    ):
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA cache_spill = OFF")  # spilling would lock out readers until the commit
        connection.execute("BEGIN IMMEDIATE")
        yield connection
        connection.execute("COMMIT")


def _store_state(connection: sqlite3.Connection, state: IndexState) -> IndexState:
    state = replace(state, revision=uuid.uuid4().hex)
    connection.execute("REPLACE INTO state (rowid, json) VALUES (1, ?)", (json.dumps(state.to_json()),))
    return state


class IndexWriter:
    """Changes an existing index, and first migrates it from format 1. Needs the lock.

    Each method is one transaction. Discard the writer after an exception.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._rows: dict[str, dict[bytes, int]] = {}
        with read_index(directory) as (connection, self.state):
            needs_migration = is_format_1(connection)
        if needs_migration:
            self._migrate()
        if self.state.pending and self.state.pending.encoder == self.state.active.encoder:  # a killed `compact`
            self.set_pending(None)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Also commits `state`."""
        with _open_write_transaction(self.directory) as connection:
            yield connection
            self.state = _store_state(connection, self.state)

    def _migrate(self) -> None:
        """Convert the database. `vectors.f32` stays as it is, so searches give the same results."""
        with read_index(self.directory) as (connection, _):
            entries = {
                row[1]: parse_entry(row, self.state.modality) for row in connection.execute("SELECT * FROM entries")
            }
            teacher_rows = [row for (row,) in connection.execute("SELECT row FROM main.entries WHERE by_teacher")]
        active = self.state.active
        if entries and len(teacher_rows) in (0, len(entries)):
            active = replace(active, encoder=EncoderId("teacher" if teacher_rows else "student", ""))
        write_manifest(self.directory, read_manifest(self.directory))  # first, so that older versions reject the index
        with self._open_transaction() as connection:
            for statement in ("DROP TABLE entries", *SCHEMA):
                connection.execute(statement)
            for row, entry in entries.items():
                _insert_entry(connection, entry, row)
            # A student's rows cannot be reused by content, because format 1 did not record which student it was.
            values = ((active.file_name, entries[row].key, row) for row in teacher_rows)
            connection.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?, ?)", values)
            self.state = replace(self.state, active=active)

    def read_entries(self) -> dict[EntryIdentity, Entry]:
        with read_index(self.directory) as (connection, _):
            rows = connection.execute("SELECT * FROM entries").fetchall()
        entries = (parse_entry(row, self.state.modality) for row in rows)
        return {entry.identity: entry for entry in entries}

    def get_rows(self, embedding_set: EmbeddingSet) -> dict[bytes, int]:
        """Return the row of each content key in `embedding_set`. The dictionary follows `add_embeddings`."""
        name = embedding_set.file_name
        if name not in self._rows:
            with read_index(self.directory) as (connection, _):
                self._rows[name] = dict(connection.execute("SELECT key, row FROM embeddings WHERE file = ?", (name,)))
        return self._rows[name]

    def set_pending(self, encoder: EncoderId | None) -> None:
        """Start or resume a set that will replace the active one. None discards the pending set."""
        if encoder != (self.state.pending.encoder if self.state.pending else None):
            with self._open_transaction():
                self.state = replace(self.state, pending=EmbeddingSet.create(encoder) if encoder else None)
                if self.state.pending:
                    (self.directory / self.state.pending.file_name).touch()
            self._delete_unused_sets()

    def add_embeddings(
        self, keys: Sequence[bytes], embeddings: FloatArray, entries: Iterable[Entry] = (), to_pending: bool = False
    ) -> None:
        """Append `embeddings` (len(keys), embedding_dim) to the active or pending set, and insert `entries`."""
        target = self.state.pending if to_pending else self.state.active
        assert target
        rows = self.get_rows(target)
        new_rows = {key: row for row, key in enumerate(keys, target.row_count)}
        with wrap_write_errors(self.directory), (self.directory / target.file_name).open("rb+") as stream:
            stream.seek(target.row_count * self.state.embedding_dim * EMBEDDING_DTYPE.itemsize)
            stream.write(embeddings.astype(EMBEDDING_DTYPE).tobytes())
            stream.flush()
            os.fsync(stream.fileno())
        rows.update(new_rows)
        target = replace(target, row_count=target.row_count + len(keys))
        with self._open_transaction() as connection:
            values = ((target.file_name, key, row) for key, row in new_rows.items())
            connection.executemany("INSERT INTO embeddings VALUES (?, ?, ?)", values)
            for entry in entries:
                _insert_entry(connection, entry, rows[entry.key])
            self.state = replace(self.state, pending=target) if to_pending else replace(self.state, active=target)

    def copy_to_pending(self, keys: Iterable[bytes]) -> None:
        """Copy the active embeddings of those `keys` that have one and are not yet in the pending set."""
        assert self.state.pending
        rows, pending_rows = self.get_rows(self.state.active), self.get_rows(self.state.pending)
        embeddings = map_embeddings(self.directory, self.state.active, self.state.embedding_dim)
        missing_keys = sorted({key for key in keys if key in rows and key not in pending_rows}, key=rows.__getitem__)
        for batch in batched(missing_keys, COPY_BATCH_SIZE, strict=False):
            self.add_embeddings(batch, embeddings[[rows[key] for key in batch]], to_pending=True)

    def commit(
        self,
        inserted: Iterable[Entry] = (),
        removed: Iterable[EntryIdentity] = (),
        images: dict[bytes, bytes] | None = None,
        activate_pending: bool = False,
    ) -> None:
        """Remove entries, and then insert or replace others, whose embeddings must have been added.

        Args:
            inserted: The entries to insert.
            removed: The entries to remove.
            images: By key, the content of the inserted images that have no file.
            activate_pending: Whether the pending set, which must cover every entry, replaces the active one.
        """
        target = self.state.pending if activate_pending else self.state.active
        assert target
        rows = self.get_rows(target)
        with self._open_transaction() as connection:
            identities = (tuple(map(encode_blob, identity)) for identity in removed)
            connection.executemany("DELETE FROM entries WHERE id = ? AND item = ? AND source = ?", identities)
            for entry in inserted:
                _insert_entry(connection, entry, rows[entry.key])
            connection.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", (images or {}).items())
            connection.execute(
                """DELETE FROM images WHERE NOT EXISTS
                    (SELECT 1 FROM entries WHERE item = CAST(lower(hex(images.key)) AS BLOB))"""
            )
            if activate_pending:
                connection.execute(
                    "UPDATE entries SET row = (SELECT row FROM embeddings WHERE file = ? AND key = entries.key)",
                    (target.file_name,),
                )
                self.state = replace(self.state, active=target, pending=None)

    def compact(self) -> None:
        """Delete the files of replaced sets, and rewrite the active set if too many of its rows are unused."""
        with read_index(self.directory) as (connection, _):
            (used_count,) = connection.execute("SELECT count(DISTINCT row) FROM entries").fetchone()
        active = self.state.active
        has_keyed_rows = active.encoder.kind == "teacher" or active.encoder.fingerprint
        if has_keyed_rows and not self.state.pending and used_count < (1 - _MAX_UNUSED_FRACTION) * active.row_count:
            self.set_pending(active.encoder)
            self.copy_to_pending(entry.key for entry in self.read_entries().values())
            self.commit(activate_pending=True)
        self._delete_unused_sets()

    def _delete_unused_sets(self) -> None:
        used_names = {self.state.active.file_name, (self.state.pending or self.state.active).file_name}
        for path in self.directory.glob(EMBEDDINGS_PATTERN):
            if path.name not in used_names:
                with self._open_transaction() as connection:
                    connection.execute("DELETE FROM embeddings WHERE file = ?", (path.name,))
                path.unlink()


def _insert_entry(connection: sqlite3.Connection, entry: Entry, row: int) -> None:
    """Insert `entry`, replacing one with the same identity."""
    query = "REPLACE INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    number = connection.execute(query, (row, *serialize_entry(entry))).lastrowid
    attributes = [
        (encode_blob(name), encode_blob(text), number)
        for name, value in json.loads(entry.metadata).items()
        for text in format_filter_values(value)
    ]
    connection.executemany("INSERT OR IGNORE INTO attributes VALUES (?, ?, ?)", attributes)
