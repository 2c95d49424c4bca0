import os
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from indexes import write_export, write_images

from clip_distill.runtime import preprocessing
from clip_distill.searching import index_writer, providers


@pytest.fixture(scope="session")
def export(exported_run, tmp_path_factory):
    """An export that does not name its teacher."""
    return write_export(exported_run, tmp_path_factory.mktemp("student") / "export")


@pytest.fixture(scope="session")
def retrained_export(exported_run, tmp_path_factory):
    return write_export(exported_run, tmp_path_factory.mktemp("retrained") / "export", seed=1)


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "image_directory", range(5))


@pytest.fixture
def decoded_images(monkeypatch):
    """Every image file whose pixels are decoded. Computing a key parses only the header."""
    images, decode_file = [], preprocessing._decode_file

    def record_and_decode(image, min_size):
        images.append(image)
        return decode_file(image, min_size)

    monkeypatch.setattr(preprocessing, "_decode_file", record_and_decode)
    return images


@pytest.fixture
def deny_listing(monkeypatch):
    """A function that makes a directory unreadable, which permissions cannot do for root."""
    scandir = os.scandir

    def deny(directory):
        def scan_unless_denied(path):
            if str(path) == str(directory):
                raise PermissionError(13, "Permission denied", str(path))
            return scandir(path)

        monkeypatch.setattr(os, "scandir", scan_unless_denied)

    return deny


class _Killed(BaseException):
    pass


@pytest.fixture(scope="session")
def kill_at_write():
    """A context manager that aborts its block before the n-th sync, commit or deletion, with two images per batch.

    It yields a list that is non-empty afterward if the block was aborted.
    """

    @contextmanager
    def kill(write_index):
        write_indices, kills = count(), []

        def wrap(function):
            def call_unless_killed(*arguments, **options):
                if next(write_indices) == write_index:
                    kills.append(function)
                    raise _Killed
                return function(*arguments, **options)

            return call_unless_killed

        with pytest.MonkeyPatch.context() as patch, suppress(_Killed):
            patch.setitem(providers._ENCODE_BATCH_SIZES, "image", 2)
            for owner, name in ((os, "fsync"), (index_writer, "_store_state"), (Path, "unlink")):
                patch.setattr(owner, name, wrap(getattr(owner, name)))
            yield kills

    return kill
