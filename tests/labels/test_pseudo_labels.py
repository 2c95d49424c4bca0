import csv
import shutil
import tarfile

import numpy as np
import pytest
import tiny

import clip_distill
from clip_distill.config.labels import LabelConfig
from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset, create_pairs
from clip_distill.data.rows import ImageRef, PairOrigin
from clip_distill.embeddings.store import Embeddings
from clip_distill.labels import vocabulary
from clip_distill.labels.pseudo import PseudoLabeler, add_class_prompts


def create_embeddings(rows):
    return Embeddings(np.array(rows, np.float16), np.arange(len(rows)))


def get_weights_by_pair(dataset):
    return {
        (image, dataset.texts[text]): round(weight, 2) for image, text, weight, _ in dataset.positive_pairs.tolist()
    }


@pytest.fixture
def run_labeler():
    """Image 0 is a cat, image 1 is between cat and dog, and image 2 has a caption."""
    image_hashes = np.zeros(3, IMAGE_DTYPE)
    dataset = PairDataset(
        [ImageRef(name) for name in "012"], image_hashes, ["mine"], create_pairs([2], [0], 1, PairOrigin.CAPTION)
    )
    text_embeddings = {
        "cat": [0.8, 0, 0.6],
        "a cat": [0.8, 0, -0.6],
        "dog": [0, 1, 0],
        "a dog": [0, 1, 0],
        "car": [0, 0, -1],
    }

    def label_dataset(classes=(), pool=(), **overrides):
        def embed_texts(texts, _):
            return create_embeddings([text_embeddings[text] for text in texts])

        labeler = PseudoLabeler(
            LabelConfig(templates=["{}", "a {}"], **overrides), list(classes), list(pool), 20, embed_texts
        )
        return labeler.label_dataset(dataset, create_embeddings([[1, 0, 0], [0.7071, 0.7071, 0], [0, 1, 0]]))

    return label_dataset


def test_classes_become_soft_labels_through_prompt_ensembles(run_labeler):
    labeled = run_labeler(classes=["cat", "dog"])
    assert get_weights_by_pair(labeled) == {(2, "mine"): 1, (0, "cat"): 1, (1, "cat"): 0.5, (1, "dog"): 0.5}
    assert get_weights_by_pair(add_class_prompts(labeled, [], ["a {}"]))[1, "a dog"] == 0.5


def test_text_pool_is_always_added_and_labels_captioned_images_only_on_request(run_labeler):
    labeled = run_labeler(pool=["cat", "dog", "car"], top=1)
    assert labeled.texts == ["mine", "cat", "dog", "car"]
    assert set(get_weights_by_pair(labeled)) == {(2, "mine"), (0, "cat"), (1, "dog")}
    assert (2, "dog") in get_weights_by_pair(run_labeler(pool=["cat", "dog"], captioned=True))


def test_vocabulary_starts_with_common_phrases_and_sentences():
    entries = vocabulary.build_vocabulary()
    assert len(entries) == len(set(entries)) > 10_000
    assert {"a dog", "running", "on a beach", "pizza", "piano"} <= set(entries[:3000])
    assert sum(len(entry.split()) >= 6 for entry in entries[:3000]) > 300
    assert "politician" not in entries


@pytest.fixture
def uncaptioned_directory(base_config, tmp_path):
    directory = shutil.copytree(base_config["data"].parent, tmp_path / "images")
    (directory / "captions.csv").unlink()
    return directory


def test_uncaptioned_images_train_a_student_and_report_agreement(base_config, uncaptioned_directory, tmp_path):
    overrides = {
        **base_config,
        "data": uncaptioned_directory,
        "label.vocabulary": 800,
        "label.top": 150,
        "loss.sharpness": 0.05,
    }
    report = clip_distill.run(**{**overrides, "train.batch_size": 200}, steps=4, out=tmp_path / "run")
    assert "retrieval" not in report
    assert report["agreement"]["teacher"] == {"best_image": 100, "top_images": 100, "best_text": 100}
    assert report["sets"][0]["texts_held_out"]
    assert report["training"]["texts"] > 800
    assert "not how often it is right" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(("steps", "max_text_count"), [(2, 256), (5, 320)])
