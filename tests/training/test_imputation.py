import numpy as np
import pytest

from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset, create_pairs
from clip_distill.embeddings.store import Embeddings
from clip_distill.training.balance import BalanceWeights
from clip_distill.training.corpus import Corpus
from clip_distill.training.imputation import impute_image_targets

IMAGE_COUNT, EMBEDDING_DIM = 200, 64
TEACHER_IMAGES = np.eye(2, EMBEDDING_DIM, dtype=np.float16)


@pytest.fixture
def captions():
    """(3, images, d). Each image's captions share their content, and differ widely along one direction of style."""
    rng = np.random.default_rng(0)
    captions = np.tile(0.03 * rng.standard_normal((IMAGE_COUNT, EMBEDDING_DIM)), (3, 1, 1))
    captions[..., 2] += 0.4 * rng.standard_normal((3, IMAGE_COUNT))
    captions[..., 3] += 0.8
    return captions.astype(np.float16)


@pytest.fixture
def targets(captions):
    """Two images have a teacher embedding. Each has two captions, of which only the first is embedded."""
    text_indices = np.arange(2 * IMAGE_COUNT)
    pairs = create_pairs(text_indices % IMAGE_COUNT, text_indices, 1, 0)
    dataset = PairDataset([None] * IMAGE_COUNT, np.zeros(IMAGE_COUNT, IMAGE_DTYPE), list(map(str, text_indices)), pairs)
    embeddings = {
        "image": Embeddings(TEACHER_IMAGES, np.array([0, 1] + [-1] * (IMAGE_COUNT - 2))),
        "text": Embeddings(captions[0], np.where(text_indices < IMAGE_COUNT, text_indices, -1)),
    }
    return impute_image_targets(Corpus(dataset, embeddings, [], BalanceWeights(), 70.0), np.arange(IMAGE_COUNT))


def test_a_teacher_embedding_is_kept_and_imputed_targets_share_its_mean(targets):
    np.testing.assert_array_equal(targets[:2], TEACHER_IMAGES)
    np.testing.assert_allclose(targets[2:].mean(0), TEACHER_IMAGES.mean(0), atol=0.01)


def test_imputed_targets_rank_held_out_captions_better_than_the_captions_do(captions, targets):
    def compute_top1(images):
        return np.mean((captions[2, 2:].astype(np.float32) @ images[2:].T).argmax(1) == np.arange(IMAGE_COUNT - 2))

    assert compute_top1(captions[0] - captions[0].mean(0)) < 0.5
    assert compute_top1(targets) > 0.9


def test_no_imputed_target_scores_higher_than_another_on_the_mean_text(captions, targets):
    assert np.ptp(targets[2:] @ captions[0].astype(np.float32).mean(0)) < 1e-4
