import json

import numpy as np
import open_clip
import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import clip_distill
from clip_distill.config.students import PruningConfig
from clip_distill.recipes.schema import make_recipe
from clip_distill.students.teacher_text_conversion import convert_text_tower
from clip_distill.students.teacher_text_padding import PaddingConfig, PaddingPredictor, measure_padding
from clip_distill.training.text_views import pad_to_bucket

TEXTS = ["", "a cat", "The RED square on the left!", "a photo of a cat " * 20]
SAMPLE_TEXTS = [" ".join(np.random.default_rng(seed).choice(tiny.WORDS, 1 + seed % 6)) for seed in range(200)]
SIGLIP_TEXT = {"no_causal_mask": True, "pool_type": "last", "proj_bias": True}


def write_open_clip(directory, custom_text=False, **text_config):
    torch.manual_seed(0)
    text_config = {**tiny.OPEN_CLIP_TEXT, "layers": 2, **text_config}
    config = {"embed_dim": 16, "vision_cfg": tiny.OPEN_CLIP_VIT, "text_cfg": text_config}
    model = (open_clip.CustomTextCLIP if custom_text else open_clip.CLIP)(**config)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": custom_text}}))
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return directory


def write_deep_siglip(directory):
    """With one layer, the padding's keys and values would not depend on the text."""
    config = transformers.AutoConfig.from_pretrained(tiny.write_siglip(directory))
    config.text_config.num_hidden_layers = 3
    transformers.SiglipModel(config).save_pretrained(directory)
    return directory


TEACHER_WRITERS = {
    "transformers CLIP": tiny.write_clip,
    "transformers SigLIP": write_deep_siglip,
    "transformers SigLIP 2": tiny.write_siglip2,
    "open_clip CLIP": write_open_clip,
    "open_clip SigLIP": lambda directory: write_open_clip(directory, True, **SIGLIP_TEXT),
}


def load_teacher(directory):
    teacher = clip_distill.load(directory, "cpu")
    teacher.move_to_device(torch.device("cpu"), torch.float32)
    return teacher


def reduce_padding(tower, base_count, token_stride=1):
    if not tower.backbone.config.is_causal:
        tower.reduce_padding(PaddingConfig(base_count, token_stride), tower.measure_padding(SAMPLE_TEXTS))


@torch.no_grad()
def encode_texts(tower, texts):
    return tower(*tower.prepare_inputs(texts)).numpy()


@pytest.fixture(scope="module")
def siglip_directory(tmp_path_factory):
    return write_deep_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture
def siglip_tower(siglip_directory):
    return convert_text_tower(load_teacher(siglip_directory), "teacher", 64)


@pytest.mark.parametrize("kind", TEACHER_WRITERS)
def test_a_copy_equals_the_teacher_and_a_reduced_one_is_independent_of_its_batch(kind, tmp_path):
    teacher = load_teacher(TEACHER_WRITERS[kind](tmp_path))
    tower, expected = convert_text_tower(teacher, "teacher", 77), teacher.encode_texts(TEXTS)
    np.testing.assert_allclose(encode_texts(tower, TEXTS), expected, atol=1e-5)

    reduce_padding(tower, 2)
    batched = encode_texts(tower, TEXTS)
    np.testing.assert_allclose(batched[-1], expected[-1], atol=1e-5)  # a long text computes every position
    for text, embedding in zip(TEXTS[1:], batched[1:], strict=True):
        padded = tower(*pad_to_bucket(tower.prepare_inputs([text]), tower.tokenizer)).detach()
        np.testing.assert_allclose([encode_texts(tower, [text])[0], padded[0]], [embedding] * 2, atol=1e-5)


@pytest.mark.parametrize(("stride", "expected_counts"), [(1, (10, 24, 64)), (3, (8, 17, 57))])
def test_the_computed_positions_grow_with_the_text(stride, expected_counts, siglip_tower):
    reduce_padding(siglip_tower, 4, stride)
    for length, expected_count in zip((3, 10, 40), expected_counts, strict=True):
        positions = siglip_tower.padding_predictor(torch.ones(1, length, dtype=torch.long))[0][0].tolist()
        assert len(positions) == len(set(positions)) == expected_count
        assert positions[0] == 63
        assert set(range(length)) <= set(positions)


def test_the_regression_is_more_accurate_than_constant_padding(siglip_tower):
    texts = ["a red cat", "photo of the blue circle", "square"]
    expected = encode_texts(siglip_tower, texts)
    reduce_padding(siglip_tower, 4)
    regression_error = np.linalg.norm(encode_texts(siglip_tower, texts) - expected)
    for layer in siglip_tower.padding_predictor.layers:
        layer.weights.zero_()
    assert regression_error < 0.7 * np.linalg.norm(encode_texts(siglip_tower, texts) - expected)


