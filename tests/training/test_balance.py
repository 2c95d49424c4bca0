import math

import numpy as np
import pytest
import torch

from clip_distill.config.training import BalanceConfig
from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset, create_pairs
from clip_distill.data.rows import ImageRef, PairOrigin
from clip_distill.embeddings.store import Embeddings
from clip_distill.training import losses
from clip_distill.training.balance import compute_balance_weights
from clip_distill.training.sampler import Sampler


def create_dataset(captions, origin=PairOrigin.CAPTION):
    """An image for each caption."""
    texts, images = list(dict.fromkeys(captions)), np.zeros(len(captions), IMAGE_DTYPE)
    images["perceptual_hash"] = np.random.default_rng(0).integers(0, 2**64, len(captions), np.uint64)
    pairs = create_pairs(range(len(captions)), [texts.index(text) for text in captions], 1, origin)
    return PairDataset([ImageRef(str(index)) for index in range(len(captions))], images, texts, pairs)


def create_embeddings(rows):
    return Embeddings(np.array(rows, np.float16), np.arange(len(rows)))


@pytest.mark.parametrize("by", ["class", "cluster"])
def test_resampling_samples_a_rare_group_as_often_as_a_common_one(by):
    dataset = create_dataset(["cat"] * 9 + ["dog"], PairOrigin.CLASS)
    weights = compute_balance_weights(
        dataset, create_embeddings([[1, 0]] * 9 + [[0, 1]]), BalanceConfig(by=by, resample=1)
    )
    sampled = Sampler(
        dataset, "image", np.arange(len(dataset.image_refs)), 10, np.ones(2), weights.sampling, 0
    ).sample_items(0)["image"]
    assert (sampled == 9).sum() == 5


def test_the_class_balanced_loss_by_hand():
    weights = compute_balance_weights(
        create_dataset(["cat", "cat", "dog"], PairOrigin.CLASS), create_embeddings(np.eye(3)), BalanceConfig(beta=0.5)
    ).loss
    assert weights["image"] == pytest.approx([6 / 7, 6 / 7, 9 / 7])  # effective numbers 1.5 and 1
    assert weights["text"] == pytest.approx([6 / 7, 9 / 7])
    assert losses.cosine_loss(torch.eye(2), torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([1.0, 3])).item() == 1.5


def test_the_debiased_loss_by_hand():
    eye = torch.eye(2)
    negative = (1 - 0.1 * math.e) / 0.9
    loss = losses.contrastive_loss(eye, eye, eye, torch.tensor(1.0), prior=0.1)
    assert loss.item() == pytest.approx(math.log(1 + negative / math.e))
    wrong = eye.flip(0).requires_grad_()
    for images in (wrong, wrong.flip(0)):
        assert (
            torch.autograd.grad(losses.contrastive_loss(images, eye, eye, torch.tensor(100.0), 0.1), wrong)[0]
            .isfinite()
            .all()
        )
