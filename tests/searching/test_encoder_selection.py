"""One ranking has one image encoder."""

import shutil
from itertools import count

import numpy as np
import pytest
import torch
from indexes import compute_expected_scores, get_search_scores, write_images
from pyarrow import parquet

import clip_distill
from clip_distill.students.serialization import save_student

TEACHER_TOLERANCE = 0.02  # the teacher runs in bf16 on hardware that supports it


@pytest.fixture
def teacher(base_config):
    return base_config["teacher"]


@pytest.fixture
def cached_directory(image_directory, teacher):
    clip_distill.embed(teacher=teacher, data=image_directory)
    return image_directory


def assert_encoded_by(index, model, image_model, *directories):
    expected = compute_expected_scores(model, *directories, image_model=image_model)
    assert get_search_scores(index) == pytest.approx(expected, abs=1e-4 if model == image_model else TEACHER_TOLERANCE)


@pytest.mark.parametrize(
    ("uncached_count", "has_teacher", "choice", "expected"),
    [
        (0, False, "auto", "teacher"),
        (2, True, "auto", "teacher"),
        (2, False, "auto", "student"),
        (6, True, "auto", "student"),
        (6, True, "teacher", "teacher"),
        (0, True, "student", "student"),
    ],
)
def test_an_index_and_a_parquet_file_have_one_encoder(
    uncached_count, has_teacher, choice, expected, export, teacher, cached_directory, cache, tmp_path, capsys
):
    write_images(cached_directory, range(5, 5 + uncached_count))
    settings = {"data": cached_directory, "image_encoder": choice, **({"teacher": teacher} if has_teacher else {})}
    image_model = teacher if expected == "teacher" else export
    clip_distill.index(export, out=tmp_path / "index", cache=shutil.copytree(cache, tmp_path / "copy"), **settings)
    assert f"The image encoder is the {expected}" in capsys.readouterr().err
    assert_encoded_by(tmp_path / "index", export, image_model, cached_directory)

    clip_distill.embed(model=export, out=tmp_path / "embeddings.parquet", **settings)
    table = parquet.read_table(tmp_path / "embeddings.parquet").to_pydict()
    assert len(table["id"]) == 5 + uncached_count
    embeddings = clip_distill.load(image_model).encode_images(table["id"])
    np.testing.assert_allclose(table["vector"], embeddings, atol=TEACHER_TOLERANCE)


def test_new_images_get_the_teacher_or_an_error(export, teacher, cached_directory, tmp_path, run_failing_command):
    index = tmp_path / "index"
    clip_distill.index(export, data=cached_directory, out=index)
    before = get_search_scores(index)
    write_images(cached_directory, [5])
    message = run_failing_command("index", export, "--data", cached_directory, "--out", index)
    assert "1 of 6 images need the teacher" in message
    assert "--image-encoder student" in message
    assert "is not the teacher" in run_failing_command(
        "index", export, "--data", cached_directory, "--out", index, "--teacher", export
    )
    assert get_search_scores(index) == before

    assert clip_distill.index(export, data=cached_directory, out=index, teacher=teacher)["from_teacher"] == 1
    write_images(cached_directory, range(6, 20))
    assert clip_distill.index(export, data=cached_directory, out=index)["from_teacher"] == 14  # it recorded the teacher
    clip_distill.Searcher(index).add([write_images(tmp_path / "other", [20]) / "20.png"])
    assert_encoded_by(index, export, teacher, cached_directory, tmp_path / "other")


def test_a_damaged_file_does_not_require_the_teacher(export, cached_directory, tmp_path, capsys):
    (cached_directory / "damaged.jpg").write_bytes(b"damaged")
    counts = clip_distill.index(export, data=cached_directory, out=tmp_path / "index", max_unreadable=0.5)
    assert counts["from_teacher"] == counts["entries"] == 5
    assert "damaged.jpg: not an image" in capsys.readouterr().err


def test_a_retrained_student_re_encodes_every_source(export, retrained_export, image_directory, tmp_path):
    index, other = tmp_path / "index", write_images(tmp_path / "other", range(5, 9))
    clip_distill.index(export, data=[image_directory, other], out=index)
    (other / "5.png").unlink()
    shutil.copy(write_images(tmp_path / "edit", [9]) / "9.png", other / "6.png")
    counts = clip_distill.index(retrained_export, data=image_directory, out=index)
    assert counts == {"entries": 8, "added": 0, "updated": 8, "removed": 1, "from_teacher": 0}
    assert_encoded_by(index, retrained_export, retrained_export, image_directory, other)
    assert len(list(index.glob("*.f32"))) == 1


