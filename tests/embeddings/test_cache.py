import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import tiny
import torch

from clip_distill.config.data import ReadingConfig
from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset, create_pairs
from clip_distill.data.hashing import KEY_DTYPE, hash_texts
from clip_distill.data.sources import read_dataset
from clip_distill.embeddings.cache import EmbeddingCache, create_dataset_items, create_text_items
from clip_distill.embeddings.precompute import get_embedding_order
from clip_distill.embeddings.store import Embeddings, EmbeddingStore
from clip_distill.teachers.loading import load_teacher
from clip_distill.training.balance import BalanceWeights
from clip_distill.training.corpus import Corpus


def add_numbers(directory, numbers):
    for number in numbers:
        EmbeddingStore(directory, 4).add_embeddings(hash_texts([str(number)]), np.full((1, 4), number, np.float32))


def read_numbers(directory, numbers):
    embeddings = EmbeddingStore(directory, 4).find_embeddings(hash_texts(list(map(str, numbers))))
    return [
        int(embedding[0]) if is_valid else None
        for embedding, is_valid in zip(embeddings[:], embeddings.valid_mask, strict=True)
    ]


@pytest.mark.parametrize(("file_name", "truncated_bytes"), [("keys.bin", 5), ("keys.bin", 16), ("vectors.bin", 3)])
def test_truncated_write_loses_only_the_last_row(file_name, truncated_bytes, tmp_path):
    add_numbers(tmp_path, [1, 2, 3])
    os.truncate(tmp_path / file_name, (tmp_path / file_name).stat().st_size - truncated_bytes)
    assert read_numbers(tmp_path, [1, 2, 3]) == [1, 2, None]
    add_numbers(tmp_path, [4])
    assert read_numbers(tmp_path, [4, 3, 2, 1]) == [4, None, 2, 1]


def test_two_processes_can_write_concurrently(tmp_path):
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        list(pool.map(add_numbers, [tmp_path] * 2, [range(150), range(100, 250)]))
    assert read_numbers(tmp_path, range(250)) == list(range(250))


def test_keys_with_trailing_zero_bytes_stay_distinct(tmp_path):
    keys = np.array([b"a" * 15 + b"\0", b"a" * 14 + b"\0\0", b"a" * 14 + b"\0a"], KEY_DTYPE)
    store = EmbeddingStore(tmp_path, 3)
    store.add_embeddings(keys, np.eye(3, dtype=np.float32))
    np.testing.assert_array_equal(store.find_embeddings(keys)[:], np.eye(3))


def test_only_cache_misses_are_embedded_and_results_match_the_teacher(base_config, tmp_path, cache):
    teacher = load_teacher(str(base_config["teacher"]), torch.device("cpu"), "fp32")
    embedding_cache = EmbeddingCache(teacher, teacher.cache_id, cache)

    def embed_and_count_rows(rows):
        dataset, _ = read_dataset([tiny.write_table(tmp_path / "t.csv", rows)], ReadingConfig(), cache)
        expected = {
            "image": teacher.encode_images([ref.path for ref in dataset.image_refs]),
            "text": teacher.encode_texts(dataset.texts),
        }
        for modality, embeddings in expected.items():
            actual = embedding_cache.get_or_compute(create_dataset_items(dataset, modality))[:]
            np.testing.assert_allclose(actual, embeddings, atol=1e-3)
        return len(embedding_cache.stores["image"]), len(embedding_cache.stores["text"])

    for seed in range(3):
        tiny.create_image(seed).save(tmp_path / f"{seed}.bmp")
    rows = [("0.bmp", "red"), ("1.bmp", "green"), ("2.bmp", "blue")]
    assert embed_and_count_rows(rows) == (3, 3)
    assert embed_and_count_rows(rows[::-1]) == (3, 3)
    original_stat = (tmp_path / "1.bmp").stat()
    tiny.create_image(9).save(tmp_path / "1.bmp")  # same file size; the mtime is restored below
    os.utime(tmp_path / "1.bmp", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert embed_and_count_rows([("0.bmp", "a red cat"), *rows[1:]]) == (4, 4)


def test_captions_are_embedded_round_robin_over_images(tmp_path, cache):
    rows = [(f"{image}.png", f"{image} {caption_index}") for image in range(4) for caption_index in range(image + 1)]
    for image in range(4):
        tiny.create_image(image).save(tmp_path / f"{image}.png")
    dataset, _ = read_dataset([tiny.write_table(tmp_path / "t.csv", rows)], ReadingConfig(), cache)
    caption_indices = [int(dataset.texts[index].split()[1]) for index in get_embedding_order(dataset, "text")]
    assert caption_indices == [0, 0, 0, 0, 1, 1, 1, 2, 2, 3]
    first_text, last_image = get_embedding_order(dataset, "text")[0], get_embedding_order(dataset, "image")[-1]
    assert dataset.get_pair_weights("image")[last_image, first_text]


def test_single_tower_phases_skip_items_without_a_target():
    pairs = create_pairs([0, 1, 2], [0, 1, 2], 1, 0)
    dataset = PairDataset([None] * 3, np.zeros(3, IMAGE_DTYPE), ["a", "b", "c"], pairs)
    table = np.ones((1, 4), np.float16)
    embeddings = {"image": Embeddings(table, np.array([0, -1, -1])), "text": Embeddings(table, np.array([-1, -1, 0]))}
    corpus = Corpus(dataset, embeddings, [], BalanceWeights(), 1.0)
    assert [corpus.get_anchors(phase).tolist() for phase in ("text", "image", "joint")] == [[0, 2], [0, 2], [0, 1, 2]]


def test_resumed_embedding_uses_the_same_batches_as_an_uninterrupted_call(base_config, tmp_path, monkeypatch):
    monkeypatch.setattr("clip_distill.embeddings.cache._SAVE_INTERVAL_SECONDS", 0)
    teacher = load_teacher(str(base_config["teacher"]), torch.device("cpu"))
    items = create_text_items(list(map(str, range(300))))
    encode_texts, blocks = teacher.encode_texts, []

    def interrupt_second_call(texts):
        blocks.append(texts)
        if len(blocks) == 2:
            raise KeyboardInterrupt
        return encode_texts(texts)

    monkeypatch.setattr(teacher, "encode_texts", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        EmbeddingCache(teacher, "interrupted", tmp_path).get_or_compute(items)
    for name in ("interrupted", "uninterrupted"):
        EmbeddingCache(teacher, name, tmp_path).get_or_compute(items)
    assert [blocks[0], *blocks[2:4]] == blocks[4:]
