"""Tell the files of an absent disk from deleted files."""

import os
from pathlib import Path


def find_mount_point(directory: str) -> str:
    """Return `directory` or its nearest parent that is a mount point or links to one, or "" if only the root is."""
    for path in (Path(directory), *Path(directory).parents)[:-1]:
        if os.path.ismount(path.resolve() if os.path.islink(path) else path):
            return str(path)
    return ""


def is_absent(path: str) -> bool:
    """Return whether a source does not exist or is an empty directory."""
    try:
        with os.scandir(path) as children:
            return next(children, None) is None
    except OSError:
        return not os.path.exists(path)


def find_absent_parent(directory: str, mount_point: str) -> str | None:
    """Return the unmounted `mount_point`, or a dangling link at or above `directory`, or None if there is neither."""
    if mount_point and is_absent(mount_point) and not os.path.ismount(os.path.realpath(mount_point)):
        return mount_point
    paths = (Path(directory), *Path(directory).parents)
    return next((str(path) for path in paths if os.path.islink(path) and not os.path.exists(path)), None)
