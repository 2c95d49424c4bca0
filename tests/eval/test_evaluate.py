import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from pydantic import TypeAdapter

import clip_distill
from clip_distill.cli.main import main
from clip_distill.data.hashing import hash_bytes
from clip_distill.data.lists import read_classes
from clip_distill.eval.report.schema import Report
from clip_distill.exporting import model_size
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.onnx_encoder import OnnxEncoder

FAST_SETTINGS = {"report.memory": False, "report.samples": 2, "report.teacher_int8": False, "train.precision": "fp32"}
MARKUP_CAPTION = "<script>alert(1)</script> {{ 7 * 7 }} canary-caption"


@pytest.fixture(scope="module")
def held_out_table(tmp_path_factory):
    return tiny.write_captioned_images(tmp_path_factory.mktemp("unseen"), 40, first_seed=1000)


def write_class_directories(directory, names, images_per_class=3):
    for class_index, name in enumerate(names):
        (directory / name).mkdir(parents=True)
        for image_index in range(images_per_class):
            tiny.create_image(2000 + images_per_class * class_index + image_index).save(
                directory / name / f"{image_index}.png"
            )
    return directory


def assert_matches_schema(path):
    TypeAdapter(Report).validate_json(path.read_bytes(), strict=True, extra="forbid")


def test_run_report_compares_student_export_and_int8_teacher(exported_run):
    report = json.loads((exported_run / "report.json").read_text())
    assert_matches_schema(exported_run / "report.json")
    assert list(report["speed"]) == ["Teacher", "Student", "Export", "Teacher int8"]
    assert len(report["verdict"]["options"]) == 10
    assert report["retrieval"] == report["sets"][0]["results"]["Student"]["retrieval"]
    assert 0.95 < report["sets"][0]["results"]["Teacher int8"]["cosine"]["text"] < 0.99999
    assert report["speed"]["Export"]["memory_bytes"] < report["speed"]["Student"]["memory_bytes"]  # it needs no torch
    for tower in (model[modality] for model in report["speed"].values() for modality in ("image", "text")):
        assert 0 < tower["model"]["p50_ms"] < tower["whole"]["p50_ms"] <= tower["whole"]["p95_ms"]
        assert tower["model"]["per_second"] > tower["whole"]["per_second"] > 0
    assert report["speed"]["Export"]["text"]["bytes"] == (exported_run / "export" / "text.onnx").stat().st_size
    assert report["overlap"]["checked"] == ["Student", "Export"]
    assert (exported_run / "report.html").read_text().count("<svg") == 7
    assert not list(
        (exported_run.parent / "cache").glob("vectors-v1/*/int8")
    )  # an index must never reuse int8 embeddings


def test_evaluates_multiple_models_on_multiple_sets(exported_run, base_config, held_out_table, tmp_path):
    sets = [
        held_out_table,
        write_class_directories(tmp_path / "classes", tiny.COLORS),
        write_class_directories(tmp_path, ["flat"], 12) / "flat",
    ]
    other_teacher = tiny.write_clip(tmp_path / "other", seed=1)
    report = clip_distill.evaluate(
        [exported_run, exported_run / "export", other_teacher], data=sets, out=tmp_path / "out", **FAST_SETTINGS
    )
    assert [result["measure"] for result in report["sets"]] == ["retrieval", "zero_shot", "agreement"]
    assert_matches_schema(tmp_path / "out" / "report.json")

    images = sorted(sets[1].glob("*/*.png"))
    predictions = clip_distill.classify(exported_run, images, classes=write_lines(tmp_path, tiny.COLORS))
    accuracy = np.mean([hits[0].id == path.parent.name for hits, path in zip(predictions, images, strict=True)])
    scores = report["sets"][1]["results"]["Student"]["zero_shot"]
    assert scores["student"]["top1"] == pytest.approx(100 * accuracy)
    assert [row["student"] for row in scores["worst"]] == sorted(row["student"] for row in scores["worst"])

    # The other teacher has the same embedding_dim, but its towers are never paired with this one's.
    other_metrics = report["sets"][0]["results"]["Model"]
    assert (list(other_metrics["retrieval"]), "cosine" in other_metrics) == (["teacher", "student"], False)
    assert [option["way"] for option in report["verdict"]["options"] if option["model"] == "Model"] == ["both"]
    assert {row["cosine"] for row in report["drift"]["Model"].values()} == {None}


