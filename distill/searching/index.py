"""Exact nearest-neighbor search in an index directory, concurrently with one writer."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import FloatArray
from clip_distill.searching.entries import Entry, SearchHit, format_filter_values, get_child_prefixes
from clip_distill.searching.index_format import (
    EmbeddingSet,
    IndexState,
    decode_blob,
    encode_blob,
    map_embeddings,
    parse_entry,
    read_index,
)

_SAMPLE_STRIDE = 16
_MAX_CACHED_FILTERS = 32


@dataclass(frozen=True)
class SearchOptions:
    """Which hits to return. `Searcher.search` documents the fields."""

    top: int
    where: Mapping[str, Any] | None = None
    path_prefix: str | os.PathLike[str] | None = None
    min_score: float | None = None


class _Selection(NamedTuple):
    """The entries that pass a filter."""

    numbers: NDArray[np.int64]
    """Sorted."""
    rows: NDArray[np.int64]


class Index:
    """A thread-safe reader. Every call sees the latest commit."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Overlapping read transactions in one process share a file lock, which a writer would never get.
        self._lock = threading.Lock()
        self._mapping: tuple[EmbeddingSet, FloatArray] | None = None
        self._selections: dict[str, _Selection] = {}

    @contextmanager
    def _open_transaction(self) -> Iterator[tuple[sqlite3.Connection, IndexState]]:
        with self._lock, read_index(self.directory) as transaction:
            yield transaction

    def read_state(self) -> IndexState:
        with self._open_transaction() as (_, state):
            return state

    def count_entries(self) -> int:
        """Count an item once for each of its ids, however many sources list it."""
        with self._open_transaction() as (connection, _):
            return connection.execute("SELECT count(*) FROM (SELECT DISTINCT id, item FROM entries)").fetchone()[0]

    def find_entries(self, ids: Iterable[str]) -> list[Entry]:
        """Return the entries with each of `ids`, ordered by item."""
        query = "SELECT * FROM entries WHERE id = ? ORDER BY item"
        with self._open_transaction() as (connection, state):
            rows = (row for entry_id in ids for row in connection.execute(query, (encode_blob(entry_id),)))
            return [parse_entry(row, state.modality) for row in rows]

    def read_stored_image(self, key: bytes) -> bytes:
        """Return the content of an image that was added without a file."""
        with self._open_transaction() as (connection, _):
            row = connection.execute("SELECT content FROM images WHERE key = ?", (key,)).fetchone()
        if row is None:
            raise ClipDistillError(f"The image {key.hex()} was removed from {self.directory}.")
        return row[0]

    def find_nearest(
        self, encode_queries: Callable[[IndexState], FloatArray], options: SearchOptions
    ) -> list[list[SearchHit]]:
        """Return the hits of each query, one for each id, in descending order of score.

        `encode_queries` returns shape (query_count, embedding_dim). It is called again if the embeddings or the default
        model change during the search, so that every result belongs to one state of the index.
        """
        while True:
            with self._open_transaction() as (_, state):
                embeddings = self._map_embeddings(state)
            queries = encode_queries(state)
            if queries.shape[1] != state.embedding_dim:  # the index was rebuilt with another teacher
                continue
            scores = queries @ embeddings.T
            with self._open_transaction() as (connection, latest):
                if (latest.active.file_name, latest.model_version) != (state.active.file_name, state.model_version):
                    continue
                if len(new_embeddings := self._map_embeddings(latest)[len(embeddings) :]):
                    scores = np.hstack([scores, queries @ new_embeddings.T])
                selection = self._select_entries(connection, latest, options)
                return [_collect_hits(connection, latest, row, selection, options) for row in scores]

    def _map_embeddings(self, state: IndexState) -> FloatArray:
        """Reuse the mapping, since its page faults cost as much as the matrix product."""
        if self._mapping is None or self._mapping[0] != state.active:
            self._mapping = state.active, map_embeddings(self.directory, state.active, state.embedding_dim)
        return self._mapping[1]

    def _select_entries(
        self, connection: sqlite3.Connection, state: IndexState, options: SearchOptions
    ) -> _Selection | None:
        """Apply the filters of `options`, or return None if it has none."""
        conditions = {str(name): format_filter_values(value) for name, value in (options.where or {}).items()}
        prefix = os.path.abspath(os.path.expanduser(options.path_prefix)) if options.path_prefix else None
        if not (conditions or prefix):
            return None
        cache_key = json.dumps([state.revision, conditions, prefix])
        if cache_key not in self._selections:
            matches = [_match_attribute(connection, name, values) for name, values in conditions.items()]
            if prefix:
                matches.append(_match_prefix(connection, prefix))
            numbers, rows = np.array(list(set.intersection(*matches)), np.int64).reshape(-1, 2).T
            if len(self._selections) == _MAX_CACHED_FILTERS:
                del self._selections[next(iter(self._selections))]
            self._selections[cache_key] = _Selection(np.sort(numbers), np.unique(rows))
        return self._selections[cache_key]


