import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import yaml
from outputs import read_metrics, read_weights

import clip_distill
from clip_distill.cli.main import main
from clip_distill.embeddings.cache import find_teacher_stores
from clip_distill.models.towers import DualEncoder
from clip_distill.training import head_init, schedule, trainer
from clip_distill.training.image_cache import ImageCache


@pytest.fixture(scope="module")
def resumable(base_config):
    return {**base_config, "epochs": 2, "train.checkpoint_seconds": 0, "train.dropout": 0.1}


@pytest.fixture(scope="module")
def finished(resumable, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    clip_distill.run(**resumable, out=directory / "run", cache=directory / "cache")
    return directory / "run"


def test_a_run_leaves_a_student_and_a_report_that_agree(finished, base_config):
    files = {path.name for path in finished.iterdir()} - {".lock"}
    assert files == {"student", "report.json", "report.html", "recipe.yaml", "metrics.jsonl", "run.json"} | {
        "seen.npz",
        "seen-thumbnails.npy",
        "examples.html",
    }
    report = json.loads((finished / "report.json").read_text())
    for pair in ("teacher", "student", "student_text", "student_image"):
        for direction in ("text_to_image", "image_to_text"):
            recall = report["retrieval"][pair][direction]
            assert 0 <= recall["r1"] <= recall["r5"] <= recall["r10"] <= 100
    assert f"{report['mean_recall']['student']:.1f}" in (finished / "report.html").read_text()
    assert report["speed"]["Student"]["text"]["whole"]["p50_ms"] > 0
    assert clip_distill.load(finished).space == clip_distill.load(base_config["teacher"]).space
    assert yaml.safe_load((finished / "recipe.yaml").read_text())["epochs"] == 2


def test_the_default_run_ends_on_contrastive_and_kl(finished):
    steps = [line for line in read_metrics(finished) if "loss" in line]
    assert list(dict.fromkeys(line["phase"] for line in steps)) == ["text", "image", "joint"]
    assert min(steps[-1]["contrastive"], steps[-1]["kl"]) > 0
    assert steps[-1]["logit_scale"] != steps[0]["logit_scale"]


def test_training_improves_on_the_ridge_initialization(base_config, tmp_path):
    images = sorted(base_config["data"].parent.glob("*.png"))
    expected = clip_distill.load(base_config["teacher"]).encode_images(images)

    def measure_error(steps):
        settings = {
            "train.phases": {"image": 1},
            "augment.crop": 1,
            "augment.flip": False,
            "loss": {"contrastive": 0, "links": 0},
        }
        clip_distill.run(**base_config, **settings, steps=steps, out=tmp_path / str(steps))
        return 1 - (clip_distill.load(tmp_path / str(steps)).encode_images(images) * expected).sum(1).mean()

    assert measure_error(150) < 0.7 * measure_error(1)


def test_nothing_private_ships(base_config, tmp_path):
    photos = shutil.copytree(base_config["data"].parent, tmp_path / "canary-folder")
    (photos / "0.png").rename(photos / "canary-file.png")
    table = (photos / "captions.csv").read_text().replace("\n0.png,", "\ncanary-file.png,canary-caption ")
    (photos / "captions.csv").write_text(table)
    models = {
        key: shutil.copytree(base_config[key], tmp_path / f"canary-{key}")
        for key in ("teacher", "image_model", "text_model")
    }
    clip_distill.run(**{**base_config, **models, "data": photos / "captions.csv"}, steps=3, out=tmp_path / "run")
    for path in [*(tmp_path / "run" / "student").iterdir(), tmp_path / "run" / "report.html"]:
        assert b"canary" not in path.read_bytes()


def test_other_embeddings_in_the_cache_change_no_weight(finished, resumable, base_config, tmp_path):
    cache = shutil.copytree(finished.parent / "cache", tmp_path / "shared")
    clip_distill.embed(
        teacher=base_config["teacher"],
        data=tiny.write_captioned_images(tmp_path / "other", 30, first_seed=500),
        cache=cache,
    )
    clip_distill.run(**resumable, out=tmp_path / "run", cache=cache)
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(finished), rtol=0, atol=0)


@pytest.mark.parametrize(("stop", "damaged"), [(("image", 11), False), (("joint", 1), True)])
def test_a_resumed_run_ends_with_the_uninterrupted_runs_weights(
    stop, damaged, finished, resumable, to_arguments, tmp_path, monkeypatch
):
    command = ["run", *to_arguments({**resumable, "out": tmp_path, "cache": finished.parent / "cache"})]
    step, steps_taken = trainer.Trainer.train_step, []

    def step_or_interrupt(self, phase, *rest):
        steps_taken.append((phase, self.state.step))
        if steps_taken[-1] == stop and steps_taken.count(stop) == 1:
            raise KeyboardInterrupt
        return step(self, phase, *rest)

    monkeypatch.setattr(trainer.Trainer, "train_step", step_or_interrupt)
    assert main(command) == 130
    if damaged:
        newest = max((tmp_path / "checkpoints").glob("*.pt"))
        newest.write_bytes(newest.read_bytes()[:1000])
    assert main(command) == 0
    assert len(steps_taken) - len(set(steps_taken)) == 1 + damaged
    torch.testing.assert_close(read_weights(tmp_path), read_weights(finished), rtol=0, atol=0)
    assert [line.get("loss") for line in read_metrics(tmp_path)] == [
        line.get("loss") for line in read_metrics(finished)
    ]


