import errno
import importlib.metadata
import json
import logging
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import open_clip
import pytest
import tiny
import torch
from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import Requirement
from PIL import Image

import clip_distill
from clip_distill.config.exporting import FormatName
from clip_distill.exporting import onnx_graph, probes
from clip_distill.exporting.directory import require_replaceable
from clip_distill.exporting.formats import open_clip_directory, triton
from clip_distill.exporting.formats.registry import FORMATS
from clip_distill.exporting.graph_inspection import has_grouped_convolutions
from clip_distill.recipes.loading import load_dual_encoder
from clip_distill.runtime.onnx_encoder import read_manifest
from clip_distill.students.backbones import HubnessCorrection
from clip_distill.students.factory import build_student

TEXTS = ["a", "a red circle on the left", "blue square " * 100]
IMAGES = [tiny.create_image(seed, (61, 40)) for seed in range(3)]


def compute_min_cosine(first, second):
    image_cosines = (first.encode_images(IMAGES) * second.encode_images(IMAGES)).sum(1)
    return min(*image_cosines, *(first.encode_texts(TEXTS[:2]) * second.encode_texts(TEXTS[:2])).sum(1))


def test_a_run_ends_with_an_export_that_benchmarks_every_variant(exported_run):
    result = read_manifest(exported_run / "export")["trial"]
    assert list(result["forms"]["image"]) == ["fp32", "fp16", "int8"]
    assert list(result["forms"]["text"]) == ["fp32", "fp16", "int8", "int8-block"]
    assert result["mean_recall"]["kept"] >= result["mean_recall"]["lossless"] - 1
    for modality, rows in result["forms"].items():
        assert rows["int8"]["bytes"] < rows["fp32"]["bytes"] > rows["fp16"]["bytes"]
        assert rows["fp16"]["cosine"] > 0.999
        assert (exported_run / "export" / f"{modality}.onnx").stat().st_size == rows[result["kept"][modality]]["bytes"]
    assert min(row["cosine"] for row in result["forms"]["text"].values()) > 0.98
    assert (
        compute_min_cosine(clip_distill.load(exported_run / "export"), clip_distill.load(exported_run / "student"))
        > 0.95
    )


def test_a_text_embedding_is_nearly_independent_of_batching_and_padding(exported_run):
    export = clip_distill.load(exported_run / "export")
    unbatched = np.concatenate([export.encode_texts([text]) for text in TEXTS])
    assert (unbatched * export.encode_texts(TEXTS)).sum(1).min() > 0.995
    assert export.encode_texts([]).shape == export.encode_images([]).shape == (0, 16)


def test_best_skips_int8_only_for_a_cnn_with_grouped_convolutions(exported_run):
    directory = exported_run / "export"
    names = [path.name for path in (directory / "forms").glob("*.fp32.onnx") if has_grouped_convolutions(path)]
    assert names == ["image.fp32.onnx"]
    assert read_manifest(directory)["towers"]["image"]["form"] == "fp16"


def test_int8_weights_cannot_overflow_on_a_cpu_without_vnni(exported_run):
    for modality in ("image", "text"):
        weights = onnx.load(exported_run / "export" / "forms" / f"{modality}.int8.onnx").graph.initializer
        int8_weights = [weight for weight in weights if weight.data_type == onnx.TensorProto.INT8]
        arrays = map(onnx.numpy_helper.to_array, int8_weights)
        assert max(np.abs(values.astype(int)).max() for values in arrays) == 64  # 2 x 255 x 64 fits in 16 bits


def test_the_manifest_and_the_card_state_the_required_onnxruntime(base_config, tmp_path):
    clip_distill.export(base_config["teacher"], out=tmp_path / "export", threads=1, export={"form": "int8-block"})
    assert read_manifest(tmp_path / "export")["towers"]["text"]["min_onnxruntime"] == "1.23"
    card = (tmp_path / "export" / "README.md").read_text()
    assert re.search(r"`text.onnx` \| int8-block \|.*\| 1.23 or later", card)


