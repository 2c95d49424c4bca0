"""The annotation formats of other tools are read, or their files are named."""

import csv
import json

import pyarrow as pa
import pytest
import tiny
from layouts import encode_png, format_json_lines, read_fields, write_files, write_shard
from pyarrow import parquet

import clip_distill
from clip_distill import ClipDistillError
from clip_distill.cli.main import main
from clip_distill.config.data import ReadingConfig
from clip_distill.data.rows import PairOrigin
from clip_distill.data.sources import read_dataset
from clip_distill.data.validation import UNUSED_ANNOTATIONS

IMAGES = {"images/a.png": 0, "images/b.png": 1}
EXPECTED_CAPTIONS = [("images/a.png", "a dog"), ("images/b.png", "a cat")]
RECORDS = [{"image": "a.png", "caption": "a dog"}, {"image": "b.png", "caption": "a cat"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", RECORDS),
        ("anything.json", RECORDS),
        ("annotations/pairs.jsonl", format_json_lines(RECORDS)),
        ("meta_cap.json", {"images/a.png": {"caption": "a dog", "tags": "x"}, "images/b.png": {"caption": "a cat"}}),
        ("meta_cap.json", {"a": {"caption": "a dog"}, "b": {"caption": "a cat"}}),
        ("captions.json", {"a.png": "a dog", "b.png": ["a cat"]}),
        ("Flickr8k.token.txt", "a.png#0\ta dog\r\nb.png#0\ta cat\r\n"),
        ("results.token", "a.png#4\ta dog\nb.png#12\ta cat"),
        ("labels.json", {"classes": ["a cat", "a_dog"], "labels": {"a": 1, "b": 0}}),
        ("Flickr8k.token.txt", '"a.png#0" \t"a dog"\n"b.png#0"\t"a cat"'),
        ("tokens.tsv", "image\tcaption\na.png#0\ta dog\nb.png#0\ta cat"),
        ("labels.json", {"classes": ["a cat", "a dog"], "labels": {"a": 1.0, "b": 0.0}}),
        ("labels.json", {"classes": None, "labels": {"a": "a dog", "b": "a cat"}}),
        ("labels.csv", "filename,label\na,a_dog\nb,a cat\n"),
    ],
)
def test_table_is_read_as_a_file_and_through_its_directory(name, content, data_directory):
    write_files(data_directory, {**IMAGES, name: content})
    problems = {}
    assert read_fields(data_directory, "text", problems=problems) == EXPECTED_CAPTIONS
    assert problems == {}
    rows = clip_distill.check(data=data_directory / name, rows=True)["rows"]
    assert rows == [{"image": str(data_directory / path), "caption": text} for path, text in EXPECTED_CAPTIONS]


def test_image_root_is_not_guessed_among_several_matches(data_directory):
    write_files(data_directory, {"x/a.png": 0, "y/a.png": 1, "t.csv": "image,caption\na.png,a dog\n"})
    assert "set --image-root" in clip_distill.check(data=data_directory / "t.csv")["refusal"]


def test_img2dataset_directory_is_read_from_its_sidecars(data_directory):
    sample = {"00000/0.jpg": 0, "00000/0.txt": "a dog", "00000/0.json": {"caption": "a dog", "alt": "a pet"}}
    write_files(data_directory, {**sample, "00000_stats.json": {"count": 1}})
    parquet.write_table(pa.table({"caption": ["a dog"], "key": ["0"]}), data_directory / "00000.parquet")
    assert read_fields(data_directory, "text") == [("00000/0.jpg", "a dog")]
    assert read_fields(data_directory, "text", caption_column="alt") == [("00000/0.jpg", "a pet")]


def test_shard_honors_the_caption_group_and_id_options(data_directory):
    record = {"long_caption": "a long caption", "empty": "", "product": 7, "sku": "X1"}
    path = write_shard(data_directory / "0.tar", {"0.png": 0, "0.txt": "short", "0.json": record})
    for caption_column, expected in [(None, "short"), ("text", "short"), ("long_caption", "a long caption")]:
        assert read_fields(path, "text", caption_column=caption_column) == [("0.tar::0.png", expected)]
    for caption_column in ("none", "empty"):
        assert read_fields(path, "text", caption_column=caption_column) == [("0.tar::0.png", None)]
    assert read_fields(path, "group", "id", group="product", id_column="sku") == [("0.tar::0.png", "7", "X1")]
    for option in ("caption_column", "group", "id_column"):
        with pytest.raises(ClipDistillError, match=r"field 'typo'.*long_caption, empty, product, sku"):
            read_fields(path, **{option: "typo"})


def test_coco_honors_the_caption_and_group_options(data_directory):
    images = [{"id": 1, "file_name": "a.png", "scene": "park"}]
    annotations = [{"image_id": 1, "caption": text, "fr": text.upper(), "author": 5} for text in ("x", "y")]
    write_files(data_directory, {"a.png": 0, "t.json": {"images": images, "annotations": annotations}})
    path = data_directory / "t.json"
    assert read_fields(path, "text", "group", caption_column="fr", group="scene") == [
        ("a.png", "X", "park"),
        ("a.png", "Y", "park"),
    ]
    assert read_fields(path, "text", "group", caption_column="none", group="author") == [("a.png", None, "5")]
    with pytest.raises(ClipDistillError, match="no column 'typo'"):
        read_fields(path, group="typo")


@pytest.mark.parametrize("caption_column", [None, "label"])
def test_class_label_indices_become_class_names(caption_column, data_directory):
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "guinea_pig"]}}
    table = pa.table({"image": [{"bytes": encode_png(seed), "path": None} for seed in range(3)], "label": [1, 0, -1]})
    path = data_directory / "t.parquet"
    parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path
    )
    assert read_fields(path, "text", "origin", caption_column=caption_column) == [
        ("t.parquet::0", "guinea pig", PairOrigin.CLASS),
        ("t.parquet::1", "cat", PairOrigin.CLASS),
        ("t.parquet::2", "", PairOrigin.CAPTION),
    ]