def write_lines(directory, lines):
    (directory / "lines.txt").write_text("\n".join(lines))
    return directory / "lines.txt"


def test_training_images_near_duplicates_and_training_queries_are_excluded(
    exported_run, base_config, held_out_table, tmp_path
):
    data = shutil.copytree(held_out_table.parent, tmp_path / "data")
    training_keys = set(np.load(exported_run / "seen.npz")["images"]["key"])
    duplicates = tmp_path / "duplicates"
    duplicates.mkdir()
    for path in base_config["data"].parent.glob("*.png"):
        Image.open(path).save(duplicates / f"copy{path.stem}.jpg", quality=98, subsampling=0)
    queries = write_lines(tmp_path, ["red circle", "a cat", "a photo of a cat on the left of a circle"])
    report = clip_distill.evaluate(
        exported_run, data=[data, duplicates], texts=queries, out=tmp_path / "out", **FAST_SETTINGS
    )
    assert [result["leaked_images"] for result in report["sets"]] == [0, len(training_keys)]
    assert report["sets"][1]["gallery"]["images"] == 72 - len(training_keys)
    assert report["overlap"]["leaked_queries"] == 1
    assert {length: row["texts"] for length, row in report["queries"]["Student"].items()} == {"short": 1, "long": 1}


def test_overlap_is_reported_as_unchecked_without_run_directory(
    exported_run, base_config, to_arguments, tmp_path, capsys
):
    export = shutil.copytree(exported_run / "export", tmp_path / "export")
    options = to_arguments({**FAST_SETTINGS, "data": base_config["data"], "out": tmp_path})
    assert main(["eval", str(export), str(base_config["teacher"]), *options]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "unchecked for Export" in text
        assert "Excluded for overlap" not in text


def test_report_omits_private_data_and_html_is_escaped(exported_run, base_config, held_out_table, tmp_path):
    data = shutil.copytree(held_out_table.parent, tmp_path / "canary-data")
    table = tiny.write_table(
        data / "canary.csv", [(path.name, f"{MARKUP_CAPTION} {path.stem}") for path in data.glob("*.png")]
    )
    classes = write_class_directories(tmp_path / "canary-classes", ["<img src=x>", "b"])
    run, teacher = (
        shutil.copytree(exported_run, tmp_path / "canary-run"),
        shutil.copytree(base_config["teacher"], tmp_path / "canary"),
    )
    settings = {
        "data": [table, classes],
        "folders": "classes",
        "texts": write_lines(tmp_path, ["canary query"]),
        **FAST_SETTINGS,
    }
    clip_distill.evaluate(run, teacher=teacher, out=tmp_path / "out", **settings)
    page, json_text, examples = (
        (tmp_path / "out" / name).read_text() for name in ("report.html", "report.json", "examples.html")
    )
    assert "canary" not in page + json_text
    assert "<img" not in page
    assert "&lt;img src=x&gt;" in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }} canary-caption" in examples
    assert examples.count("data:image/jpeg") == 12 * 10
    for html in (page, examples):
        assert "<script" not in html
        assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', html))


def test_min_kept_sets_the_exit_status(exported_run, base_config, held_out_table, to_arguments, tmp_path, capsys):
    command = [
        "eval",
        str(exported_run),
        *to_arguments({**FAST_SETTINGS, "data": held_out_table.parent, "caption_column": "none", "out": tmp_path}),
    ]
    assert main([*command, "--min-kept", "0.001"]) == 0
    estimates = json.loads((tmp_path / "report.json").read_text())["estimates"]
    both_bound, text_bound = (estimates[pair]["interval"][0] for pair in ("student", "student_text"))
    assert both_bound < text_bound < 1
    threshold = str((both_bound + text_bound) / 2)
    assert main([*command, "--min-kept", threshold]) == 2
    assert "fails: Student, both towers" in capsys.readouterr().out
    assert_matches_schema(tmp_path / "report.json")
    assert main([*command, "--min-kept", threshold, "--deploy", "text"]) == 0


