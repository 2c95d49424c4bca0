import json

import numpy as np
import pytest
import tiny
import yaml
from forking import run_two_ranks

import clip_distill
from clip_distill.eval.agreement import compute_mean_cosine
from clip_distill.recipes import auto_probe, auto_stage
from clip_distill.recipes.schema import make_recipe
from clip_distill.students.presets import STUDENT_PRESETS


@pytest.fixture
def settings(base_config, monkeypatch):
    for preset in ("tiny", "default", "balanced"):
        monkeypatch.setitem(STUDENT_PRESETS, preset, (str(base_config["image_model"]), str(base_config["text_model"])))
    # A random teacher's recall is chance, so the retention is replaced by the cosine.
    monkeypatch.setattr(auto_probe, "simulate_retention", lambda *arguments: compute_mean_cosine(*arguments[-2:]) ** 50)
    return {**base_config, "student": "auto", "image_model": None, "text_model": None}


def read_towers(run_directory):
    recipe = yaml.safe_load((run_directory / "recipe.yaml").read_text())
    return recipe["image_model"], recipe["image_size"], recipe["text_model"]


def test_a_resume_keeps_the_chosen_towers(settings, interrupt_training, monkeypatch, tmp_path):
    settings |= {"min_kept": 0.99, "steps": 4, "out": tmp_path / "run"}
    interrupt_training(2, **settings)
    assert read_towers(tmp_path / "run") == ("reduced-teacher", 32, "teacher")
    monkeypatch.setattr(auto_stage, "select_towers", None)
    summary = clip_distill.train(**settings | {"min_kept": 0.5})
    assert [(phase["phase"], phase["steps"]) for phase in summary["phases"]] == [("image", 4)]
    assert clip_distill.load(tmp_path / "run", "cpu").image.preprocess.size == 32


def test_without_labels_the_image_tower_is_scored_on_every_probe_image(settings, monkeypatch, tmp_path):
    image_counts = []

    def record_image_counts(_, teacher, images):
        image_counts.append((len(images), len(teacher.images)))
        return 0.0

    monkeypatch.setattr(auto_probe, "_PROBE_ITEM_COUNT", 8)
    monkeypatch.setattr(auto_probe, "measure_image_retention", record_image_counts)
    clip_distill.train(**settings, caption_column="none", label={"vocabulary": 100}, steps=1, out=tmp_path / "run")
    assert image_counts
    assert all(embedded_count == set_size > 8 for embedded_count, set_size in image_counts)


def test_the_search_counts_toward_the_minutes(settings, tmp_path):
    clip_distill.train(**settings, min_kept=0.99, minutes=0.02, out=tmp_path / "run")
    state = json.loads((tmp_path / "run" / "run.json").read_text())
    assert 0 < state["search_seconds"] < state["seconds"]


def test_a_teacher_that_cannot_be_reduced_gets_a_backbone(settings, base_config, tmp_path):
    teacher = tiny.write_open_clip(tmp_path, tiny.OPEN_CLIP_RESNET)
    clip_distill.train(**settings | {"teacher": teacher}, steps=2, out=tmp_path / "run")
    assert read_towers(tmp_path / "run") == (str(base_config["image_model"]), None, "teacher")


def test_an_impossible_limit_is_refused_and_leaves_no_run(settings, base_config, tmp_path):
    settings |= {"text_model": base_config["text_model"], "steps": 2, "out": tmp_path / "run"}
    with pytest.raises(clip_distill.ClipDistillError, match=r"No text tower runs in 0\.001 ms.*--max-latency-ms \d"):
        clip_distill.train(**settings, max_latency_ms=0.001)
    assert not (tmp_path / "run" / "run.json").exists()


def test_two_processes_agree_on_the_towers_without_captions(base_config, to_arguments, tmp_path):
    settings = {key: value for key, value in base_config.items() if not key.endswith("_model")}
    settings |= {"student": "auto", "image_size": 16, "caption_column": "none", "steps": 2, "out": tmp_path / "run"}
    assert run_two_ranks(["train", *to_arguments(settings)]).count("Chose ") == 1
    assert np.isfinite(clip_distill.load(tmp_path / "run", "cpu").encode_images([tiny.create_image(0)])).all()


def test_a_dry_run_embeds_nothing(settings, cache, tmp_path):
    assert "image 2 steps" in clip_distill.run(**settings, steps=2, out=tmp_path / "run", dry_run=True)["plan"]
    assert not list(cache.rglob("keys.bin"))


def test_limits_need_the_auto_student(base_config, tmp_path):
    with pytest.raises(clip_distill.ClipDistillError, match="need student auto, got 'default'"):
        clip_distill.train(**base_config, max_size_mb=50, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"max_size_mb": 5}, True), ({"max_latency_ms": 3}, True), ({"max_size_mb": 6, "max_latency_ms": 4}, False)],
)
def test_an_export_beyond_a_limit_is_reported(limits, expected, capsys):
    forms = {"image": {"fp16": {"ms": 4.0, "bytes": 4e6}}, "text": {"int8": {"ms": 1.0, "bytes": 2e6}}}
    result = {"forms": forms, "kept": {"image": "fp16", "text": "int8"}}
    auto_stage.warn_of_exceeded_limits(result, make_recipe(None, {"student": "auto", **limits}))
    assert ("it takes 6 MB, and up to 4.0 ms" in capsys.readouterr().err) == expected
