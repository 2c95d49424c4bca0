import numpy as np
import pytest
import tiny
import torch
from forking import run_two_ranks
from outputs import assert_same_weights, read_weights

import clip_distill
from clip_distill.students.vit import VitShape
from clip_distill.students.vit_factory import copy_teacher_tower
from clip_distill.students.vit_pruning import prune_vit

IMAGES = [tiny.create_image(seed) for seed in range(40)]


@pytest.fixture(scope="module")
def deep_teacher(tmp_path_factory):
    vision = {**tiny.VISION, "num_hidden_layers": 4, "num_attention_heads": 4}
    return tiny.write_clip(tmp_path_factory.mktemp("deep"), vision=vision)


@pytest.fixture
def tower(deep_teacher):
    teacher = clip_distill.load(deep_teacher, "cpu")
    teacher.move_to_device(torch.device("cpu"), torch.float32)
    return copy_teacher_tower(teacher, IMAGES)


@pytest.fixture
def settings(base_config, deep_teacher):
    pruning = {"image_layers": 2, "image_heads": 1, "image_units": 16}
    models = {"teacher": deep_teacher, "student": "accurate", "image_model": None, "text_model": None}
    return {**base_config, **models, "prune": pruning, "steps": 16}


def measure_pruning_error(tower, shape):
    (pixels,) = tower.prepare_inputs(IMAGES)
    expected = tower(pixels[32:])
    prune_vit(tower, shape, pixels[:32].split(16))
    return (tower(pixels[32:]) - expected).norm(dim=1).max()


def test_structures_with_a_constant_output_are_removed_without_error(tower):
    blocks = list(tower.backbone.blocks)
    with torch.no_grad():
        for layer in (blocks[2].attention_output, blocks[2].mlp_output):
            layer.weight.zero_(), layer.bias.normal_()
        for block in blocks:
            block.qkv.weight[64 + 8 : 64 + 16] = block.mlp_input.weight[::2] = 0  # the values of head 1, and even units
            block.qkv.bias.normal_(), block.mlp_input.bias.normal_()
    assert measure_pruning_error(tower, VitShape(3, 3, 32)) < 1e-4
    assert list(tower.backbone.blocks) == [blocks[0], blocks[1], blocks[3]]
    assert blocks[0].qkv.weight.shape == (72, 32)


def test_a_removed_unit_is_predicted_from_its_duplicate(tower):
    with torch.no_grad():
        for block in tower.backbone.blocks:
            for parameter in block.mlp_input.parameters():
                parameter.copy_(parameter[torch.arange(64) % 2])
    assert measure_pruning_error(tower, VitShape(4, 4, 40)) < 1e-3


def test_a_run_prunes_in_stages_resumes_between_them_and_exports(settings, interrupt_training, tmp_path, capsys):
    clip_distill.run(**{**settings, "export.form": "int8"}, out=tmp_path / "whole")
    stages = [line.partition(" to ")[2] for line in capsys.readouterr().err.splitlines() if "Pruned the" in line]
    shapes = [(3, 3, 48), (3, 2, 32), (2, 1, 16)]
    assert stages == ["{} layers, {} heads and {} MLP units.".format(*shape) for shape in shapes]

    interrupt_training(3, **settings, out=tmp_path / "resumed")
    clip_distill.train(**settings, out=tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")

    student, export = (clip_distill.load(tmp_path / "whole" / name, "cpu") for name in ("student", "export"))
    assert student.image.backbone.shape == (2, 1, 16)
    assert (student.encode_images(IMAGES) * export.encode_images(IMAGES)).sum(1).min() > 0.98
    clip_distill.index(tmp_path / "whole" / "export", data=settings["data"], out=tmp_path / "index")
    assert len(clip_distill.search(tmp_path / "index", "a red circle", top=3)) == 3


def test_two_processes_prune_and_train_like_one(settings, to_arguments, tmp_path):
    settings = {key: value for key, value in settings.items() if value is not None}
    clip_distill.train(**settings, out=tmp_path / "one")
    run_two_ranks(["train", *to_arguments(settings), "--out", str(tmp_path / "two")])
    assert read_weights(tmp_path / "two")["image.backbone.blocks.1.mlp_input.weight"].shape == (16, 32)
    one, two = (clip_distill.load(tmp_path / name, "cpu").encode_images(IMAGES) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-3)


def test_a_cnn_is_refused_before_the_teacher_embeds(base_config, cache, tmp_path):
    with pytest.raises(clip_distill.ClipDistillError, match="need a ViT image tower"):
        clip_distill.train(**base_config, prune={"image_layers": 2}, steps=1, out=tmp_path / "run")
    assert not any(path.stat().st_size for path in cache.rglob("keys.bin"))
