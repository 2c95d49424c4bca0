"""The device batch source and the online teacher, on a CPU device."""

import numpy as np
import pytest
import tiny
import torch
from outputs import assert_same_weights, read_metrics
from torchvision.transforms.v2 import functional

import clip_distill
from clip_distill.config.training import AugmentationConfig
from clip_distill.training.device_augmentation import augment_batch, sample_view_parameters
from clip_distill.training.trainer import Trainer

PIXELS = torch.from_numpy(np.stack([np.asarray(tiny.create_image(seed, (64, 64))) for seed in range(2)]))
IMAGES = PIXELS.permute(0, 3, 1, 2).float()
NO_AUGMENTATION = {"augment.crop": 1, "augment.flip": False, "augment.features": 0}
ONLINE = {"train.device_batches": True, "train.online_teacher": True}


@pytest.fixture
def open_clip_config(base_config, tmp_path):
    """With a teacher whose preprocessing equals the student's."""
    return {**base_config, "teacher": tiny.write_open_clip(tmp_path)}


def test_crops_and_flips_equal_torchvisions():
    # The boxes are (top 8, left 16, 32 x 40) and, flipped, the whole image.
    parameters = torch.tensor([[0.125, -0.25, 0.625, 0.5, 1, 1, 1, 0], [0, 0, -1, 1, 1, 1, 1, 0]])
    cropped, flipped = augment_batch(PIXELS, parameters, AugmentationConfig())
    expected = functional.resized_crop(IMAGES[0], 8, 16, 32, 40, [64, 64])
    # At the border torchvision repeats the crop's edge, where we sample the pixels beyond it.
    torch.testing.assert_close(cropped[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], rtol=0, atol=0.01)
    torch.testing.assert_close(flipped, functional.horizontal_flip(IMAGES[1]), rtol=0, atol=0.01)


def test_color_jitter_equals_torchvisions():
    colors = [(1.3, 0.7, 1.4, 0.08), (0.6, 1.4, 0.5, -0.1)]
    parameters = torch.tensor([[0, 0, 1, 1, *color] for color in colors])
    views = augment_batch(PIXELS, parameters, AugmentationConfig(jitter=0.5))
    for view, image, (brightness, contrast, saturation, hue) in zip(views, IMAGES / 255, colors, strict=True):
        expected = functional.adjust_contrast(functional.adjust_brightness(image, brightness), contrast)
        expected = functional.adjust_hue(functional.adjust_saturation(expected, saturation), hue)
        torch.testing.assert_close(view, 255 * expected, rtol=0, atol=0.1)


def test_sampled_crops_stay_inside_the_image_and_half_are_flipped():
    parameters = sample_view_parameters(AugmentationConfig(crop=0.5), np.ones(2000, bool), np.random.default_rng(0))
    centers, extents = np.abs(parameters[:, :2]), np.abs(parameters[:, 2:4])
    assert (centers + extents).max() <= 1 + 1e-6
    assert extents.min() == pytest.approx(0.5, abs=0.01)
    assert (parameters[:, 2] < 0).mean() == pytest.approx(0.5, abs=0.05)


def test_padded_device_batches_give_the_losses_of_host_batches(base_config, tmp_path, recorded_steps):
    settings = {**base_config, **NO_AUGMENTATION, "steps": 60, "loss": {"bank_size": 16, "debias": 0.1}}
    settings |= {"train.image_rate": 1e-9, "train.text_rate": 1e-9, "loss.interactive": 1}
    clip_distill.train(**settings, out=tmp_path / "host")
    recorded_steps.clear()
    clip_distill.train(**settings, train={"device_batches": True}, out=tmp_path / "device")
    for host, device in zip(read_metrics(tmp_path / "host"), read_metrics(tmp_path / "device"), strict=True):
        terms = host.keys() - {"phase", "seconds", "selection"}
        assert {name: device[name] for name in terms} == pytest.approx({name: host[name] for name in terms}, abs=1e-3)
    image_steps = [batch.student for batch, _ in recorded_steps if list(batch.student.inputs) == ["image"]]
    assert len({(*step.positive_pairs.shape, *step.loss_inputs["image"].bank_pairs.shape) for step in image_steps}) == 1
    assert not all(step.loss_inputs["image"].item_mask.all() for step in image_steps)
    token_counts = {batch.student.inputs["text"][0].shape[1] for batch, _ in recorded_steps[:20]}
    assert token_counts == {8}


def test_online_targets_of_an_identity_view_equal_the_cached_ones(open_clip_config, tmp_path, recorded_steps):
    settings = {**open_clip_config, **NO_AUGMENTATION, "steps": 1, "train.phases": {"image": 1}}
    clip_distill.train(**settings, train={"device_batches": True}, out=tmp_path / "cached")
    clip_distill.train(**settings, **ONLINE, out=tmp_path / "online")
    (cached_batch, cached), (online_batch, online) = recorded_steps
    assert (list(cached_batch.teacher_views), list(online_batch.teacher_views)) == ([], ["image"])
    torch.testing.assert_close(online["image"], cached["image"], rtol=0, atol=2e-3)


