import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from timm.models.byobnet import ByoBlockCfg, ByobNet, ByoModelCfg
from timm.models.fastvit import FastVit

from clip_distill.exporting import onnx_graph
from clip_distill.exporting.probes import create_probe_inputs
from clip_distill.models.teacher_towers import TeacherImageTower
from clip_distill.models.towers import DualEncoder, TextTower
from clip_distill.runtime.preprocessing import PreprocessConfig


def create_mobileone():
    blocks = (ByoBlockCfg(type="one", d=1, c=16, s=1, block_kwargs={"num_conv_branches": 2}),) * 2
    return ByobNet(ByoModelCfg(blocks=blocks, stem_type="one", stem_chs=16), num_classes=8)


def create_fastvit():
    stages = {"layers": (1, 1), "embed_dims": (8, 16), "mlp_ratios": (1, 1), "pos_embs": (None, None)}
    return FastVit(**stages, token_mixers=("repmixer", "repmixer"), downsamples=(False, True), num_classes=8)


def create_reparameterized_fastvit():
    return timm.utils.reparameterize_model(create_fastvit().eval())


def count_convolutions(module):
    return sum(isinstance(layer, torch.nn.Conv2d) for layer in module.modules())


@pytest.mark.parametrize(
    ("create_backbone", "expected_count"),
    [(create_mobileone, 3), (create_fastvit, 16), (create_reparameterized_fastvit, 16)],
)
def test_parallel_branches_are_exported_as_one_convolution(create_backbone, expected_count, tmp_path):
    torch.manual_seed(0)
    backbone = create_backbone()
    for _ in range(3):
        backbone(torch.randn(4, 3, 32, 32))  # updates the BatchNorm statistics
    tower = TeacherImageTower(backbone, torch.nn.Identity(), PreprocessConfig(32, (0.5,) * 3, (0.5,) * 3), {})
    model, original_count = DualEncoder(tower, TextTower(), 8, "space"), count_convolutions(tower)
    onnx_graph.write_graph(model.image, "image", False, tmp_path / "image.onnx")

    op_types = [node.op_type for node in onnx.load(tmp_path / "image.onnx").graph.node]
    assert op_types.count("Conv") == expected_count
    assert count_convolutions(tower) == original_count
    images = create_probe_inputs("image")
    inputs = {"pixels": tower.prepare_inputs(images)[0].numpy()}
    (embeddings,) = onnxruntime.InferenceSession(tmp_path / "image.onnx").run(None, inputs)
    np.testing.assert_allclose(embeddings, model.encode_images(images), atol=1e-4)