def test_gate_fails_on_two_images_and_names_the_required_count(exported_run, to_arguments, tmp_path, capsys):
    table = tiny.write_captioned_images(tmp_path, 2, first_seed=1000)
    options = to_arguments({**FAST_SETTINGS, "data": table, "out": tmp_path / "out", "min_kept": 0.9})
    assert main(["eval", str(exported_run), *options]) == 2
    output = " ".join(capsys.readouterr().out.split())
    assert "fails: Student, both towers, has only 2 images in Set 1, which cannot tell: it needs at least 40" in output
    assert "Pick:" not in output
    assert "in a gallery of 1,000 images, estimated from 2" in output


def test_user_queries_are_printed_and_replace_derived_queries(
    exported_run, held_out_table, to_arguments, tmp_path, capsys
):
    queries = write_lines(tmp_path, [f"{color} {number} cat" for color in tiny.COLORS for number in range(50)])
    options = to_arguments({**FAST_SETTINGS, "data": held_out_table, "texts": queries, "out": tmp_path / "out"})
    assert main(["eval", str(exported_run), *options]) == 0
    assert f"Your queries ({50 * len(tiny.COLORS)})" in capsys.readouterr().out
    for option in json.loads((tmp_path / "out" / "report.json").read_text())["verdict"]["options"][1:]:
        assert [criterion["source"] for criterion in option["criteria"]] == ["set", "texts"]


def test_page_plots_every_option(exported_run):
    page = (exported_run / "report.html").read_text()
    image_plot, text_plot = re.findall(r"<svg.*?</svg>", page, re.DOTALL)[:2]
    for model in ("Student", "Export", "Teacher int8"):
        assert all(f">{model}, {mode}<" in image_plot for mode in ("both towers", "image only"))
        assert all(f">{model}, {mode}<" in text_plot for mode in ("both towers", "text only"))


def test_run_holds_out_queries_and_recommendation_ignores_drift_set(base_config, tmp_path):
    queries = [f"{a} {b} {c}" for a in tiny.COLORS for b in tiny.WORDS for c in ("cat", "photo of the cat on the left")]
    settings = {**base_config, "steps": 3, "texts": write_lines(tmp_path, queries), "out": tmp_path / "run"}
    report = clip_distill.run(**settings)
    assert sum(row["texts"] for row in report["queries"]["Student"].values()) == len(queries) // 10
    assert report["overlap"]["leaked_queries"] == 0

    report = clip_distill.run(**settings, report={"drift": write_class_directories(tmp_path / "other", ["a", "b"])})
    assert [result["name"] for result in report["sets"]] == ["Held-out data", "Drift set"]
    assert {option["set"] for option in report["verdict"]["options"]} == {"Held-out data"}


def test_imagenet_directories_map_to_class_names(base_config, tmp_path):
    assert read_classes(Path("imagenet"), None)["n15075141"] == "toilet paper"
    data = write_class_directories(tmp_path / "val", ["n01440764", "n01443537"])
    settings = {"classes": "imagenet", "label.templates": ["{}"], **FAST_SETTINGS}
    scores = clip_distill.evaluate(base_config["teacher"], data=data, out=tmp_path / "out", **settings)["zero_shot"]
    assert {row["class"] for row in scores["worst"]} == {"tench", "goldfish"}
    assert scores["classes"] == 998  # two names are duplicates