def test_the_active_positions_are_those_that_carry_the_text():
    """Positions 9 and 12 are equal, so one predicts the other. Position 6 varies most, but no output reads it."""

    def encode(token_ids, transform):
        keys_values = torch.zeros(len(token_ids), 16, 2)
        keys_values[:, 9, 0] = keys_values[:, 12, 0] = token_ids[:, 0].float().sin()
        keys_values[:, 4, 0], keys_values[:, 6, 0] = token_ids[:, 1].float().cos(), 9 * (token_ids[:, 0] % 3)
        return 9 + transform(0, keys_values.requires_grad_())[:, [4, 9, 12], 0]

    predictor, token_ids = (
        PaddingPredictor(PaddingConfig(1, 1), 16, 1, 2),
        torch.randint(99, (30, 16), generator=torch.Generator()),
    )
    predictor.fit_tables(measure_padding(encode, token_ids, torch.full((30,), 2)))
    positions, _ = predictor(torch.ones(1, 2, dtype=torch.long))
    assert set(positions[0].tolist()) in ({0, 1, 4, 9, 15}, {0, 1, 4, 12, 15})


def test_layer_pruning_removes_the_layer_without_effect(siglip_tower):
    block = siglip_tower.backbone.blocks[1]
    for parameter in (*block.attention_output.parameters(), *block.mlp_output.parameters()):
        parameter.data.zero_()
    reduce_padding(siglip_tower, 4)
    expected = encode_texts(siglip_tower, TEXTS)
    siglip_tower.prune(PruningConfig(layers=2), SAMPLE_TEXTS)
    assert len(siglip_tower.backbone.blocks) == 2
    np.testing.assert_allclose(encode_texts(siglip_tower, TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("suffix", ["", "</w>"])
def test_a_pruned_bpe_vocabulary_keeps_frequent_words_whole(suffix, siglip_tower):
    tokenizer = Tokenizer(models.BPE(end_of_word_suffix=suffix))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(special_tokens=["<pad>"], end_of_word_suffix=suffix, show_progress=False)
    tokenizer.train_from_iterator(["cat cat cat photo"], trainer)
    tokenizer.enable_padding(pad_token="<pad>")
    siglip_tower.tokenizer = tokenizer
    expected = encode_texts(siglip_tower, ["photo"])
    siglip_tower.prune(PruningConfig(vocabulary=1), ["photo"])
    assert siglip_tower.tokenizer.encode("photo cat").tokens == [f"photo{suffix}", "c", "a", f"t{suffix}"]
    np.testing.assert_allclose(encode_texts(siglip_tower, ["photo"]), expected, atol=1e-6)


def test_gradient_checkpointing_changes_no_gradient(siglip_tower):
    reduce_padding(siglip_tower, 4)
    gradients = []
    for enabled in (False, True):
        siglip_tower.backbone.set_grad_checkpointing(enabled)
        loss = siglip_tower(*siglip_tower.prepare_inputs(TEXTS))[:, 0].sum()
        gradients.append(torch.autograd.grad(loss, list(siglip_tower.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("text_config", [{"pool_type": "first"}, {"qk_norm": True}])
def test_an_unusual_text_tower_is_refused_before_the_teacher_embeds(text_config, base_config, cache, tmp_path):
    settings = {**base_config, "teacher": write_open_clip(tmp_path, True, **text_config), "text_model": "teacher"}
    with pytest.raises(clip_distill.ClipDistillError, match=r"not a plain CLIP or SigLIP.*--student to balanced"):
        clip_distill.train(**settings, steps=1, out=tmp_path / "run")
    assert not any(path.stat().st_size for path in cache.rglob("keys.bin"))


def test_only_a_pruned_copy_of_the_teachers_text_tower_trains_by_default():
    assert make_recipe(None, {"student": "accurate"}).train.phases == {"image": 1}
    assert make_recipe(None, {"text_model": "teacher"}).train.phases == {"image": 1}
    assert make_recipe(None, {"student": "accurate", "prune.layers": 8}).train.phases["text"] > 0


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_accurate_preset_trains_and_exports_to_int8(kind, base_config, siglip_directory, tmp_path):
    settings = {**base_config, "student": "accurate", "image_model": None, "text_model": None, "export.form": "int8"}
    if kind == "siglip":
        settings |= {"teacher": siglip_directory, "prune": {"layers": 2, "width": 0.5, "vocabulary": 20}}
    clip_distill.run(**settings, steps=4, out=tmp_path / "run")
    student, export = (clip_distill.load(tmp_path / "run" / name, "cpu") for name in ("student", "export"))
    assert [block.config.mlp_size for block in student.text.backbone.blocks] == ([32, 32] if kind == "siglip" else [64])
    for texts in (TEXTS, TEXTS[1:2]):
        assert (student.encode_texts(texts) * export.encode_texts(texts)).sum(1).min() > 0.99
    assert not any(b"on the left" in path.read_bytes() for path in (tmp_path / "run" / "student").iterdir())
