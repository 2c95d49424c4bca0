import json
import os

import pyarrow as pa
import pytest
import tiny
from layouts import encode_png, format_json_lines, write_files, write_shard
from pyarrow import parquet

import clip_distill
from clip_distill.config.data import ReadingConfig
from clip_distill.data import hashing
from clip_distill.data.sources import read_dataset

CAPTIONS = {"a.1.png": ["a dog", "null"], "a.2.png": ["un café"]}
IMAGE_FILES = {name: encode_png(seed) for seed, name in enumerate(CAPTIONS)}
PAIRS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]


def write_json_lines(directory):
    table = format_json_lines(
        {"image": name, "caption": texts if texts[1:] else texts[0]} for name, texts in CAPTIONS.items()
    )
    return write_files(directory, {**IMAGE_FILES, "t.jsonl": table}) / "t.jsonl"


def write_imagefolder(directory):
    return write_files(
        directory / "train",
        {**IMAGE_FILES, "metadata.jsonl": format_json_lines({"file_name": n, "text": t} for n, t in PAIRS)},
    ).parent


def write_directory_with_table(directory):
    return tiny.write_table(write_files(directory, IMAGE_FILES) / "anything.csv", PAIRS).parent


def write_coco(directory):
    ids = {name: index for index, name in enumerate(IMAGE_FILES, 7)}
    images = [{"id": index, "file_name": name} for name, index in ids.items()]
    annotations = [{"image_id": ids[name], "caption": text} for name, text in PAIRS]
    write_files(directory / "val2017", IMAGE_FILES)
    content = json.dumps({"images": images, "annotations": annotations})
    return write_files(directory / "annotations", {"captions_val2017.json": content}) / "captions_val2017.json"


def write_sidecars(directory):
    return write_files(
        directory, {**IMAGE_FILES, "a.1.TXT": "a dog\r\n\r\nnull", "a.2.png.txt": "un café".encode("utf-16")}
    )


def write_shard_with_dotted_names(directory):
    caption_files = {"a.1.txt": b"a dog\nnull", "a.2.json": b'{"caption": "un caf\\u00e9"}', "._a.1.png": b"invalid"}
    write_shard(directory / "0.tar", {**IMAGE_FILES, **caption_files})
    return directory / "0.tar"


def write_shards_with_same_key(directory):
    for name, texts in CAPTIONS.items():
        write_shard(
            directory / f"{name}.tar", {"0.image.png": IMAGE_FILES[name], "0.caption.txt": "\n".join(texts).encode()}
        )
    return directory


def create_parquet_writer(get_image_cell):
    def write_layout(directory):
        table = pa.table({"image": [get_image_cell(name) for name in IMAGE_FILES], "captions": list(CAPTIONS.values())})
        parquet.write_table(table, write_files(directory, IMAGE_FILES) / "t.parquet")
        return directory / "t.parquet"

    return write_layout


PARQUET_WRITERS = [
    create_parquet_writer(get_image_cell)
    for get_image_cell in (
        str,
        IMAGE_FILES.get,
        lambda name: {"bytes": IMAGE_FILES[name], "path": "x"},
        lambda name: {"bytes": None, "path": name},
    )
]


@pytest.mark.parametrize(
    "write_layout",
    [
        write_json_lines,
        write_imagefolder,
        write_directory_with_table,
        write_coco,
        write_sidecars,
        write_shard_with_dotted_names,
        write_shards_with_same_key,
        *PARQUET_WRITERS,
    ],
)
def test_every_layout_yields_the_same_pairs(write_layout, data_directory, cache):
    dataset, problems = read_dataset([write_layout(data_directory)], ReadingConfig(), cache)
    actual_pairs = [
        (dataset.image_refs[pair["image"]].read_bytes(), dataset.texts[pair["text"]]) for pair in dataset.positive_pairs
    ]
    assert (actual_pairs, problems) == ([(IMAGE_FILES[name], text) for name, text in PAIRS], {})


def read_captions(*paths, **settings):
    return [row["caption"] for row in clip_distill.check(data=list(paths), rows=True, **settings)["rows"]]


def test_camera_directory_is_uncaptioned_and_non_image_files_are_skipped(data_directory):
    non_images = dict.fromkeys(["100APPLE/1.MOV", "100APPLE/1.AAE", "100APPLE/._1.PNG", ".thumbnails/1.png"], "invalid")
    write_files(data_directory, {"100APPLE/1.PNG": encode_png(0), "2024-05 Rome/2.png": encode_png(1), **non_images})
    os.symlink(data_directory, data_directory / "100APPLE" / "loop")
    assert read_captions(data_directory) == [None, None]
    assert clip_distill.check(data=data_directory)["problems"] == {}


def test_bounding_box_annotations_are_not_captions(data_directory):
    assert read_captions(write_files(data_directory, {"a.png": encode_png(0), "a.txt": "0 0.5 0.5 0.1 0.1"})) == [None]


def test_class_directories_are_matched_by_name(data_directory, tmp_path):
    write_files(data_directory, {"named/golden_retriever/a.png": encode_png(0), "named/cat/a.png": encode_png(1)})
    assert read_captions(data_directory / "named") == ["cat", "golden retriever"]
    assert read_captions(data_directory / "named", folders="ignore") == [None, None]
    write_files(data_directory, {f"numbered/{index}/a.png": encode_png(index) for index in (1, 2, 10)})
    write_files(tmp_path, {"classes.txt": "1 = one\n2 = two\n10 = ten"})
    assert read_captions(data_directory / "numbered", classes=tmp_path / "classes.txt") == ["one", "ten", "two"]


def test_sources_are_merged_and_a_duplicate_keeps_its_captions(data_directory):
    uncaptioned = write_files(data_directory / "uncaptioned", {"new.png": encode_png(5), "copy.png": encode_png(0)})
    assert read_captions(uncaptioned, write_json_lines(data_directory / "table")) == ["a dog", "null", "un café", None]


def test_an_unchanged_file_is_not_hashed_again(data_directory, monkeypatch):
    read_captions(write_files(data_directory, IMAGE_FILES))
    hashed_paths, hash_image = [], hashing._downscale_image
    monkeypatch.setattr(hashing, "_downscale_image", lambda ref: hashed_paths.append(ref.path) or hash_image(ref))
    read_captions(write_files(data_directory, {"a.2.png": encode_png(7)}))
    assert hashed_paths == [str(data_directory / "a.2.png")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"image": "a.png"}\n{"image"', "line 2 is not JSON"),
        ("t.jsonl", "[1]", "line 1 is not an object"),
        ("t.json", "{}", "neither COCO captions"),
        ("t.parquet", "invalid", "Cannot read"),
        ("t.tar", "invalid", "Cannot read"),
        ("t.xlsx", "invalid", "Cannot read .xlsx files"),
    ],
)
def test_corrupt_file_raises_one_error(name, content, message, data_directory, run_failing_command):
    assert message in run_failing_command("check", "--data", write_files(data_directory, {name: content}) / name)


def test_directory_with_two_tables_is_rejected_as_ambiguous(data_directory, run_failing_command):
    tiny.write_table(write_directory_with_table(data_directory) / "val.csv", PAIRS)
    assert "several tables: anything.csv, val.csv" in run_failing_command("check", "--data", data_directory)
