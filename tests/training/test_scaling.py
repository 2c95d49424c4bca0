import json
from functools import partial
from pathlib import Path

import first_gradients
import pytest
import torch
from forking import find_free_port, run_process_group, run_two_ranks
from outputs import assert_same_weights, read_metrics

import clip_distill
from clip_distill import recipes
from clip_distill.training.phase_model import PhaseModel

EQUAL_PHASES = {"text": 1, "image": 1, "joint": 1}
LAUNCH_CONFIGS = Path(recipes.__file__).parent / "launch"


@pytest.fixture
def record_gradients(base_config, to_arguments, tmp_path, monkeypatch):
    """Record those of each phase's first two steps, on one process. DDP overlaps its reduction from the second."""

    def record(name, settings):
        command = [
            "train",
            *to_arguments(
                {**base_config, "steps": 6, "train.phases": EQUAL_PHASES, **settings, "out": tmp_path / name}
            ),
        ]
        with monkeypatch.context() as patch:
            assert first_gradients.record_gradients(command, tmp_path / f"{name}.pt", patch.setattr) == 0
        return torch.load(tmp_path / f"{name}.pt")

    return record


def assert_equal_gradients(actual, expected):
    """To 1e-5 of the phase's whole gradient, and the temperature's to 1e-5."""
    assert (
        list(actual)
        == list(expected)
        == [f"{name}{suffix}" for name in ("text", "image", "image+text") for suffix in ("", " again")]
    )
    for phase, named in expected.items():
        assert actual[phase].keys() == named.keys()
        actual_flat, expected_flat = (
            torch.cat([by_name[name].flatten() for name in named]) for by_name in (actual[phase], named)
        )
        assert (actual_flat - expected_flat).norm() <= 1e-5 * expected_flat.norm()
        assert named["log_scale"].abs() > 1e-3
        assert actual[phase]["log_scale"].item() == pytest.approx(named["log_scale"].item(), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.batch_size": 8},
        {"train.batch_size": 7, "train.micro_batch": 3, "train.online_teacher": True},
        {
            "train.batch_size": 7,
            "train.online_teacher": True,
            "train.device_batches": True,
            "augment": {"mixup": 1, "general_texts": 0.5, "jitter": 0.2},
        },
    ],
)
def test_two_processes_have_the_gradients_of_one(
    settings, base_config, to_arguments, record_gradients, cache, tmp_path
):
    command = [
        "train",
        *to_arguments({**base_config, "steps": 6, "train.phases": EQUAL_PHASES, **settings, "out": tmp_path / "two"}),
    ]
    run_two_ranks(command, partial(first_gradients.record_gradients, path=tmp_path / "two.pt"))
    one = record_gradients("one", {**settings, "train.micro_batch": 8})
    assert_equal_gradients(torch.load(tmp_path / "two.pt"), one)
    training = json.loads((tmp_path / "two" / "run.json").read_text())["training"]
    assert training["processes"] == 2
    (keys,) = cache.rglob("image/keys.bin")
    assert keys.stat().st_size == 16 * training["images"]


@pytest.mark.parametrize("settings", [{"train.micro_batch": 2}, {"train.gradient_checkpointing": True}])
def test_saving_memory_changes_no_gradient(settings, record_gradients, monkeypatch):
    def record_with_saved_bytes(name, overrides):
        saved, encode_inputs = [], PhaseModel.encode_inputs

        def encode_and_count(self, modality, inputs):
            sizes = []
            with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
                embeddings = encode_inputs(self, modality, inputs)
            saved.append((modality, sum(sizes)))
            return embeddings

        with monkeypatch.context() as patch:
            patch.setattr(PhaseModel, "encode_inputs", encode_and_count)
            return record_gradients(name, overrides), dict(sorted(saved))

    (actual, less), (expected, more) = record_with_saved_bytes("saving", settings), record_with_saved_bytes("plain", {})
    assert_equal_gradients(actual, expected)
    assert all(less[modality] < 0.98 * more[modality] for modality in more)


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_out_of_memory_shrinks_the_micro_batch_and_changes_no_gradient(when, record_gradients, monkeypatch, capsys):
    expected, encode_inputs = record_gradients("unlimited", {}), PhaseModel.encode_inputs

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    def encode_or_fail(self, modality, inputs):
        embeddings = encode_inputs(self, modality, inputs)
        if (
            len(embeddings) > 2 and modality == list(self.towers)[-1]
        ):  # in the joint phase, once the other tower is done
            if when == "forward":
                raise_out_of_memory()
            if embeddings.requires_grad:
                embeddings.register_hook(raise_out_of_memory)
        return embeddings

    monkeypatch.setattr(PhaseModel, "encode_inputs", encode_or_fail)
    assert_equal_gradients(record_gradients("limited", {"train.micro_batch": 8}), expected)
    assert "micro-batches of 2" in capsys.readouterr().err


