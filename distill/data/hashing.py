"""Content hashes and perceptual hashes, cached in SQLite so that an unchanged file is read only once."""

import hashlib
import os
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from clip_distill.data import perceptual
from clip_distill.data.rows import ImageRef
from clip_distill.data.workers import WorkerProcesses
from clip_distill.errors import ClipDistillError
from clip_distill.filesystem import wrap_write_errors
from clip_distill.logging import create_progress_bar
from clip_distill.runtime.color import has_wide_samples, needs_color_correction
from clip_distill.runtime.preprocessing import decode_image, open_image_file, reserve_decoding_memory

KEY_DTYPE = np.dtype("S16")
Keys = NDArray[np.bytes_]

THUMBNAIL_SIZE = 384
Thumbnails = NDArray[np.uint8]
"""Shape (image_count, THUMBNAIL_SIZE). A row of zeros, which no RGB image converts to, means unavailable."""

MAX_FILE_BYTES = 1 << 30
_CORRECTED_KEY_PREFIX = b"srgb-v1"
_IMAGE_DATABASE_NAME = "images-v2.sqlite"
"""A row holds the result of `_hash_images`, or only the key if `record_image_keys` wrote it."""
_QUERY_BATCH_SIZE = 512
_SMALL_FILE_BYTES = 10_000  # below this size, GIL contention makes threads slower than serial hashing
_MIN_FILES_FOR_PROCESSES = 4096
_MAX_PROCESS_COUNT = 8
_COMMIT_INTERVAL_SECONDS = 4
"""Signatures are random, so a commit rewrites about one page of the table for each row, up to all pages."""

BatchHasher = Callable[[Sequence[ImageRef]], Sequence[bytes | str]]
"""Returns each file's hash or error message. Worker processes unpickle it."""


def hash_bytes(content: bytes) -> bytes:
    """Return the SHA-256 digest of `content`, truncated to the size of a key."""
    return hashlib.sha256(content).digest()[: KEY_DTYPE.itemsize]


def hash_texts(texts: Sequence[str]) -> Keys:
    """Return the content hash of each text, shape (text_count,)."""
    return np.array([hash_bytes(text.encode()) for text in texts], KEY_DTYPE)


def _get_byte_size(ref: ImageRef) -> int:
    return ref.size if ref.member else os.path.getsize(ref.path)


def _is_small(ref: ImageRef) -> bool:
    try:
        return _get_byte_size(ref) < _SMALL_FILE_BYTES
    except OSError, ValueError:
        return True


class ImageFile(NamedTuple):
    """An encoded image, with the key of exactly these bytes."""

    content: bytes
    key: bytes
    signature: bytes
    """The result of `get_file_signature` before the file was read."""


def compute_image_key(content: bytes) -> bytes:
    """Return the key under which the embeddings of an encoded image are cached.

    It is the content hash, unless the image needs color correction: a cache can hold the embedding of the
    uncorrected pixels under that hash.
    """
    content_hash, is_corrected = hash_bytes(content), False
    if content.startswith(b"\xff\xd8") and b"ICC_PROFILE" not in content:  # a JPEG's samples are never wide
        return content_hash
    with (
        suppress(Exception),  # decoding reports a corrupt file, with any exception type
        open_image_file(content) as image,
        reserve_decoding_memory(image) if has_wide_samples(image) else nullcontext(),
    ):
        is_corrected = needs_color_correction(image)
        image.close()
    return hash_bytes(_CORRECTED_KEY_PREFIX + content_hash) if is_corrected else content_hash


def read_verified_image(ref: ImageRef, key: bytes) -> bytes:
    """Return the encoded image. Raises `ClipDistillError` if it is no longer the one that `key` was computed from."""
    content = ref.read_bytes()
    content_hash = hash_bytes(content)
    # NumPy strips a key's trailing null bytes.
    if key.ljust(KEY_DTYPE.itemsize, b"\0") not in (content_hash, hash_bytes(_CORRECTED_KEY_PREFIX + content_hash)):
        raise ClipDistillError(
            f"{ref} changed after it was first read. Restore the file and run the command again, "
            "or start again with another --out; the teacher's cache carries over."
        )
    return content


def read_image_file(ref: ImageRef) -> ImageFile:
    """Read an image and compute its key, without decoding it. `describe_read_error` explains what it raises."""
    signature = get_file_signature(ref)
    content = _read_content(ref)
    return ImageFile(content, compute_image_key(content), signature)


