"""Recognize the splits that a dataset declares through directory names, file names or a column."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

DECLARED_SPLITS = ("", "train", "val", "test")
"""The values of `Row.split`, in ascending precedence: an image that is listed in two splits stays held out."""

_SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training", "restval"), "train"),  # Karpathy's restval is training data by convention
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parse_split_name(name: str) -> str:
    """Return the split that a name such as `Validation`, `train2017` or `test_set` denotes, or an empty string."""
    return _SPLITS_BY_NAME.get(re.sub(r"[ _-]?(\d+|set|data|images)$", "", name.strip().lower()), "")


def find_file_splits(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the split in each file name, such as train-00000.parquet. Empty unless the names partition a dataset."""
    splits = {}
    for path in paths:
        matches = set(filter(None, map(parse_split_name, re.findall(r"[^\W\d_]+", path.stem))))
        if len(matches) == 1:
            splits[path] = matches.pop()
    return splits if _is_partition(splits.values()) else {}


def find_directory_splits(root: Path, directories: Iterable[str]) -> dict[str, str]:
    """Return the split of each of `directories`, which are under `root`. The outermost split directory applies."""
    parts_by_directory = {directory: Path(directory).relative_to(root).parts for directory in set(directories)}
    child_splits = defaultdict(set)
    for parts in parts_by_directory.values():
        for depth, name in enumerate(parts):
            child_splits[parts[:depth]].add(parse_split_name(name))
    splits = {}
    for directory, parts in parts_by_directory.items():
        names = (name for depth, name in enumerate(parts) if _is_partition(child_splits[parts[:depth]]))
        splits[directory] = next(filter(None, map(parse_split_name, names)), "")
    return splits


def _is_partition(splits: Iterable[str]) -> bool:
    """Require a training split and a held-out split, because `train` or `test` alone can be a class or an album."""
    unique_splits = set(splits) - {""}
    return "train" in unique_splits and len(unique_splits) > 1
