import numpy as np
import pytest
import tiny
import torch

import clip_distill
from clip_distill.exporting import model_size
from clip_distill.students.factory import build_text_tower
from clip_distill.students.routed_text import RoutedTextTower
from clip_distill.students.vocabulary_transfer import transfer_vocabulary

FAMILIAR = ["a red circle on the left", "blue square", "a green square on the right"]
UNFAMILIAR = ["quiz jukebox", "why", "vivid hymn pumps fjord wax"]


@pytest.fixture(scope="module")
def settings(base_config):
    return {
        **base_config,
        "student": "text-only",
        "image_model": None,
        "train.text_rate": 5e-3,
    }


@pytest.fixture(scope="module")
def routed_run(settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("routed")
    export = {"export.form": "int8", "export.extras": ["forms", "mobile", "triton", "transformers_js"]}
    clip_distill.run(**settings | export, steps=80, out=directory / "run", cache=directory / "cache")
    return directory / "run"


def test_only_unfamiliar_queries_get_the_teachers_embedding(routed_run, settings):
    student, teacher = (clip_distill.load(path, "cpu") for path in (routed_run / "student", settings["teacher"]))
    teacher.move_to_device(torch.device("cpu"), torch.float32)
    texts = FAMILIAR + UNFAMILIAR
    small = student.text.small(*student.text.prepare_inputs(texts)).detach().numpy()
    expected = np.concatenate([small[:3], teacher.encode_texts(UNFAMILIAR)])
    np.testing.assert_allclose(student.encode_texts(texts), expected, atol=1e-4)
    assert np.linalg.norm(small[3:] - expected[3:], axis=1).min() > 0.05


@pytest.mark.parametrize("texts", [FAMILIAR, UNFAMILIAR[:1], FAMILIAR + UNFAMILIAR])
@pytest.mark.parametrize("directory", ["export", "export/mobile"])
def test_the_exported_graph_routes_each_row(texts, directory, routed_run):
    student, export = (clip_distill.load(routed_run / name, "cpu") for name in ("student", directory))
    assert (student.encode_texts(texts) * export.encode_texts(texts)).sum(1).min() > 0.995


def test_the_export_holds_no_part_graphs(routed_run):
    directory = routed_run / "export"
    assert sorted(path.name for path in (directory / "forms").glob("text.*")) == ["text.fp32.onnx", "text.int8.onnx"]


def test_sentence_transformers_is_refused_before_training(settings, tmp_path):
    with pytest.raises(clip_distill.ClipDistillError, match="text tower has no equivalent"):
        clip_distill.run(**settings, export={"extras": "sentence_transformers"}, steps=1, out=tmp_path / "run")


def test_a_resume_and_a_run_from_init_stay_routed(routed_run, settings, interrupt_training, tmp_path):
    settings = {**settings, "student": "default", "text_model": None, "init": routed_run, "steps": 4}
    interrupt_training(2, **settings, out=tmp_path / "run")
    clip_distill.train(**settings, out=tmp_path / "run")
    assert isinstance(clip_distill.load(tmp_path / "run", "cpu").text, RoutedTextTower)


def test_both_towers_share_a_pruned_vocabulary(settings, tmp_path):
    settings = {**settings, "teacher": tiny.write_siglip(tmp_path), "prune.vocabulary": 2}
    clip_distill.train(**settings, steps=2, out=tmp_path / "run")
    tower = clip_distill.load(tmp_path / "run", "cpu").text
    tables = tower.small.backbone.get_input_embeddings(), tower.fallback.backbone.token_embedding
    assert {len(table.weight) for table in tables} == {tower.tokenizer.get_vocab_size()}
    assert tower.tokenizer.get_vocab_size() < clip_distill.load(tmp_path).text.get_portable_tokenizer().get_vocab_size()


def test_a_transferred_token_is_the_mean_of_its_spelling(base_config):
    tower, other = (build_text_tower(str(base_config["text_model"]), 16, 16, True) for _ in range(2))
    other.tokenizer.add_tokens(["redx"])
    old_table, old_ids = tower.backbone.get_input_embeddings().weight, tower.tokenizer.get_vocab()
    transfer_vocabulary(tower, other.tokenizer)
    table = tower.backbone.get_input_embeddings().weight
    torch.testing.assert_close(table[-1], (old_table[old_ids["red"]] + old_table[old_ids["##x"]]) / 2)
    torch.testing.assert_close(table[old_ids["cat"]], old_table[old_ids["cat"]])


def test_towers_too_large_for_one_graph_get_no_router(settings, monkeypatch, tmp_path):
    monkeypatch.setattr(model_size, "_MAX_GRAPH_PARAMETER_COUNT", 1000)
    with pytest.raises(clip_distill.ClipDistillError, match=r"2 GiB\. Set --prune\.vocabulary"):
        clip_distill.train(**settings, route={"enabled": True}, steps=1, out=tmp_path / "run")
    clip_distill.train(**settings, steps=1, out=tmp_path / "run")
    assert not isinstance(clip_distill.load(tmp_path / "run", "cpu").text, RoutedTextTower)
