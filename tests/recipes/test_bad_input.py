import errno
import shutil

import pytest
import tiny
import torch
from filelock import FileLock

import clip_distill
from clip_distill.recipes.schema import make_recipe


@pytest.fixture
def run_failing(base_config, to_arguments, run_failing_command, tmp_path):
    return lambda **overrides: run_failing_command(
        "run", *to_arguments({**base_config, "steps": 3, "out": tmp_path / "run", **overrides})
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": "nowhere.csv"}, "nowhere.csv does not exist"),
        ({"caption_column": "words"}, "no column 'words'; its columns are image, caption"),
        ({"image_column": "jpeg"}, "no column 'jpeg'"),
        ({"teacher": "nobody/nothing"}, "Cannot find the model nobody/nothing"),
        ({"teacher": "siglip"}, "Unknown model siglip"),
        ({"image_model": "mobilenet9"}, "Cannot load the image model mobilenet9"),
        ({"text_model": "./nowhere"}, "./nowhere is not a directory"),
        ({"student": "huge"}, "unknown student 'huge'"),
        ({"minutes": 5}, "only one of minutes, epochs and steps"),
        ({"steps": "many"}, "Bad value 'many' for steps"),
        ({"image_root": "/nowhere"}, "72 of 72 images"),
    ],
)
def test_invalid_setting_is_reported_before_the_run_directory_is_claimed(overrides, message, run_failing, tmp_path):
    assert message in run_failing(**overrides)
    assert not (tmp_path / "run" / "run.json").exists()


def test_recipe_file_errors_name_the_key_or_the_line(run_failing_command, tmp_path):
    (tmp_path / "r.yaml").write_text("train:\n  batch_sise: 8\n")
    assert "Did you mean 'train.batch_size'" in run_failing_command("run", tmp_path / "r.yaml")
    (tmp_path / "r.yaml").write_text("train:\n  learning_rate: 0.001\n")
    assert "Did you mean 'train.image_rate' or 'train.text_rate'?" in run_failing_command("run", tmp_path / "r.yaml")
    (tmp_path / "r.yaml").write_text("minutes: [5\n")
    assert "line 2" in run_failing_command("run", tmp_path / "r.yaml")


def test_overrides_take_precedence_and_replace_the_training_budget():
    recipe = make_recipe("demo", {"epochs": 2, "augment": {"crop": 0.5}})
    assert (recipe.minutes, recipe.epochs, recipe.augment.crop, recipe.augment.flip) == (None, 2, 0.5, False)


def test_dataset_too_small_to_split_is_rejected(run_failing, tmp_path):
    assert "Too few images to split: 6 in all" in run_failing(data=tiny.write_captioned_images(tmp_path / "few", 6))


def test_an_unreadable_image_is_skipped_counted_and_listed(base_config, tmp_path):
    photos = shutil.copytree(base_config["data"].parent, tmp_path / "photos")
    (photos / "3.png").write_bytes((photos / "3.png").read_bytes()[:200])
    (photos / "4.png").unlink()
    report = clip_distill.run(**{**base_config, "data": photos / "captions.csv"}, steps=3, out=tmp_path / "run")
    assert report["problems"] == {"unreadable images": 2}
    problem_list = (tmp_path / "run" / "problems.txt").read_text()
    assert "3.png: image file is truncated" in problem_list
    assert "4.png: No such file" in problem_list


@pytest.mark.parametrize("option", ["out", "cache"])
def test_uncreatable_directory_is_reported(option, run_failing, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write" in run_failing(**{option: tmp_path / "file" / "directory"})


def test_insufficient_disk_space_is_reported_before_teacher_inference(run_failing, cache, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "has 1 MB free" in run_failing()
    assert [path.stat().st_size for path in cache.rglob("keys.bin")] == [0, 0]


def test_full_disk_leaves_no_partial_checkpoint(run_failing, tmp_path, monkeypatch):
    def save_to_full_disk(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", save_to_full_disk)
    assert "No space left on device). Free some disk space" in run_failing(**{"train.checkpoint_seconds": 0})
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["corpus.npz"]


def test_directory_of_a_different_run_is_not_modified(base_config, run_failing, tmp_path):
    def read_contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    report = clip_distill.run(**base_config, steps=3, out=tmp_path / "run")
    before = read_contents()
    assert "steps was 3 and is now 4" in run_failing(steps=4)
    assert "the training data differs" in run_failing(
        data=tiny.write_captioned_images(tmp_path / "other", first_seed=100)
    )
    assert "the teacher differs" in run_failing(teacher=tiny.write_clip(tmp_path / "teacher", seed=1))
    assert clip_distill.run(**base_config, steps=3, out=tmp_path / "run") == report
    assert read_contents() == before


def test_unrelated_report_is_not_overwritten(run_failing, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "already holds a report.html" in run_failing(out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_locked_run_directory_is_rejected(run_failing, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "Another run is using" in run_failing(out=tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (2, 0.5, 1e-3)),
        ({"student": "text-only", "prune.width": 1}, (2, 1, 1e-3)),
        ({"prune.layers": 6}, (6, 1, 2e-4)),
        ({"text_model": "bert"}, (None, 1, 2e-4)),
        ({"student": "tiny", "prune.layers": 6}, (6, 1, 8e-4)),
    ],
)
def test_preset_pruning_and_learning_rate_apply_only_to_the_preset_text_tower(overrides, expected):
    recipe = make_recipe(None, overrides)
    assert (recipe.prune.layers, recipe.prune.width, recipe.train.text_rate) == expected
