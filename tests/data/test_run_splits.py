"""A run honors the train, val and test splits that its data declares."""

from pathlib import Path

import pytest
import tiny

import clip_distill
from clip_distill.data.sources import read_dataset
from clip_distill.data.splits import sample_selection_split
from clip_distill.recipes.inputs import read_evaluation_sets, read_inputs
from clip_distill.recipes.schema import build_recipe

SEEDS = {"train": range(30), "val": range(30, 36), "test": range(36, 44)}


def write_splits(directory, *names):
    for name in names:
        for seed in SEEDS[name]:
            (class_directory := directory / name / ("cat", "dog")[seed % 2]).mkdir(parents=True, exist_ok=True)
            tiny.create_image(seed).save(class_directory / f"{seed}.png")
    return directory


def get_seeds(*datasets):
    return sorted(int(Path(ref.path).stem) for dataset in datasets for ref in dataset.image_refs)


@pytest.mark.parametrize(("held_out", "expected"), [(["val", "test"], "val"), (["val"], "val"), (["test"], "test")])
def test_a_run_trains_on_train_and_reports_on_val_or_else_test(held_out, expected, tmp_path, capsys):
    data = write_splits(tmp_path / "data", "train", *held_out)
    recipe = build_recipe({"data": data}, {})
    splits = read_inputs(recipe).splits
    assert get_seeds(splits.train, splits.selection) == list(SEEDS["train"])
    assert get_seeds(splits.val) == get_seeds(*read_evaluation_sets(recipe).values()) == list(SEEDS[expected])
    capsys.readouterr()
    assert clip_distill.check(data=data)["split"]["val"] == len(SEEDS[expected])
    assert f"30 images of train, and the report uses {len(SEEDS[expected])} of {expected}." in capsys.readouterr().err


def test_val_option_replaces_the_declared_split_which_stays_out_of_training(tmp_path):
    data, val = write_splits(tmp_path / "data", "train", "val"), write_splits(tmp_path / "other", "test")
    splits = read_inputs(build_recipe({"data": data, "val": val}, {})).splits
    assert get_seeds(splits.train, splits.selection) == list(SEEDS["train"])
    assert get_seeds(splits.val) == list(SEEDS["test"])


def test_copies_of_val_and_test_images_are_excluded_from_training(tmp_path):
    data = write_splits(tmp_path / "data", "train", "val", "test")
    for seed in (30, 36):
        tiny.create_image(seed, (96, 80)).save(data / "train" / "cat" / f"{seed}.jpg")
    splits = read_inputs(build_recipe({"data": data}, {})).splits
    assert get_seeds(splits.train, splits.selection) == list(SEEDS["train"])
    assert sorted(Path(ref.path).name for ref in splits.leaked_images) == ["30.jpg", "36.jpg"]


def test_export_selects_on_train_only(tmp_path, cache):
    recipe = build_recipe({"data": write_splits(tmp_path / "data", "train", "val", "test")}, {})
    dataset, _ = read_dataset(recipe.data, recipe, cache)
    assert get_seeds(sample_selection_split(dataset, 250)) == list(SEEDS["train"])


@pytest.mark.parametrize("option", ["--data", "--val"])
def test_out_equal_to_a_data_directory_is_refused(option, tmp_path, run_failing_command):
    sources = {"--data": write_splits(tmp_path / "a", "train"), "--val": write_splits(tmp_path / "b", "val")}
    (tmp_path / "link").symlink_to(sources[option])
    arguments = [part for pair in sources.items() for part in pair]
    assert f"is the directory of {option}" in run_failing_command("run", *arguments, "--out", tmp_path / "link")
    assert len(list(sources[option].iterdir())) == 1
