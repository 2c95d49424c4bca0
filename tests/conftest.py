import gc
import os
import subprocess
import sys

os.environ["HF_HUB_OFFLINE"] = "1"  # no test needs the network, so none may use it
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the other workers

import preloading  # noqa: F401
import pytest
import tiny
import torch
from forking import CPU_PROCESS_GROUP_ENVIRONMENT

import clip_distill
from clip_distill.cli.main import main
from clip_distill.recipes.schema import flatten_settings
from clip_distill.training.trainer import Trainer

torch.set_num_threads(1)  # threading overhead exceeds the speedup on tiny models


def pytest_collection_finish(session):
    gc.freeze()  # otherwise each training phase's `gc.collect` traverses every imported module
    # Hypothesis cannot see a reference from a frozen object.
    session.config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIP_DISTILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def base_config(tmp_path_factory):
    """The settings of a complete run on tiny models."""
    make_directory = tmp_path_factory.mktemp
    return {
        "data": tiny.write_captioned_images(make_directory("photos")),
        "teacher": tiny.write_clip(make_directory("teacher")),
        "image_model": tiny.write_image_backbone(make_directory("image")),
        "text_model": tiny.write_text_backbone(make_directory("text")),
        "threads": 1,
        "device": "cpu",  # test_cuda.py covers CUDA, whose kernels are not deterministic
        "augment.queries": 0,
        "augment.typos": 0,
        "export.form": "none",
        "report.memory": False,
        "report.samples": 3,
        "report.teacher_int8": False,
        "train.batch_size": 8,
        "train.rate_batch": 8,
        "train.precision": "fp32",
    }


def _to_arguments(settings):
    return [
        str(part) for key, value in flatten_settings(settings).items() for part in (f"--{key.replace('_', '-')}", value)
    ]


@pytest.fixture(scope="session")
def to_arguments():
    """A function that converts settings to command-line arguments."""
    return _to_arguments


@pytest.fixture
def run_failing_command(capsys):
    """A function that runs a command, asserts exit status 1, and returns the one-line error message."""

    def run_command(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 1
        stderr = capsys.readouterr().err
        assert stderr.count("clip-distill: ") == 1
        assert stderr.splitlines()[-1].startswith("clip-distill: ")
        return stderr.splitlines()[-1]

    return run_command


@pytest.fixture
def interrupt_training(monkeypatch):
    """A function that runs `train` until it raises `KeyboardInterrupt`, before a step of the first phase."""

    def train_until(step, **settings):
        train_step = Trainer.train_step

        def interrupt(self, *arguments):
            if self.state.step == step:
                raise KeyboardInterrupt
            return train_step(self, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "train_step", interrupt)
            with pytest.raises(KeyboardInterrupt):
                clip_distill.train(**settings, **{"train.checkpoint_seconds": 0})

    return train_until


@pytest.fixture(scope="session")
def launch_processes():
    """A function that starts a script or `-m module` under `accelerate launch`, with two CPU processes in total."""

    def start_launcher(*arguments, port=0, launcher=()):
        command = [sys.executable, "-m", "accelerate.commands.launch", *launcher, "--multi_gpu", "--num_processes", 2]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(str, command)), env=os.environ | CPU_PROCESS_GROUP_ENVIRONMENT, **pipes)

    return start_launcher


@pytest.fixture(scope="session")
def exported_run(base_config, tmp_path_factory):
    """A run directory whose export includes the extra formats. Its embedding cache is `../cache`."""
    directory = tmp_path_factory.mktemp("exported")
    overrides = {
        "report.memory": True,
        "report.teacher_int8": True,
        "export.form": "best",
        "export.extras": ["forms", "mobile", "safetensors", "triton"],
    }
    clip_distill.run(**{**base_config, **overrides}, steps=30, out=directory / "run", cache=directory / "cache")
    return directory / "run"
