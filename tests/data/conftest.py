import pytest


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
