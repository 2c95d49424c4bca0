import numpy as np
import pytest
from scipy.sparse import eye_array

from clip_distill.eval.comparison import SetEmbeddings, TeacherComparison
from clip_distill.eval.forecast import measure_image_retention, simulate_retention
from clip_distill.eval.suite import EvaluationSet


def normalize(embeddings):
    return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("modality", ["image", "text"])
@pytest.mark.parametrize(("noise_scale", "bounds"), [(0, (0.999, 1)), (0.15, (0.5, 0.85))])
def test_a_few_items_predict_the_retention_on_the_whole_set(modality, noise_scale, bounds):
    rng = np.random.default_rng(0)
    images = normalize(rng.standard_normal((400, 32)))
    texts = normalize(images + 0.25 * rng.standard_normal(images.shape))
    teacher = SetEmbeddings("space", images, texts, texts[:0])
    evaluation_set = EvaluationSet("", None, [""] * 400, eye_array(400, format="csr"), "retrieval", [], None, {})
    comparison = TeacherComparison(evaluation_set, teacher, 400)
    expected = images if modality == "image" else texts
    actual = normalize(expected + noise_scale * rng.standard_normal(expected.shape))
    towers = (actual, texts) if modality == "image" else (images, actual)
    measured = comparison.compute_metrics(SetEmbeddings("space", *towers, texts[:0]))["kept"]["student"]
    assert bounds[0] <= measured <= bounds[1]
    simulated = simulate_retention(comparison, teacher, modality, actual[:48], expected[:48])
    assert simulated == pytest.approx(measured, abs=0.06)


def test_measured_agreement_ignores_a_constant_offset_and_detects_a_lost_detail():
    rng = np.random.default_rng(0)
    images, texts = normalize(rng.standard_normal((100, 32))), np.eye(32, dtype=np.float32)
    teacher = SetEmbeddings("space", images, texts, texts[:0])
    comparison = TeacherComparison(EvaluationSet("", None, [""] * 32, None, "agreement", [], None, {}), teacher, 100)
    assert measure_image_retention(comparison, teacher, images + 5) == 1
    damaged = images.copy()
    damaged[images[:, :8].argmax(0), range(8)] = -0.5
    assert measure_image_retention(comparison, teacher, damaged) == 24 / 32
