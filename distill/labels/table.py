"""Write labels as CSV files that are safe to open in a spreadsheet."""

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from clip_distill.data.dataset import PairDataset
from clip_distill.data.readers.columns import LABEL_HEADER, escape_formula
from clip_distill.data.rows import ImageRef, PairOrigin
from clip_distill.filesystem import write_atomically


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Write `header` and `rows` atomically, escaping cells that a spreadsheet would evaluate as formulas."""
    # Excel decodes a file as UTF-8 only if it starts with a byte-order mark.
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        writer.writerows([escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def write_labels(path: Path, dataset: PairDataset, key_columns: Mapping[str, Mapping[ImageRef, str]]) -> None:
    """Write one row per pair, by image and descending weight, and one per unpaired image. `--data` reads the file.

    `key_columns` has each image's value by column name, for `--group` and `--id-column`. Declared splits are kept.
    """
    output_directory = path.absolute().parent.resolve()
    image_paths = [os.path.relpath(str(ref), output_directory) for ref in dataset.image_refs]
    columns = {} if dataset.declared_splits is None else {"split": dataset.declared_splits.tolist()}
    for name, values in key_columns.items():
        if name not in LABEL_HEADER:
            columns[name] = [values[ref] for ref in dataset.image_refs]
    pairs = dataset.positive_pairs[np.lexsort((-dataset.positive_pairs["weight"], dataset.positive_pairs["image"]))]
    labels: list[tuple[int, Sequence[str | float]]] = [
        (image, (dataset.texts[text], round(weight, 3), PairOrigin(origin).name.lower()))
        for image, text, weight, origin in pairs.tolist()
    ]
    labels += [(int(image), ("", "", "")) for image in np.flatnonzero(~dataset.get_paired_mask("image", pairs))]
    rows = ((image_paths[image], *label, *(cells[image] for cells in columns.values())) for image, label in labels)
    write_csv(path, (*LABEL_HEADER, *columns), rows)