def _match_attribute(connection: sqlite3.Connection, name: str, values: list[str]) -> set[tuple[int, int]]:
    """Return the (number, row) of each entry whose metadata has one of `values` under `name`."""
    if not connection.execute("SELECT 1 FROM attributes WHERE name = ? LIMIT 1", (encode_blob(name),)).fetchone():
        names = [decode_blob(blob) for (blob,) in connection.execute("SELECT DISTINCT name FROM attributes")]
        fix = f"Use one of: {', '.join(names)}." if names else "Index a table, whose other columns become metadata."
        raise ClipDistillError(f"where names {name!r}, which is in no entry's metadata. {fix}")
    query = "SELECT number, row FROM attributes JOIN entries USING (number) WHERE name = ? AND value = ?"
    return {match for value in values for match in connection.execute(query, (encode_blob(name), encode_blob(value)))}


def _match_prefix(connection: sqlite3.Connection, prefix: str) -> set[tuple[int, int]]:
    """Return the (number, row) of each entry whose path is `prefix`, or lies in that directory or archive."""
    matches = set(connection.execute("SELECT number, row FROM entries WHERE item = ?", (encode_blob(prefix),)))
    for start in map(encode_blob, get_child_prefixes(prefix)):
        end = start[:-1] + bytes([start[-1] + 1])
        matches.update(connection.execute("SELECT number, row FROM entries WHERE item >= ? AND item < ?", (start, end)))
    return matches


def _collect_hits(
    connection: sqlite3.Connection,
    state: IndexState,
    scores: FloatArray,
    selection: _Selection | None,
    options: SearchOptions,
) -> list[SearchHit]:
    """Return the best entry of each of the `options.top` best ids. `scores` has one value per row."""
    hits: dict[str, SearchHit] = {}
    # If several sources list an item, the one with metadata comes first.
    query = "SELECT * FROM entries WHERE row = ? ORDER BY id, item, length(metadata) DESC"
    for index in iterate_descending(scores[selection.rows] if selection else scores, options.top):
        row = int(selection.rows[index]) if selection else index
        if options.min_score is not None and scores[row] < options.min_score:
            break
        for columns in connection.execute(query, (row,)).fetchall():
            entry = parse_entry(columns, state.modality)
            if entry.id in hits or (selection and not _contains(selection.numbers, columns[0])):
                continue
            hit = hits[entry.id] = SearchHit(entry.id, float(scores[row]))
            hit.metadata, hit.path = json.loads(entry.metadata), entry.item if entry.ref else None
            if len(hits) == options.top:
                return list(hits.values())
    return list(hits.values())


def _contains(sorted_values: NDArray[np.int64], value: int) -> bool:
    return bool(sorted_values.searchsorted(value, "right") > sorted_values.searchsorted(value))


def iterate_descending(scores: FloatArray, expected_count: int) -> Iterator[int]:
    """Yield all indices by descending score, then by index. Only as many are sorted as the caller consumes.

    The k-th highest score of a sample is a threshold that at least k scores reach, and is much cheaper to find than
    the k-th highest of all scores.
    """
    sample, rank, upper_bound = scores[::_SAMPLE_STRIDE], expected_count, np.inf
    while upper_bound > -np.inf:
        threshold = np.partition(sample, -rank)[-rank] if rank < len(sample) else -np.inf
        indices = np.flatnonzero(scores >= threshold)
        indices = indices[scores[indices] < upper_bound]
        yield from indices[np.argsort(-scores[indices], kind="stable")].tolist()
        rank, upper_bound = 4 * rank, threshold
