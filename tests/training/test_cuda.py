import json

import pytest
import tiny
import torch
from outputs import read_metrics

import clip_distill
from clip_distill.training import transfer
from clip_distill.training.phase_model import PhaseModel
from clip_distill.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GRAPHS = {"train.cuda_graphs": True}
ONLINE = {"train.online_teacher": True, "augment.mixup": 0.5, "augment.general_texts": 0.5}


@pytest.fixture(scope="module")
def cuda_config(base_config, tmp_path_factory):
    data = tiny.write_captioned_images(tmp_path_factory.mktemp("photos"), 300)
    val = tiny.write_captioned_images(tmp_path_factory.mktemp("val"), 120, 1000)
    batch = {"train.batch_size": 32, "train.rate_batch": 32}
    return {**base_config, **batch, "device": "cuda", "data": data, "val": val, "steps": 150}


@pytest.fixture(scope="module")
def cpu_report(cuda_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu")
    return clip_distill.run(**{**cuda_config, "device": "cpu"}, out=directory / "run", cache=directory / "cache")


@pytest.fixture
def replayed_graphs(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: graphs.append(id(self)) or replay(self))
    return graphs


def read_losses(run_directory):
    return [line["loss"] for line in read_metrics(run_directory) if "loss" in line]


@pytest.mark.parametrize(
    "settings",
    [
        *({"train.precision": precision} for precision in ("fp32", "bf16", "fp16")),
        {"train.device_batches": False, "train.workers": 2},
        {"train.micro_batch": 16, "train.gradient_checkpointing": True},
        {"train.cuda_graphs": True, "train.compile": True},
    ],
    ids=str,
)
def test_a_gpu_reaches_the_cpus_recall(settings, cuda_config, cpu_report, tmp_path):
    report = clip_distill.run(**cuda_config | settings, report={"device": "cuda"}, out=tmp_path)
    assert report["hardware"] == torch.cuda.get_device_name()
    assert report["mean_recall"]["student"] >= cpu_report["intervals"]["retrieval"]["student"]["score"][0]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replayed_graphs_give_the_eager_losses(precision, cuda_config, tmp_path, replayed_graphs):
    settings = {
        **cuda_config,
        **ONLINE,
        "train.precision": precision,
        "train.dropout": 0.1 if precision == "bf16" else 0,
    }
    summary = clip_distill.train(**settings, **GRAPHS, out=tmp_path / "graphs")
    assert len(replayed_graphs) > 0.8 * sum(phase["steps"] for phase in summary["phases"])
    stored = json.loads((tmp_path / "graphs" / "run.json").read_text())["settings"]
    assert stored["train.device_batches"]
    replayed_graphs.clear()
    clip_distill.train(**settings, out=tmp_path / "eager")
    assert not replayed_graphs
    tolerance = 0.03 if precision == "fp32" else 0.2  # the two sample different dropout masks
    assert read_losses(tmp_path / "graphs") == pytest.approx(read_losses(tmp_path / "eager"), rel=tolerance)


@pytest.mark.parametrize(("is_resident", "cuda_graphs"), [(True, False), (False, True)])
def test_an_image_step_never_synchronizes(is_resident, cuda_graphs, cuda_config, tmp_path, monkeypatch):
    train_step, checked_steps = Trainer.train_step, []

    def forbid_until_the_last_step(self, phase, *arguments):
        """The mode stays set between calls, so it also covers the batch source and the monitor."""
        torch.cuda.set_sync_debug_mode("error" if 5 <= self.state.step < 25 else "default")
        checked_steps.append(torch.cuda.get_sync_debug_mode())
        return train_step(self, phase, *arguments)

    monkeypatch.setattr(Trainer, "train_step", forbid_until_the_last_step)
    monkeypatch.setattr(transfer, "_RESIDENT_MEMORY_FRACTION", 0.4 if is_resident else 0)
    settings = {**cuda_config, "steps": 30, "train.online_teacher": True, "augment.mixup": 0.5}
    try:
        clip_distill.train(**settings, train={"phases": {"image": 1}, "cuda_graphs": cuda_graphs}, out=tmp_path)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert checked_steps.count(2) == 20


def test_a_failed_capture_continues_eagerly_with_one_message(cuda_config, tmp_path, monkeypatch, capsys):
    encode_inputs = PhaseModel.encode_inputs

    def encode_and_synchronize(self, *arguments):
        embeddings = encode_inputs(self, *arguments)
        embeddings.sum().item()
        return embeddings

    clip_distill.train(**cuda_config, out=tmp_path / "eager")
    monkeypatch.setattr(PhaseModel, "encode_inputs", encode_and_synchronize)
    clip_distill.train(**cuda_config, **GRAPHS, out=tmp_path / "fallback")
    assert capsys.readouterr().err.count("continues without CUDA graphs") == 1
    assert read_losses(tmp_path / "fallback") == pytest.approx(read_losses(tmp_path / "eager"), rel=0.03)


@pytest.mark.parametrize("second_device", ["cuda", "cpu"])
def test_a_gpu_run_resumes_on_either_device(second_device, cuda_config, tmp_path, monkeypatch):
    settings, train_step = {**cuda_config, **GRAPHS, "steps": 60, "train.checkpoint_seconds": 0}, Trainer.train_step
    clip_distill.train(**settings, out=tmp_path / "whole")

    def interrupt_once(self, phase, *arguments):
        if (phase, self.state.step) == ("image", 15):
            monkeypatch.setattr(Trainer, "train_step", train_step)
            raise KeyboardInterrupt
        return train_step(self, phase, *arguments)

    monkeypatch.setattr(Trainer, "train_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        clip_distill.train(**settings, out=tmp_path / "resumed")
    clip_distill.train(**{**settings, "device": second_device}, out=tmp_path / "resumed")
    assert read_losses(tmp_path / "resumed") == pytest.approx(read_losses(tmp_path / "whole"), rel=0.05)


def test_a_teacher_trains_from_scratch(cuda_config, tmp_path, replayed_graphs):
    settings = {key: cuda_config[key] for key in ("data", "val", "steps", "device", "report.memory", "report.samples")}
    clip_distill.train_teacher(**settings, **GRAPHS, train={"batch_size": 32}, augment={"flip": False}, out=tmp_path)
    first, *_, last = read_losses(tmp_path)
    assert last < 0.7 * first
    assert replayed_graphs


def test_a_gpu_run_exports_and_searches(cuda_config, tmp_path):
    clip_distill.run(**{**cuda_config, "steps": 30, "export.form": "fp32"}, out=tmp_path / "run")
    images = [tiny.create_image(seed) for seed in range(3)]
    on_gpu, exported = (clip_distill.load(tmp_path / "run" / name) for name in ("student", "export"))
    assert (on_gpu.encode_images(images) * exported.encode_images(images)).sum(1).min() > 0.999
    clip_distill.index(tmp_path / "run" / "student", data=cuda_config["val"], out=tmp_path / "index")
    assert len(clip_distill.search(tmp_path / "index", "a red circle", top=3)) == 3


def test_running_out_of_memory_shrinks_the_micro_batch(cuda_config, tmp_path, monkeypatch, capsys):
    encode_inputs, total_bytes = PhaseModel.encode_inputs, torch.cuda.mem_get_info()[1]

    def encode_and_allocate(self, modality, inputs):
        if len(inputs[0]) > 16:
            torch.empty(2 * total_bytes, dtype=torch.uint8, device="cuda")
        return encode_inputs(self, modality, inputs)

    monkeypatch.setattr(PhaseModel, "encode_inputs", encode_and_allocate)
    clip_distill.train(**{**cuda_config, **GRAPHS, "steps": 20}, out=tmp_path)
    assert "micro-batches of 16" in capsys.readouterr().err
