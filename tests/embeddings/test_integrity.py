"""The cache stays correct when files change under it."""

import os

import numpy as np
import pytest
import tiny
import torch

from clip_distill import ClipDistillError
from clip_distill.config.data import ReadingConfig
from clip_distill.config.training import AugmentationConfig
from clip_distill.data.hashing import hash_bytes, hash_texts, read_verified_image
from clip_distill.data.rows import ImageRef
from clip_distill.data.sources import read_dataset
from clip_distill.embeddings.cache import EmbeddingCache, create_dataset_items
from clip_distill.embeddings.store import EmbeddingStore
from clip_distill.teachers.loading import load_teacher
from clip_distill.training.augmentation import create_view_items


@pytest.mark.parametrize("is_view", [False, True])
def test_a_file_replaced_after_the_scan_is_not_cached_under_its_old_key(is_view, base_config, tmp_path, cache):
    dataset, _ = read_dataset([tiny.write_captioned_images(tmp_path / "images", 2)], ReadingConfig(), cache)
    teacher = load_teacher(str(base_config["teacher"]), torch.device("cpu"), "fp32", cache)
    embedding_cache, items = EmbeddingCache(teacher, teacher.cache_id, cache), create_dataset_items(dataset, "image")
    if is_view:
        items = create_view_items(dataset, 0, teacher.image.preprocess, AugmentationConfig())
    tiny.create_image(9).save(dataset.image_refs[1].path)
    with pytest.raises(ClipDistillError, match=r"1\.png changed after it was first read"):
        embedding_cache.get_or_compute(items)
    assert 1 in embedding_cache.find_missing(items)


def test_a_key_that_ends_in_a_null_byte_is_verified(tmp_path):
    text = next(str(number) for number in range(9999) if hash_bytes(str(number).encode())[-1] == 0)
    (tmp_path / "a").write_text(text)
    assert read_verified_image(ImageRef(str(tmp_path / "a")), hash_texts([text])[0]) == text.encode()


def test_a_stale_stat_does_not_discard_the_rows_of_another_node(tmp_path, monkeypatch):
    store, keys, stat = EmbeddingStore(tmp_path, 4), hash_texts(["a", "b", "c"]), os.stat
    store.add_embeddings(keys[:1], np.full((1, 4), 1))
    stale_results = {str(path): path.stat() for path in tmp_path.glob("*.bin")}
    EmbeddingStore(tmp_path, 4).add_embeddings(keys[1:2], np.full((1, 4), 2))
    monkeypatch.setattr(os, "stat", lambda path, **options: stale_results.get(str(path)) or stat(path, **options))
    store.add_embeddings(keys[2:], np.full((1, 4), 3))
    assert store.find_embeddings(keys)[:][:, 0].tolist() == [1, 2, 3]
