import json
import logging
import shlex
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import tiny
from indexes import compute_expected_scores, get_search_scores, write_images
from PIL import Image
from pyarrow import parquet

import clip_distill
from clip_distill.cli.main import main
from clip_distill.runtime.onnx_encoder import OnnxEncoder


def test_index_update_encodes_only_new_and_changed_files(export, image_directory, tmp_path):
    index = tmp_path / "index"
    assert clip_distill.index(export, data=image_directory, out=index)["added"] == 5
    assert get_search_scores(index) == pytest.approx(compute_expected_scores(export, image_directory), abs=1e-5)
    assert list(get_search_scores(index).values()) == sorted(get_search_scores(index).values(), reverse=True)

    (image_directory / "0.png").unlink()
    tiny.create_image(7).save(image_directory / "1.png")
    shutil.copy(image_directory / "2.png", image_directory / "=copy\udcff.png")
    counts = clip_distill.index(export, data=image_directory, out=index)
    assert counts == {"entries": 5, "added": 1, "updated": 1, "removed": 1, "from_teacher": 0}
    assert get_search_scores(index) == pytest.approx(compute_expected_scores(export, image_directory), abs=1e-5)
    assert clip_distill.search(index, image_directory / "3.png", top=1)[0].id == str(image_directory / "3.png")
    assert clip_distill.index(export, data=image_directory, out=index)["updated"] == 0