@pytest.mark.parametrize(
    ("modality", "variant", "is_batched"),
    [("text", "int8", False), ("text", "int8-block", True), ("image", "int8", True)],
)
def test_triton_never_batches_a_dynamic_int8_graph(modality, variant, is_batched, exported_run, tmp_path):
    directory = shutil.copytree(exported_run / "export", tmp_path / "export")
    graph_path = shutil.copy(directory / "forms" / f"{modality}.{variant}.onnx", directory / f"{modality}.onnx")
    manifest = read_manifest(directory)
    manifest["towers"][modality] |= {"form": variant, "bytes": graph_path.stat().st_size}
    (directory / "export.json").write_text(json.dumps(manifest))
    triton.write_repository(directory, tmp_path / "triton")
    config = (tmp_path / "triton" / f"{modality}_graph" / "config.pbtxt").read_text()
    assert ("dynamic_batching" in config) == is_batched
    assert f"max_batch_size: {32 if is_batched else 0}\n" in config
    assert f"TYPE_FP32 dims: {[16] if is_batched else [-1, 16]}" in config


def test_an_export_contains_no_local_paths_or_training_texts(exported_run, base_config):
    secrets = [exported_run.parent.name, str(Path(clip_distill.__file__).parent), sys.prefix, base_config["data"].name]
    secrets += [base_config["teacher"].name, "a red circle on the left"]
    for path in filter(Path.is_file, (exported_run / "export").rglob("*")):
        assert not [secret for secret in secrets if secret.encode() in path.read_bytes()], path


@pytest.mark.parametrize("subdirectory", [".", "mobile"])
def test_the_reference_values_hold_for_a_port_that_follows_the_card(subdirectory, exported_run):
    directory = exported_run / "export" / subdirectory
    values = json.loads((directory / "reference" / "values.json").read_text())
    # The card's steps for this teacher: the shorter side to 36, then the central 32.
    assert "shorter side to 36" in (exported_run / "export" / "README.md").read_text()
    image = Image.open(directory / "reference" / "picture.png").resize((48, 36), Image.Resampling.BICUBIC)
    pixels = np.asarray(image.crop((8, 2, 40, 34)))
    assert np.abs(pixels.astype(int) - np.asarray(Image.open(directory / "reference" / "pixels.png"))).max() <= 1
    embeddings = onnxruntime.InferenceSession(directory / "image.onnx").run(None, {"pixels": pixels[None]})[0]
    assert embeddings[0] @ values["image"]["vector"] > 0.99
    for text in values["texts"]:
        inputs = {name: np.array([text[name]]) for name in ("input_ids", "attention_mask")}
        assert onnxruntime.InferenceSession(directory / "text.onnx").run(None, inputs)[0][0] @ text["vector"] > 0.999


def test_the_mobile_graphs_have_fixed_shapes_and_pass_the_usability_check(exported_run):
    directory = exported_run / "export" / "mobile"
    mobile_encoder = clip_distill.load(directory)
    assert [tensor.shape for tensor in mobile_encoder.get_session("text").get_inputs()] == [[1, 32], [1, 32]]
    assert mobile_encoder.get_session("image").get_inputs()[0].shape == [1, 32, 32, 3]
    assert read_manifest(directory)["towers"]["text"]["min_onnxruntime"] == "1.17"
    assert read_manifest(directory)["usability_check"] == {"image": True, "text": True}
    assert compute_min_cosine(mobile_encoder, clip_distill.load(exported_run / "student")) > 0.999


def test_the_safetensors_checkpoint_is_half_the_size(exported_run):
    half, full = exported_run / "export" / "safetensors", exported_run / "student"
    assert (half / "model.safetensors").stat().st_size < 0.52 * (full / "model.safetensors").stat().st_size
    assert compute_min_cosine(clip_distill.load(half), clip_distill.load(full)) > 0.999


