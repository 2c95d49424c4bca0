"""Atomic writes, and checks for write access and disk space."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clip_distill.errors import ClipDistillError, format_cause

STUDENT_CONFIG_NAME = "student.json"

_SQLITE_IO_ERROR_PREFIXES = tuple(
    f"SQLITE_{name}" for name in ("BUSY", "CANTOPEN", "CORRUPT", "FULL", "IOERR", "NOTADB", "PERM", "READONLY")
)
# These writers raise the same exception type for I/O errors and for misuse, so only the message separates the two.
_IO_ERROR_MESSAGE = re.compile(
    r"\(os error \d+\)"  # safetensors (SafetensorError) and tokenizers (Exception)
    r"|iostream error|PytorchStreamWriter failed|unexpected pos \d+|open file failed"  # torch.save (RuntimeError)
)


def _is_io_error(error: Exception) -> bool:
    return (
        isinstance(error, OSError)
        or getattr(error, "sqlite_errorname", "").startswith(_SQLITE_IO_ERROR_PREFIXES)
        or _IO_ERROR_MESSAGE.search(str(error)) is not None
    )


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an I/O error as a `ClipDistillError` that names `path`. Other exceptions propagate unchanged."""
    try:
        yield
    except ClipDistillError:
        raise
    except Exception as error:
        if not _is_io_error(error):
            raise
        raise ClipDistillError(
            f"Cannot write {path} ({format_cause(error)}). Free some disk space, or choose a writable path."
        ) from error


def require_writable(directory: Path) -> None:
    """Create `directory`, and raise `ClipDistillError` unless a file can be created in it."""
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` if the block succeeds.

    Every file gets the permissions of a new file under the umask, whichever library wrote it.
    """
    staging_directory = path.with_name(f".{path.name}.partial")
    temporary_path = staging_directory / path.name
    try:
        with wrap_write_errors(path):
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            yield temporary_path
            # Taken from the new directory, since `os.umask` can read the mask only by changing it for all threads.
            file_mode = staging_directory.stat().st_mode & 0o666
            for file in filter(Path.is_file, staging_directory.rglob("*")):
                with suppress(OSError):  # FAT and some network file systems have no permission bits
                    file.chmod(file_mode)  # safetensors creates its files with mode 0600
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            if temporary_path.is_dir() and path.is_dir():  # no portable system call replaces a non-empty directory
                backup_path = path.with_name(f".{path.name}.previous")
                shutil.rmtree(backup_path, ignore_errors=True)
                path.replace(backup_path)
                temporary_path.replace(path)
                shutil.rmtree(backup_path)
            else:
                temporary_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the contents of `path` with `text` in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def require_disk_space(directory: Path, required_bytes: float, option: str) -> None:
    """Raise `ClipDistillError` unless `directory` has `required_bytes` free. `option` is the option that sets it."""
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise ClipDistillError(
            f"The file system of {directory} has {free_bytes / 1e6:,.0f} MB free, and this run needs "
            f"{required_bytes / 1e6:,.0f} MB. Free some disk space, or choose another {option}."
        )
