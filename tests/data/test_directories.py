"""Which files of a directory are read, with their classes, IDs and metadata."""

import datetime
import os

import pyarrow as pa
import pytest
import tiny
from layouts import read_fields, write_files
from pyarrow import parquet

import clip_distill
from clip_distill import ClipDistillError
from clip_distill.data.lists import read_class_names
from clip_distill.data.validation import UNREADABLE_DIRECTORIES


def list_images(path, **settings):
    return [name for (name,) in read_fields(path, **settings)]


@pytest.mark.parametrize(
    "name",
    [
        "Trash",
        "Papierkorb",
        "@eaDir",
        "#recycle",
        "#snapshot",
        "@Recycle",
        ".Trash-1000",
        "thumbnails",
        "A Previews.lrdata",
    ],
)
def test_trash_snapshot_and_thumbnail_directories_are_skipped_and_counted(name, data_directory, capsys):
    write_files(data_directory, {"a.png": 0, f"{name}/b.png": 1, f"2024/{name}/c.png": 2})
    assert list_images(data_directory) == ["a.png"]
    assert f"skipped directories: 2 {name}" in capsys.readouterr().err


def test_class_named_trash_is_read(data_directory):
    write_files(data_directory, {"glass/a.png": 0, "trash/a.png": 1, "thumbs/a.png": 2, "Bin/a.png": 3})
    assert [text for _, text in read_fields(data_directory, "text")] == ["glass", "thumbs", "trash"]
    assert ("Bin/a.png", "Bin") in read_fields(data_directory, "text", folders="classes")


def test_only_the_originals_of_a_photo_library_are_read(data_directory):
    originals = ["My.photoslibrary/originals/A/1.jpeg", "immich/library/2.HIF", "immich/library/3.MPO"]
    derivatives = ["My.photoslibrary/resources/derivatives/masters/A/1.jpeg", "immich/thumbs/2.webp"]
    write_files(data_directory, dict.fromkeys([*originals, *derivatives, "immich/thumbs/.immich"], 0))
    assert list_images(data_directory) == originals


@pytest.mark.parametrize(
    ("root", "sidecars"), [("Takeout/Google Photos", {}), ("x", {"x/Wedding/a.png.supplemental-metadata.json": {}})]
)
def test_takeout_albums_are_not_classes(root, sidecars, data_directory):
    write_files(data_directory, {f"{root}/Wedding/a.png": 0, f"{root}/Seaside/b.png": 1, **sidecars})
    assert [text for _, text in read_fields(data_directory, "text")] == [None, None]


def test_classes_that_differ_by_a_minus_sign_stay_apart(data_directory):
    names = ["A", "A-", "A- grade", "t-shirt"]
    write_files(data_directory, {**{f"{name}/a.png": 0 for name in names}, "../classes.txt": "\n".join(names)})
    expected = ["A", "A-", "A- grade", "t shirt"]
    assert [text for _, text in read_fields(data_directory, "text")] == expected
    assert read_class_names(data_directory.parent / "classes.txt", None) == expected


def test_a_few_sidecars_do_not_discard_the_classes(data_directory):
    write_files(data_directory, {"cat/a.png": 0, "cat/b.png": 1, "dog/c.png": 2, "dog/c.txt": "a wet dog"})
    assert [text for _, text in read_fields(data_directory, "text")] == ["cat", "cat", "a wet dog"]


def test_unreadable_subdirectory_is_skipped_and_reported(data_directory, monkeypatch, capsys):
    write_files(data_directory, {"a.png": 0, "private/b.png": 1, "z/c.png": 2})
    denied_path, scandir = str(data_directory / "private"), os.scandir

    def scan_unless_denied(path):  # permissions do not restrict root
        if path == denied_path:
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_denied)
    problems = {}
    assert list_images(data_directory, problems=problems) == ["a.png", "z/c.png"]
    assert problems == {UNREADABLE_DIRECTORIES: [denied_path]}
    assert f"{denied_path} (Permission denied)" in capsys.readouterr().err
    with pytest.raises(ClipDistillError, match="Permission denied"):
        list_images(data_directory / "private")