def _read_content(ref: ImageRef) -> bytes:
    if _get_byte_size(ref) > MAX_FILE_BYTES:
        raise ValueError("the file is over the limit of 1 GB")
    return ref.read_byte_range()


def describe_read_error(error: Exception) -> str:
    """Return the reason to list for an image that could not be read or decoded."""
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def find_image_keys(refs: Sequence[ImageRef], cache_directory: Path) -> list[bytes | None]:
    """Return each image's recorded key, or None if its file is new or has changed. No image file is opened."""
    keys: list[bytes | None] = []
    with _open_database(cache_directory / _IMAGE_DATABASE_NAME) as connection:
        for signatures in batched(map(get_file_signature, refs), _QUERY_BATCH_SIZE, strict=False):
            cached = _select_hashes(connection, signatures)
            keys += (cached.get(signature, b"")[: KEY_DTYPE.itemsize] or None for signature in signatures)
    return keys


def record_image_keys(keys: Iterable[tuple[bytes, bytes]], cache_directory: Path) -> None:
    """Record the (signature, key) of each `ImageFile`, for `find_image_keys`."""
    with _open_database(cache_directory / _IMAGE_DATABASE_NAME) as connection, connection:
        connection.executemany("INSERT OR IGNORE INTO hashes VALUES (?, ?)", keys)


def map_with_errors[Result](function: Callable[[ImageRef], Result], refs: Sequence[ImageRef]) -> list[Result | str]:
    """Return `function(ref)` for each of `refs`, or the message of the error that it raised."""
    results: list[Result | str] = []
    for ref in refs:
        try:
            results.append(function(ref))
        except Exception as error:  # decoders raise arbitrary exception types on a corrupt file
            results.append(describe_read_error(error))
    return results


def _downscale_image(ref: ImageRef) -> tuple[bytes, Image.Image, Image.Image]:
    content = _read_content(ref)
    image = decode_image(content, 64)
    return compute_image_key(content), perceptual.downscale_for_hash(image), perceptual.downscale_for_thumbnail(image)


def _hash_images(refs: Sequence[ImageRef]) -> list[bytes | str]:
    """Return each image's key, perceptual hash and thumbnail, concatenated, or an error message."""
    results = map_with_errors(_downscale_image, refs)
    if not (readable := [result for result in results if not isinstance(result, str)]):
        return list(map(str, results))
    _, hash_tiles, thumbnail_tiles = zip(*readable, strict=True)
    features = perceptual.compute_perceptual_hashes(hash_tiles), perceptual.compute_thumbnails(thumbnail_tiles)
    rows = iter(np.hstack(features))
    return [result if isinstance(result, str) else result[0] + next(rows).tobytes() for result in results]


