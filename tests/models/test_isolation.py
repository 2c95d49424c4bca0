import logging
import random
import shutil
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel
from transformers.utils import logging as transformers_logging

from clip_distill import ClipDistillError
from clip_distill.teachers.loading import load_teacher

CPU = torch.device("cpu")


@pytest.fixture
def log_records(monkeypatch):
    """Enable transformers' warnings and progress bars, and return the list that receives its log records."""
    library_logger, handler = transformers_logging.get_logger(), BufferingHandler(1000)
    previous_level = library_logger.level
    library_logger.setLevel(logging.WARNING)
    monkeypatch.setattr(library_logger, "handlers", [handler])
    monkeypatch.setattr(transformers_logging, "_tqdm_active", True)
    yield handler.buffer
    library_logger.setLevel(previous_level)


@pytest.mark.parametrize("write_teacher", [tiny.write_clip, tiny.write_open_clip])
def test_load_teacher_preserves_the_global_generators(write_teacher, tmp_path):
    directory = write_teacher(tmp_path)
    torch_state, python_state, numpy_state = torch.get_rng_state(), random.getstate(), np.random.get_state()
    load_teacher(str(directory), CPU)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_transformers_is_silent_only_while_loading(base_config, tmp_path, log_records, capsys):
    directory = shutil.copytree(base_config["teacher"], tmp_path / "teacher")
    weights = load_file(directory / "model.safetensors")
    save_file({**weights, "unexpected": torch.zeros(1)}, directory / "model.safetensors")
    capsys.readouterr()

    load_teacher(str(directory), CPU)
    assert capsys.readouterr() == ("", "")
    assert log_records == []

    AutoModel.from_pretrained(directory)
    assert "Loading weights" in capsys.readouterr().err
    assert any("unexpected" in record.getMessage() for record in log_records)


@pytest.mark.usefixtures("log_records")
def test_failed_load_restores_the_logging_settings(tmp_path):
    with pytest.raises(ClipDistillError, match="Cannot load the teacher"):
        load_teacher(str(tmp_path), CPU)
    assert transformers_logging.get_verbosity() == logging.WARNING
    assert transformers_logging.set_tqdm_hook(None) is None
