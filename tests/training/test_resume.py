import json
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
import tiny
import torch
from forking import start_command
from outputs import assert_same_weights, read_metrics

import clip_distill
from clip_distill.cli.main import main
from clip_distill.training import trainer


def test_twenty_kills_at_random_moments_change_no_weight(base_config, to_arguments, tmp_path):
    settings = {
        **base_config,
        "steps": 90,
        "train.checkpoint_seconds": 0.1,
        "train.dropout": 0.1,
        "export.form": "fp16",
    }

    def start_run(name):
        arguments = ["run", *to_arguments({**settings, "out": tmp_path / name, "cache": tmp_path / f"{name}-cache"})]
        return start_command(arguments)

    whole = start_run("whole")
    whole.join()
    # Each kill waits for its stage to begin, and then for a random moment.
    stages = ["killed", "killed-cache/vectors-v1", "killed/run.json", "killed/checkpoints/corpus.npz"]
    stages += ["killed/metrics.jsonl"] * 12 + ["killed/student", "killed/.export.partial", "killed/export"] * 2
    rng, kill_count = random.Random(0), 0
    for stage in sorted(stages, key=stages.index):
        log = tmp_path / "killed" / "metrics.jsonl"
        process, before = start_run("killed"), log.exists() and log.stat().st_mtime_ns
        while process.is_alive() and not (
            (tmp_path / stage).exists()
            and (tmp_path / stage != log or log.stat().st_mtime_ns != before or (tmp_path / "killed/student").exists())
        ):
            time.sleep(0.005)
        process.join(rng.uniform(0, 0.3))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kill_count += process.exitcode == -signal.SIGKILL
    last = start_run("killed")
    last.join()

    assert (whole.exitcode, last.exitcode) == (0, 0)
    assert kill_count >= 20
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")
    losses, reports, embeddings = zip(
        *(
            (
                [line.get("loss") for line in read_metrics(run)],
                json.loads((run / "report.json").read_text())["retrieval"],
                clip_distill.load(run / "export").encode_texts(["a red circle"]),
            )
            for run in (tmp_path / "killed", tmp_path / "whole")
        ),
        strict=True,
    )
    assert (losses[0], reports[0]) == (losses[1], reports[1])
    np.testing.assert_array_equal(*embeddings)


@pytest.fixture(scope="module")
def finished_run(base_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plain")
    settings = {**base_config, "steps": 12, "cache": directory / "cache"}
    clip_distill.train(**settings, out=directory / "run")
    return settings, directory / "run"


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_a_signal_saves_first_so_that_no_step_is_taken_twice(
    number, workers, finished_run, to_arguments, tmp_path, monkeypatch
):
    step, steps_taken = trainer.Trainer.train_step, []

    def step_and_signal(self, phase, *rest):
        steps_taken.append((phase, self.state.step))
        if len(steps_taken) == 6:
            os.kill(os.getpid(), number)
        return step(self, phase, *rest)

    monkeypatch.setattr(trainer.Trainer, "train_step", step_and_signal)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background base_config starts with it ignored
    arguments = ["train", *to_arguments({**finished_run[0], "train.workers": workers, "out": tmp_path})]
    assert main(arguments) == 128 + number
    assert len(steps_taken) == 6
    assert main(arguments) == 0
    assert len(steps_taken) == len(set(steps_taken))
    assert_same_weights(tmp_path, finished_run[1])


def test_sigterm_to_the_launcher_saves_before_its_processes_leave(
    base_config, to_arguments, launch_processes, tmp_path
):
    launcher = launch_processes(
        "-m", "clip_distill", "train", *to_arguments({**base_config, "steps": 100_000, "out": tmp_path})
    )
    while launcher.poll() is None and not (tmp_path / "metrics.jsonl").exists():
        time.sleep(0.05)
    launcher.terminate()
    assert launcher.communicate()[1].count("clip-distill: interrupted") == 2
    (saved,) = (tmp_path / "checkpoints").glob("*.pt")
    assert torch.load(saved)["position"]["step"] > read_metrics(tmp_path)[-1]["step"]


def test_another_recipe_or_other_data_is_refused_with_the_difference(
    finished_run, to_arguments, run_failing_command, tmp_path
):
    settings = {**finished_run[0], "out": finished_run[1]}
    assert "steps was 12 and is now 13" in run_failing_command("train", *to_arguments({**settings, "steps": 13}))
    without = {key: value for key, value in settings.items() if key != "train.batch_size"}
    assert "train.batch_size was 8 and is now None" in run_failing_command("train", *to_arguments(without))
    message = run_failing_command(
        "train", *to_arguments({**settings, "data": tiny.write_captioned_images(tmp_path / "more", 90)})
    )
    assert "the training data differs (it had " in message


def test_a_run_keeps_the_defaults_that_it_started_with(finished_run, tmp_path):
    run = shutil.copytree(finished_run[1], tmp_path / "run")
    state = json.loads((run / "run.json").read_text())
    state["settings"]["label.templates"] = ["a former default of {}"]
    (run / "run.json").write_text(json.dumps(state))
    (run / "recipe.yaml").unlink()
    clip_distill.train(**finished_run[0], out=run)
    assert "a former default" in (run / "recipe.yaml").read_text()


def remove_backbones(settings):
    return {key: value for key, value in settings.items() if key not in ("image_model", "text_model")}


@pytest.mark.parametrize("text_only", [False, True])
def test_init_continues_from_an_earlier_student_with_data_that_has_grown(text_only, base_config, tmp_path):
    first = {**base_config, **({"image_model": "teacher"} if text_only else {})}
    clip_distill.train(**first, steps=6, out=tmp_path / "first")
    grown = {
        "data": tiny.write_captioned_images(tmp_path / "more", 90),
        "train.image_rate": 1e-12,
        "train.text_rate": 1e-12,
    }
    training = clip_distill.train(
        **remove_backbones(base_config) | grown, init=tmp_path / "first", steps=3, out=tmp_path / "next"
    )
    assert len(training["phases"]) == (1 if text_only else 3)
    before, after = (clip_distill.load(tmp_path / name, "cpu") for name in ("first", "next"))
    np.testing.assert_allclose(after.encode_texts(["red circle"]), before.encode_texts(["red circle"]), atol=1e-5)
    np.testing.assert_allclose(*(model.encode_images([tiny.create_image(1)]) for model in (before, after)), atol=1e-5)


def test_init_refuses_another_teachers_student_and_a_directory_without_one(
    finished_run, to_arguments, run_failing_command, tmp_path
):
    settings = {**remove_backbones(finished_run[0]), "out": tmp_path / "run", "init": finished_run[1]}
    assert "learned from" in run_failing_command(
        "train", *to_arguments({**settings, "teacher": tiny.write_clip(tmp_path / "other", 1)})
    )
    assert "holds no student" in run_failing_command("train", *to_arguments({**settings, "init": tmp_path / "other"}))