@pytest.mark.parametrize(
    ("image_model", "text_model", "embedding_dim"),
    [
        ("mobilenetv3_small_050", "distilbert", 16),
        ("mobilenetv4_conv_small_035", "bert", 1200),
        ("resnet10t", "bert", 16),
    ],
)
def test_unmodified_open_clip_reproduces_the_student_embeddings(
    image_model, text_model, embedding_dim, tmp_path, monkeypatch
):
    for name in ("teacher", "image", "text"):
        (tmp_path / name).mkdir()
    teacher = load_dual_encoder(tiny.write_open_clip(tmp_path / "teacher"), "cpu")
    teacher.embedding_dim = embedding_dim  # at 1,200, MobileNet's head has fewer than two units per direction
    backbones = (
        tiny.write_image_backbone(tmp_path / "image", image_model),
        tiny.write_text_backbone(tmp_path / "text", text_model),
    )
    student = build_student(*map(str, backbones), teacher, "teacher", 16)
    for tower in student.trainable_towers.values():
        tower.head.feature_mean.normal_(0, 0.1)
        tower.head.feature_std.uniform_(1, 2)
        tower.head.linear.bias.data.normal_(0, 0.3)
    student.image.head.hubness_correction = HubnessCorrection(embedding_dim, 8)
    student.image.head.hubness_correction.axis.normal_()
    for norm in student.text.modules():
        if isinstance(norm, torch.nn.LayerNorm):
            norm.weight.data.uniform_(0.5, 2)
            norm.bias.data.normal_()
    open_clip_directory.write_open_clip(student, tmp_path / "open_clip")
    export_directory = shutil.copytree(tmp_path / "open_clip", tmp_path / "export" / "open_clip").parent
    for name in ("export.json", "text.onnx"):
        (export_directory / name).touch()
    require_replaceable(export_directory)  # the next export recognizes every file

    monkeypatch.chdir(tmp_path)  # a local directory replaces the hub config that open_clip requests
    tiny.hf.BertConfig().save_pretrained("google-bert/bert-base-uncased")
    model, transform = open_clip.create_model_from_pretrained("local-dir:open_clip")
    with torch.no_grad():
        images = model.eval().encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
        texts = model.encode_text(open_clip.get_tokenizer("local-dir:open_clip")(TEXTS), normalize=True)
    np.testing.assert_allclose(images, student.encode_images(IMAGES), atol=2e-3)
    np.testing.assert_allclose(texts, student.encode_texts(TEXTS), atol=1e-4)


def test_open_clip_is_refused_with_the_reason(exported_run, base_config, run_failing_command, tmp_path):
    options = ("--out", tmp_path / "out", "--export.extras", "open_clip")
    assert "resized to more than their crop" in run_failing_command("export", exported_run, *options)
    assert "teacher's tower" in run_failing_command("export", base_config["teacher"], *options)


@pytest.mark.parametrize(
    "write_teacher", [tiny.write_clip, tiny.write_siglip, tiny.write_siglip2, tiny.write_open_clip]
)
def test_a_teachers_tokenizer_is_portable(write_teacher, tmp_path):
    tower = load_dual_encoder(write_teacher(tmp_path), "cpu").text
    texts = [*probes.PROBE_TEXTS, "  The_Cat,  on-a  PHOTO! "]
    expected = tower.prepare_inputs(texts)[0].tolist()
    assert [row.ids for row in tower.get_portable_tokenizer().encode_batch(texts)] == expected


def test_without_data_a_teacher_is_exported_in_fp32_with_a_notice(base_config, tmp_path, capsys):
    manifest = clip_distill.export(base_config["teacher"], out=tmp_path / "export")
    assert [tower["form"] for tower in manifest["towers"].values()] == ["fp32", "fp32"]
    assert "no data to score on" in " ".join(capsys.readouterr().err.split())
    export, teacher = clip_distill.load(tmp_path / "export"), load_dual_encoder(base_config["teacher"], "cpu", "fp32")
    assert export.space == teacher.space
    assert compute_min_cosine(export, teacher) > 0.9999


def test_a_failed_export_leaves_the_previous_one_intact(exported_run, tmp_path, monkeypatch, run_failing_command):
    output_directory = shutil.copytree(exported_run / "export", tmp_path / "export")
    expected_files = {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}

    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(onnx_graph, "write_graph", raise_disk_full)
    assert "No space left" in run_failing_command("export", exported_run, "--out", output_directory)
    assert {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()} == expected_files
    (output_directory / "notes.txt").write_text("mine")
    assert "other than an earlier export" in run_failing_command("export", exported_run, "--out", output_directory)
    assert "other than an earlier export" in run_failing_command(
        "export", exported_run, "--out", exported_run / "student"
    )
    assert "the model itself" in run_failing_command(
        "export", output_directory / "safetensors", "--out", output_directory
    )


def test_an_export_inside_the_data_directory_is_not_read_as_data(exported_run, tmp_path):
    tiny.create_image(0).save(tmp_path / "mine.png")
    shutil.copytree(exported_run / "export", tmp_path / "run" / "export")
    assert clip_distill.check(data=tmp_path)["counts"]["images"] == 1


