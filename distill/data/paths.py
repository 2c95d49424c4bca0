"""Classify file names, and resolve the image paths in a table to local files."""

import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from clip_distill.data.rows import ImageRef

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".gif", ".bmp"),
)


def is_image_path(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile or a system directory of thumbnails, deleted files or resource forks."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def fold_case(name: str) -> str:
    """Normalize `name` for a comparison that ignores case and Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


class ImagePathResolver:
    """Resolves paths against `root`, allowing backslashes, a drive, a different case and a missing extension."""

    def __init__(self, root: Path) -> None:
        self._root = os.path.abspath(root)
        self._refs_by_path: dict[str, ImageRef] = {}
        self._entries_by_directory: dict[str, dict[str, list[str]]] = {}

    def resolve_path(self, raw_path: str) -> ImageRef | None:
        """Return None for an empty path. An unresolved path is only joined to the root; `scan_images` reports it."""
        if not raw_path:
            return None
        if raw_path not in self._refs_by_path:
            path = os.path.join(self._root, os.path.expanduser(raw_path))
            if not os.path.exists(path):
                # Flickr's token files append the caption's number to the path: a.jpg#0.
                path = self._resolve_windows_path(PureWindowsPath(re.sub(r"(\.\w+)#\d+$", r"\1", raw_path))) or path
            self._refs_by_path[raw_path] = ImageRef(path)
        return self._refs_by_path[raw_path]

    def _resolve_windows_path(self, path: PureWindowsPath) -> str | None:
        if not path.drive:
            return self._resolve_parts(path.parts)
        # For C:\Users\me\photos\a.jpg, use the longest suffix that exists under the root.
        suffixes = (path.parts[start:] for start in range(1, len(path.parts)))
        return next(filter(None, map(self._resolve_parts, suffixes)), None)

    def _resolve_parts(self, parts: tuple[str, ...]) -> str | None:
        path = self._root
        for part in parts:
            if not os.path.exists(os.path.join(path, part)):
                matches = self._list_entries(path).get(fold_case(part), [])
                if len(matches) != 1:
                    return None
                part = matches[0]
            path = os.path.join(path, part)
        return path

    def _list_entries(self, directory: str) -> dict[str, list[str]]:
        """Return the entries of `directory`, grouped by case-folded name. An image is also listed by its stem."""
        if directory not in self._entries_by_directory:
            entries = self._entries_by_directory[directory] = {}
            with suppress(OSError, ValueError):  # `scan_images` reports the paths that stay unresolved
                for name in os.listdir(directory):
                    entries.setdefault(fold_case(name), []).append(name)
                    if is_image_path(name):
                        entries.setdefault(fold_case(os.path.splitext(name)[0]), []).append(name)
        return self._entries_by_directory[directory]


def find_image_root(table_path: Path, raw_paths: Sequence[str], search_parent: bool) -> Path:
    """Return the directory that contains any of `raw_paths`, a sample of a table's paths, or else the table's own.

    COCO stores the images of annotations/captions_val2017.json in val2017/, and LLaVA stores its images in images/.
    Any other subdirectory is used only if it is the single match.
    """

    def contains_images(root: Path) -> bool:
        refs = map(ImagePathResolver(root).resolve_path, raw_paths)
        return any(ref and os.path.isfile(ref.path.partition("::")[0]) for ref in refs)

    split, directory = table_path.stem.rpartition("_")[2], table_path.absolute().parent
    if not raw_paths:
        return directory
    bases = (directory, directory.parent) if search_parent or directory.name.lower() == "annotations" else (directory,)
    roots = (base / name for base in bases for name in ("", split, f"images/{split}", "images"))
    if root := next(filter(contains_images, roots), None):
        return root
    matches = [path for path in directory.glob("*/") if not is_hidden(path.name) and contains_images(path)]
    return matches[0] if len(matches) == 1 else directory
