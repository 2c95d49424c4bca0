"""Read COCO caption files, and Karpathy's splits of COCO and Flickr (Karpathy and Fei-Fei, 2015)."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from clip_distill.data.readers.columns import STANDARD_TABLE, UnknownLayoutError, find_matching_columns
from clip_distill.data.readers.context import ReaderContext
from clip_distill.data.readers.records import LocatedRecord, collect_column_names, convert_records
from clip_distill.data.rows import Row


def read_coco(path: Path, document: dict[str, Any], context: ReaderContext) -> Iterator[Row]:
    """Return the rows of `document`, the parsed JSON of `path`. An annotation of an unlisted image has no image.

    `--caption-column`, `--group` and `--id-column` name a field of the images or of the annotations.
    """
    config = context.config
    annotations_by_id = defaultdict(list)
    for annotation in document["annotations"]:
        annotations_by_id[str(annotation["image_id"])].append(annotation)
    fields = list(dict.fromkeys(name for annotation in document["annotations"] for name in annotation))
    caption_fields = find_matching_columns(fields, config.caption_column or "caption", "")
    listed_ids = {str(image["id"]) for image in document["images"]}
    unlisted_images = [{"id": image_id} for image_id in annotations_by_id if image_id not in listed_ids]
    records: list[LocatedRecord] = []
    for image in [*document["images"], *unlisted_images]:
        annotations = annotations_by_id.get(str(image["id"]), [])
        captions = {name: [item.get(name) for item in annotations] for name in caption_fields}
        record = {**(annotations[0] if annotations else {}), **image, **captions}
        records.append((f"{path} image {image['id']}", record))
    return _convert_images(path, "COCO captions", records, context)


def read_karpathy(path: Path, document: dict[str, Any], context: ReaderContext) -> Iterator[Row]:
    """Return the rows of `document`, the parsed JSON of a file such as dataset_coco.json, with their splits."""
    records: list[LocatedRecord] = []
    for number, image in enumerate(document["images"], 1):
        record = {name: value for name, value in image.items() if name not in ("filepath", "filename", "sentences")}
        record["file_name"] = posixpath.join(image.get("filepath", ""), image["filename"])
        record["caption"] = [item.get("raw") or " ".join(item.get("tokens", [])) for item in image.get("sentences", [])]
        records.append((f"{path} image {number}", record))
    return _convert_images(path, "Karpathy splits", records, context)


def _convert_images(
    path: Path, format_name: str, records: list[LocatedRecord], context: ReaderContext
) -> Iterator[Row]:
    """Convert one record per image. The format fixes the default columns, so other fields are never ambiguous."""
    config, names = context.config, collect_column_names(records)
    caption_column = config.caption_column or next(iter(find_matching_columns(names, "caption", "")), None)
    if not caption_column and "image_id" in names and not context.with_metadata:
        raise UnknownLayoutError(f"{path} has annotations without captions. Convert it to {STANDARD_TABLE}.")
    image_column = (find_matching_columns(names, config.image_column, "") or ["file_name"])[0]
    config = config.model_copy(update={"image_column": image_column, "caption_column": caption_column or "none"})
    return convert_records(path, format_name, names, records, replace(context, config=config), search_parent=True)
