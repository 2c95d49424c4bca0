import json
import math
from copy import deepcopy

import numpy as np
import pytest
import tiny
import torch
import transformers
from outputs import read_weights

import clip_distill
from clip_distill.students import vit_resolution
from clip_distill.students.backbones import ProjectionHead
from clip_distill.students.factory import build_student
from clip_distill.students.vit_factory import copy_teacher_tower
from clip_distill.students.vit_resolution import reduce_resolution, subsample_positions
from clip_distill.training.head_init import fit_head

IMAGES = [tiny.create_image(seed) for seed in range(8)]
TIMM_SIGLIP = {
    "image_size": 32,
    "timm_model_name": "vit_base_patch16_siglip_224",
    "timm_pool": "map",
    "timm_proj": "none",
}
TIMM_SIGLIP["timm_model_kwargs"] = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
TEACHER_WRITERS = {
    "transformers CLIP": tiny.write_clip,
    "transformers SigLIP": tiny.write_siglip,
    "open_clip ViT": tiny.write_open_clip,
    "open_clip SigLIP": lambda directory: tiny.write_open_clip(directory, TIMM_SIGLIP),
}


def build_image_tower(image_model, teacher_directory, base_config, size):
    teacher = clip_distill.load(teacher_directory, "cpu")
    teacher.move_to_device(torch.device("cpu"), torch.float32)
    student = build_student(str(image_model), str(base_config["text_model"]), teacher, "", 16, True, size, IMAGES)
    return student, teacher


def write_dinov2(directory):
    config = transformers.Dinov2Config(**tiny.VISION, layerscale_value=0.5)
    transformers.Dinov2Model(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.2] * 3}))
    return directory


@pytest.mark.parametrize("kind", TEACHER_WRITERS)
def test_a_copy_at_the_teachers_resolution_gives_its_embeddings(kind, base_config, tmp_path):
    student, teacher = build_image_tower("reduced-teacher", TEACHER_WRITERS[kind](tmp_path), base_config, 32)
    np.testing.assert_allclose(student.encode_images(IMAGES), teacher.encode_images(IMAGES), atol=1e-5)


@pytest.mark.parametrize("kind", ["resnet", "naflex"])
def test_a_teacher_that_cannot_be_reduced_is_refused_before_it_embeds(kind, base_config, cache, tmp_path):
    teacher = tiny.write_naflex(tmp_path) if kind == "naflex" else tiny.write_open_clip(tmp_path, tiny.OPEN_CLIP_RESNET)
    settings = {**base_config, "teacher": teacher, "image_model": "reduced-teacher"}
    with pytest.raises(clip_distill.ClipDistillError, match=r"cannot be reduced.*--student balanced"):
        clip_distill.train(**settings, steps=1, out=tmp_path / "run")
    assert not any(path.stat().st_size for path in cache.rglob("keys.bin"))


def test_a_size_between_two_patch_counts_is_refused(base_config):
    with pytest.raises(clip_distill.ClipDistillError, match="patch size 8, such as 16, got 20"):
        build_image_tower("reduced-teacher", base_config["teacher"], base_config, 20)


def test_subsampling_keeps_a_register_as_an_extra_token():
    positions = 1 + torch.arange(16.0)[:, None] / 16
    positions[13] = 100  # row 3 and column 1, which subsampling would select for the patch at row 1 and column 0
    patch_indices, embeddings = subsample_positions(positions, 2)
    assert patch_indices.tolist() == [0, 1, 2, 3, 2]
    assert embeddings[:, 0].tolist() == [1 + 5 / 16, 1 + 7 / 16, 1 + 9 / 16, 1 + 15 / 16, 100]


@pytest.mark.parametrize(("scaled_cosine", "expected_factor"), [(0.9, math.log(4, 16)), (0.7, 1)])
def test_attention_logits_are_scaled_only_if_that_is_closer_to_the_teacher(
    scaled_cosine, expected_factor, tmp_path, monkeypatch
):
    tower = copy_teacher_tower(clip_distill.load(tiny.write_siglip(tmp_path), "cpu"), IMAGES)
    original, cosines = deepcopy(tower.backbone), iter([0.1, 0.8, scaled_cosine])
    monkeypatch.setattr(vit_resolution, "cosine_similarity", lambda *_: torch.tensor(next(cosines)))
    reduce_resolution(tower, 16, IMAGES)
    states = torch.randn(1, 4, original.feature_dim)
    queries, keys, values = original.blocks[0].project_qkv(states)
    torch.testing.assert_close(tower.backbone.blocks[0].project_qkv(states), (expected_factor * queries, keys, values))
    torch.testing.assert_close(tower.backbone.attention_pool.query, expected_factor * original.attention_pool.query)


def test_ridge_regression_keeps_a_pretrained_head_in_directions_without_data():
    torch.manual_seed(0)
    head, features = ProjectionHead(64, 64), torch.nn.functional.normalize(torch.randn(108, 64))
    head.linear.load_state_dict({"weight": torch.eye(64), "bias": torch.zeros(64)})
    fit_head(head, features[:8], features[:8], is_pretrained=True)
    assert torch.cosine_similarity(head(features[8:]), features[8:]).min() > 0.999


def test_a_timm_vit_runs_at_another_resolution(base_config, tmp_path):
    student, _ = build_image_tower(
        tiny.write_image_backbone(tmp_path, "vit_tiny_patch16_224"), base_config["teacher"], base_config, 48
    )
    assert student.image.backbone.pos_embed.shape[1] == 1 + 3 * 3
    assert student.encode_images(IMAGES).shape == (8, 16)


@pytest.mark.parametrize("kind", ["reduced-teacher", "dinov2"])
def test_a_vit_student_trains_saves_and_exports(kind, base_config, tmp_path):
    image_model = write_dinov2(tmp_path) if kind == "dinov2" else kind
    settings = {**base_config, "image_model": image_model, "image_size": 16, "export.form": "int8"}
    clip_distill.run(**settings, steps=9, out=tmp_path / "run")
    clip_distill.train(**settings, steps=3, out=tmp_path / "short")
    name = "image.backbone.blocks.0.qkv.weight"
    assert (read_weights(tmp_path / "run")[name] != read_weights(tmp_path / "short")[name]).any()
    student, export = (clip_distill.load(tmp_path / "run" / part, "cpu") for part in ("student", "export"))
    assert export.preprocess.size == 16
    assert (student.encode_images(IMAGES) * export.encode_images(IMAGES)).sum(1).min() > 0.98


def test_init_with_the_earlier_recipe_does_not_prune_again(base_config, tmp_path):
    clip_distill.train(**base_config, prune={"width": 0.5}, steps=2, out=tmp_path / "first")
    overrides = {"image_model": None, "text_model": None, "init": tmp_path / "first", "out": tmp_path / "second"}
    clip_distill.train(tmp_path / "first" / "recipe.yaml", **overrides)
    assert clip_distill.load(tmp_path / "second").text.config.hidden_dim == 32
