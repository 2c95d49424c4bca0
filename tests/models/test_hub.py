"""Model names, and downloads from a local mock of the hub."""

import json
import shutil

import huggingface_hub
import numpy as np
import open_clip
import pytest
import tiny
import torch
from huggingface_hub import constants
from mock_hub import REPOSITORY, serve_mock_hub
from safetensors.torch import load_file

from clip_distill import ClipDistillError
from clip_distill.models.hub import get_public_name, limit_hub_timeouts, resolve_model_directory
from clip_distill.students.factory import build_student
from clip_distill.teachers.loading import load_teacher


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path, monkeypatch) as server:
        yield server


def write_files(directory, *names):
    for name in names:
        (directory / name).write_text(name)


def list_weight_files(directory):
    return sorted(path.name for path in directory.iterdir() if path.suffix in (".safetensors", ".bin"))


def load_on_cpu(name):
    return load_teacher(str(name), torch.device("cpu"), "fp32")


def assert_same_teacher(actual, expected):
    assert actual.space == expected.space
    np.testing.assert_array_equal(actual.encode_texts(["a cat"]), expected.encode_texts(["a cat"]))


@pytest.mark.parametrize("constant", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_model_downloads_with_a_timeout_of_decades(constant, hub, monkeypatch):
    write_files(hub.repository_directory, "config.json", "model.safetensors")
    monkeypatch.setattr(constants, constant, 1_500_000_000)
    assert (resolve_model_directory(REPOSITORY) / "model.safetensors").read_text() == "model.safetensors"


def test_an_interrupted_sharded_download_is_completed_and_then_works_offline(hub, monkeypatch):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    write_files(hub.repository_directory, "config.json", "model.safetensors.index.json", "pytorch_model.bin", *shards)
    with limit_hub_timeouts():
        huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=["*.json", shards[0]])
    directory = resolve_model_directory(REPOSITORY, prefer_open_clip=True)
    assert list_weight_files(directory) == shards
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model_directory(REPOSITORY) == directory


@pytest.mark.parametrize(
    ("missing_name", "expected_library"),
    [(None, "open_clip"), ("open_clip_pytorch_model.bin", "transformers"), ("open_clip_config.json", "transformers")],
)
def test_a_repository_in_both_formats_pairs_a_config_with_its_own_weights(
    missing_name, expected_library, hub, tmp_path
):
    for library, write_teacher in {"open_clip": tiny.write_open_clip, "transformers": tiny.write_clip}.items():
        (tmp_path / library).mkdir()
        write_teacher(tmp_path / library)
    safetensors_path = tmp_path / "open_clip" / "open_clip_model.safetensors"
    torch.save(load_file(safetensors_path), safetensors_path.with_name("open_clip_pytorch_model.bin"))
    safetensors_path.unlink()
    for library in ("open_clip", "transformers"):
        shutil.copytree(tmp_path / library, hub.repository_directory, dirs_exist_ok=True)
    if missing_name:
        (hub.repository_directory / missing_name).unlink()
    expected = load_on_cpu(tmp_path / expected_library)
    assert_same_teacher(load_on_cpu(REPOSITORY), expected)
    assert_same_teacher(load_on_cpu(hub.repository_directory), expected)
    snapshot = resolve_model_directory(REPOSITORY, prefer_open_clip=True)
    assert list_weight_files(snapshot) == list_weight_files(tmp_path / expected_library)


def test_a_backbone_gets_its_own_weights_from_a_repository_in_both_formats(hub):
    open_clip_files = ["open_clip_config.json", "open_clip_model.safetensors"]
    write_files(hub.repository_directory, "config.json", "pytorch_model.bin", *open_clip_files)
    assert list_weight_files(resolve_model_directory(REPOSITORY)) == ["pytorch_model.bin"]


def test_the_sentence_transformers_layout_loads(hub, base_config):
    model_directory = shutil.copytree(base_config["teacher"], hub.repository_directory / "0_CLIPModel")
    # The published repositories have the processor config of transformers 4.
    legacy_config = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 36, "crop_size": 32, "resample": 3}
    (model_directory / "preprocessor_config.json").write_text(json.dumps(legacy_config))
    write_files(hub.repository_directory, "modules.json", "config_sentence_transformers.json")
    expected = load_on_cpu(base_config["teacher"])
    for name in (REPOSITORY, hub.repository_directory):
        teacher = load_on_cpu(name)
        assert_same_teacher(teacher, expected)
        assert teacher.image.preprocess == expected.image.preprocess


@pytest.mark.parametrize(("error_code", "expected"), [("GatedRepo", "Accept its terms"), ("RepoNotFound", "private")])
def test_a_denied_download_gives_advice_about_a_token(error_code, expected, hub):
    write_files(hub.repository_directory, "config.json", "model.safetensors")
    hub.error_code = error_code
    with pytest.raises(ClipDistillError, match=f"{expected}.*`hf auth login` or set HF_TOKEN"):
        resolve_model_directory(REPOSITORY)


def test_a_gated_open_clip_tag_gives_advice_about_a_token(hub, monkeypatch):
    hub.error_code = "GatedRepo"
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED["ViT-B-32"], "gated", {"hf_hub": f"{REPOSITORY}/"})
    with pytest.raises(ClipDistillError, match=r"ViT-B-32:gated is in a gated repository.*HF_TOKEN"):
        load_on_cpu("ViT-B-32:gated")


@pytest.mark.parametrize("modality", ["image", "text"])
def test_a_backbone_name_may_have_a_source_prefix(modality, hub, base_config):
    shutil.copytree(base_config[f"{modality}_model"], hub.repository_directory, dirs_exist_ok=True)
    names = {role: f"local-dir:{base_config[f'{role}_model']}" for role in ("image", "text")}
    names[modality] = f"hf-hub:{REPOSITORY}"
    student = build_student(names["image"], names["text"], load_on_cpu(base_config["teacher"]), "teacher", 16)
    assert {role: student.sources[role] for role in names} == {"image": None, "text": None, modality: REPOSITORY}


def test_a_public_name_has_no_source_prefix_and_no_local_path(tmp_path):
    assert get_public_name("hf-hub:owner/model") == get_public_name("hf_hub:owner/model") == "owner/model"
    assert get_public_name("ViT-B-32:openai") == "ViT-B-32:openai"
    for prefix in ("", "local-dir:", "ViT-B-32:", "ViT-B-32:openai:"):
        assert get_public_name(f"{prefix}{tmp_path}") is None