def test_numeric_classes_need_names(data_directory):
    write_files(data_directory, {"a.png": 0, "t.csv": "image,label\na.png,3\n", "names.txt": "3 = cat"})
    with pytest.raises(ClipDistillError, match="'3 = cat'"):
        read_fields(data_directory / "t.csv")
    assert read_fields(data_directory / "t.csv", "text", classes=data_directory / "names.txt") == [("a.png", "cat")]


def test_json_lines_column_can_first_occur_in_the_last_record(data_directory):
    records = [*[{"image": "a.png"}] * 1500, {"image": "a.png", "caption": "late"}]
    write_files(data_directory, {"a.png": 0, "t.jsonl": format_json_lines(records)})
    assert read_fields(data_directory / "t.jsonl", "text")[-1] == ("a.png", "late")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        (
            "t.csv",
            "Title,Link,Image Src\nmug,https://example.invalid/mug,https://example.invalid/a.jpg?v=1\n",
            "--input_format csv --url_col 'Image Src' --caption_col Title",
        ),
        ("t.tsv", "image\tcaption\nhttp://example.invalid/a.jpg\tmug\n", "--input_format tsv --url_col image"),
        ("t.jsonl", '{"URL": "https://example.invalid/a", "TEXT": "mug"}', "--url_col URL --caption_col TEXT"),
        ("t.txt", "https://example.invalid/a.jpg\n", "--input_format txt"),
    ],
)
def test_table_of_urls_gives_the_download_command(name, content, options, data_directory, run_failing_command):
    error = run_failing_command("check", "--data", write_files(data_directory, {name: content}) / name)
    assert f"img2dataset --url_list {data_directory / name} " in error
    assert options in error


def test_url_column_beside_a_path_column_is_ignored(data_directory):
    write_files(data_directory, {"a.png": 0, "t.csv": "url,image,caption\nhttps://example.invalid/a.png,a.png,mug\n"})
    assert read_fields(data_directory / "t.csv", "text") == [("a.png", "mug")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.json", {"version": 2}),
        ("broken.json", "{"),
        ("instances.json", {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [{"image_id": 1}]}),
        ("prices.csv", "sku,price\n1,2\n"),
        ("catalog.xlsx", "binary"),
        ("nested/deeper/captions.csv", "image,caption\n../../a.png,a dog\n"),
        ("a.txt", "0 0.5 0.5 0.1 0.1"),
        ("a.xml", "<annotation/>"),
        ("a.json", {"title": "a.png"}),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"caption_column": "none", "with_metadata": True}], ids=["run", "index"])
def test_unused_annotation_file_is_named(name, content, settings, data_directory, capsys):
    write_files(data_directory, {"a.png": 0, "README.txt": "about", name: content})
    problems = {}
    assert read_fields(data_directory, "text", problems=problems, **settings) == [("a.png", None)]
    if settings and name == "instances.json":  # its image records are metadata
        assert problems == {}
    else:
        (entry,) = problems[UNUSED_ANNOTATIONS]
        assert entry.startswith(str(data_directory / name))
        assert entry in capsys.readouterr().err


def test_unused_sidecars_of_a_shard_are_one_problem(data_directory):
    files = {f"{index}.{extension}": index for index in range(3) for extension in ("png", "cls")}
    path = write_shard(data_directory / "0.tar", files)
    assert clip_distill.check(data=path)["problems"] == {
        UNUSED_ANNOTATIONS: [f"{path}::0.cls and 2 more .cls sidecars"]
    }


def test_unknown_layout_without_images_names_its_files(data_directory, run_failing_command):
    write_files(data_directory, {"imgs.tsv": "1\t/9j/4AAQ\n", "texts.jsonl": '{"text": "cup", "image_ids": [1]}'})
    error = run_failing_command("check", "--data", data_directory)
    assert "imgs.tsv, texts.jsonl" in error
    assert "a CSV table with the columns image" in error


def test_check_with_rows_reports_skipped_files_on_stderr(data_directory, capsys):
    write_files(data_directory, {"1.JPG": 0, "1.DNG": "raw", "2.dng": "raw", "1.xmp": "x", "labels.json": {}})
    assert main(["check", "--rows", "--data", str(data_directory)]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout) == {"image": str(data_directory / "1.JPG"), "caption": None}
    assert "skipped files: 2 .dng, 1 .xmp, 1 .json" in stderr
    assert str(data_directory / "labels.json") in stderr


def test_label_keeps_the_groups_and_the_splits(base_config, data_directory, cache):
    write_files(data_directory, {f"{index}.png": index for index in range(6)})
    rows = [(f"{index}.png", "red circle", f"-{index // 2}", "val" if index > 3 else "train") for index in range(6)]
    source = tiny.write_table(data_directory / "t.csv", rows, ("image", "caption", "title", "split"))
    settings = {"group": "title", "caption_column": "caption"}
    output_path = clip_distill.label(**{**base_config, "data": source}, **settings, out=data_directory / "labels.csv")
    assert next(csv.reader(output_path.read_text("utf-8-sig").splitlines()))[4:] == ["split", "title"]
    expected, _ = read_dataset([source], ReadingConfig(**settings), cache)
    actual, _ = read_dataset([output_path], ReadingConfig(group="title"), cache)
    assert actual.image_hashes.tolist() == expected.image_hashes.tolist()
    assert actual.declared_splits.tolist() == ["train"] * 4 + ["val"] * 2
