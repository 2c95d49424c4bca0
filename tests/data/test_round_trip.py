"""Property-based tests: the same rows read back equal from every layout and dialect."""

import csv
import io
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import encode_png, format_json_lines, write_files, write_shard
from pyarrow import parquet

from clip_distill.config.data import ReadingConfig
from clip_distill.data.lists import read_list
from clip_distill.data.sources import read_rows

DETERMINISTIC = settings(derandomize=True, database=None, deadline=None, max_examples=25)
TRICKY_WORDS = ["NA", "null", "007", "1e5", '"', '""', '" ,', ",", ";", "|", "'", "=1", "#0", "\\", "caption", "b.png"]
WORDS = st.sampled_from(TRICKY_WORDS) | st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=5)
TEXTS = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)
STEMS = st.text("ab é狗,;'.#-", max_size=4)
DIALECTS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
    }
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


@st.composite
def draw_samples(draw):
    """Return records of an image name, its captions and its group. Image i has the content `encode_png(i)`."""
    contents = draw(st.lists(st.tuples(STEMS, st.lists(TEXTS, min_size=1, max_size=3), TEXTS), min_size=1, max_size=4))
    return [
        {"image": f"n{index}{stem}x.png", "caption": captions, "product": group}
        for index, (stem, captions, group) in enumerate(contents)
    ]


def get_image_files(samples):
    return {sample["image"]: seed for seed, sample in enumerate(samples)}


def flatten_samples(samples):
    return [{**sample, "caption": caption} for sample in samples for caption in sample["caption"]]


def get_sidecar_files(samples):
    return {sample["image"].removesuffix("png") + "json": sample for sample in samples}


def write_beside_images(directory, samples, name, content):
    return write_files(directory, {**get_image_files(samples), name: content}) / name


def write_parquet(directory, records):
    parquet.write_table(pa.Table.from_pylist(records), directory / "t.parquet")
    return directory / "t.parquet"


def build_coco_document(samples):
    return {
        "images": [{"id": i, "file_name": s["image"], "product": s["product"]} for i, s in enumerate(samples)],
        "annotations": [{"image_id": i, "caption": text} for i, s in enumerate(samples) for text in s["caption"]],
    }


def build_karpathy_document(samples):
    return {
        "images": [
            {"filename": s["image"], "product": s["product"], "sentences": [{"raw": text} for text in s["caption"]]}
            for s in samples
        ]
    }


def write_shard_with_text_members(directory, samples):
    texts = {sample["image"].removesuffix("png") + "txt": "\n".join(sample["caption"]) for sample in samples}
    return write_shard(directory / "0.tar", get_image_files(samples) | get_sidecar_files(samples) | texts)


def create_table_writer(name, build_content):
    return lambda directory, samples: write_beside_images(directory, samples, name, build_content(samples))


WRITERS = {
    "JSON Lines": create_table_writer("t.jsonl", format_json_lines),
    "JSON list": create_table_writer("t.json", flatten_samples),
    "JSON by image": create_table_writer("t.json", lambda samples: {sample["image"]: sample for sample in samples}),
    "COCO": create_table_writer("t.json", build_coco_document),
    "Karpathy": create_table_writer("t.json", build_karpathy_document),
    "Parquet paths": lambda directory, samples: write_parquet(
        write_files(directory, get_image_files(samples)), samples
    ),
    "Parquet bytes": lambda directory, samples: write_parquet(
        directory, [{**sample, "image": encode_png(seed)} for seed, sample in enumerate(samples)]
    ),
    "shard with JSON": lambda directory, samples: write_shard(
        directory / "0.tar", get_image_files(samples) | get_sidecar_files(samples)
    ),
    "shard with text": write_shard_with_text_members,
    "sidecars": lambda directory, samples: write_files(
        directory, get_image_files(samples) | get_sidecar_files(samples)
    ),
}


def assert_round_trip(write_layout, samples):
    """Write `samples` and read them back, from the file and through its directory."""
    expected = [(encode_png(seed), text, s["product"]) for seed, s in enumerate(samples) for text in s["caption"]]
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "data")
        directory.mkdir()
        for path in {write_layout(directory, samples), directory}:
            rows = read_rows([path], ReadingConfig(group="product"), Path(root, "cache"), lambda _: None)
            assert [(row.image.read_bytes(), row.text.strip(), row.group) for row in rows] == expected


def format_table(rows, dialect):
    stream = io.StringIO(newline="")
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


@pytest.mark.parametrize("layout", WRITERS)
@DETERMINISTIC
@given(samples=draw_samples())
def test_every_layout_round_trips(layout, samples):
    assert_round_trip(WRITERS[layout], samples)


@settings(DETERMINISTIC, max_examples=150)
@given(draw_samples(), DIALECTS, ENCODINGS, st.permutations(["image", "caption", "product"]))
def test_every_delimited_dialect_round_trips(samples, dialect, encoding, header):
    rows = [header, *([record[name] for name in header] for record in flatten_samples(samples))]
    assert_round_trip(create_table_writer("t.csv", lambda _: format_table(rows, dialect).encode(encoding)), samples)


@settings(DETERMINISTIC, max_examples=100)
@given(st.lists(TEXTS, min_size=1, max_size=5, unique=True), DIALECTS, ENCODINGS)
def test_every_list_format_round_trips(texts, dialect, encoding):
    files = {
        "lines.txt": dialect["lineterminator"].join(texts),
        "column.csv": format_table([["query"], *([text] for text in texts)], dialect),
        "table.csv": format_table([["count", "query"], *enumerate(texts)], dialect),
    }
    with tempfile.TemporaryDirectory() as root:
        for name, content in files.items():
            assert read_list(write_files(Path(root), {name: content.encode(encoding)}) / name, None) == texts
