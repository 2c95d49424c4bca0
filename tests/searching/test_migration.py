"""An index of format 1, as the release in `tests/released` wrote it."""

import shutil
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from indexes import compute_expected_scores, get_search_scores, write_images

import clip_distill

MODEL = "finished/export"


@pytest.fixture(autouse=True)
def released_files(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent.parent / "released" / "e2dadaa.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def rewrite_index(student_rows):
    """Point the entries at the unpacked photos, with the teacher's embeddings except in `student_rows`."""
    with closing(sqlite3.connect("index/entries.sqlite")) as connection, connection:
        rows = connection.execute("SELECT row, id FROM entries ORDER BY row").fetchall()
        paths = [Path("photos", Path(entry_id.decode()).name).absolute() for _, entry_id in rows]
        for (row, _), path in zip(rows, paths, strict=True):
            values = bytes(path), bytes(path.parent), row not in student_rows, row
            connection.execute("UPDATE entries SET id = ?, source = ?, by_teacher = ? WHERE row = ?", values)
    embeddings = clip_distill.load("clip", "cpu").encode_images(paths)
    embeddings[student_rows] = clip_distill.load(MODEL).encode_images([paths[row] for row in student_rows])
    embeddings.astype("<f4").tofile("index/vectors.f32")


def test_searching_does_not_change_the_files():
    before = {path: path.read_bytes() for path in Path("index").iterdir()}
    searcher = clip_distill.Searcher("index", MODEL)
    scores = get_search_scores(searcher)
    assert get_search_scores(searcher, path_prefix=Path(next(iter(scores))).parent) == scores
    assert {path: path.read_bytes() for path in Path("index").iterdir()} == before


def test_a_migration_that_is_killed_at_any_write_loses_nothing(kill_at_write):
    """The cache is empty and the released entries' source is absent, so the index holds their only embeddings."""
    with closing(sqlite3.connect("index/entries.sqlite")) as connection, connection:
        connection.execute("UPDATE entries SET by_teacher = 1")
    shutil.rmtree("cache")
    before, new_photos = get_search_scores(clip_distill.Searcher("index", MODEL)), write_images(Path("new"), [0])
    for write_index in count():
        index = shutil.copytree("index", f"index{write_index}")
        settings = {"data": new_photos, "out": index, "teacher": "clip", "cache": f"cache{write_index}"}
        with kill_at_write(write_index) as kills:
            clip_distill.index(MODEL, **settings)
        for is_resumed in (False, True):
            if is_resumed:
                assert clip_distill.index(MODEL, **settings)["entries"] == len(before) + 1
            scores = get_search_scores(clip_distill.Searcher(index, MODEL))
            assert {name: scores[name] for name in before} == pytest.approx(before, abs=1e-6)
        if not kills:
            break
    assert write_index > 5


@pytest.mark.parametrize(("has_teacher", "image_model"), [(True, "clip"), (False, MODEL)])
def test_a_mixed_index_is_repaired(has_teacher, image_model):
    rewrite_index(student_rows=[0, 1, 2])
    shutil.rmtree("cache")
    Path("finished/recipe.yaml").unlink()
    expected = compute_expected_scores(MODEL, Path("photos").absolute(), image_model=image_model)
    assert get_search_scores(clip_distill.Searcher("index", MODEL)) != pytest.approx(expected, abs=0.02)
    clip_distill.index(MODEL, data="photos", out="index", **({"teacher": "clip"} if has_teacher else {}))
    assert get_search_scores("index") == pytest.approx(expected, abs=0.02)


def test_a_teacher_encoded_index_needs_neither_the_cache_nor_the_teacher(decoded_images):
    rewrite_index(student_rows=[])
    shutil.rmtree("cache")
    shutil.rmtree("clip")
    Path("photos/captions.csv").unlink()  # it would update every entry's metadata
    embeddings = np.fromfile("index/vectors.f32")
    decoded_images.clear()
    counts = clip_distill.index(MODEL, data="photos", out="index")
    assert (counts["added"], counts["updated"], counts["removed"], decoded_images) == (0, 0, 0, [])
    np.testing.assert_array_equal(np.fromfile("index/vectors.f32"), embeddings)
