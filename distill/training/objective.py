"""Combine the losses into a step's weighted terms."""

import math
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from clip_distill.config.training import LossConfig
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.runtime.encoder import MODALITIES, Modality
from clip_distill.training import losses
from clip_distill.training.batch import StudentBatch, Targets

MAX_LOG_SCALE = math.log(100)


@dataclass(frozen=True)
class Step:
    """The argument of a custom loss: the whole batch, over all processes. The field names are public."""

    student: dict[Modality, Tensor]  # (n, d), for each tower that trains
    teacher: dict[Modality, Tensor]  # (n, d), for both modalities; zeros where there is no embedding
    known: dict[Modality, Tensor]  # (n,): the valid mask of `teacher`
    links: Tensor  # (images, texts): the weights of the positive pairs
    scale: Tensor


def compute_loss_terms(
    embeddings: dict[Modality, Tensor],
    log_scale: Tensor,
    batch: StudentBatch,
    targets: Targets,
    config: LossConfig,
    kl_scale: float,
) -> dict[str, Tensor]:
    """Return the weighted terms by name. `embeddings` holds the student's (n, d) for each tower that trains."""
    terms = {}
    for modality, student in embeddings.items():
        (teacher, valid_mask, bank), inputs = targets[modality], batch.loss_inputs[modality]
        if config.cosine:
            cosine = losses.cosine_loss(student, teacher, inputs.weights, valid_mask)
            terms[f"{modality}_cosine"] = config.cosine * cosine
        if config.bank:
            bank_arguments = bank.float(), inputs.bank_pairs, kl_scale, inputs.weights, config.links, inputs.bank_mask
            bank_kl = losses.memory_bank_kl_loss(student, teacher, valid_mask, *bank_arguments)
            terms[f"{modality}_bank"] = config.bank * bank_kl

    scale = log_scale.clamp(max=MAX_LOG_SCALE).exp()

    def compute_contrastive(*student_modalities: Modality) -> Tensor:
        """For any other modality it takes the teacher's embeddings, where there are some."""
        (images, image_mask), (texts, text_mask) = (
            (embeddings[name], batch.loss_inputs[name].item_mask) if name in student_modalities else targets[name][:2]
            for name in MODALITIES
        )
        weights = batch.loss_inputs["image"].weights, batch.loss_inputs["text"].weights
        mask = image_mask[:, None] & text_mask
        return losses.contrastive_loss(images, texts, batch.positive_pairs, scale, config.debias, weights, mask)

    terms["contrastive"] = config.contrastive * compute_contrastive(*embeddings)
    if len(embeddings) == 2 and config.kl:
        image, text = targets["image"], targets["text"]
        similarities = embeddings["image"] @ embeddings["text"].T, image.embeddings @ text.embeddings.T
        mask = image.valid_mask[:, None] & text.valid_mask
        terms["kl"] = config.kl * losses.similarity_kl_loss(*similarities, kl_scale, mask)
    if len(embeddings) == 2 and config.interactive:
        terms["interactive"] = config.interactive * (compute_contrastive("image") + compute_contrastive("text")) / 2
    if config.custom:
        teacher_embeddings = {modality: target.embeddings for modality, target in targets.items()}
        valid_masks = {modality: target.valid_mask for modality, target in targets.items()}
        step = Step(embeddings, teacher_embeddings, valid_masks, batch.positive_pairs, scale)
        terms |= _compute_custom_terms(config.custom, step)
    return terms


@cache
def import_custom_loss(name: str) -> Callable[[Step], Tensor | Mapping[str, Tensor]]:
    fix = "Give module:function, with the module in the working directory."
    sys.path.append(os.getcwd())  # an installed command does not search there by itself
    with wrap_errors(f"Cannot import the loss {name}", fix):
        return pkgutil.resolve_name(name)


def _compute_custom_terms(name: str, step: Step) -> dict[str, Tensor]:
    with wrap_errors(f"The loss {name} failed", "step.student holds only the towers that a phase trains."):
        result = import_custom_loss(name)(step)
    terms = (
        {f"custom_{key}": term for key, term in result.items()} if isinstance(result, Mapping) else {"custom": result}
    )
    if not all(isinstance(term, Tensor) and term.ndim == 0 for term in terms.values()):
        raise ClipDistillError(f"The loss {name} must return a scalar tensor, or a dict of them.")
    return terms
