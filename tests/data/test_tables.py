import os

import pytest
import tiny

import clip_distill
from clip_distill import ClipDistillError
from clip_distill.data.lists import read_classes, read_list

EXPECTED_ROWS = [("a.png", "café, noir"), ("b.png", "NA"), ("b.png", "007")]


@pytest.fixture
def read_table(tmp_path):
    (tmp_path / "Pics").mkdir()
    for seed, name in enumerate(["a.png", "b.png", "c.png"]):
        tiny.create_image(seed).save(tmp_path / name)
        tiny.create_image(seed).save(tmp_path / "Pics" / name)

    def write_and_read(content, name="t.csv", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = clip_distill.check(data=tmp_path / name, rows=True, **settings)
        assert result["refusal"] is None
        return [(os.path.basename(row["image"]), row["caption"]) for row in result["rows"]]

    return write_and_read


COMMA_TABLE = 'image,caption\na.png,"café, noir"\nb.png,NA\nb.png,007\n'
SEMICOLON_TABLE = "image;caption\r\na.png;café, noir\r\nb.png;NA\r\nb.png;007"


@pytest.mark.parametrize(
    "content",
    [
        COMMA_TABLE,
        SEMICOLON_TABLE,
        "sep=;\r\n" + SEMICOLON_TABLE,
        COMMA_TABLE.encode("utf-8-sig"),
        SEMICOLON_TABLE.replace(";", "\t").encode("utf-16"),
        COMMA_TABLE.replace("\n", "\r"),
        "Photo,\n,\nExported today,\n" + COMMA_TABLE.replace("\nb.png,NA", "\n\n,\nb.png,NA") + ",\n\n",
        COMMA_TABLE + COMMA_TABLE,
        ',File_Name,TEXT,\n0,a.png,"café, noir",\n1,b.png,NA,\n2,b.png,007,\n',
        'Title , FilePath\n "café, noir" , a.png\nNA, b.png\n007 , b.png\n',
        'image,caption_1,caption_2\na.png,"café,\n noir",\nb.png,NA,007\n',
        'image,caption\npics\\A.PNG,"café, noir"\nC:\\Users\\me\\Pics\\b.png,NA\n.\\Pics\\b.png,007\n',
    ],
)
def test_every_csv_dialect_yields_the_same_rows(content, read_table):
    assert read_table(content) == EXPECTED_ROWS


def test_legacy_encoding_requires_the_encoding_option(read_table):
    with pytest.raises(ClipDistillError, match="--encoding"):
        read_table(COMMA_TABLE.encode("cp1252"))
    assert read_table(COMMA_TABLE.encode("cp1252"), encoding="cp1252") == EXPECTED_ROWS


def test_ambiguous_caption_columns_require_the_caption_column_option(read_table):
    table = "image,title,description\na.png,short,long\n"
    with pytest.raises(ClipDistillError, match=r"title, description.*--caption-column"):
        read_table(table)
    assert read_table(table, caption_column="Description") == [("a.png", "long")]
    assert read_table(table, caption_column="none") == read_table("image\na.png\n") == [("a.png", None)]


def test_catalog_weight_column_is_not_parsed_as_a_label_weight(read_table):
    assert read_table("image,title,weight,origin\na.png,tea,250,India\n") == [("a.png", "tea")]


def test_quotes_inside_a_caption_are_preserved(read_table):
    assert read_table('image,caption\na.png,"a ""big"" , red "" dog"\n') == [("a.png", 'a "big" , red " dog')]


@pytest.mark.parametrize("last_caption", ["three", 'a 12"'])
def test_unbalanced_quote_never_merges_rows(last_caption, read_table):
    table = f'image\tcaption\na.png\t"one\nb.png\ttwo\nc.png\t{last_caption}\n'
    assert read_table(table, "t.tsv") == [("a.png", '"one'), ("b.png", "two"), ("c.png", last_caption)]
    with pytest.raises(ClipDistillError, match="line 2 has an unbalanced quote"):
        read_table(table.replace("\t", ","))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no column of images"),
        ("a.png,a dog\n", "Start it with a header"),
        ("image,price\na.png,3\n", "no column of captions"),
        ("image,caption\na.png,a dog, running\n", "line 2 has more cells"),
        ("image,caption\na.png," + "x" * 100_001, "line 2 has a text over the limit"),
        ("image,caption\n" + "x" * 2_000_000, "line 2 is over the limit"),
        ("image,caption,label_weight,label_origin\na.png,dog,heavy,teacher\n", "line 2 has weight 'heavy'"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_table_raises_an_error_that_names_the_cause(content, message, read_table):
    with pytest.raises(ClipDistillError, match=message):
        read_table(content)


def test_lists_are_read_from_lines_or_from_a_column(tmp_path):
    (tmp_path / "log.csv").write_text("Searches,\ncount;Query\n3;red shoes, cheap\n\n1;null\n2;null\n")
    assert read_list(tmp_path / "log.csv", None) == ["red shoes, cheap", "null"]
    (tmp_path / "classes.txt").write_text("```text\r\nGolden_Retriever\r\n\r\n10 = cat\r\n```", "utf-16")
    assert read_classes(tmp_path / "classes.txt", None) == {"golden retriever": "Golden Retriever", "10": "cat"}


@pytest.mark.parametrize(
    ("last_row", "expected"),
    [
        ('Total,"1,205"', []),
        ("Grand Total:,1205.0", []),
        ("Total,1.205E+03\n```", []),
        ("total,7", ["total"]),
        ("total,", ["total"]),
        ("sandals,1205", ["sandals"]),
    ],
)
def test_a_last_row_is_dropped_only_if_its_label_and_its_count_are_a_total(last_row, expected, tmp_path):
    (tmp_path / "log.csv").write_text(f'query,count\nboots,"1,200"\nhats,\nscarves,5\n{last_row}\n')
    assert read_list(tmp_path / "log.csv", None) == ["boots", "hats", "scarves", *expected]