def _hash_file(ref: ImageRef) -> bytes:
    with open(ref.path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def scan_images(refs: Sequence[ImageRef], cache_directory: Path) -> Iterator[bytes | str]:
    """Yield each image's content hash and perceptual hash, concatenated, or an error message if it is unreadable."""
    with create_progress_bar("Reading images", len(refs), unit="image") as progress_bar:
        for result in compute_cached_hashes(refs, _hash_images, cache_directory / _IMAGE_DATABASE_NAME):
            progress_bar.update()
            yield result if isinstance(result, str) else result[:-THUMBNAIL_SIZE]


def load_thumbnails(refs: Sequence[ImageRef], cache_directory: Path | None) -> Thumbnails:
    """Return the thumbnails that `scan_images` cached. If `cache_directory` is None, decode the images."""
    thumbnails = bytearray()
    database_path = cache_directory / _IMAGE_DATABASE_NAME if cache_directory else None
    for result in compute_cached_hashes(refs, _hash_images, database_path):
        thumbnails += result[-THUMBNAIL_SIZE:] if isinstance(result, bytes) else bytes(THUMBNAIL_SIZE)
    return np.frombuffer(thumbnails, np.uint8).reshape(-1, THUMBNAIL_SIZE)


def hash_files(paths: Sequence[Path], cache_directory: Path | None) -> bytes:
    """Return one digest of the contents of all `paths`. Nothing is cached if `cache_directory` is None."""
    refs = [ImageRef(str(path.resolve())) for path in paths]
    results = (
        compute_cached_hashes(refs, partial(map_with_errors, _hash_file), cache_directory / "files-v1.sqlite")
        if cache_directory
        else map(_hash_file, refs)
    )
    digest = hashlib.sha256()
    for result in results:
        if isinstance(result, str):
            raise OSError(result)
        digest.update(result)
    return digest.digest()


def compute_cached_hashes(
    refs: Sequence[ImageRef], compute_hashes: BatchHasher, database_path: Path | None
) -> Iterator[bytes | str]:
    """Yield each ref's hash or error message. Hashes are cached by file signature; errors are not cached."""
    cpu_count = os.process_cpu_count() or 1
    process_count = min(cpu_count, _MAX_PROCESS_COUNT)
    use_processes = process_count > 1 and len(refs) >= _MIN_FILES_FOR_PROCESSES
    new_rows: dict[bytes, bytes] = {}

    def start_hashing(misses: list[ImageRef]) -> Iterable[Sequence[bytes | str]]:
        if not all(map(_is_small, misses)):
            return threads.map(compute_hashes, [[ref] for ref in misses])
        if use_processes and 2 * len(misses) > _QUERY_BATCH_SIZE:
            return process_threads.map(processes.call_function, [compute_hashes], [misses])
        return map(compute_hashes, [misses])

    def start_batch(batch: Sequence[ImageRef]) -> Iterator[bytes | str]:
        """Start hashing the files that are not cached, and return an iterator that waits for the results."""
        signatures = list(map(get_file_signature, batch))
        rows = _select_hashes(connection, signatures)
        cached = {signature: row for signature, row in rows.items() if len(row) > KEY_DTYPE.itemsize}
        misses = [ref for signature, ref in zip(signatures, batch, strict=True) if signature not in cached]
        results = chain.from_iterable(start_hashing(misses))
        return (cached.get(signature) or record_result(signature, next(results)) for signature in signatures)

    def record_result(signature: bytes, result: bytes | str) -> bytes | str:
        if isinstance(result, bytes):
            new_rows[signature] = result
        return result

    def commit_rows() -> None:
        with connection:
            connection.executemany("INSERT OR REPLACE INTO hashes VALUES (?, ?)", sorted(new_rows.items()))
        new_rows.clear()

    with _open_database(database_path) as connection, closing(WorkerProcesses()) as processes, ExitStack() as cleanup:
        threads, process_threads = ThreadPoolExecutor(cpu_count), ThreadPoolExecutor(process_count)
        cleanup.callback(commit_rows)
        for executor in (threads, process_threads):
            cleanup.callback(executor.shutdown, cancel_futures=True)
        commit_time = time.monotonic()
        batches = map(start_batch, batched(refs, _QUERY_BATCH_SIZE, strict=False))
        for batch_results in _prefetch(batches, 4 * process_count):
            yield from batch_results
            if time.monotonic() - commit_time > _COMMIT_INTERVAL_SECONDS:
                commit_rows()
                commit_time = time.monotonic()


def _prefetch[Item](items: Iterator[Item], count: int) -> Iterator[Item]:
    """Yield `items`, staying `count` items ahead of the consumer."""
    queue: deque[Item] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


@contextmanager
def _open_database(path: Path | None) -> Iterator[sqlite3.Connection]:
    """Open the hash table in `path`, or a temporary one if it is None."""
    with wrap_write_errors(path) if path else nullcontext():
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path or "", timeout=600)) as connection:
            # The `stamp` column stores the file signature.
            connection.execute("CREATE TABLE IF NOT EXISTS hashes (stamp BLOB PRIMARY KEY, hash BLOB) WITHOUT ROWID")
            yield connection


def _select_hashes(connection: sqlite3.Connection, signatures: Sequence[bytes]) -> dict[bytes, bytes]:
    query = f"SELECT stamp, hash FROM hashes WHERE stamp IN ({','.join('?' * len(signatures))})"
    return dict(connection.execute(query, signatures))


def get_file_signature(ref: ImageRef) -> bytes:
    """Return a hash of `ref` and its file's size, mtime and ctime. The ctime detects a copy that preserved mtime."""
    try:
        stat = os.stat(ref.path)
        metadata = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError, ValueError:
        metadata = (-1, 0, 0)
    return hash_bytes(ascii((*ref, *metadata)).encode())
