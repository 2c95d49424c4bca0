"""A size-limited cache of what a report measures: embeddings, timings and memory."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from clip_distill.data.hashing import hash_bytes
from clip_distill.filesystem import wrap_write_errors, write_atomically
from clip_distill.runtime.encoder import FloatArray

_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class ResultCache:
    """One file for each key, which is any JSON value. The least recently used files are evicted beyond 1 GiB."""

    directory: Path
    environment: str
    """Part of every key: the hardware and the library versions."""
    reuse: bool = True
    """If False, every lookup misses, and new results replace the stored ones."""

    def read_json(self, key: object) -> object:
        """Return the value of `key`, or None if it is not stored."""
        content = self._read_bytes(key)
        return None if content is None else json.loads(content)

    def write_json(self, key: object, value: object) -> None:
        self._write_bytes(key, json.dumps(value).encode())

    def get_or_compute_embeddings(self, key: object, compute: Callable[[], FloatArray]) -> FloatArray:
        """Embeddings are stored whole and in fp32, so a repeated report has exactly the same metrics."""
        if (content := self._read_bytes(key)) is not None:
            return np.load(io.BytesIO(content))
        embeddings = compute()
        np.save(buffer := io.BytesIO(), embeddings)
        self._write_bytes(key, buffer.getvalue())
        return embeddings

    def _get_path(self, key: object) -> Path:
        return self.directory / f"{hash_bytes(json.dumps([self.environment, key]).encode()).hex()}.bin"

    def _read_bytes(self, key: object) -> bytes | None:
        path = self._get_path(key)
        with wrap_write_errors(self.directory), FileLock(self.directory / "lock"):
            if not (self.reuse and path.exists()):
                return None
            path.touch()
            return path.read_bytes()

    def _write_bytes(self, key: object, content: bytes) -> None:
        with wrap_write_errors(self.directory), FileLock(self.directory / "lock"):
            with write_atomically(self._get_path(key)) as temporary_path:
                temporary_path.write_bytes(content)
            total_bytes = 0
            for path in sorted(self.directory.glob("*.bin"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
                total_bytes += path.stat().st_size
                if total_bytes > _MAX_BYTES:
                    path.unlink()