def test_a_run_of_few_steps_embeds_only_the_vocabulary_that_it_can_draw(
    steps, max_text_count, base_config, uncaptioned_directory, cache, tmp_path
):
    overrides = {**base_config, "data": uncaptioned_directory, "train.batch_size": 64}
    clip_distill.train(**overrides, steps=steps, out=tmp_path / "run")
    (keys_path,) = cache.rglob("text/keys.bin")
    assert keys_path.stat().st_size == 16 * max_text_count


def test_class_directories_as_val_give_zero_shot_metrics_over_all_classes(base_config, uncaptioned_directory, tmp_path):
    for seed in range(900, 912):
        (directory := tmp_path / "val" / tiny.COLORS[seed % 3].title()).mkdir(parents=True, exist_ok=True)
        tiny.create_image(seed).save(directory / f"{seed}.png")
    (tmp_path / "classes.txt").write_text("\n".join(tiny.COLORS))
    overrides = {
        **base_config,
        "data": uncaptioned_directory,
        "val": tmp_path / "val",
        "classes": tmp_path / "classes.txt",
    }
    metrics = clip_distill.run(**overrides, steps=3, out=tmp_path / "run")["zero_shot"]

    teacher, paths = clip_distill.load(base_config["teacher"]), sorted((tmp_path / "val").glob("*/*"))
    teacher.image.float(), teacher.text.float()
    templates = LabelConfig().templates
    class_embeddings = np.stack(
        [teacher.encode_texts([template.format(name) for template in templates]).mean(0) for name in tiny.COLORS]
    )
    similarities = teacher.encode_images(paths) @ class_embeddings.T / np.linalg.norm(class_embeddings, axis=1)
    predictions = similarities.argmax(1)
    is_correct = [
        tiny.COLORS[prediction] == path.parent.name.lower() for prediction, path in zip(predictions, paths, strict=True)
    ]
    assert (metrics["images"], metrics["classes"]) == (12, 6)
    assert metrics["teacher"]["top1"] == pytest.approx(100 * np.mean(is_correct))


@pytest.mark.parametrize("use_tar", [False, True])
def test_label_csv_can_be_corrected_and_used_as_data(use_tar, base_config, uncaptioned_directory, tmp_path):
    if use_tar:
        with tarfile.open(tmp_path / "0.tar", "w") as shard:
            shard.add(uncaptioned_directory, "photos")
    pool = ["=1+1", "-red", "'@quoted", "café, noir"]
    (tmp_path / "log.txt").write_text("\n".join(pool), "utf-8")
    overrides = {
        "data": tmp_path / "0.tar" if use_tar else uncaptioned_directory,
        "teacher": base_config["teacher"],
        "loss.sharpness": 0.01,
    }
    overrides |= {"texts": tmp_path / "log.txt", "out": tmp_path / "out" / "labels.csv"}
    labels_path = clip_distill.label(**overrides)
    header, *rows = csv.reader(labels_path.read_text("utf-8-sig").splitlines())
    assert {row[1] for row in rows} == {"'=1+1", "'-red", "''@quoted", "café, noir"}
    with pytest.raises(clip_distill.ClipDistillError, match="may contain your corrections"):
        clip_distill.label(**overrides)

    tiny.write_table(labels_path, [*rows, (rows[0][0], "corrected", "", "")], header)
    result = clip_distill.check(data=labels_path, rows=True)
    assert {row["caption"] for row in result["rows"]} == {*pool, "corrected"}
    assert (result["counts"]["images"], result["counts"]["with captions"], result["problems"]) == (72, 1, {})
    report = clip_distill.run(
        **{**base_config, "data": labels_path, "label.vocabulary": 50}, steps=3, out=tmp_path / "run"
    )
    assert report.get("retrieval") is None or report["gallery"]["texts"] == 1  # pseudo-labels are not ground truth
