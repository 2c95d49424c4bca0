import pytest
import timm
import tiny
import torch

from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students.backbones import TimmImageTower
from clip_distill.training.fusion import use_fast_forwards


@pytest.mark.parametrize("has_frozen_norms", [True, False])
@pytest.mark.parametrize("architecture", ["fastvit_t8", "mobileone_s0"])
def test_a_mobileclip_backbone_trains_its_stem_in_channels_last(architecture, has_frozen_norms):
    preprocess = PreprocessConfig(64, (0.5,) * 3, (0.5,) * 3)
    tower = TimmImageTower(timm.create_model(architecture, num_classes=0), {}, preprocess, 16).eval()
    inputs = tower.prepare_inputs([tiny.create_image(seed) for seed in range(4)])
    expected = tower(*inputs).detach()
    with use_fast_forwards(tower, has_frozen_norms):
        embeddings = tower(*inputs)
        embeddings[:, 0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in tower.backbone.stem.parameters())
    torch.testing.assert_close([embeddings.detach(), tower(*inputs).detach()], [expected] * 2, rtol=0, atol=1e-4)
