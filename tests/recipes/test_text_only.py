import shutil

import numpy as np
import pytest
import tiny

import clip_distill
from clip_distill.data.rows import ImageRef
from clip_distill.embeddings.external import match_ids
from clip_distill.recipes.loading import load_dual_encoder
from clip_distill.teachers.teacher import Teacher

IMAGES = [tiny.create_image(seed) for seed in range(2)]


@pytest.fixture
def text_only_config(base_config):
    return {**base_config, "image_model": "teacher", "steps": 6}


@pytest.mark.parametrize("write_teacher", [tiny.write_siglip, tiny.write_open_clip])
def test_text_only_student_keeps_the_teacher_image_tower(write_teacher, text_only_config, tmp_path):
    (tmp_path / "teacher").mkdir()
    variant = "best" if write_teacher is tiny.write_siglip else "none"
    overrides = {**text_only_config, "teacher": write_teacher(tmp_path / "teacher"), "export.form": variant}
    expected = load_dual_encoder(tmp_path / "teacher", "cpu", "fp32").encode_images(IMAGES)
    report = clip_distill.run(**overrides, out=tmp_path / "run")
    assert [phase["phase"] for phase in report["training"]["phases"]] == ["text"]
    assert report["retrieval"]["student_image"] == report["retrieval"]["teacher"]
    shutil.rmtree(tmp_path / "teacher")
    np.testing.assert_array_equal(load_dual_encoder(tmp_path / "run", "cpu", "fp32").encode_images(IMAGES), expected)
    assert str(tmp_path) not in (tmp_path / "run" / "student" / "student.json").read_text()
    if variant == "best":
        np.testing.assert_allclose(
            clip_distill.load(tmp_path / "run/export").encode_images(IMAGES), expected, atol=1e-4
        )


@pytest.fixture
def external_config(base_config, tmp_path):
    """A dataset of 72 images with external embeddings, of which only three image files exist."""
    paths = [base_config["data"].parent / f"{seed}.png" for seed in range(72)]
    np.save(tmp_path / "vectors.npy", 3 * load_dual_encoder(base_config["teacher"], "cpu", "fp32").encode_images(paths))
    (tmp_path / "vectors.txt").write_text("".join(f"{path.stem}\r\n" for path in paths))
    (tmp_path / "subset").mkdir()
    for path in [*paths[:3], base_config["data"]]:
        shutil.copy(path, tmp_path / "subset")
    return {"data": tmp_path / "subset" / base_config["data"].name, "image_vectors": tmp_path / "vectors.npy"}


@pytest.fixture
def image_batch_sizes(monkeypatch):
    batch_sizes, encode_images = [], Teacher.encode_images
    monkeypatch.setattr(
        Teacher, "encode_images", lambda self, items: batch_sizes.append(len(items)) or encode_images(self, items)
    )
    return batch_sizes


@pytest.mark.parametrize("captions", ["caption", "none"])
def test_external_embeddings_replace_missing_image_files(captions, text_only_config, external_config, cache, tmp_path):
    data = external_config["data"] if captions == "caption" else external_config["data"].parent
    overrides = {
        **text_only_config,
        **external_config,
        "data": data,
        "caption_column": captions,
        "label.vocabulary": 50,
    }
    report = clip_distill.run(**overrides, out=tmp_path / "run")
    assert report["training"]["embedded"]["image"] == report["training"]["images"] > 50
    assert sum(path.stat().st_size for path in cache.glob("vectors-v1/*/*/image/*.bin")) == 0


def test_parquet_from_embed_skips_the_teacher_image_pass(base_config, image_batch_sizes, monkeypatch, tmp_path):
    monkeypatch.setattr("clip_distill.recipes.time_estimate.measure_item_seconds", lambda *_: 1e-3)  # times batches
    parquet_path = tmp_path / "vectors.parquet"
    clip_distill.embed(
        data=base_config["data"], teacher=base_config["teacher"], out=parquet_path, cache=tmp_path / "other_cache"
    )
    assert max(image_batch_sizes) > 8
    image_batch_sizes.clear()
    report = clip_distill.run(**base_config, image_vectors=parquet_path, steps=3, out=tmp_path / "run")
    assert max(image_batch_sizes) <= 8  # only the validation sample and the benchmarks
    assert report["training"]["embedded"]["image"] == report["training"]["images"]


def test_invalid_external_embeddings_are_rejected(
    text_only_config, external_config, to_arguments, run_failing_command, tmp_path
):
    embeddings = np.load(external_config["image_vectors"])
    command = ["run", *to_arguments({**text_only_config, **external_config, "out": tmp_path / "run"})]
    for invalid_embeddings, expected_message in (
        (embeddings[:, ::-1], "do not match"),
        (embeddings[:, :8], "embeddings of dimension 8"),
        (embeddings[:70], "72 ids for an array"),
        (np.where(np.arange(72)[:, None] == 40, np.nan, embeddings), "non-finite embedding for id '40'"),
    ):
        np.save(external_config["image_vectors"], invalid_embeddings)
        assert expected_message in run_failing_command(*command)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["cats/1.jpg", "dogs/1.jpg"], {"dogs/1.jpg": 1, "fish/1.jpg": None}),
        ([r"C:\Users\me\birds\2.JPG", r"C:\Users\me\cats\1.jpg"], {"birds/2.jpg": 0, "fish/1.jpg": None}),
        (["3", "4.png", "5"], {"3.webp": 0, "4.jpg": None, "a/5.jpg": None, "b/5.jpg": None}),
        (["/photos/cats/1.jpg"], {"cats/1.jpg": 0, "fish/1.jpg": None}),
    ],
)
def test_ids_match_by_path_suffix_and_ambiguous_ids_are_omitted(ids, expected):
    refs = {path: ImageRef(f"/photos/{path}") for path in expected}
    rows = match_ids(ids, refs.values())
    assert {path: rows.get(ref) for path, ref in refs.items()} == expected
