import re
import shutil
import zipfile
from pathlib import Path

import pytest

import clip_distill
from clip_distill.exporting import exporter
from clip_distill.exporting.directory import require_replaceable


@pytest.fixture
def export_directory(exported_run, tmp_path):
    return shutil.copytree(exported_run / "export", tmp_path / "export")


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.mark.parametrize(
    "relative_path",
    ["reference/mine.png", "mobile/image.ort", "forms/text.mine.onnx", "triton/text/2", "open_clip/README.md"],
)
def test_a_user_file_in_a_subdirectory_is_named_and_preserved(
    relative_path, export_directory, exported_run, run_failing_command
):
    require_replaceable(export_directory)
    user_file = create_file(export_directory / relative_path)
    assert f"contains {relative_path}," in run_failing_command("export", exported_run, "--out", export_directory)
    assert user_file.read_text() == "mine"


def test_a_released_export_is_replaceable_until_it_has_a_user_file(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "released" / "e2dadaa.zip") as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith("finished/export/")])
    directory = tmp_path / "finished" / "export"
    # The Triton repository of that release, after a server has imported it.
    for name in ("images.py", "runtime.py", "__pycache__/images.cpython-312.pyc"):
        create_file(directory / "triton/text/1/clip_distill/students" / name)
    require_replaceable(directory)
    create_file(directory / "reference" / "mine.png")
    with pytest.raises(clip_distill.ClipDistillError, match=re.escape("reference/mine.png")):
        require_replaceable(directory)


def test_the_export_json_of_another_tool_is_not_replaceable(tmp_path):
    create_file(tmp_path / "export.json")
    with pytest.raises(clip_distill.ClipDistillError, match=re.escape("contains export.json")):
        require_replaceable(tmp_path)


def test_a_user_file_added_during_the_export_is_preserved(export_directory, base_config, monkeypatch):
    user_file = export_directory / "reference" / "mine.png"
    monkeypatch.setattr(exporter, "write_model_card", lambda *_: create_file(user_file))
    with pytest.raises(clip_distill.ClipDistillError, match=re.escape("reference/mine.png")):
        clip_distill.export(base_config["teacher"], out=export_directory, threads=1)
    assert user_file.read_text() == "mine"


@pytest.mark.parametrize("data_path", [".", "reference"])
def test_an_output_directory_with_the_data_is_refused(data_path, export_directory, exported_run, run_failing_command):
    options = ("--data", export_directory / data_path, "--out", export_directory)
    assert "is or contains --data" in run_failing_command("export", exported_run, *options)
