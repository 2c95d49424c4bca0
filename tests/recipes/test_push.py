"""`push`, and loading by name, against a mock of the hub."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard, constants
from mock_hub import REPOSITORY, serve_mock_hub

import clip_distill
from clip_distill.cli.main import main
from clip_distill.exporting.card_metadata import build_card_metadata
from clip_distill.exporting.model_card import write_model_card
from clip_distill.recipes.search_models import _find_teacher_names, load_model
from clip_distill.runtime.onnx_encoder import read_manifest
from clip_distill.server import triton_launcher
from clip_distill.students.factory import build_student
from clip_distill.students.serialization import save_student
from clip_distill.teachers.loading import load_teacher

STUDENT_FILES = ["README.md", "model.safetensors", "student.json", "tokenizer.json"]
TEACHER_NAME = "maker/teacher"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path, monkeypatch) as server:
        server.other_cards[TEACHER_NAME] = "---\nlicense: cc-by-nc-4.0\n---\n"
        yield server


def assert_same_embeddings(actual, expected):
    np.testing.assert_array_equal(
        *(clip_distill.load(model, "cpu").encode_texts(["a cat"]) for model in (actual, expected))
    )


@pytest.mark.parametrize("subdirectory", [".", "student", "export"])
def test_only_the_model_is_uploaded_to_a_private_repository(
    subdirectory, hub, exported_run, base_config, tmp_path, capsys
):
    run = shutil.copytree(exported_run, tmp_path / "run")
    export_files = [
        path.relative_to(run / "export").as_posix() for path in (run / "export").rglob("*") if path.is_file()
    ]
    for name in ("README.md", "student/README.md", "student/a.json", "export/.env", "export/reference/mine.png"):
        (run / name).write_text("confidential")
    assert main(["push", str(run / subdirectory), REPOSITORY]) == 0
    assert capsys.readouterr().out == f"{hub.endpoint}/{REPOSITORY}\n"
    assert hub.is_private
    files = hub.read_files()
    assert set(files) == set(export_files if subdirectory == "export" else STUDENT_FILES)
    secrets = ["confidential", "a red circle on the left", str(exported_run.parents[1]), base_config["data"].name]
    assert not [name for name, content in files.items() for secret in secrets if secret.encode() in content]
    assert f'clip_distill.load("{REPOSITORY}")' in files["README.md"].decode()
    assert_same_embeddings(REPOSITORY, run / subdirectory)


def test_a_push_deletes_the_earlier_model_and_keeps_other_files(hub, exported_run):
    clip_distill.push(exported_run / "export", REPOSITORY)
    clip_distill.load(REPOSITORY)
    (hub.repository_directory / "notes.txt").write_text("added on the hub")
    clip_distill.push(exported_run / "student", REPOSITORY)
    assert set(hub.read_files()) == {*STUDENT_FILES, "notes.txt"}
    assert hub.commit_count == 2
    assert_same_embeddings(REPOSITORY, exported_run / "student")


def test_a_public_repository_needs_the_option_on_every_push(hub, exported_run, run_failing_command):
    assert main(["push", str(exported_run), REPOSITORY, "--public"]) == 0
    assert hub.is_private is False
    assert "is public, so nothing was uploaded" in run_failing_command("push", exported_run / "export", REPOSITORY)
    assert sorted(hub.read_files()) == STUDENT_FILES


def test_a_private_repository_is_never_made_public(hub, exported_run, run_failing_command):
    hub.is_private = True
    assert "is private" in run_failing_command("push", exported_run, REPOSITORY, "--public")
    assert not hub.read_files()


def test_another_model_is_not_overwritten(hub, exported_run, run_failing_command):
    hub.is_private = True
    (hub.repository_directory / "model.safetensors").write_text("another model")
    assert "contains model.safetensors" in run_failing_command("push", exported_run, REPOSITORY)
    assert hub.commit_count == 0


def test_a_dry_run_and_bad_input_create_no_repository(hub, exported_run, run_failing_command, tmp_path):
    assert clip_distill.push(exported_run, REPOSITORY, dry_run=True) == {"files": STUDENT_FILES, "url": None}
    assert "OWNER/NAME, got 'model'" in run_failing_command("push", exported_run, "model")
    assert "no student.json" in run_failing_command("push", tmp_path, REPOSITORY)
    truncated = shutil.copytree(exported_run / "export" / "mobile", tmp_path / "truncated")
    (truncated / "text.onnx").write_text("truncated")
    assert "text.onnx is truncated" in run_failing_command("push", truncated, REPOSITORY)
    hub.error_code = "RepoNotFound"
    assert "token with write access" in run_failing_command("push", exported_run, REPOSITORY)
    assert hub.is_private is None


def test_a_student_initialized_from_the_teacher_has_its_license(hub, base_config, tmp_path):
    teacher = load_teacher(str(base_config["teacher"]), torch.device("cpu"), "fp32")
    save_student(build_student(None, "teacher", teacher, TEACHER_NAME, 16), tmp_path / "student")
    clip_distill.push(tmp_path / "student", REPOSITORY)
    assert hub.card_metadata == {
        "base_model": [TEACHER_NAME],
        "base_model_relation": "finetune",
        "license": "cc-by-nc-4.0",
        "pipeline_tag": "zero-shot-image-classification",
        "tags": ["clip", "clip-distill"],
    }


def test_an_export_has_its_teachers_license_once_that_card_is_available(hub, exported_run, tmp_path):
    directory = shutil.copytree(exported_run / "export", tmp_path / "export")
    manifest = {**read_manifest(directory), "sources": dict.fromkeys(["teacher", "image", "text"], TEACHER_NAME)}
    (directory / "export.json").write_text(json.dumps(manifest))
    write_model_card(directory, manifest, [])
    assert ModelCard.load(directory / "README.md").data.license == "unknown"
    clip_distill.push(directory, REPOSITORY)
    assert (hub.card_metadata["license"], hub.card_metadata["library_name"]) == ("cc-by-nc-4.0", "onnx")
    write_model_card(directory, manifest, [])  # the push has cached the teacher's card
    card = ModelCard.load(directory / "README.md")
    assert card.data.license == "cc-by-nc-4.0"
    assert f"| Image tower | {TEACHER_NAME} | cc-by-nc-4.0 |" in card.text


def test_the_metadata_lists_every_license_and_only_repositories_as_bases():
    sources = {"teacher": "ViT-B-32:openai", "image": "maker/image", "text": "maker/text"}
    custom_license = {"license": "other", "license_name": "research-only", "license_link": "LICENSE"}
    assert build_card_metadata(sources, {"teacher": {}, "image": custom_license, "text": {"license": ["mit"]}}) == {
        "license": ["unknown", "other", "mit"],
        "license_name": "research-only",
        "base_model": ["maker/image", "maker/text"],
        "base_model_relation": "finetune",
    }


def test_an_export_loads_by_name_without_torch_or_its_extras_and_then_offline(hub, exported_run, monkeypatch):
    clip_distill.push(exported_run / "export", REPOSITORY)
    script = f"import sys, clip_distill; clip_distill.load({REPOSITORY!r}).encode_texts(['a']); print(*sys.modules)"
    environment = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    environment |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    assert (
        "torch"
        not in subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True).split()
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_embeddings(f"hf-hub:{REPOSITORY}", exported_run / "export")
    assert [path.name for path in clip_distill.load(REPOSITORY).graph_paths["text"].parent.glob("*/")] == []


def test_commands_take_the_name_of_an_export(hub, exported_run, base_config, tmp_path, run_failing_command):
    clip_distill.push(exported_run / "export", REPOSITORY)
    clip_distill.index(REPOSITORY, data=base_config["data"], out=tmp_path / "index")
    assert clip_distill.Searcher(tmp_path / "index").describe()["model"] == REPOSITORY
    assert len(clip_distill.search(tmp_path / "index", "a red circle", top=2)) == 2
    settings = {
        key: value for key, value in base_config.items() if key.startswith(("data", "teacher", "report", "device"))
    }
    report = clip_distill.evaluate(REPOSITORY, out=tmp_path / "report", **settings)
    assert "Export" in report["speed"]
    assert "an export already" in run_failing_command("export", REPOSITORY, "--out", tmp_path / "export")


def test_serve_and_the_teacher_lookup_take_the_name_of_an_export(hub, exported_run, tmp_path, monkeypatch):
    directory = shutil.copytree(exported_run / "export", tmp_path / "export")
    manifest = {**read_manifest(directory), "sources": {"teacher": TEACHER_NAME}}
    (directory / "export.json").write_text(json.dumps(manifest))
    clip_distill.push(directory, REPOSITORY)
    assert list(_find_teacher_names(load_model(REPOSITORY, "cpu"), None)) == [TEACHER_NAME]
    served_manifests = []
    monkeypatch.setattr(triton_launcher, "run_triton", lambda path, *_: served_manifests.append(read_manifest(path)))
    clip_distill.serve(REPOSITORY)
    assert served_manifests == [manifest]


def test_a_teacher_still_loads_by_name(hub, base_config):
    shutil.copytree(base_config["teacher"], hub.repository_directory, dirs_exist_ok=True)
    assert_same_embeddings(REPOSITORY, base_config["teacher"])


def test_a_name_without_the_hub_client_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(clip_distill.ClipDistillError, match="pip install huggingface_hub"):
        clip_distill.load(REPOSITORY)
