"""Read Parquet tables."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from clip_distill.data.hashing import get_file_signature
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.records import SAMPLE_SIZE, TableSchema
from clip_distill.data.rows import ImageRef, Row
from clip_distill.filesystem import write_atomically

_ROW_BATCH_SIZE = 256


def read_parquet(path: Path, context: ReaderContext) -> Iterator[Row]:
    """Yield the rows of a table whose image column has paths, bytes or Hugging Face's {bytes, path} structs."""
    from pyarrow import parquet, types  # imported here to reduce the start-up time for other formats

    table = parquet.ParquetFile(path)
    fields = {field.name: field.type for field in table.schema_arrow}
    string_columns = [
        name for name, data_type in fields.items() if "string" in str(data_type) and not data_type.num_fields
    ]
    sample = list(islice(_read_records(table, string_columns), SAMPLE_SIZE))
    schema = TableSchema(path, list(fields), sample, context, _read_class_names(table.schema_arrow.metadata or {}))
    image_column = schema.image_column
    resolver = schema.create_resolver("Parquet", sample)
    columns = [name for name in (fields if context.with_metadata else schema.used_columns) if name != image_column]
    if types.is_struct(fields[image_column]) or "binary" in str(fields[image_column]):
        blob_path, offsets = _extract_images(path, table, image_column, context.cache_directory)
        if types.is_struct(fields[image_column]):
            columns.append(f"{image_column}.path")
    else:
        blob_path, offsets = "", [0] * (table.metadata.num_rows + 1)
        columns.append(image_column)
    absolute_path = os.path.abspath(path)
    records = _read_records(table, columns) if columns else ({} for _ in offsets[1:])
    for index, record in enumerate(records):
        location = f"{path} row {index}"
        if isinstance(record.get(image_column), dict):
            record[image_column] = record[image_column]["path"]
        image: ImageRef | None
        if size := offsets[index + 1] - offsets[index]:
            image = ImageRef(blob_path, f"{absolute_path}::{index}", offsets[index], size)
        else:
            image = resolver.resolve_path(schema.get_image_path(record, location))
        yield from schema.build_rows(record, image, location)


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the names of each `ClassLabel` column, or list of them, that Hugging Face datasets declares."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    class_names = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            class_names[column] = feature["names"]
    return class_names


def _read_records(table: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    for batch in table.iter_batches(_ROW_BATCH_SIZE, columns=columns):
        yield from batch.to_pylist()


def _extract_images(path: Path, table: Any, column: str, cache_directory: Path) -> tuple[str, list[int]]:
    """Concatenate the images into one cached file, because Parquet has no fast random access to a row.

    Returns the file's path and row_count + 1 byte offsets.
    """
    signature = get_file_signature(ImageRef(os.path.abspath(path), column))
    directory = cache_directory.absolute() / "unpacked" / signature.hex()
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with write_atomically(directory) as temporary_path:
                temporary_path.mkdir()
                offsets = [0]
                with (temporary_path / "images.bin").open("wb") as stream:
                    for record in _read_records(table, [column]):
                        value = record[column]
                        stream.write((value["bytes"] if isinstance(value, dict) else value) or b"")
                        offsets.append(stream.tell())
                np.save(temporary_path / "ends.npy", offsets)
    return str(directory / "images.bin"), np.load(directory / "ends.npy").tolist()
