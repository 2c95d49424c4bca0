"""What a `BatchSource` and a `TargetProvider` give the trainer for one step.

In the shapes, n is a modality's item count over all processes, b the size of its memory bank, and d the embedding
dimension. n and b include any padding.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from clip_distill.data.dataset import Indices
from clip_distill.runtime.encoder import Modality

type TowerInputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class StepItems:
    """The items of a step over all processes, as indices into the dataset. Padding repeats earlier indices."""

    indices: dict[Modality, Indices]  # (n,)
    counts: dict[Modality, int]  # without the padding
    bank_indices: dict[Modality, Indices]  # (b,): items of the other modality
    view_indices: Indices  # (n,): each image's fixed view, or -1 for a random one


class LossInputs(NamedTuple):
    """What the losses need of one modality, apart from embeddings."""

    item_mask: Tensor  # (n,): false for padding
    weights: Tensor  # (n,)
    bank_mask: Tensor  # (b,): false for padding
    bank_pairs: Tensor  # (n, b): the weights of the positive pairs with the memory bank


class StudentBatch(NamedTuple):
    inputs: dict[Modality, TowerInputs]  # this process's shard, for each tower that trains
    loss_inputs: dict[Modality, LossInputs]
    positive_pairs: Tensor  # (images, texts): their weights


class TeacherViews(NamedTuple):
    """The augmented items of one modality, which an online teacher has to embed."""

    inputs: TowerInputs  # those of this process's shard
    shard_indices: Tensor  # their indices within the shard
    mask: Tensor  # (n,): true for the augmented items of all processes


@dataclass(frozen=True)
class Batch:
    items: StepItems
    student: StudentBatch
    teacher_views: dict[Modality, TeacherViews]


class ModalityTargets(NamedTuple):
    embeddings: Tensor  # (n, d): the teacher's, or zeros
    valid_mask: Tensor  # (n,): true where there is one, and false for padding
    bank: Tensor  # (b, d), float16: teacher embeddings of the other modality


type Targets = dict[Modality, ModalityTargets]