def test_recommended_commands_search_with_teacher_embeddings(exported_run, base_config, capsys, tmp_path):
    run_directory = shutil.copytree(exported_run, tmp_path / "run")  # the run below rewrites its report
    next_steps = clip_distill.run(**base_config, steps=30, out=run_directory, cache=exported_run.parent / "cache")[
        "next"
    ]
    for line in next_steps.splitlines()[-2:]:
        assert main(shlex.split(line)[1:]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 10
    teacher_ids = list(get_search_scores(run_directory / "index"))
    assert len(teacher_ids) == 72
    teacher_embeddings = clip_distill.load(base_config["teacher"]).encode_images(teacher_ids)
    query = clip_distill.load(run_directory / "export").encode_texts(["a cat"])[0]
    assert [get_search_scores(run_directory / "index")[name] for name in teacher_ids] == pytest.approx(
        teacher_embeddings @ query, abs=0.02
    )


def test_text_index_accepts_image_and_text_queries(export, image_directory, tmp_path, capsys):
    texts = ["a red circle", "blue square", "=1+1 \x1b[31m"]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    clip_distill.index(export, texts=tmp_path / "texts.txt", out=tmp_path / "index")
    assert clip_distill.search(tmp_path / "index", "blue square")[0].id == "blue square"
    assert main(["search", str(tmp_path / "index"), str(image_directory / "0.png"), "--json"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert {row["id"]: row["score"] for row in rows} == pytest.approx(
        get_search_scores(tmp_path / "index", image_directory / "0.png")
    )
    assert main(["search", str(tmp_path / "index"), "a cat"]) == 0
    assert "\x1b" not in capsys.readouterr().out


def test_invalid_index_operations_are_rejected(export, image_directory, tmp_path, run_failing_command):
    index, other_teacher = tmp_path / "index", tiny.write_clip(tmp_path / "other_teacher", seed=1)
    clip_distill.index(export, data=image_directory, out=index)
    (tmp_path / "texts.txt").write_text("a cat")
    assert "another teacher" in run_failing_command("search", index, "a cat", "--model", other_teacher)
    assert "another teacher" in run_failing_command("index", other_teacher, "--data", image_directory, "--out", index)
    assert "holds images" in run_failing_command("index", export, "--texts", tmp_path / "texts.txt", "--out", index)
    assert "not an index" in run_failing_command("index", export, "--data", image_directory, "--out", tmp_path)
    assert "not an index" in run_failing_command("search", image_directory, "a cat")
    assert "quote a text" in run_failing_command("search", index, "a", "cat")
    assert "missing.jpg" in run_failing_command("search", index, "missing.jpg")
    assert len(get_search_scores(index)) == 5
    (tmp_path / "empty").mkdir()
    assert "both" in run_failing_command("index", export, "--data", tmp_path / "empty", "--out", tmp_path / "empty")
    assert "does not exist" in run_failing_command("index", export, "--data", tmp_path / "typo", "--out", index)
    assert "no images" in run_failing_command("index", export, "--data", tmp_path / "empty", "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    (embeddings_path,) = index.glob("*.f32")
    embeddings_path.write_bytes(embeddings_path.read_bytes()[:-4])
    assert "truncated" in run_failing_command("search", index, "a cat")


def test_class_embeddings_are_cached_until_the_templates_change(export, image_directory, tmp_path, monkeypatch, capsys):
    (tmp_path / "classes.txt").write_text("red_circle\nblue square\n")
    settings = {"classes": tmp_path / "classes.txt", "label.templates": ["a {}"]}
    encoder, image = clip_distill.load(export), image_directory / "0.png"
    scores = encoder.encode_texts(["a red circle", "a blue square"]) @ encoder.encode_images([image])[0]
    (hits,) = clip_distill.classify(export, [image], top=2, **settings)
    assert dict(hits) == pytest.approx(dict(zip(["red circle", "blue square"], scores, strict=True)), abs=1e-5)

    monkeypatch.setattr(OnnxEncoder, "encode_texts", lambda *_: 1 / 0)
    arguments = ["--classes", str(settings["classes"]), "--label.templates", "a {}"]
    assert main(["classify", str(export), str(image_directory), *arguments]) == 0
    assert capsys.readouterr().out.splitlines()[0] == f"{image}\t{hits[0].id}\t{hits[0].score:.4f}"
    with pytest.raises(ZeroDivisionError):
        clip_distill.classify(export, [image], classes=settings["classes"])


def test_few_shot_examples_classify_with_uninformative_class_names(base_config, tmp_path):
    colors = {"1": (200, 0, 0), "2": (0, 0, 200), "10": (0, 200, 0)}
    for name, color in colors.items():
        (tmp_path / "shots" / name).mkdir(parents=True)
        for shot in range(6):
            Image.new("RGB", (32, 32), tuple(value + shot for value in color)).save(
                tmp_path / "shots" / name / f"{shot}.png"
            )
    images = [Image.new("RGB", (32, 32), tuple(value + 20 for value in color)) for color in colors.values()]
    assert [
        hits[0].id for hits in clip_distill.classify(base_config["teacher"], images, examples=tmp_path / "shots")
    ] == [*colors]


def test_embed_writes_ids_and_embeddings_as_parquet(
    export, base_config, image_directory, tmp_path, run_failing_command
):
    paths = sorted(map(str, image_directory.iterdir()))
    for name, model in (("teacher", {"teacher": base_config["teacher"]}), ("export", {"model": export})):
        clip_distill.embed(data=image_directory, out=tmp_path / f"{name}.parquet", cache=tmp_path / name, **model)
        table = parquet.read_table(tmp_path / f"{name}.parquet").to_pydict()
        assert table["id"] == paths
        np.testing.assert_allclose(table["vector"], clip_distill.load(*model.values()).encode_images(paths), atol=1e-3)
    assert "exists" in run_failing_command("embed", "--data", image_directory, "--out", tmp_path / "export.parquet")


def test_embed_writes_the_validation_images_too(export, image_directory, tmp_path):
    val = shutil.copytree(image_directory, tmp_path / "val")
    clip_distill.embed(model=export, data=image_directory, val=val, out=tmp_path / "all.parquet")
    expected = sorted(map(str, [*image_directory.iterdir(), *val.iterdir()]))
    assert parquet.read_table(tmp_path / "all.parquet")["id"].to_pylist() == expected


@pytest.mark.parametrize("with_images", [False, True])
def test_embed_caches_the_text_list(with_images, export, base_config, image_directory, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("a red circle\nblue square\n")
    clip_distill.embed(teacher=base_config["teacher"], texts=texts, data=[image_directory] if with_images else [])
    assert clip_distill.index(export, texts=texts, out=tmp_path / "text_index")["from_teacher"] == 2
    counts = clip_distill.index(export, data=image_directory, out=tmp_path / "image_index")
    assert counts["from_teacher"] == (5 if with_images else 0)


def test_embed_requires_an_input(run_failing_command):
    assert "--data" in run_failing_command("embed")


@pytest.mark.parametrize("model_type", ["export", "student"])
def test_every_command_rejects_an_unavailable_device(model_type, exported_run, image_directory, tmp_path):
    model, index, image = exported_run / model_type, tmp_path / "index", image_directory / "0.png"
    device = "cuda" if sys.platform == "darwin" else "mps"
    clip_distill.index(model, data=image_directory, out=index, device="cpu")
    assert clip_distill.search(index, image, device="auto")[0].id == str(image)
    for command in (
        partial(clip_distill.load, model),
        partial(clip_distill.index, model, data=image_directory, out=index),
        partial(clip_distill.search, index, "a cat"),
        partial(clip_distill.classify, model, [image], classes="imagenet"),
        partial(clip_distill.embed, model=model, data=image_directory, out=tmp_path / "embeddings.parquet"),
    ):
        with pytest.raises(clip_distill.ClipDistillError, match=f"device '{device}' is not available"):
            command(device=device)
    for invalid_device in ("gpu", "cuda:99"):
        with pytest.raises(clip_distill.ClipDistillError, match=f"device '{invalid_device}' is not"):
            clip_distill.load(model, invalid_device)


def test_load_does_not_change_the_logging_of_other_libraries(exported_run, base_config, caplog):
    names = ["transformers", "timm", "httpx"]
    for name in names:
        caplog.set_level(logging.WARNING, name)
    for model in (exported_run, base_config["teacher"]):
        clip_distill.load(model)
    assert [logging.getLogger(name).level for name in names] == [logging.WARNING] * len(names)


def test_classify_skips_and_lists_a_damaged_file_and_an_unreadable_directory(
    export, image_directory, tmp_path, capsys, deny_listing, run_failing_command
):
    (image_directory / "2.png").write_bytes(b"damaged")
    deny_listing(write_images(image_directory / "private", [7]))
    (tmp_path / "classes.txt").write_text("red\nblue\n")
    assert main(["classify", str(export), str(image_directory), "--classes", str(tmp_path / "classes.txt")]) == 0
    output = capsys.readouterr()
    readable = [str(image_directory / f"{index}.png") for index in (0, 1, 3, 4)]
    expected = clip_distill.classify(export, readable, classes=tmp_path / "classes.txt")
    assert [line.split("\t")[:2] for line in output.out.splitlines()] == [
        [path, hit.id] for path, (hit,) in zip(readable, expected, strict=True)
    ]
    assert "2.png: not an image" in output.err
    assert str(image_directory / "private") in output.err
    arguments = "classify", export, image_directory / "2.png", "--classes", tmp_path / "classes.txt"
    assert "Cannot read" in run_failing_command(*arguments)


def test_classes_that_differ_by_a_minus_sign_stay_apart(export, tmp_path):
    for seed, name in enumerate(["A", "A-"]):
        write_images(tmp_path / "shots" / name, [seed])
    (tmp_path / "classes.txt").write_text("A\nA-\n")
    for settings in ({"classes": tmp_path / "classes.txt"}, {"examples": tmp_path / "shots"}):
        (hits,) = clip_distill.classify(export, [np.asarray(tiny.create_image(0))], top=3, **settings)
        assert sorted(hit.id for hit in hits) == ["A", "A-"]


@pytest.mark.parametrize("model_type", ["export", "student"])
def test_a_query_outside_the_vocabulary_is_an_error(model_type, exported_run, image_directory, tmp_path):
    clip_distill.index(exported_run / model_type, data=image_directory, out=tmp_path / "index")
    searcher = clip_distill.Searcher(tmp_path / "index")
    for query in ("海滩上的狗", "🐶"):
        with pytest.raises(clip_distill.ClipDistillError, match=f"vocabulary .* lacks the characters '{query}'"):
            searcher.search(query)
    assert len(searcher.search("a café — 🐶")) == 5
    (tmp_path / "classes.txt").write_text("狗\n猫\n", "utf-8")
    with pytest.raises(clip_distill.ClipDistillError, match="lacks the characters"):
        clip_distill.classify(exported_run / model_type, [tiny.create_image(0)], classes=tmp_path / "classes.txt")


def test_a_hif_file_is_indexed_and_is_an_image_query(export, image_directory, tmp_path, capsys):
    tiny.create_image(7, (64, 64)).save(image_directory / "DSC.HIF", "HEIF")
    clip_distill.index(export, data=image_directory, out=tmp_path / "index")
    assert main(["search", str(tmp_path / "index"), str(image_directory / "DSC.HIF"), "--top", "1"]) == 0
    assert capsys.readouterr().out == f"1.0000\t{image_directory / 'DSC.HIF'}\n"
