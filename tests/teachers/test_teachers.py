import json
import shutil

import numpy as np
import open_clip
import pytest
import tiny
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

from clip_distill import ClipDistillError
from clip_distill.teachers.loading import load_teacher

TEXTS = ["a cat", "a photo of the red circle on the left", "blue"]
IMAGES = [tiny.create_image(0, (61, 40)), tiny.create_image(1, (40, 83)), tiny.create_image(2, (32, 32))]


def load_on_cpu(name, precision="fp32"):
    return load_teacher(str(name), torch.device("cpu"), precision)


@pytest.mark.parametrize("write_teacher", [tiny.write_clip, tiny.write_siglip, tiny.write_siglip2, tiny.write_naflex])
def test_transformers_teacher_matches_the_library_embeddings(write_teacher, tmp_path):
    directory = write_teacher(tmp_path)
    padding = {"padding": True} if write_teacher is tiny.write_clip else {"padding": "max_length", "max_length": 64}
    ids = hf.AutoTokenizer.from_pretrained(directory)(TEXTS, padding_side="right", return_tensors="pt", **padding)
    processor_options = {} if write_teacher is tiny.write_naflex else {"backend": "pil"}
    pixels = hf.AutoImageProcessor.from_pretrained(directory, **processor_options)(IMAGES, return_tensors="pt")
    with torch.no_grad():
        expected = hf.AutoModel.from_pretrained(directory)(input_ids=ids["input_ids"], **pixels)
    teacher = load_on_cpu(directory)
    np.testing.assert_allclose(teacher.encode_images(IMAGES), expected.image_embeds, atol=1e-3)
    np.testing.assert_allclose(teacher.encode_texts(TEXTS), expected.text_embeds, atol=1e-5)
    np.testing.assert_allclose(teacher.encode_texts(TEXTS[:1]), expected.text_embeds[:1], atol=1e-5)
    assert (load_on_cpu(directory, "bf16").encode_images(IMAGES) * expected.image_embeds.numpy()).sum(1).min() > 0.99


@pytest.mark.parametrize(
    ("vision", "resize_mode"),
    [(tiny.OPEN_CLIP_VIT, mode) for mode in ("shortest", "squash", "longest")] + [(tiny.OPEN_CLIP_RESNET, "shortest")],
)
def test_open_clip_teacher_matches_the_library_embeddings(vision, resize_mode, tmp_path):
    name = f"local-dir:{tiny.write_open_clip(tmp_path, vision, resize_mode)}"
    model, transform = open_clip.create_model_from_pretrained(name)
    with torch.no_grad():
        images = model.eval().encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
        texts = model.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    teacher = load_on_cpu(tmp_path)
    np.testing.assert_allclose(teacher.encode_images(IMAGES), images, atol=1e-3)
    np.testing.assert_allclose(teacher.encode_images(IMAGES[:1]), images[:1], atol=1e-3)
    np.testing.assert_allclose(teacher.encode_texts(TEXTS), texts, atol=1e-5)
    bf16_teacher = load_on_cpu(tmp_path, "bf16")
    assert (bf16_teacher.encode_images(IMAGES) * images.numpy()).sum(1).min() > 0.99
    assert (bf16_teacher.encode_texts(TEXTS) * texts.numpy()).sum(1).min() > 0.99


def test_openai_weights_force_quick_gelu(tmp_path, monkeypatch):
    saved = json.loads((tiny.write_open_clip(tmp_path) / "open_clip_config.json").read_text())
    pretrained_config = {
        **open_clip.get_pretrained_cfg("ViT-B-32", "openai"),
        "file": f"{tmp_path}/open_clip_model.safetensors",
    }
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", saved["model_cfg"])
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED["ViT-B-32"], "openai", pretrained_config)
    module_types = {type(module).__name__ for module in load_on_cpu("ViT-B-32:openai").image.modules()}
    assert "QuickGELU" in module_types
    assert "GELU" not in module_types
    by_file = load_on_cpu(f"ViT-B-32:{pretrained_config['file']}")
    np.testing.assert_array_equal(by_file.encode_texts(TEXTS), load_on_cpu(tmp_path).encode_texts(TEXTS))


def test_siglip2_ids_are_lowercased_and_padded_to_64_tokens(tmp_path):
    text = load_on_cpu(tiny.write_siglip2(tmp_path)).text
    assert torch.equal(text.prepare_inputs(["A Cat!"])[0], text.prepare_inputs(["a cat!"])[0])
    assert text.prepare_inputs([""])[0].shape == text.prepare_inputs(["word " * 500])[0].shape == (1, 64)


def test_pixels_are_normalized_with_the_teacher_statistics(base_config):
    tower = load_on_cpu(base_config["teacher"]).image
    values = tower.normalize_pixels(*tower.prepare_inputs([Image.new("RGB", (50, 70), (51, 51, 51))]))[0, :, 0, 0]
    # (0.2 - mean) / std with OpenAI's constants
    assert values.tolist() == pytest.approx([-1.0477, -0.9867, -0.7549], abs=1e-3)


def test_a_missing_weight_is_an_error(base_config, tmp_path):
    directory = shutil.copytree(base_config["teacher"], tmp_path / "teacher")
    weights = load_file(directory / "model.safetensors")
    del weights["visual_projection.weight"]
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(ClipDistillError, match="lacks 1 of its weights, such as visual_projection"):
        load_on_cpu(directory)


