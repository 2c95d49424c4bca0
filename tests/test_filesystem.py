import os
import resource
import sqlite3
from contextlib import closing, contextmanager

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.filesystem import write_atomically


@contextmanager
def limit_file_size(byte_count):
    """Make the kernel fail larger writes in this process, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def execute_sql(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


WRITERS = {
    "pathlib": lambda path: path.write_bytes(bytes(400_000)),
    "torch": lambda path: torch.save(torch.zeros(100_000), path),
    "safetensors": lambda path: save_file({"weight": torch.zeros(100_000)}, path),
    "tokenizers": lambda path: Tokenizer(models.WordLevel({"a" * 400_000: 0}, "a")).save(str(path)),
    "sqlite3": lambda path: execute_sql(path, "CREATE TABLE blobs AS SELECT zeroblob(400000)"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_io_error_suggests_freeing_disk_space_and_keeps_the_previous_file(writer, tmp_path):
    path = tmp_path / "file"
    path.write_text("previous")
    expected_error = pytest.raises(ClipDistillError, match=r"Cannot write .*Free some disk space")
    with expected_error, limit_file_size(100_000), write_atomically(path) as temporary_path:
        WRITERS[writer](temporary_path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


@pytest.mark.parametrize(
    ("write", "expected_type"),
    [
        (lambda _: {}["missing"], KeyError),
        (lambda _: torch.zeros(2) @ torch.zeros(3), RuntimeError),
        (lambda path: execute_sql(path, "SELECT * FROM missing"), sqlite3.OperationalError),
    ],
)
def test_programming_error_propagates_unchanged(write, expected_type, tmp_path):
    with pytest.raises(expected_type), write_atomically(tmp_path / "file") as temporary_path:
        write(temporary_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_files_follow_the_umask(umask, expected_mode, tmp_path):
    previous_umask = os.umask(umask)
    try:
        with write_atomically(tmp_path / "directory") as temporary_path:
            temporary_path.mkdir()
            for name, write in WRITERS.items():
                write(temporary_path / name)
    finally:
        os.umask(previous_umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "directory").iterdir()}
    assert modes == dict.fromkeys(WRITERS, expected_mode)


def test_directory_is_replaced_entirely(tmp_path):
    for name in ("old", "new"):
        with write_atomically(tmp_path / "directory") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["directory", "new"]


def test_wrapped_error_keeps_its_whole_cause_on_one_line():
    with pytest.raises(ClipDistillError) as raised, wrap_errors("Cannot load", "Check it."):
        raise ValueError(f"{'x' * 300}\n\tsecond line.")
    assert str(raised.value) == f"Cannot load ({'x' * 300} second line). Check it."
