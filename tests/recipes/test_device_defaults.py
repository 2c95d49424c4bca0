import pytest
import torch

import clip_distill
from clip_distill.recipes.device_defaults import get_device_defaults, require_supported_augmentation
from clip_distill.recipes.schema import build_recipe


@pytest.fixture(scope="module")
def teacher(base_config):
    return clip_distill.load(base_config["teacher"], "cpu")


def resolve_for_cuda(overrides, teacher):
    defaults = get_device_defaults(build_recipe(overrides, {}), torch.device("cuda"), teacher)
    recipe = build_recipe(overrides, defaults)
    require_supported_augmentation(recipe, teacher)
    return recipe


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, True), ({"augment.randaugment": 5}, False), ({"augment.views": 2}, False)]
)
def test_cuda_gets_device_batches_unless_an_augmentation_needs_the_host(overrides, expected, teacher):
    assert resolve_for_cuda(overrides, teacher).train.device_batches == expected


def test_cuda_replaces_a_presets_batch_size_but_not_the_users(teacher):
    assert resolve_for_cuda({"student": "accurate"}, teacher).train.batch_size is None
    assert resolve_for_cuda({"student": "accurate", "train.batch_size": 48}, teacher).train.batch_size == 48
