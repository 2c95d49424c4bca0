import shutil

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import clip_distill
from clip_distill.students.backbones import ProjectionHead
from clip_distill.students.factory import build_student
from clip_distill.students.serialization import save_student
from clip_distill.training.fusion import use_fast_forwards
from clip_distill.training.head_init import fit_head

IMAGES = [tiny.create_image(seed) for seed in range(3)]
TEXTS = ["a red circle on the left", "blue", "", "cat " * 500]


@pytest.fixture
def student(base_config):
    teacher = clip_distill.load(base_config["teacher"], "cpu")
    return build_student(str(base_config["image_model"]), str(base_config["text_model"]), teacher, "teacher", 64)


@pytest.mark.parametrize(
    ("image", "text"), [("mobilenetv4_conv_small_035", "distilbert"), ("test_vit", "bert"), ("test_resnet", "t5")]
)
def test_student_round_trips_without_its_source_models(image, text, base_config, tmp_path):
    sources = tiny.write_image_backbone(tmp_path / "i", image), tiny.write_text_backbone(tmp_path / "t", text)
    built = build_student(*map(str, sources), clip_distill.load(base_config["teacher"], "cpu"), "teacher", 64)
    built.freeze_pretrained_layers(0.5)
    save_student(built, tmp_path / "student")
    for source in sources:
        shutil.rmtree(source)
    loaded = clip_distill.load(tmp_path / "student", "cpu")
    np.testing.assert_allclose(loaded.encode_images(IMAGES), built.encode_images(IMAGES), atol=1e-6)
    np.testing.assert_allclose(loaded.encode_texts(TEXTS), built.encode_texts(TEXTS), atol=1e-6)
    np.testing.assert_allclose(loaded.encode_texts(TEXTS[1:2]), built.encode_texts(TEXTS)[1:2], atol=1e-5)


def test_embeddings_are_normalized_float32(student):
    for embeddings in (student.encode_images(IMAGES), student.encode_texts(TEXTS)):
        assert embeddings.dtype == np.float32
        np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    assert student.encode_texts([]).shape == student.encode_images([]).shape == (0, 16)


def test_encode_texts_rejects_a_single_string(student):
    with pytest.raises(clip_distill.ClipDistillError, match="takes a list"):
        student.encode_texts("cat")


def test_pixels_are_normalized_with_the_backbone_statistics(student):
    pixels = student.image.prepare_inputs([Image.new("RGB", (50, 70), (51, 51, 51))])
    # (0.2 - mean) / std with ImageNet's constants
    assert student.image.normalize_pixels(*pixels)[0, :, 0, 0].tolist() == pytest.approx(
        [-1.2445, -1.1429, -0.9156], abs=1e-3
    )


def test_truncated_weights_raise_an_error(student, tmp_path):
    save_student(student, tmp_path / "student")
    weights = tmp_path / "student" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(clip_distill.ClipDistillError, match="Cannot load the student"):
        clip_distill.load(tmp_path / "student")


def test_fusion_preserves_gradients(student):
    tower = student.image.double()
    pixels = tower.prepare_inputs(IMAGES)

    def compute_gradients():
        return torch.autograd.grad(tower.extract_features(*pixels).square().sum(), list(tower.backbone.parameters()))

    expected = compute_gradients()
    with use_fast_forwards(tower, has_frozen_norms=True):
        assert "forward" in vars(tower.backbone.conv_stem)
        assert "forward" in vars(tower.backbone.blocks[0][0].se)
        torch.testing.assert_close(compute_gradients(), expected)
    assert not any("forward" in vars(module) for module in tower.modules())


@pytest.mark.parametrize("has_frozen_norms", [True, False])
def test_only_convolutions_that_are_slow_in_bf16_run_in_fp32(has_frozen_norms, student):
    fp32_convolutions = set()

    class ConvolutionRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.conv2d and result.dtype == torch.float32:
                fp32_convolutions.add((args[1].shape[1], args[1].shape[2], args[3][0]))
            return result

    with (
        use_fast_forwards(student.image, has_frozen_norms),
        torch.autocast("cpu", torch.bfloat16),
        ConvolutionRecorder(),
    ):
        student.image(*student.image.prepare_inputs(IMAGES))
    assert fp32_convolutions == {(1, 3, 2), (1, 5, 1), (1, 5, 2)}  # channels in a group, kernel size, stride


def test_early_stages_and_token_embeddings_are_frozen(student):
    student.freeze_pretrained_layers(0.5)
    image, text = student.image.backbone, student.text.backbone
    assert not image.conv_stem.weight.requires_grad
    assert not text.get_input_embeddings().weight.requires_grad
    assert all(
        parameter.requires_grad for parameter in [*image.blocks[-1].parameters(), *text.transformer.parameters()]
    )


def test_ridge_recovers_a_linear_map_on_unseen_rows():
    torch.manual_seed(0)
    features = torch.randn(300, 12) * 5 + 3
    targets = torch.nn.functional.normalize(features @ torch.randn(12, 64))
    head = ProjectionHead(12, 64)
    fit_head(head, features[:200], targets[:200])
    assert torch.cosine_similarity(head(features[200:]), targets[200:]).mean() > 0.98
