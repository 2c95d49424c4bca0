import numpy as np
import pytest
from layouts import read_fields, write_files, write_shard

from clip_distill import ClipDistillError
from clip_distill.config.data import ReadingConfig
from clip_distill.data.dataset import create_pairs
from clip_distill.data.sources import read_dataset


def read_splits(path, **settings):
    return dict(read_fields(path, "split", **settings))


@pytest.mark.parametrize(
    "expected",
    [
        {"Train/cat/a.png": "train", "VALID/cat/a.png": "val", "test/cat/a.png": "test", "extra/a.png": ""},
        {"images/train2017/a.png": "train", "images/dev/a.png": "val"},
        {"train/train/a.png": "train", "validation/train/a.png": "val", "validation/test/a.png": "val"},
        {"train/a.png": "", "truck/a.png": ""},
        {"test/a.png": "", "2024/a.png": ""},
    ],
)
def test_sibling_directories_declare_splits(expected, data_directory):
    assert read_splits(write_files(data_directory, dict.fromkeys(expected, 0))) == expected


@pytest.mark.parametrize(
    "tables",
    [
        {"train/metadata.csv": "image,text\na.png,x", "val/metadata.csv": "image,text\nb.png,y"},
        {"train/captions.csv": "image,text\na.png,x", "val/captions.csv": "image,text\nb.png,y"},
        {"train.csv": "image,text\ntrain/a.png,x", "val.csv": "image,text\nval/b.png,y"},
        {"all.csv": "image,text\ntrain/a.png,x\nval/b.png,y"},
    ],
)
def test_tables_in_a_split_dataset_keep_their_captions(tables, data_directory):
    write_files(data_directory, {"train/a.png": 0, "val/b.png": 1, **tables})
    assert read_fields(data_directory, "text", "split") == [("train/a.png", "x", "train"), ("val/b.png", "y", "val")]


def test_two_tables_of_one_split_are_ambiguous(data_directory):
    tables = dict.fromkeys(["train.csv", "train.zh.csv", "val.csv"], "image,text\na.png,x")
    with pytest.raises(ClipDistillError, match="several tables"):
        read_splits(write_files(data_directory, {"a.png": 0, **tables}))


def test_shard_names_declare_splits(data_directory):
    for name in ("data-train-000.tar", "data-test-000.tar"):
        write_shard(data_directory / name, {"0.png": 0})
    assert read_splits(data_directory) == {"data-test-000.tar::0.png": "test", "data-train-000.tar::0.png": "train"}


def test_karpathy_file_has_captions_and_splits(data_directory):
    sentences = [{"raw": "A dog."}, {"tokens": ["a", "pet"]}, {"raw": ""}]
    images = [
        {"filepath": "val2014", "filename": name, "split": split, "sentences": sentences}
        for name, split in [("a.png", "restval"), ("b.png", "test")]
    ]
    write_files(data_directory, {"val2014/a.png": 0, "val2014/b.png": 1, "dataset_coco.json": {"images": images}})
    assert read_fields(data_directory / "dataset_coco.json", "text", "split") == [
        (f"val2014/{name}", text, split)
        for name, split in [("a.png", "train"), ("b.png", "test")]
        for text in ("A dog.", "a pet")
    ]


def test_dataset_keeps_its_splits_outside_the_fingerprint(data_directory, cache):
    def read_table(*splits):
        table = "\n".join(["image,split", *(f"{index}.png,{split}" for index, split in enumerate(splits))])
        return read_dataset([write_files(data_directory, {"t.csv": table}) / "t.csv"], ReadingConfig(), cache)[0]

    write_files(data_directory, {"0.png": 0, "1.png": 1, "2.png": 2, "3.png": 1})
    dataset = read_table("train", "train", "", "Test")
    assert dataset.declared_splits.tolist() == ["train", "test", ""]  # 1.png has a copy in the test split
    subset = dataset.select_images(np.array([False, True, True])).add_texts(["x"], create_pairs([0], 0, 1, 0))
    assert subset.declared_splits.tolist() == ["test", ""]
    single_split_dataset = read_table(*["test"] * 4)
    assert single_split_dataset.declared_splits is None
    assert single_split_dataset.compute_fingerprint() == dataset.compute_fingerprint()