@pytest.mark.parametrize(
    ("write_teacher", "missing_pattern"),
    [(tiny.write_clip, "model.*"), (tiny.write_clip, "tok*"), (tiny.write_open_clip, "*.s*")],
)
def test_a_missing_file_is_an_error(write_teacher, missing_pattern, tmp_path):
    for path in write_teacher(tmp_path).glob(missing_pattern):
        path.unlink()
    with pytest.raises(ClipDistillError):
        load_on_cpu(tmp_path)


def test_an_architecture_without_weights_raises_an_error_listing_its_tags():
    with pytest.raises(ClipDistillError, match=r"no weights.*openai"):
        load_on_cpu("ViT-B-32")


def test_cache_id_depends_on_weights_and_preprocessing_but_not_precision_or_path(base_config, tmp_path):
    teacher = load_on_cpu(base_config["teacher"])
    moved = shutil.copytree(base_config["teacher"], tmp_path / "moved")
    assert load_on_cpu(moved, "bf16").cache_id == teacher.cache_id
    assert load_on_cpu(tiny.write_clip(tmp_path / "other", seed=1)).cache_id != teacher.cache_id
    config = moved / "preprocessor_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "image_mean": [0, 0, 0]}))
    assert load_on_cpu(moved).cache_id != teacher.cache_id
    assert load_on_cpu(moved).space == teacher.space


@pytest.fixture
def register_tiny_architecture(tmp_path, monkeypatch):
    """A function that gives an open_clip architecture a tiny config, and returns the path of a checkpoint for it."""

    def register(architecture):
        saved = json.loads((tiny.write_open_clip(tmp_path) / "open_clip_config.json").read_text())
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, architecture, saved["model_cfg"])
        monkeypatch.setattr(open_clip, "get_tokenizer", lambda _: open_clip.SimpleTokenizer(context_length=16))
        return tmp_path / "open_clip_model.safetensors"

    return register


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("ViT-B-16-SigLIP", (0.5, 0.5, "squash", "bicubic")),
        ("MobileCLIP-S1", (0.0, 1.0, "crop", "bilinear")),
        ("ViT-S-32", (0.48145466, 0.26862954, "crop", "bicubic")),  # has no tags
        ("ViT-L-14:laion2b_s32b_b82k", (0.5, 0.5, "crop", "bicubic")),
    ],
)
def test_a_checkpoint_gets_the_preprocessing_of_its_architecture_or_tag(prefix, expected, register_tiny_architecture):
    checkpoint = register_tiny_architecture(prefix.partition(":")[0])
    preprocess = load_on_cpu(f"{prefix}:{checkpoint}").image.preprocess
    assert (preprocess.mean[0], preprocess.std[0], preprocess.resize_mode, preprocess.interpolation) == expected
    assert preprocess.size == 32


def test_a_checkpoint_with_ambiguous_preprocessing_is_refused_with_the_fix(register_tiny_architecture):
    checkpoint = register_tiny_architecture("ViT-L-14")
    with pytest.raises(ClipDistillError, match=r"Specify ViT-L-14:TAG:/.*openai.*; laion2b_s32b_b82k \(mean 0.50"):
        load_on_cpu(f"ViT-L-14:{checkpoint}")


def test_a_checkpoint_under_a_tag_has_the_cache_id_of_the_tag(register_tiny_architecture, monkeypatch):
    checkpoint = register_tiny_architecture("ViT-L-14")
    teacher = load_on_cpu(f"ViT-L-14:openai:{checkpoint}")
    monkeypatch.setitem(open_clip.get_pretrained_cfg("ViT-L-14", "openai"), "file", str(checkpoint))
    assert teacher.cache_id == load_on_cpu("ViT-L-14:openai").cache_id


def rewrite_weights(path, transform):
    save_file(dict(transform(key, value) for key, value in load_file(path).items()), path)


def test_a_transformers_weight_of_the_wrong_shape_is_named(base_config, tmp_path):
    directory = shutil.copytree(base_config["teacher"], tmp_path / "teacher")
    rewrite_weights(directory / "model.safetensors", lambda key, value: (key, value[:8] if "visual_" in key else value))
    with pytest.raises(ClipDistillError, match=r"visual_projection.weight is \[8, 32\].* requires \[16, 32\]"):
        load_on_cpu(directory)


@pytest.mark.parametrize("write_teacher", [tiny.write_clip, tiny.write_open_clip])
def test_a_checkpoint_with_other_keys_gives_a_short_error_that_names_both_kinds(write_teacher, tmp_path):
    (weights_path,) = write_teacher(tmp_path).glob("*.safetensors")
    rewrite_weights(weights_path, lambda key, value: (f"_orig_mod.{key}", value))
    with pytest.raises(ClipDistillError, match=r"(lacks|Missing key).*(logit_scale|positional).*_orig_mod") as raised:
        load_on_cpu(tmp_path)
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize("config_key", ["hf_model_name", "hf_tokenizer_name"])
def test_open_clip_never_prompts_to_run_remote_code(config_key, tmp_path, monkeypatch):
    config_path = tiny.write_open_clip(tmp_path) / "open_clip_config.json"
    config = json.loads(config_path.read_text())
    config["model_cfg"]["text_cfg"][config_key] = str(tmp_path)
    config_path.write_text(json.dumps(config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.C"}}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["custom.T", None]}}))
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    with pytest.raises(ClipDistillError, match="never runs remote code"):
        load_on_cpu(tmp_path)
    assert prompts == []