@pytest.mark.parametrize("table_name", ["shop/metadata.csv", "captions.csv"])
def test_images_that_a_table_does_not_list_are_read(table_name, data_directory):
    table = "file_name,text\n./0.png,mug\n"
    write_files(data_directory, {"a.png": 0, "shop/0.png": 1, "shop/1.png": 2, table_name: table})
    assert read_fields(data_directory, "text") == [("shop/0.png", "mug"), ("a.png", None), ("shop/1.png", None)]


def test_run_that_read_only_a_table_is_refused_on_its_directory_and_left_unchanged(
    base_config, data_directory, tmp_path
):
    def read_run_files():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    table = tiny.write_captioned_images(data_directory, 24)
    write_files(data_directory, {f"unlisted{seed}.png": seed for seed in range(100, 110)})
    settings = {**base_config, "steps": 1, "out": tmp_path / "run"}
    clip_distill.train(**{**settings, "data": table})
    expected_files = read_run_files()
    with pytest.raises(ClipDistillError, match=r"training data differs \(it had \d+ images"):
        clip_distill.train(**{**settings, "data": data_directory})
    assert read_run_files() == expected_files
    clip_distill.train(**{**settings, "data": table})


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.gif", ["a.png", "x/c.png", "x/drafts/d.png"]),
        ("drafts", ["a.png", "b.gif", "x/c.png"]),
        ("**/drafts/**", ["a.png", "b.gif", "x/c.png"]),
        ("x/drafts/", ["a.png", "b.gif", "x/c.png"]),
        ("data/x", ["a.png", "b.gif"]),
        ("{root}/x/*", ["a.png", "b.gif"]),
        ("data", ["a.png", "b.gif", "x/c.png", "x/drafts/d.png"]),
    ],
)
def test_exclude_applies_to_directories_and_to_tables(glob, expected, data_directory, monkeypatch):
    names = ["a.png", "b.gif", "x/c.png", "x/drafts/d.png"]
    write_files(data_directory, {**dict.fromkeys(names, 0), "t.txt": "\n".join(["image", *names])})
    monkeypatch.chdir(data_directory.parent)
    for path in (data_directory, data_directory / "t.txt"):
        assert list_images(path, exclude=glob.format(root=data_directory)) == expected


def test_ids_and_metadata_are_read_on_request(data_directory):
    table = ",image,sku,title,description,brand\n0,a.png,007,Mug,A mug,\n"
    write_files(data_directory, {"a.png": 0, "b.png": 1, "products.csv": table})
    assert read_fields(data_directory, "id", "metadata", id_column="SKU", with_metadata=True) == [
        ("a.png", "007", {"title": "Mug", "description": "A mug"}),
        ("b.png", "", {}),
    ]
    assert read_fields(data_directory, "metadata", caption_column="title")[0] == ("a.png", {})
    with pytest.raises(ClipDistillError, match=r"no column 'typo'.*--id-column"):
        read_fields(data_directory, id_column="typo", with_metadata=True)


def test_parquet_metadata_is_converted_to_json_values(data_directory):
    record = {"image": "a.png", "date": datetime.date(2024, 5, 1), "price": float("nan"), "sizes": [1, 2], "mask": b"x"}
    parquet.write_table(pa.Table.from_pylist([record]), write_files(data_directory, {"a.png": 0}) / "t.parquet")
    assert read_fields(data_directory / "t.parquet", "metadata", with_metadata=True) == [
        ("a.png", {"date": "2024-05-01", "sizes": [1, 2]})
    ]


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "image,brand\na.png,Acme\ndeleted.png,Acme\n"},
        {"metadata.csv": "image,brand\na.png,Café\n".encode("cp1252")},
        {"x.csv": "image,brand\na.png,Acme\n", "y.csv": "image,brand\na.png,Other\n"},
    ],
    ids=["deleted image", "unknown encoding", "several tables"],
)
def test_optional_metadata_never_prevents_listing_the_images(tables, data_directory):
    write_files(data_directory, {"a.png": 0, **tables})
    assert list_images(data_directory, caption_column="none", with_metadata=True) == ["a.png"]
