"""Read and write files of ids and embeddings, as vector databases import and export them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clip_distill.data.hashing import hash_bytes
from clip_distill.data.paths import fold_case, is_image_path
from clip_distill.data.readers.columns import IMAGE_COLUMN_PATTERN, select_columns
from clip_distill.data.rows import ImageRef
from clip_distill.data.text_files import read_lines
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.filesystem import write_atomically
from clip_distill.runtime.encoder import FloatArray

_FORMAT_HINT = (
    "--image-vectors must be a Parquet file with the columns id and vector, or a .npy with a .txt of ids beside it."
)


def write_embeddings(
    path: Path, blocks: Iterable[tuple[Sequence[str], FloatArray]], embedding_dim: int, space: str
) -> None:
    """Write a Parquet file with the columns id and vector, and `space` in its metadata.

    Each of `blocks` holds n ids and their embeddings (n, embedding_dim).
    """
    import pyarrow
    from pyarrow import parquet

    column_types = {"id": pyarrow.string(), "vector": pyarrow.list_(pyarrow.float32(), embedding_dim)}
    schema = pyarrow.schema(column_types, metadata={"space": space})
    with (
        write_atomically(path) as temporary_path,
        parquet.ParquetWriter(temporary_path, schema, use_dictionary=False) as writer,
    ):
        for ids, embeddings in blocks:
            id_column = [item_id.encode(errors="backslashreplace").decode() for item_id in ids]
            embedding_column = pyarrow.FixedSizeListArray.from_arrays(embeddings.ravel(), embedding_dim)
            writer.write_table(pyarrow.table([id_column, embedding_column], schema=schema))


def _split_path(path: str) -> tuple[list[str], str]:
    """Return the normalized components of a POSIX or Windows path, from the stem to the root, and its suffix."""
    *directories, name = fold_case(path).replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(name) if is_image_path(name) else (name, "")
    return [stem, *(directory for directory in reversed(directories) if directory not in ("", ".", ".."))], suffix


def _get_common_prefix_length(left: Iterable[str], right: Iterable[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, left, right, strict=False))))


def _find_unique_best(candidates: list[tuple[int, Any]]) -> Any:
    """Return the value of the (score, value) with the highest score, or None if there is a tie or no candidate."""
    ranked = sorted(candidates, reverse=True)
    return ranked[0][1] if len(ranked) == 1 or (ranked and ranked[0][0] > ranked[1][0]) else None


def match_ids(ids: Sequence[str], refs: Iterable[ImageRef]) -> dict[ImageRef, int]:
    """Map each image to the index of the id that its path ends in, ignoring the directory common to all `ids`.

    Ambiguous matches are omitted: an image and an id must each be the other's unique best match.
    """
    parsed_ids = [_split_path(image_id) for image_id in ids]
    id_directories = [components[:0:-1] for components, _ in parsed_ids]
    root_depth = _get_common_prefix_length(min(id_directories), max(id_directories))
    rows_by_name, matches_by_row = defaultdict(list), defaultdict(list)
    for row, (components, _) in enumerate(parsed_ids):
        has_subdirectory = len(components) - root_depth > 1
        rows_by_name[tuple(components[: 2 if has_subdirectory else 1])].append(row)
    for ref in refs:
        components, suffix = _split_path(os.path.abspath(str(ref)))
        candidates = []
        for row in rows_by_name.get((components[0],), []) + rows_by_name.get(tuple(components[:2]), []):
            id_components, id_suffix = parsed_ids[row]
            match_length = _get_common_prefix_length(components, id_components)
            if match_length >= len(id_components) - root_depth and (id_suffix in (suffix, "") or not suffix):
                candidates.append((match_length, (match_length, row)))
        if best_match := _find_unique_best(candidates):
            match_length, row = best_match
            matches_by_row[row].append((match_length, ref))
    return {ref: row for row, matches in matches_by_row.items() if (ref := _find_unique_best(matches))}


@dataclass(frozen=True)
class ExternalEmbeddings:
    """Teacher image embeddings that the user computed elsewhere."""

    path: Path
    ids: list[str]
    embeddings: NDArray[Any]
    """Shape (len(ids), embedding_dim), not necessarily normalized."""
    rows: dict[ImageRef, int]
    """The row in `embeddings` of each matched image."""

    def get_normalized(self, rows: Sequence[int]) -> FloatArray:
        """Return the L2-normalized embeddings (len(rows), embedding_dim)."""
        embeddings = np.asarray(self.embeddings[rows], np.float32)
        norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
        if not (valid_mask := np.isfinite(norms) & (norms > 0)).all():
            invalid_id = self.ids[rows[int(valid_mask.argmin())]]
            raise ClipDistillError(f"{self.path} has a zero or non-finite embedding for id {invalid_id!r}. Remove it.")
        return embeddings / norms

    def get_placeholder_hashes(self, ref: ImageRef) -> bytes | None:
        """Derive a content key and a perceptual hash from the embedding of an image whose file is missing."""
        if (row := self.rows.get(ref)) is None:
            return None
        key = hash_bytes(self.embeddings[row].tobytes())
        return key + key[:8]


def read_external_embeddings(path: Path, encoding: str | None, refs: Iterable[ImageRef]) -> ExternalEmbeddings:
    """Read a Parquet file, or a .npy with a .txt of ids in `encoding`, and match its ids to `refs`."""
    with wrap_errors(f"Cannot read {path}", _FORMAT_HINT):
        ids, embeddings = _read_npy(path, encoding) if path.suffix.lower() == ".npy" else _read_parquet(path)
        if embeddings.ndim != 2 or not ids or len(embeddings) != len(ids):
            raise ValueError(f"there are {len(ids):,} ids for an array of shape {embeddings.shape}")
    return ExternalEmbeddings(path, ids, embeddings, match_ids(ids, refs))


def _read_npy(path: Path, encoding: str | None) -> tuple[list[str], NDArray[Any]]:
    embeddings = np.load(path, mmap_mode="r")
    return list(filter(None, map(str.strip, read_lines(path.with_suffix(".txt"), encoding)))), embeddings


def _read_parquet(path: Path) -> tuple[list[str], NDArray[Any]]:
    from pyarrow import parquet

    names = parquet.read_schema(path).names
    id_pattern, embedding_pattern = f"ids?|{IMAGE_COLUMN_PATTERN}", "(image)?(vector|embedding)s?|values"
    id_column = select_columns(path, names, "id", _FORMAT_HINT, "id" if "id" in names else None, id_pattern)[0]
    embedding_column = select_columns(path, names, "vector", _FORMAT_HINT, None, embedding_pattern)[0]
    table = parquet.read_table(path, columns=[id_column, embedding_column])
    ids, embeddings = list(map(str, table[id_column].to_pylist())), table[embedding_column].combine_chunks()
    if embeddings.null_count or len(embeddings.value_lengths().unique()) != 1:
        raise ValueError(f"column {embedding_column!r} has null values or embeddings of different dimensions")
    return ids, embeddings.flatten().to_numpy().reshape(len(ids), -1)
