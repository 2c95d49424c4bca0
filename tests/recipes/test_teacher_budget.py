import json

import numpy as np
import pytest
import tiny
from outputs import assert_same_weights

import clip_distill
from clip_distill.embeddings.store import Embeddings
from clip_distill.recipes import teacher_budget, time_estimate


def count_stored(cache, pattern):
    return sum(path.stat().st_size // 16 for path in cache.glob(f"{pattern}/keys.bin"))


def test_missing_embeddings_are_filled_from_another_table():
    first = Embeddings(np.array([[1], [2]], np.float16), np.array([1, -1, -1, 0]))
    second = Embeddings(np.array([[7], [8]], np.float16), np.array([0, 1, -1, -1]))
    merged = first.fill_missing(second)
    assert merged[:][:, 0].tolist() == [2, 8, 0, 1]
    assert merged.apply_mask(np.array([False, True, True, True])).valid_mask.tolist() == [False, True, False, True]


def test_int8_embeddings_stay_out_of_the_exact_cache_and_survive_a_resume(
    base_config, cache, interrupt_training, tmp_path
):
    settings = {**base_config, "teacher_pass": "int8", "steps": 8}
    summary = clip_distill.train(**settings, out=tmp_path / "whole")
    assert summary["embedded"] == {"image": summary["images"], "text": summary["texts"]}
    assert count_stored(cache, "int8-v2/*/vectors-v1/*/int8/image") == summary["images"]
    assert count_stored(cache, "vectors-v1/*/*/*") == 0
    assert "everything is in the cache" in clip_distill.train(**settings, out=tmp_path / "plan", dry_run=True)["plan"]
    interrupt_training(2, **settings, out=tmp_path / "resumed")
    clip_distill.train(**settings, out=tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("image_seconds", "text_seconds", "expected"), [(1, 1, []), (1, 100, ["text"]), (100, 1, ["image", "text"])]
)
def test_the_int8_graph_takes_over_what_the_exact_teacher_has_no_time_for(
    image_seconds, text_seconds, expected, base_config, interrupt_training, monkeypatch, tmp_path
):
    seconds = {"image": image_seconds, "text": text_seconds}
    monkeypatch.setattr(time_estimate, "measure_item_seconds", lambda _, __, modality: seconds[modality])
    monkeypatch.setattr(teacher_budget, "load_int8_teacher", lambda *_: None)
    interrupt_training(0, **base_config, minutes=10, out=tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["teacher_budget"]["int8_modalities"] == expected


def test_a_slow_student_gets_only_the_embeddings_that_it_can_train_on(
    base_config, cache, interrupt_training, monkeypatch, tmp_path
):
    rows = []
    for index in range(60):
        tiny.create_image(index).save(tmp_path / f"{index}.png")
        rows += [(f"{index}.png", f"photo {index} {color}") for color in tiny.COLORS]
    settings = {**base_config, "data": tiny.write_table(tmp_path / "data.csv", rows), "teacher_pass": "exact"}
    settings |= {"student": "accurate", "image_model": None, "text_model": None, "minutes": 100}
    # An image costs 25 s to embed and 2.5 epochs x 3 x 38 s to train on, so 6,000 s are enough for 20.
    monkeypatch.setattr(time_estimate, "measure_item_seconds", lambda *_: 25)
    monkeypatch.setattr(teacher_budget, "measure_item_seconds", lambda *_: 38)
    monkeypatch.setattr(teacher_budget, "_MIN_IMAGE_COUNT", 1)
    monkeypatch.setattr(teacher_budget, "_MIN_TEXT_COUNT", 30)
    interrupt_training(0, **settings, out=tmp_path / "run")
    assert [count_stored(cache, f"vectors-v1/*/*/{modality}") for modality in ("image", "text")] == [20, 30]