def test_a_student_directory_is_identified_by_its_weights(exported_run, image_directory, tmp_path):
    student_directory = shutil.copytree(exported_run / "student", tmp_path / "student")
    settings = {"data": image_directory, "out": tmp_path / "index"}
    clip_distill.index(exported_run / "student", **settings)
    assert clip_distill.index(student_directory, **settings)["updated"] == 0
    student = clip_distill.load(student_directory, "cpu")
    with torch.no_grad():
        next(student.image.parameters()).mul_(1.1)
    save_student(student, student_directory)
    assert clip_distill.index(student_directory, **settings)["updated"] == 5


def test_a_retrained_student_keeps_teacher_embeddings(
    export, retrained_export, teacher, cached_directory, cache, tmp_path
):
    clip_distill.index(export, data=cached_directory, out=tmp_path / "index")
    shutil.rmtree(cache)
    assert clip_distill.index(retrained_export, data=cached_directory, out=tmp_path / "index")["updated"] == 0
    assert_encoded_by(tmp_path / "index", retrained_export, teacher, cached_directory)


def test_searches_use_the_old_set_until_a_resumed_re_encoding_completes(
    export, retrained_export, image_directory, tmp_path, kill_at_write, decoded_images
):
    clip_distill.index(export, data=image_directory, out=tmp_path / "original")
    old, new = get_search_scores(tmp_path / "original"), compute_expected_scores(retrained_export, image_directory)
    assert old != pytest.approx(new, abs=0.01)
    resumed_counts = set()
    for write_index in count():
        index = shutil.copytree(tmp_path / "original", tmp_path / f"index{write_index}")
        with kill_at_write(write_index) as kills:
            clip_distill.index(retrained_export, data=image_directory, out=index)
        if not kills:
            break
        assert get_search_scores(index) in (old, pytest.approx(new, abs=1e-4))
        decoded_images.clear()
        clip_distill.index(retrained_export, data=image_directory, out=index)
        resumed_counts.add(len(decoded_images))
        assert get_search_scores(index) == pytest.approx(new, abs=1e-4)
    assert resumed_counts == {5, 3, 1, 0}


def test_an_absent_source_postpones_the_switch(export, retrained_export, image_directory, tmp_path):
    index, disk = tmp_path / "index", write_images(tmp_path / "disk", [5, 6])
    clip_distill.index(export, data=[image_directory, disk], out=index)
    before = get_search_scores(index)
    disk.rename(tmp_path / "unmounted")
    with pytest.raises(clip_distill.ClipDistillError, match=r"2 entries cannot be re-encoded.*--remove-absent"):
        clip_distill.index(retrained_export, data=image_directory, out=index)
    assert get_search_scores(index) == before
    (tmp_path / "unmounted").rename(disk)
    clip_distill.index(retrained_export, data=image_directory, out=index)
    assert_encoded_by(index, retrained_export, retrained_export, image_directory, disk)


@pytest.mark.parametrize("other_version", ["0" * 32, "f" * 32])
@pytest.mark.parametrize("has_teacher", [True, False])
def test_only_the_current_preprocessing_version_is_read(
    has_teacher, other_version, export, teacher, cached_directory, cache, tmp_path
):
    (current,) = cache.glob("vectors-v1/*/*")
    embeddings_path = shutil.copytree(current, current.with_name(other_version)) / "image" / "vectors.bin"
    (-np.fromfile(embeddings_path, np.float16)).tofile(embeddings_path)
    settings = {"teacher": teacher} if has_teacher else {}
    clip_distill.index(export, data=cached_directory, out=tmp_path / "index", **settings)
    assert_encoded_by(tmp_path / "index", export, teacher if has_teacher else export, cached_directory)


def test_a_renamed_directory_reuses_its_embeddings_without_the_cache(export, teacher, cache, tmp_path, decoded_images):
    photos = write_images(tmp_path / "photos" / "old", range(5)).parent
    clip_distill.embed(teacher=teacher, data=photos)
    clip_distill.index(export, data=photos, out=tmp_path / "index")
    shutil.rmtree(cache)
    (photos / "old").rename(photos / "new")
    decoded_images.clear()
    counts = clip_distill.index(export, data=photos, out=tmp_path / "index")
    assert (counts["added"], counts["removed"], decoded_images) == (5, 5, [])
    assert_encoded_by(tmp_path / "index", export, teacher, photos)
