import math

import pytest
import torch

from clip_distill.config.training import LossConfig
from clip_distill.training import losses
from clip_distill.training.batch import LossInputs, ModalityTargets, StudentBatch
from clip_distill.training.objective import compute_loss_terms

EYE = torch.eye(2)
ONE = torch.tensor(1.0)


def test_infonce_by_hand():
    assert losses.contrastive_loss(EYE, EYE, EYE, ONE).item() == pytest.approx(math.log(1 + math.exp(-1)))


def test_infonce_counts_both_directions():
    # One image and two texts: the row has two candidates, and the column has one.
    loss = losses.contrastive_loss(EYE[:1], EYE, torch.tensor([[1.0, 0.0]]), ONE)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-1)) / 2)


def test_a_perfect_student_has_zero_loss_when_four_rows_share_a_caption():
    rows = [0, 0, 0, 0, 1]
    assert losses.contrastive_loss(EYE[rows], EYE, EYE[rows], 100 * ONE).item() == pytest.approx(0, abs=1e-6)


def test_similarity_kl_by_hand():
    teacher = EYE * math.log(3)  # 3/4 and 1/4 in every row and column
    expected = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert losses.similarity_kl_loss(torch.zeros(2, 2), teacher, 1.0).item() == pytest.approx(expected)
    assert losses.similarity_kl_loss(teacher, teacher, 1.0).item() == pytest.approx(0, abs=1e-6)


def test_cosine_by_hand():
    assert losses.cosine_loss(EYE, torch.tensor([[0.6, 0.8], [0.0, 1.0]])).item() == pytest.approx(0.2)


def test_the_bank_target_is_the_teachers_distribution_or_else_the_positives():
    positive_pairs = torch.tensor([[0.0, 1.0]])
    with_embedding = losses.memory_bank_kl_loss(EYE[:1], EYE[:1], torch.tensor([True]), EYE, positive_pairs, 1.0)
    without_embedding = losses.memory_bank_kl_loss(
        EYE[:1], torch.zeros(1, 2), torch.tensor([False]), EYE, positive_pairs, 1.0
    )
    assert with_embedding.item() == pytest.approx(0, abs=1e-6)
    assert without_embedding.item() == pytest.approx(math.log(1 + math.e))


def test_positives_take_their_fraction_of_the_bank_target():
    uniform, positive_pairs = torch.zeros(1, 2), torch.tensor([[0.0, 3.0]])  # a target of 1/4 and 3/4
    loss = losses.memory_bank_kl_loss(
        uniform, uniform, torch.tensor([True]), EYE, positive_pairs, 1.0, positive_fraction=0.5
    )
    assert loss.item() == pytest.approx(0.75 * math.log(1.5) + 0.25 * math.log(0.5))


@pytest.mark.parametrize("is_valid", [True, False])
def test_the_joint_terms_are_finite_at_a_raw_scale_of_100_and_without_teacher_embeddings(is_valid):
    bank = torch.arange(2 * is_valid)
    targets = dict.fromkeys(["image", "text"], ModalityTargets(EYE * is_valid, torch.tensor([is_valid] * 2), EYE[bank]))
    loss_inputs = LossInputs(torch.ones(2, dtype=bool), torch.ones(2), bank >= 0, EYE[:, bank])
    student = EYE.flip(0).requires_grad_()
    batch = StudentBatch({}, dict.fromkeys(targets, loss_inputs), EYE)
    terms = compute_loss_terms({"image": student, "text": EYE}, 100 * ONE, batch, targets, LossConfig(), 70.0)
    assert set(terms) == {"image_cosine", "text_cosine", "image_bank", "text_bank", "contrastive", "kl"}
    assert terms["contrastive"].item() == pytest.approx(100 * LossConfig().contrastive)
    assert (terms["kl"].item() > 0) == is_valid
    sum(terms.values()).backward()
    assert student.grad.isfinite().all()