@pytest.mark.parametrize("name", ["text.onnx", "export.json", "tokenizer.json"])
@pytest.mark.parametrize("corruption", ["truncated", "overwritten", "missing"])
def test_a_corrupt_export_raises_one_clear_error(name, corruption, exported_run, tmp_path):
    for path in filter(Path.is_file, (exported_run / "export").iterdir()):
        shutil.copy(path, tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2] if corruption == "truncated" else b"x" * len(content))
    if corruption == "missing":
        (tmp_path / name).unlink()
    with pytest.raises(clip_distill.ClipDistillError, match="whole"):
        clip_distill.load(tmp_path).encode_texts(["a cat"])


def test_exporting_leaves_the_root_logger_unconfigured(base_config, tmp_path):
    script = """
import logging, sys
import clip_distill

logging.root.setLevel(logging.ERROR)
clip_distill.export(sys.argv[1], out=sys.argv[2], threads=1, export={"form": "int8", "extras": ["mobile"]})
print(logging.root.handlers, logging.root.level, logging.root.manager.disable)
"""
    command = [sys.executable, "-c", script, base_config["teacher"], tmp_path / "export"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.strip() == f"[] {logging.ERROR} {logging.NOTSET}", result.stderr


def test_every_configurable_format_is_registered():
    assert tuple(FORMATS) == get_args(FormatName)


def test_only_the_requested_formats_are_written_and_described(exported_run):
    directory, expected = exported_run / "export", {"forms", "mobile", "safetensors", "triton"}
    assert {path.name for path in directory.iterdir() if path.is_dir()} == {"reference", *expected}
    card = (directory / "README.md").read_text()
    assert {name for name, export_format in FORMATS.items() if export_format.CARD_NOTE in card} == expected


def test_safetensors_is_refused_for_a_teacher(base_config, run_failing_command, tmp_path):
    options = ("--out", tmp_path / "out", "--export.extras", "safetensors")
    assert "Only a student" in run_failing_command("export", base_config["teacher"], *options)
    assert not (tmp_path / "out").exists()


def test_int8_is_refused_for_a_cnn_without_calibration_images(exported_run, run_failing_command, tmp_path):
    error = run_failing_command("export", exported_run, "--out", tmp_path / "out", "--export.form", "int8")
    assert "needs images to calibrate on" in error
    assert not (tmp_path / "out").exists()


def create_isolated_environment(packages, site):
    """Link only `packages`, their dependencies and clip_distill into `site`, and return the variables that use it."""
    site.mkdir(exist_ok=True)
    for package in packages:
        distribution = importlib.metadata.distribution(Requirement(package).name)
        for entry in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / entry).exists():
                (site / entry).symlink_to(distribution.locate_file(entry))
        requirements = map(Requirement, distribution.requires or [])
        dependencies = [item.name for item in requirements if not item.marker or item.marker.evaluate({"extra": ""})]
        create_isolated_environment(dependencies, site)
    if not (site / "clip_distill").exists():
        (site / "clip_distill").symlink_to(Path(clip_distill.__file__).parent)
    return {"PYTHONPATH": str(site)}


def test_a_deployment_needs_only_its_dependency_group(exported_run, base_config, tmp_path):
    groups = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["dependency-groups"]

    def run_python(group, *arguments):
        packages = resolve_dependency_groups(groups, group)
        options = {"env": create_isolated_environment(packages, tmp_path / "site"), "cwd": exported_run / "export"}
        return subprocess.run([sys.executable, "-S", *map(str, arguments)], capture_output=True, text=True, **options)

    snippet = re.search(r"```python\n(.*?)```", (exported_run / "export" / "README.md").read_text(), re.DOTALL)[1]
    assert run_python("runtime", "-c", snippet).stdout.startswith("[[")
    assert "No module named 'torch'" in run_python("runtime", "-c", "import torch").stderr

    image_directory, cache_options = base_config["data"].parent, ["--cache", tmp_path / "cache"]
    (tmp_path / "classes.txt").write_text("circle\nsquare\n")
    for arguments in (
        ["index", ".", "--data", image_directory, "--out", tmp_path / "index", *cache_options],
        ["search", tmp_path / "index", "a cat"],
        ["classify", ".", image_directory / "0.png", "--classes", tmp_path / "classes.txt", *cache_options],
    ):
        result = run_python("deploy", "-m", "clip_distill", *arguments)
        assert result.returncode == 0, result.stderr
