"""Ids, metadata, filters, batches, and changes from Python."""

import json
import pickle

import numpy as np
import pytest
import tiny
from indexes import compute_expected_scores, get_search_scores, write_images

import clip_distill
from clip_distill.cli.main import main
from clip_distill.searching.index import iterate_descending

QUOTED_BRAND = "O'Neil\" OR 1=1 --"
PRODUCTS = [
    ("0.png", "007", "Acme", "42"),
    ("1.png", "007", "Acme", "42"),
    ("2.png", "b", "Acme", "43"),
    ("2.png", "c", QUOTED_BRAND, "42"),
    ("2024/5.png", "d", "Zeta", ""),
    ("2024-old/6.png", "e", "Zeta", ""),
]


@pytest.fixture
def index(export, image_directory, tmp_path):
    write_images(image_directory / "2024", [5])
    write_images(image_directory / "2024-old", [6])
    table = tiny.write_table(image_directory / "products.csv", PRODUCTS, ("image", "sku", "brand", "size"))
    assert (
        main(["index", str(export), "--data", str(table), "--id-column", "sku", "--out", str(tmp_path / "index")]) == 0
    )
    return tmp_path / "index"


def test_a_product_has_one_hit_with_its_best_image(index, export, image_directory):
    hits, scores = clip_distill.search(index, "a cat"), compute_expected_scores(export, image_directory)
    assert sorted(hit.id for hit in hits) == ["007", "b", "c", "d", "e"]
    (hit,) = (hit for hit in pickle.loads(pickle.dumps(hits)) if hit.id == "007")
    best_path = max((str(image_directory / name) for name in ("0.png", "1.png")), key=scores.get)
    assert (hit.path, hit.metadata) == (best_path, {"brand": "Acme", "size": "42"})
    assert hit.score == pytest.approx(scores[best_path], abs=1e-4)


def test_filters_apply_before_the_top_is_taken(index, image_directory):
    searcher = clip_distill.Searcher(index)
    for options, expected in [
        ({"where": {"brand": "Acme"}}, {"007", "b"}),
        ({"where": {"brand": "Acme", "size": 42}}, {"007"}),
        ({"where": {"brand": [QUOTED_BRAND, "Zeta"]}}, {"c", "d", "e"}),
        ({"where": {"brand": "%"}}, set()),
        ({"path_prefix": image_directory / "2024"}, {"d"}),
        ({"path_prefix": image_directory / "2.png", "where": {"size": "43"}}, {"b"}),
    ]:
        assert {hit.id for hit in searcher.search("a cat", top=max(len(expected), 1), **options)} == expected
    hits = searcher.search(image_directory / "0.png")
    assert searcher.search(image_directory / "0.png", min_score=hits[0].score - 1e-6) == hits[:1]
    with pytest.raises(clip_distill.ClipDistillError, match=r"'colour'.*Use one of: brand, size"):
        searcher.search("a cat", where={"colour": "red"})


def test_changed_metadata_is_filtered_without_encoding(index, export, image_directory, capsys, decoded_images):
    searcher = clip_distill.Searcher(index)
    assert get_search_scores(searcher, where={"brand": "Zeta"}).keys() == {"d", "e"}
    table = image_directory / "products.csv"
    table.write_text(table.read_text().replace("e,Zeta", "e,New"))
    assert clip_distill.index(export, data=table, id_column="sku", out=index)["updated"] == 1
    assert decoded_images == []
    assert get_search_scores(searcher, where={"brand": "Zeta"}).keys() == {"d"}
    assert main(["search", str(index), "a cat", "--where", "brand=New", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["id"], row["metadata"]) == ("e", {"brand": "New"})


def test_a_batch_equals_single_searches(index, image_directory):
    searcher = clip_distill.Searcher(index)
    queries = ["a cat", image_directory / "1.png", "red circle", np.asarray(tiny.create_image(3))]
    for hits, query in zip(searcher.search_batch(iter(queries), top=5), queries, strict=True):
        assert dict(hits) == pytest.approx(get_search_scores(searcher, query), abs=1e-4)
    with pytest.raises(clip_distill.ClipDistillError, match="list of queries"):
        searcher.search_batch("a cat")


def test_added_entries_survive_updates_and_are_re_encoded(index, retrained_export, image_directory):
    searcher, image = clip_distill.Searcher(index), tiny.create_image(7)
    metadata = [{"tags": ["new", "sale"], "price": float("nan")}, {}]
    searcher.add([image, image_directory / "3.png"], ids=["upload", 12], metadata=metadata)
    clip_distill.index(retrained_export, data=image_directory / "products.csv", id_column="sku", out=index)
    (hit,) = searcher.search(image, where={"tags": "sale"})
    assert (hit.id, hit.path, hit.metadata) == ("upload", None, {"tags": ["new", "sale"], "price": None})
    assert hit.score == pytest.approx(1, abs=1e-4)

    searcher.add([image_directory / "4.png"], ids=["007"])
    assert [hit.id for hit in searcher.search("a cat", path_prefix=image_directory / "0.png")] == []
    assert searcher.remove(["upload", "b", "unknown"]) == 2
    assert get_search_scores(index).keys() == {"007", "12", "c", "d", "e"}


def test_an_invalid_addition_changes_nothing(index, image_directory):
    searcher, before = clip_distill.Searcher(index), get_search_scores(index)
    for arguments, message in [
        (([image_directory / "3.png", b"damaged"], ["007", "x"]), "Cannot read the image x"),
        (([image_directory / "missing.png"],), "missing.png"),
        (([tiny.create_image(0)],), "needs an id"),
        (([image_directory / "3.png"], ["a", "b"]), "one element for each"),
        ((image_directory / "3.png",), "list of items"),
    ]:
        with pytest.raises(clip_distill.ClipDistillError, match=message):
            searcher.add(*arguments)
    assert get_search_scores(index) == pytest.approx(before, abs=1e-6)


def test_texts_are_added_to_a_text_index(export, tmp_path):
    (tmp_path / "texts.txt").write_text("a red circle")
    clip_distill.index(export, texts=tmp_path / "texts.txt", out=tmp_path / "index")
    searcher = clip_distill.Searcher(tmp_path / "index")
    searcher.add(["blue square"], ids=["new"])
    assert [hit.id for hit in searcher.search("blue square")] == ["new", "a red circle"]
    assert searcher.remove(["new", "a red circle"]) == 2
    assert searcher.search("blue square") == []


@pytest.mark.parametrize("size", [0, 1, 17, 5000])
def test_lazy_sorting_equals_a_stable_sort(size):
    scores = np.random.default_rng(size).integers(-50, 50, size).astype(np.float32)
    assert list(iterate_descending(scores, 3)) == np.argsort(-scores, kind="stable").tolist()