@pytest.mark.parametrize("extra", [{}, {"train.device_batches": True, "augment.mixup": 1, "augment.jitter": 0.3}])
def test_an_online_teacher_embeds_the_students_view(extra, open_clip_config, tmp_path, recorded_steps):
    settings = {**open_clip_config, "steps": 1, "train.phases": {"image": 1}, "augment.crop": 0.4}
    clip_distill.train(**settings, out=tmp_path / "cached")
    clip_distill.train(**settings, **extra, train={"online_teacher": True}, out=tmp_path / "online")
    (_, cached), (batch, online) = recorded_steps
    count = batch.items.counts["image"]
    expected = clip_distill.load(settings["teacher"], "cpu").run_inference("image", batch.student.inputs["image"][:1])
    np.testing.assert_allclose(online["image"].embeddings, expected, atol=0.02)
    assert np.abs(cached["image"].embeddings.numpy() - expected[:count]).max() > 0.05


def test_mixup_blends_images_and_their_positive_pairs_alike(base_config, tmp_path, recorded_steps):
    settings = {**base_config, **NO_AUGMENTATION, **ONLINE, "steps": 1, "train.phases": {"image": 1}}
    for mixup in (0, 1):
        clip_distill.train(**settings, augment={"mixup": mixup}, out=tmp_path / str(mixup))
    count = recorded_steps[0][0].items.counts["image"]
    plain, mixed = (batch.student for batch, _ in recorded_steps)
    images, blends = (batch.inputs["image"][0][:count].flatten(1).float() for batch in (plain, mixed))
    differences = images.roll(1, 0) - images
    fractions = (((blends - images) * differences).sum(1) / differences.square().sum(1))[:, None]
    assert 0.05 < fractions.mean() < fractions.max() < 0.51
    torch.testing.assert_close(blends, images + fractions * differences, rtol=0, atol=1.5)
    pairs = plain.positive_pairs[:count]
    torch.testing.assert_close(mixed.positive_pairs[:count], pairs.lerp(pairs.roll(1, 0), fractions), rtol=0, atol=0.01)


def test_general_texts_get_the_teachers_embeddings_and_no_positives(base_config, tmp_path, recorded_steps):
    settings = {**base_config, **ONLINE, "steps": 1, "train.phases": {"text": 1}}
    for fraction in (0, 0.5):
        clip_distill.train(**settings, augment={"general_texts": fraction}, out=tmp_path / str(fraction))
    (_, cached), (batch, online) = recorded_steps
    views, is_item = batch.teacher_views["text"], batch.student.loss_inputs["text"].item_mask
    assert views.mask[is_item].sum() == is_item.sum() // 2
    expected = clip_distill.load(base_config["teacher"], "cpu").run_inference("text", views.inputs)
    np.testing.assert_allclose(online["text"].embeddings[views.mask], expected, atol=0.02)
    torch.testing.assert_close(online["text"].embeddings[~views.mask], cached["text"].embeddings[~views.mask])
    assert torch.equal(batch.student.positive_pairs.any(0), is_item & ~views.mask)
    assert torch.equal(batch.student.loss_inputs["text"].bank_pairs.any(1), is_item & ~views.mask)


def test_streaming_workers_and_a_resume_change_no_weight(base_config, tmp_path, monkeypatch):
    augment = {"mixup": 0.5, "general_texts": 0.5, "jitter": 0.2}
    settings = {**base_config, **ONLINE, "augment": augment, "steps": 20, "train.checkpoint_seconds": 0}
    clip_distill.train(**settings, out=tmp_path / "resident")
    train_step = Trainer.train_step

    def interrupt_once(self, phase, *arguments):
        if (phase, self.state.step) == ("image", 5):
            monkeypatch.setattr(Trainer, "train_step", train_step)
            raise KeyboardInterrupt
        return train_step(self, phase, *arguments)

    monkeypatch.setattr(Trainer, "train_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        clip_distill.train(**settings, train={"pixel_memory": 0}, out=tmp_path / "streamed")
    clip_distill.train(**settings, train={"pixel_memory": 0, "workers": 1}, out=tmp_path / "streamed")
    assert_same_weights(tmp_path / "streamed", tmp_path / "resident")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"augment.mixup": 0.5}, "Add --train.online-teacher"),
        ({"augment.general_texts": 0.5}, "Add --train.online-teacher"),
        ({"augment.mixup": 0.5, "train.online_teacher": True}, "Add --train.device-batches"),
        ({"augment.randaugment": 5, "train.device_batches": True}, "augment.randaugment needs images"),
    ],
)
def test_an_augmentation_that_cannot_take_effect_is_refused(settings, message, base_config, tmp_path):
    with pytest.raises(clip_distill.ClipDistillError, match=message):
        clip_distill.train(**base_config, **settings, steps=1, out=tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()
