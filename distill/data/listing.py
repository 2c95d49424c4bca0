"""List a directory recursively, without trash, snapshots, thumbnails and the paths in `--exclude`."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clip_distill.data.paths import is_hidden
from clip_distill.logging import logger

_SYSTEM_DIRECTORY_PATTERN = re.compile(
    r"[#@~](recycle|snapshots?)|@(recently-snapshot|sharesnap|__thumb|transcode|tmp)|"  # Synology, QNAP, NetApp
    r"recycler|recycle bin|network trash folder|lost\+found|recently deleted|"
    r"files_trashbin|files_versions|appdata_oc\w{10}|"  # Nextcloud
    r".*\.lrdata|captureone",  # previews of Lightroom and Capture One
    re.IGNORECASE,
)
_AMBIGUOUS_DIRECTORY_PATTERN = re.compile(
    r"Trash|Bin|Papierkorb|Corbeille|Papelera|Cestino|Lixeira|Prullenbak|Корзина|ゴミ箱|回收站|[Tt]humbnails"
)
"""Names that can also be classes. The match is case-sensitive, because datasets usually name classes in lowercase."""
_APPLE_LIBRARY_SUFFIXES = (".photoslibrary", ".photolibrary", ".migratedphotolibrary", ".aplibrary")
_OUTPUT_MARKERS = ({"export.json", "tokenizer.json"}, {"run.json", "recipe.yaml"}, {"index.json", ".lock"})
"""The files that identify an export, a run directory and an index, whose contents are not data."""


class ExcludeFilter:
    """Matches `--exclude` globs against a path under `root`, and against each of its directories below `root`."""

    def __init__(self, root: Path, globs: Sequence[str]) -> None:
        self._root = os.path.abspath(root)
        patterns = []
        for glob in globs:
            glob = os.path.normpath(os.path.expanduser(glob)).removeprefix("**/")
            # A glob is relative to any directory under `root`, or to the working directory, or absolute.
            patterns += [f"*/{glob}", f"/{os.path.relpath(glob, self._root)}"]
        expressions = [fnmatch.translate(pattern + suffix) for pattern in patterns for suffix in ("", "/*")]
        self._pattern = re.compile("|".join(expressions)) if globs else None

    def is_excluded(self, path: str) -> bool:
        return bool(self._pattern and self._pattern.match(f"/{os.path.relpath(path, self._root)}"))


@dataclass
class DirectoryListing:
    files: list[str] = field(default_factory=list)
    """Absolute paths, in a deterministic order."""
    skipped_directories: Counter[str] = field(default_factory=Counter)
    """The number of hidden, trash, snapshot and thumbnail directories, by name."""
    unreadable_directories: list[str] = field(default_factory=list)
    excluded_count: int = 0
    """The number of files and directories that match `--exclude`."""


def scan_directory(directory: Path, exclude: Sequence[str] = (), has_class_names: bool = False) -> DirectoryListing:
    """List `directory`. An unreadable subdirectory is logged and skipped; an unreadable `directory` raises OSError.

    With `has_class_names`, a subdirectory such as Trash is a class and is listed.
    """
    root, listing, exclude_filter = os.path.abspath(directory), DirectoryListing(), ExcludeFilter(directory, exclude)

    def record_error(error: OSError) -> None:
        if error.filename == root:
            raise error
        listing.unreadable_directories.append(error.filename)
        logger.warning(f"Skipped the unreadable directory {error.filename} ({error.strerror}).")

    def select_names(parent: str, names: list[str]) -> list[str]:
        selected = sorted(name for name in names if not exclude_filter.is_excluded(os.path.join(parent, name)))
        listing.excluded_count += len(names) - len(selected)
        return selected

    visited: set[str] = set()
    for parent, subdirectories, names in os.walk(root, onerror=record_error, followlinks=True):
        real_path = os.path.realpath(parent)  # detects a symlink cycle
        if real_path in visited or (visited and any(markers <= set(names) for markers in _OUTPUT_MARKERS)):
            subdirectories.clear()
            continue
        visited.add(real_path)
        skipped = {name for name in subdirectories if _is_skipped(parent, name, has_class_names)}
        listing.skipped_directories.update(sorted(skipped))
        subdirectories[:] = select_names(parent, [name for name in subdirectories if name not in skipped])
        listing.files += [os.path.join(parent, name) for name in select_names(parent, names) if not is_hidden(name)]
    return listing


def _is_skipped(parent: str, name: str, has_class_names: bool) -> bool:
    if parent.lower().endswith(_APPLE_LIBRARY_SUFFIXES):
        return name.lower() not in ("originals", "masters")
    if name == "thumbs":
        return os.path.exists(os.path.join(parent, name, ".immich"))
    if _AMBIGUOUS_DIRECTORY_PATTERN.fullmatch(name):
        return not has_class_names
    return is_hidden(name) or bool(_SYSTEM_DIRECTORY_PATTERN.fullmatch(name))
