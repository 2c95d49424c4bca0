import shutil
import subprocess
import sys

import pytest
import tiny

import clip_distill
from clip_distill.cli.main import main
from clip_distill.data.validation import LEAKED_IMAGES
from clip_distill.recipes.commands.resolve import resolve_recipe_with_data
from clip_distill.recipes.inputs import read_inputs


@pytest.fixture
def tables(tmp_path):
    """A training table of 40 images and a validation table of 10, one of which duplicates a training image."""
    train_table = tiny.write_captioned_images(tmp_path / "train", 40)
    val_table = tiny.write_captioned_images(tmp_path / "val", 10, 100)
    shutil.copy(tmp_path / "train" / "0.png", tmp_path / "val" / "100.png")
    return {"data": train_table, "val": val_table}


def test_check_counts_every_problem_with_examples_and_escapes_control_characters(tmp_path, capsys):
    table = tiny.write_captioned_images(tmp_path)
    (tmp_path / "0.png").write_text("invalid")
    shutil.copy(tmp_path / "1.png", tmp_path / "2.png")
    table.write_text(table.read_text() + ",no image\n3.png,\n\x1b[2J.png,escape\n")
    assert main(["check", "--data", str(table)]) == 0
    stdout = capsys.readouterr().out
    for line in ("Unreadable images: 2", "0.png: not an image", "Copies of another image: 1", "Empty captions: 1"):
        assert line in stdout
    assert f"Rows without an image: 1\n  {table} line 146" in stdout
    assert "\x1b" not in stdout


def test_check_does_not_import_torch(base_config):
    code = "import sys, clip_distill; clip_distill.check(data=sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, base_config["data"]]).returncode == 0


@pytest.mark.parametrize("options", [["data"], ["data", "val"]])
def test_check_reports_the_same_split_and_problems_as_a_run(options, tables):
    for table in tables.values():
        table.write_text(table.read_text() + ",no image\n")
    settings = {option: tables[option] for option in options}
    result = clip_distill.check(**settings)
    inputs = read_inputs(resolve_recipe_with_data(None, settings))
    expected_split = {name: len(getattr(inputs.splits, name).image_refs) for name in ("train", "selection", "val")}
    assert result["split"] == expected_split
    assert result["problems"] == inputs.problems
    assert len(result["problems"]["rows without an image"]) == len(options)


def test_check_prints_the_val_layout_split_and_leaked_images(tables, tmp_path, capsys):
    assert main(["check", "--data", str(tables["data"]), "--val", str(tables["val"]), "--split.selection", "0"]) == 0
    stdout = capsys.readouterr().out
    assert f"{tables['val']}: a table" in stdout
    assert "10  images in --val" in stdout
    assert "With --val, a run trains on 39 images, selects on 0 and reports on 10." in stdout
    assert f"{LEAKED_IMAGES.capitalize()}: 1\n  {tmp_path / 'train' / '0.png'}" in stdout


def test_check_lists_val_rows_after_training_rows(tables):
    train_rows, val_rows = (clip_distill.check(data=table, rows=True)["rows"] for table in tables.values())
    assert (len(train_rows), len(val_rows)) == (80, 20)
    assert clip_distill.check(**tables, rows=True)["rows"] == train_rows + val_rows


def test_max_unreadable_applies_to_val_separately(tables, tmp_path, run_failing_command):
    (tmp_path / "val" / "101.png").unlink()  # 10% of --val, but 2% of all images
    error = run_failing_command("check", "--data", tables["data"], "--val", tables["val"])
    assert f"1 of 10 images in {tables['val']} cannot be read" in error


def test_check_fails_if_val_contains_every_training_image(tables, run_failing_command):
    assert "40 of them also in --val" in run_failing_command("check", "--data", tables["data"], "--val", tables["data"])