def test_invalid_input_fails_without_writing_a_report(
    exported_run, base_config, held_out_table, to_arguments, run_failing_command, tmp_path
):
    def run_failing_eval(model=exported_run, **settings):
        return run_failing_command(
            "eval", model, *to_arguments({**FAST_SETTINGS, "data": held_out_table, "out": tmp_path / "out", **settings})
        )

    (tmp_path / "empty").mkdir()
    assert "no images" in run_failing_eval(data=tmp_path / "empty")
    (tmp_path / "empty" / "cut.jpg").write_bytes(b"\xff\xd8")
    assert "cannot be read" in run_failing_eval(data=tmp_path / "empty")
    assert "one image" in run_failing_eval(data=held_out_table.parent / "1000.png")
    assert "were trained on" in run_failing_eval(
        data=tiny.write_table(tmp_path / "seen.csv", get_training_rows(exported_run, base_config))
    )
    assert "does not name its teacher" in run_failing_eval(
        shutil.copytree(exported_run / "student", tmp_path / "student")
    )
    assert "a model other than the teacher" in run_failing_eval(base_config["teacher"], min_kept=0.9)
    assert "Bad value '90'" in run_failing_eval(min_kept=90)
    assert not list((tmp_path / "out").iterdir())
    assert "is a run directory" in run_failing_eval(out=exported_run)
    (tmp_path / "out" / "report.html").write_text("mine")
    assert "eval did not write" in run_failing_eval()


def get_training_rows(run_directory, base_config):
    keys = set(np.load(run_directory / "seen.npz")["images"]["key"])
    return [
        (path, "a")
        for path in base_config["data"].parent.glob("*.png")
        if hash_bytes(path.read_bytes()).rstrip(b"\0") in keys
    ]


def test_repeated_eval_runs_no_model_and_a_changed_model_is_scored_again(
    exported_run, base_config, held_out_table, tmp_path, monkeypatch
):
    export = shutil.copytree(exported_run / "export", tmp_path / "export")
    settings = {**FAST_SETTINGS, "data": held_out_table, "teacher": base_config["teacher"], "out": tmp_path / "out"}
    first = clip_distill.evaluate(export, **settings)
    assert "Reused from" not in (tmp_path / "out" / "report.html").read_text()
    with monkeypatch.context() as patch:
        for encoder_type in (OnnxEncoder, DualEncoder):
            patch.setattr(encoder_type, "run_inference", lambda *_: pytest.fail("a model ran"))
        second = clip_distill.evaluate(export, **settings)
    assert (second["sets"], second["verdict"]) == (first["sets"], first["verdict"])
    assert "Reused from an earlier report: the timings" in (tmp_path / "out" / "report.html").read_text()

    graph_path = shutil.copy(export / "forms" / "image.int8.onnx", export / "image.onnx")
    manifest = json.loads((export / "export.json").read_text())
    manifest["towers"]["image"]["bytes"] = graph_path.stat().st_size
    (export / "export.json").write_text(json.dumps(manifest))
    changed = clip_distill.evaluate(export, **settings)
    assert changed["cosine"]["image"] != first["cosine"]["image"]
    assert changed["speed"]["Export"]["reused"] == []


@pytest.mark.parametrize(("gallery_size", "expected_count"), [(1000, 150), (100_000, 20)])
def test_all_derived_queries_are_used_only_if_the_text_tower_can_qualify(
    gallery_size, expected_count, exported_run, held_out_table, tmp_path
):
    settings = {
        **FAST_SETTINGS,
        "data": held_out_table,
        "report.gallery": gallery_size,
        "min_kept": 0.001,
        "out": tmp_path / "out",
    }
    groups = clip_distill.evaluate(exported_run, **settings)["query_estimates"]["Student"]
    assert [groups[name]["student"]["count"] for name in ("keywords", "typos")] == [expected_count] * 2


def test_a_large_student_is_scored_only_as_its_export(exported_run, tmp_path, monkeypatch):
    run = shutil.copytree(exported_run, tmp_path / "run")
    monkeypatch.setattr(model_size, "_LARGE_PARAMETER_COUNT", 1000)
    report = clip_distill.run(run / "recipe.yaml", out=run, **{"report.memory": False, "report.teacher_int8": False})
    assert list(report["speed"]) == ["Teacher", "Export"]
    assert report["retrieval"] == report["sets"][0]["results"]["Export"]["retrieval"]
    assert report["training"]["phases"]
