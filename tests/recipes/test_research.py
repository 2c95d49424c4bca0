import json
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import tiny
import torch
from outputs import read_metrics, read_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clip_distill
from clip_distill.recipes import schema

PACKAGED = sorted(Path(schema.__file__).parent.glob("*.yaml"))
TEXTS = ["a red circle", "The BLUE square, on the left!"]


def write_architecture(directory, vision):
    path = directory / "architecture.json"
    path.write_text(json.dumps({"embed_dim": 24, "vision_cfg": vision, "text_cfg": tiny.OPEN_CLIP_TEXT}))
    return path


def remove_backbones(base_config, *keys):
    return {key: value for key, value in base_config.items() if key not in ("image_model", "text_model", *keys)}


@pytest.mark.parametrize("vision", [tiny.OPEN_CLIP_VIT, tiny.OPEN_CLIP_RESNET])
def test_a_teacher_from_scratch_learns_loads_in_open_clip_and_teaches(vision, base_config, tmp_path):
    settings = {
        "data": tiny.write_captioned_images(tmp_path / "photos", 240),
        "architecture": write_architecture(tmp_path, vision),
    }
    settings |= {
        "report.memory": False,
        "train.batch_size": 32,
        "train.rate_batch": 8,
        "augment": {"crop": 1, "flip": False, "jitter": 0},
    }
    report = clip_distill.train_teacher(
        **settings, val=tiny.write_captioned_images(tmp_path / "val", 96, 500), steps=150, out=tmp_path / "t"
    )
    assert report["retrieval"]["teacher"]["text_to_image"]["r1"] > 15  # chance is 6
    assert read_metrics(tmp_path / "t")[0].keys() & {"contrastive", "kl", "image_cosine", "text_bank"} == {
        "contrastive"
    }

    name = f"local-dir:{tmp_path / 't' / 'teacher'}"
    with torch.no_grad():
        stock = open_clip.create_model(name).eval().encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    np.testing.assert_allclose(clip_distill.load(tmp_path / "t", "cpu").encode_texts(TEXTS), stock, atol=0.02)
    assert clip_distill.train(**{**base_config, "teacher": tmp_path / "t"}, steps=3, out=tmp_path / "run")["embedded"][
        "text"
    ]


def test_a_teacher_needs_texts_and_a_plain_architecture(base_config, to_arguments, run_failing_command, tmp_path):
    command = ["train-teacher", "--data", base_config["data"], "--out", tmp_path]
    assert "has neither" in run_failing_command(*command, "--caption-column", "none")
    assert "CLIP's BPE" in run_failing_command(*command, "--architecture", "ViT-B-16-SigLIP")
    assert "small-resnet" in run_failing_command(*command, "--architecture", "ViT-Z")
    assert "is for distilling" in run_failing_command(*command, "--teacher", base_config["teacher"])


def test_a_student_of_an_open_clip_architecture_trains_all_its_weights_and_exports(base_config, tmp_path):
    settings = {**remove_backbones(base_config), "architecture": write_architecture(tmp_path, tiny.OPEN_CLIP_VIT)}
    settings["teacher"] = tiny.write_open_clip(tmp_path)
    export = {"export.form": "fp32", "export.extras": ["open_clip"]}
    clip_distill.run(**settings | export, steps=9, out=tmp_path / "run")
    clip_distill.train(**settings, steps=3, out=tmp_path / "short")
    longer, shorter = read_weights(tmp_path / "run"), read_weights(tmp_path / "short")
    assert all((longer[name] != shorter[name]).any() for name in longer)
    student, *copies = (
        clip_distill.load(tmp_path / "run" / part, "cpu") for part in ("", "export", "export/open_clip")
    )
    assert (student.embedding_dim, student.space) == (16, clip_distill.load(tmp_path).space)
    for copy in copies:
        np.testing.assert_allclose(copy.encode_texts(TEXTS), student.encode_texts(TEXTS), atol=0.02)
    assert str(tmp_path) not in (tmp_path / "run/student/student.json").read_text()


