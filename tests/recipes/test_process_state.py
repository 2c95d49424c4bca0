import logging
import random
import shutil

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from outputs import read_metrics

import clip_distill
from clip_distill.recipes.process_setup import isolate_process_state


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def capture_process_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return generators, torch.get_num_threads(), logging.root.level, list(logging.root.handlers)


def test_a_run_leaves_the_callers_generators_threads_and_root_logger_alone(base_config, tmp_path):
    before = capture_process_state()
    clip_distill.run(**{**base_config, "threads": 2}, steps=3, out=tmp_path / "run")
    assert capture_process_state() == before


def test_runs_in_one_process_may_differ_in_precision_and_leave_the_callers_accelerator_alone(base_config, tmp_path):
    with isolate_process_state():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        for precision in ("fp32", "fp16"):
            settings = {**base_config, "train.precision": precision, "train.phases": {"text": 1}}
            assert clip_distill.train(**settings, steps=2, out=tmp_path / precision)["phases"][0]["steps"] == 2
        assert accelerator.mixed_precision == "bf16"


def test_a_dry_run_gives_the_plan_and_writes_nothing(base_config, cache, tmp_path):
    settings = {**base_config, "minutes": 5, "out": tmp_path / "run", "dry_run": True}
    assert "Plan: 5.0 min" in (cold_plan := clip_distill.run(**settings)["plan"])
    assert "62 images and 36 texts to embed" in cold_plan
    assert not any(tmp_path.iterdir())
    clip_distill.embed(data=base_config["data"], teacher=base_config["teacher"])
    copy = shutil.copytree(base_config["data"].parent, tmp_path / "copy")  # whose hashes are not yet remembered
    before = read_files(tmp_path)
    assert "everything is in the cache" in clip_distill.train(**{**settings, "data": copy})["plan"]
    assert "of small-resnet" in clip_distill.train_teacher(data=copy, out=tmp_path / "run", dry_run=True)["plan"]
    assert read_files(tmp_path) == before


@pytest.mark.skipif(torch.mps.is_available(), reason="needs a machine without MPS")
def test_an_absent_device_is_refused(base_config, tmp_path):
    with pytest.raises(clip_distill.ClipDistillError, match="no mps device"):
        clip_distill.train(**{**base_config, "device": "mps"}, steps=1, out=tmp_path)


@pytest.mark.parametrize(("warmup", "factor"), [(0, 1), (0.5, 0.1)])
def test_warmup_sets_the_first_learning_rate(warmup, factor, base_config, tmp_path):
    train = {"warmup": warmup, "phases": {"text": 1}, "text_rate": 1e-3}
    clip_distill.train(**base_config, train=train, steps=10, out=tmp_path)
    assert read_metrics(tmp_path)[0]["rate"] == pytest.approx(1e-3 * factor, rel=0.01)
