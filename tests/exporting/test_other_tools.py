"""Load the sentence_transformers, transformers_js and fastembed extras in the real tools."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch
import transformers

import clip_distill
from clip_distill.config.exporting import ExportConfig
from clip_distill.config.students import PruningConfig
from clip_distill.exporting.directory import require_replaceable
from clip_distill.exporting.exporter import require_supported_formats
from clip_distill.exporting.formats import fastembed_directory, onnx_adapters, sentence_transformers_directory
from clip_distill.exporting.formats.sentence_transformers_directory import write_sentence_transformers
from clip_distill.runtime.encoder import MODALITIES, encode_items
from clip_distill.runtime.onnx_encoder import OnnxEncoder
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students.backbones import HubnessCorrection
from clip_distill.students.factory import build_student
from clip_distill.students.serialization import save_student
from clip_distill.students.teacher_text_padding import PaddingConfig
from clip_distill.students.towers import StudentTextTower
from clip_distill.students.transformer import TransformerBlock

EXTRAS = ["fastembed", "sentence_transformers", "transformers_js"]
TEXTS = ["a cat", "The RED square, on the left!", "", "a photo of a blue circle " * 30]
IMAGE_SIZES = [(147, 100), (75, 113), (20, 27), (32, 32)]
NODE_MODULES = Path(sys.prefix, "node", "node_modules")
needs_node = pytest.mark.skipif(not NODE_MODULES.exists(), reason="`make test` installs transformers.js")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    for seed, size in enumerate(IMAGE_SIZES):
        tiny.create_image(seed, size).save(directory / f"{seed}.png")
    return {"image": sorted(map(str, directory.iterdir())), "text": TEXTS}


def write_dinov2(directory, **config):
    model_type = "dinov2_with_registers" if config else "dinov2"
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **tiny.VISION, **config))
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.2] * 3}))
    return directory


def write_padding_open_clip(directory):
    return tiny.write_open_clip(directory, resize_mode="longest")


MODEL_PARTS = {
    # The teacher's writer, then the image model and the text model: a writer, or a value of the option.
    "default": (tiny.write_clip, tiny.write_image_backbone, tiny.write_text_backbone),
    "accurate": (tiny.write_siglip, "reduced-teacher", "teacher"),
    "balanced": (write_padding_open_clip, write_dinov2, partial(tiny.write_text_backbone, kind="bert")),
    "text-only": (tiny.write_open_clip, None, "teacher"),
}


@torch.no_grad()
def create_student(directory, parts, max_tokens=64):
    """Return a student whose every weight affects its embeddings, with a hubness correction if it has a head."""
    names = []
    for index, part in enumerate(parts):
        (directory / str(index)).mkdir()
        names.append(str(part(directory / str(index))) if callable(part) else part)
    teacher = clip_distill.load(names[0], "cpu")
    teacher.move_to_device(torch.device("cpu"), torch.float32)
    images = [tiny.create_image(seed) for seed in range(4)]
    student = build_student(names[1], names[2], teacher, names[0], max_tokens, True, 32, images)
    torch.manual_seed(0)
    if head := student.get_head("image"):
        head.hubness_correction = HubnessCorrection(student.embedding_dim, 4)
        head.hubness_correction.axis.normal_()
        head.feature_mean.normal_(0, 0.1)
        head.feature_std.uniform_(0.5, 2)
    for parameter in student.module.parameters():
        parameter.add_(0.02 * torch.randn_like(parameter))
    return student


@pytest.fixture(scope="module", params=[*MODEL_PARTS, "SigLIP 2 teacher"])
def model(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    if request.param not in MODEL_PARTS:
        return tiny.write_siglip2(directory)
    student = create_student(directory, MODEL_PARTS[request.param])
    if request.param == "accurate":  # SigLIP's registers repeat patches
        indices = torch.tensor([*range(16), 7, 7, 13])
        student.image.backbone.set_tokens(indices, torch.randn(len(indices), 32))
        student.text.reduce_padding(PaddingConfig(10, 1), student.text.measure_padding(TEXTS))
    save_student(student, directory / "student")
    return directory / "student"


@pytest.fixture(scope="module")
def export_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools") / "export"
    clip_distill.export(model, out=directory, threads=1, export={"extras": EXTRAS})
    return directory


def assert_same_embeddings(embeddings, encoder, inputs, tolerance):
    """`tolerance` bounds the Euclidean distance. 0.01 corresponds to a cosine of 0.99995."""
    for modality in MODALITIES:
        expected = encode_items(encoder, modality, inputs[modality])
        assert np.linalg.norm(np.array(embeddings[modality]) - expected, axis=1).max() < tolerance, modality
        # An untrained tower's embeddings can lie so close together that any of them would pass.
        assert np.linalg.norm(expected[1:] - expected[0], axis=1).max() > 2 * tolerance, modality


def encode_with_sentence_transformers(directory, inputs):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    model = sentence_transformers.SentenceTransformer(str(directory), device="cpu")
    embeddings = {modality: model.encode(items) for modality, items in inputs.items()}
    assert model.get_embedding_dimension() == embeddings["text"].shape[1]
    np.testing.assert_array_equal(model.encode_query(inputs["text"]), embeddings["text"])
    return embeddings


def test_sentence_transformers_reproduces_the_embeddings(export_directory, inputs):
    embeddings = encode_with_sentence_transformers(export_directory / "sentence_transformers", inputs)
    assert_same_embeddings(embeddings, clip_distill.load(export_directory), inputs, 0.01)


def test_fastembed_reproduces_the_embeddings(export_directory, inputs, monkeypatch):
    fastembed = pytest.importorskip("fastembed")
    monkeypatch.setattr(fastembed.text.custom_text_embedding.CustomTextEmbedding, "SUPPORTED_MODELS", [])
    monkeypatch.chdir(export_directory)
    namespace = {}
    exec(extract_snippet(fastembed_directory.CARD_NOTE), namespace)
    text_model = fastembed.TextEmbedding("student", specific_model_path="fastembed")
    encoder = clip_distill.load(export_directory)
    batch_size = 1 if encoder.preprocess.resize_mode == "pad" else 16
    embeddings = {
        "image": list(namespace["image_model"].embed(inputs["image"], batch_size)),
        "text": list(text_model.embed(inputs["text"])),
    }
    assert_same_embeddings(embeddings, encoder, inputs, 0.01)
    np.testing.assert_allclose(list(text_model.embed(TEXTS[:1])), embeddings["text"][:1], atol=1e-5)


def extract_snippet(card_note):
    return re.search(r"```python\n(.*?)```", card_note, re.DOTALL)[1]


def run_node(script, export_directory, *arguments):
    """Run `script` with the packages of `make test`, which Node.js finds in a parent of the script's directory."""
    if not (link := export_directory.parent / "node_modules").exists():
        link.symlink_to(NODE_MODULES)
    result = subprocess.run(["node", script, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@needs_node
def test_transformers_js_reproduces_the_embeddings(export_directory, inputs):
    script = shutil.copy(Path(__file__).with_name("encode_with_transformers_js.mjs"), export_directory.parent)
    output = run_node(script, export_directory, export_directory / "transformers_js", json.dumps(inputs))
    assert_same_embeddings(json.loads(output), clip_distill.load(export_directory), inputs, 0.01)


@needs_node
@pytest.mark.parametrize("model", ["default"], indirect=True)
def test_the_javascript_example_prints_the_similarities(export_directory, inputs):
    script, encoder = export_directory / "transformers_js" / "example.mjs", clip_distill.load(export_directory)
    lines = run_node(script, export_directory, inputs["image"][0], *TEXTS[:2]).splitlines()
    expected = encoder.encode_texts(TEXTS[:2]) @ encoder.encode_images(inputs["image"][:1])[0]
    np.testing.assert_allclose([float(line.split()[0]) for line in lines], expected, atol=0.01)


@pytest.mark.parametrize("model", ["default"], indirect=True)
def test_the_sentence_transformers_snippet_prints_the_similarities(export_directory, monkeypatch, capsys):
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(export_directory)
    exec(extract_snippet(sentence_transformers_directory.CARD_NOTE), {})
    encoder = clip_distill.load(".")
    expected = encoder.encode_texts(["a red circle", "a dog"]) @ encoder.encode_images(["reference/picture.png"])[0]
    printed = re.findall(r"-?\d\.\d+", capsys.readouterr().out)
    np.testing.assert_allclose(list(map(float, printed)), expected, atol=0.01)


def test_the_extras_are_replaceable_and_contain_no_local_paths(export_directory, tmp_path_factory):
    require_replaceable(export_directory)
    for path in filter(Path.is_file, export_directory.rglob("*")):
        assert bytes(tmp_path_factory.getbasetemp()) not in path.read_bytes(), path


@torch.no_grad()
def test_sentence_transformers_expresses_towers_with_fewer_heads_and_units(inputs, tmp_path):
    student = create_student(tmp_path, (tiny.write_clip, "reduced-teacher", "teacher"))
    student.text.prune(PruningConfig(width=0.5, vocabulary=0), TEXTS)
    vit = student.image.backbone
    vit.blocks.append(TransformerBlock(replace(vit.config.block, head_count=1, mlp_size=24)))
    write_sentence_transformers(student, tmp_path / "out")
    assert_same_embeddings(encode_with_sentence_transformers(tmp_path / "out", inputs), student, inputs, 0.01)


def test_sentence_transformers_expresses_a_pooled_timm_backbone_and_an_encoder_decoder(inputs, tmp_path):
    write_resnet = partial(tiny.write_image_backbone, architecture="test_resnet")
    student = create_student(tmp_path, (tiny.write_clip, write_resnet, partial(tiny.write_text_backbone, kind="t5")))
    write_sentence_transformers(student, tmp_path / "out")
    assert_same_embeddings(encode_with_sentence_transformers(tmp_path / "out", inputs), student, inputs, 0.01)


def write_open_clip_resnet(directory):
    return tiny.write_open_clip(directory, tiny.OPEN_CLIP_RESNET)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ((write_open_clip_resnet, None, tiny.write_text_backbone), "nor a plain ViT"),
        ((tiny.write_clip, partial(write_dinov2, num_register_tokens=2), "teacher"), "register tokens"),
        ((tiny.write_siglip, None, "teacher"), "max_tokens is 16"),
    ],
)
def test_sentence_transformers_is_refused_with_the_reason(parts, reason, tmp_path):
    with pytest.raises(clip_distill.ClipDistillError, match=f"{reason}.*Remove sentence_transformers from"):
        require_supported_formats(create_student(tmp_path, parts, 16), ExportConfig(extras=EXTRAS))