def test_backbones_from_scratch_need_no_weights(base_config, tmp_path):
    bare = {
        "image_model": tiny.write_image_backbone(tmp_path / "image"),
        "text_model": tiny.write_text_backbone(tmp_path / "text"),
    }
    for path in tmp_path.glob("*/model.safetensors"):
        path.unlink()
    assert clip_distill.train(**base_config | bare, pretrained=False, steps=3, out=tmp_path / "run")["phases"]


def test_a_custom_loss_is_logged_and_trains(base_config, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "def first_axis(step):\n    return {side: 100 * (1 - v[:, 0]).mean() for side, v in step.student.items()}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    settings = {"loss.custom": "mine:first_axis", "train.phases": {"text": 1}, "train.text_rate": 0.05}
    clip_distill.train(**base_config, **settings, steps=40, out="run")
    assert read_metrics(tmp_path / "run")[0]["custom_text"] > 0
    assert clip_distill.load("run").encode_texts(TEXTS)[:, 0].min() > 0.9


@pytest.mark.parametrize(
    ("name", "message"), [("absent:loss", "Cannot import"), ("math:sqrt", "failed"), ("builtins:id", "scalar tensor")]
)
def test_a_loss_that_cannot_be_used_is_one_error(
    name, message, base_config, to_arguments, run_failing_command, tmp_path
):
    assert message in run_failing_command(
        "train", *to_arguments({**base_config, "loss.custom": name, "steps": 3, "out": tmp_path})
    )


def test_the_ridge_initialization_the_bank_and_the_selection_split_can_be_switched_off(base_config, tmp_path):
    off = {"train.ridge": False, "loss.bank": 0, "split.selection": 0, "clean.mismatched": "keep"}
    report = clip_distill.run(**base_config, **off, steps=3, out=tmp_path)
    assert report["training"]["images"] + report["gallery"]["images"] == 72
    assert not any("bank" in key for line in read_metrics(tmp_path) for key in line)
    assert not read_weights(tmp_path)["text.head.centre"].any()


@pytest.mark.parametrize("path", PACKAGED, ids=lambda path: path.stem)
def test_a_packaged_recipe_is_valid_and_opens_with_its_command_hardware_and_result(path):
    assert schema.make_recipe(path.stem, {}).overrides
    command, *rest = (line for line in path.read_text().splitlines() if line.startswith("#"))
    assert "clip-distill " in command or "accelerate launch " in command
    assert {"# Hardware", "# Result"} <= {line.partition(":")[0] for line in rest}


@pytest.mark.parametrize(
    ("name", "terms"),
    [("clip-kd", {"image_cosine", "text_cosine", "interactive"}), ("contrastive-kl", set())],
)
def test_the_papers_recipes_use_their_terms_alone(name, terms, base_config, tmp_path):
    clip_distill.train(name, **base_config, steps=1, out=tmp_path)
    line = read_metrics(tmp_path)[0]
    assert line.keys() - {"phase", "step", "seconds", "rate", "logit_scale", "loss"} == {"contrastive", "kl", *terms}
    assert (clip_distill.load(tmp_path).space == clip_distill.load(base_config["teacher"]).space) == bool(terms)


def test_tensorboard_gets_the_logged_metrics(base_config, tmp_path):
    clip_distill.train(**base_config, steps=60, log_with="tensorboard", out=tmp_path)
    events = EventAccumulator(str(tmp_path / "clip-distill")).Reload()
    logged = [line["loss"] for line in read_metrics(tmp_path) if line["phase"] == "image" and "loss" in line]
    assert [event.value for event in events.Scalars("image/loss")] == pytest.approx(logged)
    assert events.Scalars("image/loss")[0].step == events.Scalars("selection/mean recall")[0].step > 0


def test_a_tracker_that_is_not_installed_is_named(
    base_config, to_arguments, run_failing_command, tmp_path, monkeypatch
):
    monkeypatch.setattr("clip_distill.recipes.process_setup.get_available_trackers", list)
    assert "pip install mlflow" in run_failing_command(
        "train", *to_arguments({**base_config, "log_with": "mlflow", "out": tmp_path})
    )
