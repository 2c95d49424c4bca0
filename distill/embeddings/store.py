"""An append-only, memory-mapped table from content keys to embeddings."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from clip_distill.data.dataset import Indices, Mask
from clip_distill.data.hashing import KEY_DTYPE, Keys
from clip_distill.filesystem import wrap_write_errors

_EMBEDDING_DTYPE = np.dtype("<f2")


@dataclass(frozen=True, eq=False)
class _StackedTables:
    """The rows of `first` and then those of `second`, without a copy of either."""

    first: _Table
    second: _Table

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape[0] + self.second.shape[0], self.first.shape[1]

    def __getitem__(self, rows: Indices) -> NDArray[np.float16]:
        values, offset = np.empty((len(rows), self.shape[1]), _EMBEDDING_DTYPE), self.first.shape[0]
        is_first = rows < offset
        values[is_first], values[~is_first] = self.first[rows[is_first]], self.second[rows[~is_first] - offset]
        return values


type _Table = NDArray[np.float16] | _StackedTables


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A lazy view of the embeddings of a list of items, some of which may be missing."""

    table: _Table
    """Shape (stored rows, embedding_dim), usually memory-mapped."""
    rows: Indices
    """Each item's row in `table`, or -1 if it has no embedding."""

    @property
    def valid_mask(self) -> Mask:
        """True for each item that has an embedding."""
        return self.rows >= 0

    def __getitem__(self, indices: Indices | slice) -> NDArray[np.float32]:
        return self.get_float16(indices).astype(np.float32)

    def get_float16(self, indices: Indices | slice) -> NDArray[np.float16]:
        """Return the embeddings (n, embedding_dim) of the items at `indices`, with zeros for missing ones."""
        rows = self.rows[indices]
        if (valid_mask := rows >= 0).all():
            return self.table[rows]
        embeddings = np.zeros((len(rows), self.table.shape[1]), _EMBEDDING_DTYPE)
        embeddings[valid_mask] = self.table[rows[valid_mask]]
        return embeddings

    def apply_mask(self, keep_mask: Mask) -> Embeddings:
        """Return a view in which the items outside `keep_mask` are missing."""
        return Embeddings(self.table, np.where(keep_mask, self.rows, -1))

    def fill_missing(self, other: Embeddings) -> Embeddings:
        """Return a view in which the missing items have their embeddings from `other`, a view of the same items."""
        rows = np.where(self.valid_mask | ~other.valid_mask, self.rows, other.rows + self.table.shape[0])
        return Embeddings(_StackedTables(self.table, other.table), rows)


def _read_file_size(path: Path) -> int:
    """NFS answers `stat` from its attribute cache, but revalidates a file when it is opened."""
    with path.open("rb") as stream:
        return stream.seek(0, os.SEEK_END)


class EmbeddingStore:
    """Two files of fixed-size rows. An embedding is synced before its key, and is committed once its key is complete.

    Writers take a file lock. Readers need none, because committed rows are immutable.
    """

    def __init__(self, directory: Path, embedding_dim: int) -> None:
        self.directory, self.embedding_dim = directory, embedding_dim
        self._keys_path, self._embeddings_path = directory / "keys.bin", directory / "vectors.bin"
        self.row_bytes = embedding_dim * _EMBEDDING_DTYPE.itemsize
        with wrap_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            for path in (self._keys_path, self._embeddings_path):
                path.open("ab").close()

    def __len__(self) -> int:
        key_count = _read_file_size(self._keys_path) // KEY_DTYPE.itemsize
        return min(key_count, _read_file_size(self._embeddings_path) // self.row_bytes)

    def add_embeddings(self, keys: Keys, embeddings: NDArray[np.float32]) -> None:
        """Append `keys` (n,) and `embeddings` (n, embedding_dim), which are stored as float16."""
        with wrap_write_errors(self.directory), FileLock(self.directory / "lock"):
            row_count = len(self)
            # Discard the uncommitted bytes of an interrupted writer.
            os.truncate(self._keys_path, row_count * KEY_DTYPE.itemsize)
            os.truncate(self._embeddings_path, row_count * self.row_bytes)
            for path, rows in ((self._embeddings_path, embeddings.astype(_EMBEDDING_DTYPE)), (self._keys_path, keys)):
                with path.open("ab") as stream:
                    stream.write(rows.tobytes())
                    stream.flush()
                    os.fsync(stream.fileno())

    def find_embeddings(self, keys: Keys) -> Embeddings:
        """Look up `keys` (n,). Those that are not stored are missing in the result."""
        row_count = len(self)
        if not row_count:
            return Embeddings(np.zeros((0, self.embedding_dim), _EMBEDDING_DTYPE), np.full(len(keys), -1))
        stored_keys = np.fromfile(self._keys_path, KEY_DTYPE, row_count)
        order = np.argsort(stored_keys, kind="stable")  # a key that was stored twice resolves to its first row
        rows = order[np.searchsorted(stored_keys[order], keys).clip(max=row_count - 1)]
        table = np.memmap(self._embeddings_path, _EMBEDDING_DTYPE, "r", shape=(row_count, self.embedding_dim))
        return Embeddings(table, np.where(stored_keys[rows] == keys, rows, -1))
