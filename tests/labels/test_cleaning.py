import numpy as np
import tiny
from test_pseudo_labels import create_embeddings, get_weights_by_pair
from tokenizers import Tokenizer, models, pre_tokenizers

import clip_distill
from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset, create_pairs
from clip_distill.data.rows import ImageRef, PairOrigin
from clip_distill.labels import associations, cleaning
from clip_distill.labels.rules import apply_exclusion_rules, parse_rules
from clip_distill.recipes import schema
from clip_distill.students.language import measure_untokenizable_fraction


def create_dataset(captions, origin=PairOrigin.CAPTION):
    """Create a dataset with one image per caption."""
    texts, image_hashes = list(dict.fromkeys(captions)), np.zeros(len(captions), IMAGE_DTYPE)
    image_hashes["perceptual_hash"] = np.random.default_rng(0).integers(0, 2**64, len(captions), np.uint64)
    pairs = create_pairs(range(len(captions)), [texts.index(text) for text in captions], 1, origin)
    return PairDataset([ImageRef(str(index)) for index in range(len(captions))], image_hashes, texts, pairs)


def test_only_the_mislabeled_image_is_flagged_in_a_majority_class():
    angles = np.concatenate([np.linspace(0, 0.3, 80), np.linspace(1.2, 1.5, 20)])
    images = create_embeddings(np.stack([np.cos(angles), np.sin(angles)], axis=1))
    dataset = create_dataset(["cat"] * 80 + ["dog"] * 19 + ["cat"])
    mismatch_mask = cleaning.find_mismatched_pairs(dataset, images, create_embeddings(np.eye(2)))
    assert np.flatnonzero(mismatch_mask).tolist() == [99]


def test_near_duplicate_is_merged_but_a_hash_collision_is_not():
    dataset = create_dataset(["red shirt", "the same, resized", "blue shirt"])
    dataset.image_hashes["perceptual_hash"] = [0xFF00, 0xFF01, 0xFF00]
    pairs, duplicate_mask = cleaning.merge_duplicates(dataset, create_embeddings([[1, 0], [0.99, 0.14], [0.8, 0.6]]))
    merged = dataset.select_subset(image_mask=~duplicate_mask, pairs=pairs)
    assert set(get_weights_by_pair(merged)) == {(0, "red shirt"), (0, "the same, resized"), (1, "blue shirt")}


def test_injected_association_ranks_first_and_can_be_excluded():
    dataset = create_dataset(
        [f"a bossy woman {n}" for n in range(9)] + ["a bossy man"] + [f"a calm man {n}" for n in range(30)]
    )
    concept_masks = {"a woman": np.arange(40) < 9, "a man": np.arange(40) >= 9}
    top_associations = associations.find_top_associations(dataset, concept_masks, 5)
    assert top_associations[0][:5] == ("bossy", "a woman", 9, 0.9, 0.225)
    assert "woman" not in [association.word for association in top_associations]
    filtered = apply_exclusion_rules(dataset, parse_rules(["Bossy=a woman"]), concept_masks)
    assert [text for text in filtered.texts if "bossy" in text] == ["a bossy man"]
    assert len(apply_exclusion_rules(dataset, parse_rules(["bossy", "cal"]), {}).texts) == 30


def test_cleaning_balancing_and_augmentation_work_together(base_config, tmp_path):
    overrides = {
        "clean": {"mismatched": "weigh", "duplicates": True, "associations": 5, "exclude": "red"},
        "balance": {"resample": 0.5, "beta": 0.9},
        "augment": {"jitter": 0.3, "randaugment": 5, "synonyms": 0.5},
        "loss": {"debias": 0.1},
    }
    baseline = clip_distill.run(**base_config, steps=3, out=tmp_path / "baseline")
    report = clip_distill.run(**base_config, **overrides, steps=9, out=tmp_path / "run")
    assert report["training"]["texts"] == baseline["training"]["texts"] - 6
    assert (tmp_path / "run" / "associations.csv").read_text("utf-8-sig").startswith("word,concept,images")


def test_unknown_tokens_and_character_level_splits_count_as_untokenizable():
    tokens = ["[UNK]", "a", "cat", "к", "##о", "##т", "猫"]  # noqa: RUF001
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = ["a cat 🐱", "猫", "狗", "кот"]
    assert [measure_untokenizable_fraction(tokenizer, [text]) for text in texts] == [0, 0, 1, 1]


def test_default_run_on_chinese_suggests_the_multilingual_recipe(
    base_config, to_arguments, run_failing_command, tmp_path, monkeypatch
):
    monkeypatch.setitem(
        schema.STUDENT_PRESETS, "default", (str(base_config["image_model"]), str(base_config["text_model"]))
    )
    data_path = tiny.write_table(
        tmp_path / "zh.csv", [(path, "一只狗") for path in base_config["data"].parent.glob("*.png")]
    )
    message = run_failing_command(
        "run", *to_arguments({"data": data_path, "teacher": base_config["teacher"], "out": tmp_path / "run"})
    )
    assert "cannot read 100% of the texts. Use the multilingual recipe" in message
    assert "siglip2" in schema.make_recipe("multilingual", {}).teacher