def test_only_the_onnx_formats_accept_an_unknown_tower_class(tmp_path):
    student = create_student(tmp_path, MODEL_PARTS["default"])
    state = torch.get_rng_state()
    require_supported_formats(student, ExportConfig(extras=EXTRAS))
    assert torch.equal(torch.get_rng_state(), state)  # an extra must not change a run's training
    student.text = StudentTextTower(None, student.text.tokenizer, student.embedding_dim)
    require_supported_formats(student, ExportConfig(extras=["fastembed", "transformers_js"]))
    with pytest.raises(clip_distill.ClipDistillError, match="it is a StudentTextTower"):
        require_supported_formats(student, ExportConfig(extras=EXTRAS))
    student.image.preprocess = replace(student.image.preprocess, interpolation="lanczos")
    with pytest.raises(clip_distill.ClipDistillError, match="lanczos interpolation"):
        require_supported_formats(student, ExportConfig(extras=["transformers_js"]))


def create_adapted_session(graph_text, modality, adapter, directory):
    """Return a session of `adapter` followed by the graph in `graph_text`."""
    paths = {modality: directory / "tower.onnx"}
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {graph_text}'), paths[modality])
    onnx_adapters.write_adapted_graph(OnnxEncoder(paths, None, None, 0, ""), modality, adapter, directory / "out.onnx")
    return onnxruntime.InferenceSession(directory / "out.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interpolation": "bilinear"},
        {"resize_mode": "pad"},
        {"resize_mode": "crop", "resize_size": 36},
        {"resize_mode": "crop", "round_crop_offset": True},
    ],
)
def test_the_image_adapter_resizes_as_pillow_does(options, tmp_path):
    preprocess = PreprocessConfig(32, (0.5,) * 3, (0.5,) * 3, **options)
    graph_text = "tower (uint8[n, 32, 32, 3] pixels) => (uint8[n, 32, 32, 3] vector) { vector = Identity(pixels) }"
    session = create_adapted_session(graph_text, "image", onnx_adapters.build_image_adapter(preprocess, True), tmp_path)
    for width, height in [*IMAGE_SIZES, (70, 64), (400, 3)]:
        image = np.random.default_rng(0).integers(64, 192, (height, width, 3), np.uint8)  # noise exposes aliasing
        (pixels,) = session.run(None, {"pixel_values": image.transpose(2, 0, 1)[None].astype(np.float32)})
        np.testing.assert_allclose(pixels[0].astype(int), preprocess.load_square(image), atol=2)


def test_the_text_adapter_restores_the_end_token_for_the_branches_of_an_if_node(base_config, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_config["text_model"]).backend_tokenizer
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding()
    graph_text = """tower (int64[n, m] input_ids, int64[n, m] attention_mask) => (int64[n, m] vector) {
        condition = Constant<value = bool {1}>()
        vector = If(condition) <
            then_branch = first () => (int64[n, m] ids) { ids = Mul(input_ids, attention_mask) },
            else_branch = second () => (int64[n, m] mask) { mask = Identity(attention_mask) }
        >
    }"""
    session = create_adapted_session(graph_text, "text", onnx_adapters.build_text_adapter(tokenizer), tmp_path)
    token_ids = np.array([[2, 5, 6, 7, 8, 3], [2, 5, 3, 0, 0, 0]])  # 2 is [CLS], and 3 is [SEP]
    (actual,) = session.run(None, {"input_ids": token_ids, "attention_mask": token_ids.clip(max=1)})
    assert actual.tolist() == [[2, 5, 6, 3], [2, 5, 3, 0]]