def test_a_loss_that_is_not_a_number_stops_the_run_and_a_good_checkpoint_survives(
    resumable, to_arguments, run_failing_command, tmp_path
):
    assert "The loss is nan" in run_failing_command(
        "run", *to_arguments({**resumable, "train.image_rate": 1e30, "out": tmp_path})
    )
    saved = torch.load(max((tmp_path / "checkpoints").glob("*.pt")), weights_only=True)
    assert all(tensor.isfinite().all() for tensor in saved["student"].values())


@pytest.fixture
def fake_clock(monkeypatch):
    """A fake clock, on which an embedded item and a training step each take a second."""
    time = type("Time", (), {"seconds": 0.0, "monotonic": lambda self: self.seconds})()
    encode, step = DualEncoder._encode_in_batches, trainer.Trainer.train_step

    def slow_encode(self, modality, items):
        time.seconds += len(items) * hasattr(self, "cache_id")
        return encode(self, modality, items)

    def slow_step(*arguments):
        time.seconds += 1
        return step(*arguments)

    for module in ("clock", "embeddings.cache"):
        monkeypatch.setattr(f"clip_distill.{module}.time", time)
    monkeypatch.setattr("clip_distill.recipes.time_estimate.measure_item_seconds", lambda *_: 1.0)
    monkeypatch.setattr(DualEncoder, "_encode_in_batches", slow_encode)
    monkeypatch.setattr(trainer.Trainer, "train_step", slow_step)


@pytest.mark.usefixtures("fake_clock")
def test_minutes_hold_when_the_teacher_cannot_embed_everything(base_config, tmp_path, capsys):
    report = clip_distill.run(**base_config, minutes=1.8, out=tmp_path)
    training = report["training"]
    assert report["seconds"]["budgeted"] == pytest.approx(108, rel=0.02)
    assert 0 < training["embedded"]["image"] < training["images"]
    assert 0 < training["embedded"]["text"] < training["texts"]
    assert training["phases"][0]["items"] > training["texts"]
    assert "It gets 54 s; the rest" in capsys.readouterr().err


@pytest.mark.usefixtures("fake_clock")
def test_the_text_tower_imputes_missing_targets_outside_the_cache(base_config, tmp_path, cache, monkeypatch):
    train, recorded = trainer.Trainer._train_phase, {}

    def record_and_train(self, phase, *rest):
        corpus = self.batch_source.corpus
        recorded[phase] = corpus.embeddings["text"], self.student.encode_texts(corpus.dataset.texts)
        train(self, phase, *rest)

    monkeypatch.setattr(trainer.Trainer, "_train_phase", record_and_train)
    embedded = clip_distill.train(**base_config, minutes=1.8, out=tmp_path / "run")["embedded"]["text"]
    (before, _), (after, students) = recorded["text"], recorded["image"]
    assert before.valid_mask.sum() == embedded < len(students)
    np.testing.assert_allclose(after[:], np.where(before.valid_mask[:, None], before[:], students), atol=1e-3)
    (store,) = find_teacher_stores(cache, clip_distill.load(tmp_path / "run"), "text")
    assert len(store) == embedded


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize(("max_fraction", "is_refitted"), [(0.9, True), (0.1, False)])
def test_the_image_head_is_refitted_only_if_few_images_are_embedded(
    max_fraction, is_refitted, base_config, tmp_path, monkeypatch
):
    fit_head, row_counts = head_init.fit_head, []
    monkeypatch.setattr(head_init, "_MAX_EMBEDDED_FRACTION", max_fraction)
    monkeypatch.setattr(head_init, "fit_head", lambda *args: row_counts.append(len(args[1])) or fit_head(*args))
    training = clip_distill.train(**base_config, minutes=1.8, out=tmp_path)
    assert sorted(row_counts[:2]) == sorted(training["embedded"].values())
    assert row_counts[2:] == ([training["images"]] if is_refitted else [])


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize("online", [False, True])
def test_only_an_online_teacher_lets_images_without_any_embedding_train(online, base_config, tmp_path, monkeypatch):
    load_image, loaded = ImageCache.load_image, set()
    monkeypatch.setattr(ImageCache, "load_image", lambda self, index: loaded.add(index) or load_image(self, index))
    settings = {"train.online_teacher": online, "train.phases": {"image": 1}, "teacher_share": 0.05}
    training = clip_distill.train(**base_config, **settings, minutes=1, out=tmp_path)
    assert (len(loaded) == training["images"]) == online


@pytest.mark.usefixtures("fake_clock")
def test_minutes_are_summed_over_resumes(base_config, tmp_path, monkeypatch):
    settings, step, steps_taken = (
        {**base_config, "minutes": 4, "train.checkpoint_seconds": 0, "out": tmp_path},
        trainer.Trainer.train_step,
        [],
    )

    def step_or_interrupt(*arguments):
        steps_taken.append(1)
        if len(steps_taken) == 70:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(trainer.Trainer, "train_step", step_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        clip_distill.run(**settings)
    report = clip_distill.run(**settings)
    assert len(steps_taken) + sum(report["training"]["embedded"].values()) == pytest.approx(240, abs=3)


def test_the_learning_rate_warms_up_and_ends_at_zero():
    rates = [schedule.compute_learning_rate_factor(progress, 0.05) for progress in np.linspace(0, 1, 101)]
    assert (rates[0], rates[-1], int(np.argmax(rates))) == (0, 0, 5)