def test_both_passes_sample_the_same_dropout_and_count_once_in_a_batchnorm(base_config, tmp_path, monkeypatch):
    passes, encode_inputs = {True: [], False: []}, PhaseModel.encode_inputs

    def encode_and_record(self, modality, inputs):
        norms = [norm for norm in self.towers[modality].modules() if isinstance(norm, torch.nn.BatchNorm2d)][:1]
        before = [norm.running_mean.clone() for norm in norms]
        embeddings = encode_inputs(self, modality, inputs)
        assert all(
            (norm.running_mean != old).any() == embeddings.requires_grad
            for norm, old in zip(norms, before, strict=True)
        )
        passes[embeddings.requires_grad].append(embeddings.detach())
        return embeddings

    monkeypatch.setattr(PhaseModel, "encode_inputs", encode_and_record)
    settings = {"train.dropout": 0.5, "train.micro_batch": 3, "train.phases": {"joint": 1}}
    clip_distill.train(**base_config, **settings, pretrained=False, steps=1, out=tmp_path)
    assert len(passes[True]) >= 4
    torch.testing.assert_close(passes[True], passes[False], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "rate_batch", "scale"), [(16, None, 0.25), (96, None, 1.5), (1024, None, 2), (1024, 64, 16)]
)
def test_the_learning_rates_scale_with_the_batch_size(batch, rate_batch, scale, base_config, tmp_path):
    settings = {"train.batch_size": batch, "train.rate_batch": rate_batch, "train.phases": {"text": 1}}
    clip_distill.train(**{**base_config, **settings, "train.text_rate": 1e-4}, steps=1, out=tmp_path)
    assert read_metrics(tmp_path)[0]["rate"] == pytest.approx(
        1e-4 * scale / 2
    )  # a lone step is halfway down the cosine


def test_workers_change_no_weight(base_config, tmp_path):
    for workers in (0, 2):
        clip_distill.train(**base_config, **{"train.workers": workers}, steps=30, out=tmp_path / str(workers))
    assert_same_weights(tmp_path / "0", tmp_path / "2")


def test_images_that_do_not_fit_in_memory_give_the_same_weights(base_config, tmp_path):
    for memory in (0, 1):
        clip_distill.train(**base_config, **{"train.pixel_memory": memory}, steps=6, out=tmp_path / str(memory))
    assert_same_weights(tmp_path / "0", tmp_path / "1")


def test_two_processes_agree_on_the_clock_and_only_one_logs(base_config, to_arguments, launch_processes, tmp_path):
    arguments = to_arguments({**base_config, "minutes": 0.05, "out": tmp_path})
    launcher = launch_processes("-m", "clip_distill", "run", *arguments)
    stdout, stderr = launcher.communicate()
    assert launcher.returncode == 0, stderr
    assert stderr.count("Plan: ") == stdout.count("Retrieval. ") == 1
    assert json.loads((tmp_path / "report.json").read_text())["training"]["processes"] == 2


def test_two_nodes_end_with_the_weights_of_two_local_processes(base_config, to_arguments, launch_processes, tmp_path):
    node_arguments, local_arguments = (
        [
            "train",
            *to_arguments({**base_config, "steps": 9, "out": tmp_path / name, "cache": tmp_path / f"{name}-cache"}),
        ]
        for name in "ab"
    )
    config = ["--config_file", LAUNCH_CONFIGS / "many-nodes.yaml", "--num_machines", 2, "--machine_rank"]
    launch_node = partial(launch_processes, "-m", "clip_distill", *node_arguments, port=find_free_port())
    nodes = [launch_node(launcher=[*config, rank]) for rank in range(2)]
    stderr = "".join(node.communicate()[1] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], stderr
    run_two_ranks(local_arguments)
    assert json.loads((tmp_path / "a" / "run.json").read_text())["training"]["processes"] == 2
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_nodes_with_caches_of_their_own_are_refused(base_config, to_arguments, tmp_path):
    settings = [{**base_config, "out": tmp_path / "run", "cache": tmp_path / name} for name in "ab"]
    statuses, stderr = run_process_group([["train", *to_arguments(node)] for node in settings], node_count=2)
    assert statuses == [1, 1]
    assert "Put --cache on a file system that they share" in stderr
