import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import clip_distill
from clip_distill.recipes.loading import load_dual_encoder
from clip_distill.students import pruning
from clip_distill.students.factory import build_student
from clip_distill.students.serialization import load_student, save_student

TEXTS = ["a red circle", "the blue circle on the left", "red"]


@pytest.fixture(params=["distilbert", "bert"])
def student(request, base_config, tmp_path):
    text = tiny.write_text_backbone(tmp_path / "text", request.param, layers=3)
    return build_student(
        str(base_config["image_model"]), str(text), load_dual_encoder(base_config["teacher"], "cpu"), "teacher", 16
    )


def test_pruned_student_has_fewer_parameters_and_round_trips(student, tmp_path):
    original_count = student.text.count_parameters()
    pruning.prune_layers(student.text, 2)
    pruning.prune_feed_forward_units(student.text, 0.5, TEXTS)
    pruning.prune_vocabulary(student.text, 2, TEXTS)
    layer_size, half_feed_forward_size, removed_embedding_size = 4 * 33 * 32 + 4 * 32 + 64 * 65 + 32, 32 * 65, 13 * 32
    assert (
        original_count - student.text.count_parameters()
        == layer_size + 2 * half_feed_forward_size + removed_embedding_size
    )
    save_student(student, tmp_path / "student")
    loaded = load_student(tmp_path / "student", torch.device("cpu"))
    np.testing.assert_allclose(loaded.encode_texts(TEXTS), student.encode_texts(TEXTS), atol=1e-6)


def test_feed_forward_pruning_removes_constant_units(student):
    for up in (module for module in student.text.backbone.modules() if getattr(module, "out_features", 0) == 64):
        up.weight.data[::2], up.bias.data[::2] = 0, 5  # large, but the same for every text
    expected = student.encode_texts(TEXTS)
    pruning.prune_feed_forward_units(student.text, 0.5, TEXTS)
    np.testing.assert_allclose(student.encode_texts(TEXTS), expected, atol=1e-5)


def test_pruned_vocabulary_keeps_frequent_words_and_splits_others_into_characters(student):
    expected = student.encode_texts(["red circle"])
    pruning.prune_vocabulary(student.text, 2, [*TEXTS, "red circle"])
    np.testing.assert_allclose(student.encode_texts(["red circle"]), expected, atol=1e-6)
    assert student.text.tokenizer.encode("red cat").tokens == ["[CLS]", "red", "c", "##a", "##t", "[SEP]"]


def test_unigram_vocabulary_is_pruned(student):
    pieces = ["<pad>", "▁cat", "▁red", "▁", *"acdert", "<unk>", "</s>"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=10))
    tokenizer.add_special_tokens(["<pad>", "<unk>", "</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 11)])
    tokenizer.enable_padding(pad_token="<pad>")
    student.text.tokenizer = tokenizer
    expected = student.encode_texts(["red ?"])
    pruning.prune_vocabulary(student.text, 1, ["red"])
    assert student.text.tokenizer.encode("red cat").tokens == ["▁red", "▁", "c", "a", "t", "</s>"]
    np.testing.assert_allclose(student.encode_texts(["red ?"]), expected, atol=1e-6)


def test_run_prunes_before_training(base_config, tmp_path):
    prune = {"layers": 1, "width": 0.25, "vocabulary": 8}
    report = clip_distill.run(**base_config, prune=prune, steps=20, out=tmp_path)
    config = clip_distill.load(tmp_path).text.config
    assert (config.hidden_dim, config.vocab_size) == (16, 5 + 52 + 8)
    assert report["cosine"]["text"] > 0.9
