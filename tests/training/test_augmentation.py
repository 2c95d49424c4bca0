import numpy as np
import pytest
import tiny
import torch

import clip_distill
from clip_distill.config.training import AugmentationConfig
from clip_distill.training.augmentation import augment_image
from clip_distill.training.text_views import replace_synonyms


@pytest.mark.parametrize("setting", [{"crop": 0.5}, {"flip": True}, {"jitter": 0.4}, {"randaugment": 9}])
def test_each_augmentation_changes_the_image_and_replays_at_any_size(setting):
    settings = AugmentationConfig(**{"crop": 1, "flip": False, **setting})

    def create_view(seed, size=64):
        square = augment_image(tiny.create_image(0, (size, size)), settings, np.random.default_rng(seed))
        return np.asarray(square.resize((64, 64)), float)

    assert max(np.abs(create_view(seed) - create_view(0)).mean() for seed in range(30)) > 10
    assert all(np.array_equal(create_view(seed), create_view(seed)) for seed in range(30))
    assert np.mean([np.abs(create_view(seed) - create_view(seed, 128)).mean() for seed in range(30)]) < 4


def test_synonyms_replace_whole_known_words_only():
    assert replace_synonyms("A sofa by the sofabed.", 1, np.random.default_rng(0)) == "A couch by the sofabed."


def test_a_fixed_view_trains_towards_its_own_cached_embedding(base_config, tmp_path, recorded_steps):
    teacher = tiny.write_open_clip(tmp_path, resize_mode="squash")
    settings = {
        **base_config,
        "teacher": teacher,
        "augment": {"views": 3, "crop": 0.4, "flip": False},
        "train.phases": {"image": 1},
    }
    clip_distill.run(**settings, steps=8, out=tmp_path / "run")
    tower = clip_distill.load(teacher, "cpu").image.float()
    with torch.no_grad():
        cosines = torch.cat(
            [
                (tower(batch.student.inputs["image"][0]) * targets["image"].embeddings).sum(1)
                for batch, targets in recorded_steps
            ]
        )
    assert 0.55 < (cosines > 0.9995).float().mean() < 0.95  # three views in four


@pytest.mark.parametrize("device_batches", [False, True])
def test_an_image_whose_caption_says_left_is_never_flipped(device_batches, base_config, tmp_path, recorded_steps):
    paths = sorted(base_config["data"].parent.glob("*.png"))
    captions = {path: "a circle on the LEFT" if index % 2 else "a bright square" for index, path in enumerate(paths)}
    settings = {**base_config, "data": tiny.write_table(tmp_path / "captions.csv", captions.items())}
    train = {"phases": {"image": 1}, "device_batches": device_batches}
    clip_distill.train(**settings, train=train, augment={"crop": 1}, steps=8, out=tmp_path / "run")
    pixels = torch.from_numpy(clip_distill.load(tmp_path / "run").image.preprocess.load_batch(paths, 1)).float()
    views = torch.cat([batch.student.inputs["image"][0] for batch, _ in recorded_steps]).float()
    nearest = torch.cdist(views.flatten(1), torch.cat([pixels, pixels.flip(2)]).flatten(1)).argmin(1)
    flipped_paths = [paths[index - len(paths)] for index in nearest[nearest >= len(paths)]]
    assert {captions[path] for path in flipped_paths} == {"a bright square"}
