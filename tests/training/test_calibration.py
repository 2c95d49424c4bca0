import json

import numpy as np
import pytest
import tiny
import torch
from torch.nn.functional import normalize

import clip_distill
from clip_distill.training import calibration_search
from clip_distill.training.calibration import fit_hubness_correction

IMAGES = [tiny.create_image(seed) for seed in range(3)]


def test_hubness_correction_equalizes_new_images_and_keeps_their_ranking_of_texts():
    torch.manual_seed(0)
    topics = torch.eye(64)[2:10]
    texts = normalize(torch.eye(64)[0] + 0.1 * torch.randn(600, 8) @ topics)
    outputs = 20 * (torch.eye(64)[1] + 0.4 * torch.rand(600, 1) * torch.randn(600, 8) @ topics)
    correction = fit_hubness_correction(outputs[:400], texts, 70.0)
    before, after = (normalize(embeddings) @ texts.T for embeddings in (outputs[400:], correction(outputs[400:])))
    assert (70 * after).logsumexp(1).std() < 0.4 * (70 * before).logsumexp(1).std()
    assert (before.argmax(1) == after.argmax(1)).float().mean() > 0.9


@pytest.mark.parametrize(("corrected", "is_kept"), [(56.0, True), (54.0, False)])
def test_a_labelled_selection_split_chooses_the_centering_and_validates_the_correction(
    corrected, is_kept, base_config, tmp_path, monkeypatch
):
    scores = iter([50.0, 52.0, 53.0, 55.0, 51.0, corrected])
    monkeypatch.setattr(calibration_search, "_MIN_TRAINING_IMAGES", 4)
    monkeypatch.setattr(calibration_search, "_MIN_LABELLED_IMAGES", 4)
    monkeypatch.setattr(calibration_search, "compute_mean_recall", lambda _: next(scores))
    clip_distill.train(**base_config, steps=6, out=tmp_path / "run")
    clip_distill.train(**base_config, steps=6, out=tmp_path / "plain", train={"calibrate": False})
    head, plain = (clip_distill.load(tmp_path / name, "cpu").image.head for name in ("run", "plain"))
    assert (bool(head.hubness_correction), plain.hubness_correction) == (is_kept, None)
    tower = clip_distill.load(tmp_path / "plain", "cpu").image
    mean = tower.project(*tower.prepare_inputs(sorted(base_config["data"].parent.glob("*.png")))).mean(0)
    assert (plain.linear.bias - head.linear.bias - 0.45 * mean).norm() < 0.05 * mean.norm()


def test_a_student_of_format_1_has_no_hubness_correction_and_loads_unchanged(base_config, tmp_path):
    clip_distill.train(**base_config, steps=2, out=tmp_path / "run")
    before, config = clip_distill.load(tmp_path / "run").encode_images(IMAGES), tmp_path / "run/student/student.json"
    stored = json.loads(config.read_text())
    assert list(stored) == ["format", "space", "width", "sources", "preprocess", "image", "text"]
    config.write_text(json.dumps(stored | {"format": 1}))
    np.testing.assert_array_equal(clip_distill.load(tmp_path / "run").encode_images(IMAGES), before)


@pytest.mark.parametrize(("min_labelled_images", "is_calibrated"), [(4, True), (1000, False)])
def test_a_copy_of_the_teachers_tower_is_calibrated_only_with_labels(
    min_labelled_images, is_calibrated, base_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration_search, "_MIN_TRAINING_IMAGES", 4)
    monkeypatch.setattr(calibration_search, "_MIN_LABELLED_IMAGES", min_labelled_images)
    summary = clip_distill.train(**base_config | {"image_model": "reduced-teacher"}, steps=2, out=tmp_path / "run")
    assert bool(summary["widening"]) == is_calibrated


def test_a_student_in_a_space_of_its_own_is_not_calibrated(base_config, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration_search, "_MIN_TRAINING_IMAGES", 4)
    assert clip_distill.train("contrastive-kl", **base_config, steps=2, out=tmp_path / "run")["widening"] is None


def test_a_calibrated_student_exports_exactly_and_can_train_further(base_config, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration_search, "_MIN_TRAINING_IMAGES", 4)
    clip_distill.run(**{**base_config, "export.form": "fp32"}, steps=6, out=tmp_path / "run")
    student, export = (clip_distill.load(tmp_path / "run" / name, "cpu") for name in ("student", "export"))
    corrected = student.encode_images(IMAGES)
    np.testing.assert_allclose(export.encode_images(IMAGES), corrected, atol=1e-4)
    student.image.head.hubness_correction = None
    assert np.abs(student.encode_images(IMAGES) - corrected).max() > 1e-3

    monkeypatch.setattr(calibration_search, "_MIN_TRAINING_IMAGES", 1000)
    backbones = {"image_model": None, "text_model": None}
    clip_distill.train(**base_config | backbones, init=tmp_path / "run", steps=3, out=tmp_path / "more")
    assert "leveller" not in json.loads((tmp_path / "more/student/student.json").read_text())
