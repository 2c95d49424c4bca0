"""The parts of a student that one phase trains, and their training mode."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from clip_distill.config.training import Phase, TrainingConfig
from clip_distill.device import resolve_dtype
from clip_distill.runtime.encoder import Modality
from clip_distill.students.model import Student
from clip_distill.students.transformer import TransformerBlock
from clip_distill.training.batch import TowerInputs
from clip_distill.training.sampler import get_trained_modalities


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = resolve_dtype(precision, device)
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, dtype != torch.float32)


class PhaseModel(nn.Module):
    def __init__(self, student: Student, phase: Phase, config: TrainingConfig) -> None:
        super().__init__()
        self.towers = nn.ModuleDict({name: student.get_tower(name) for name in get_trained_modalities(phase)})
        self.log_scale = student.log_scale
        self._autocast = create_autocast(student.text.device, config.precision)
        # Token counts vary, and each would compile the text tower again.
        self._forwards = {
            name: torch.compile(tower, disable=not (config.compile and name == "image"))
            for name, tower in self.towers.items()
        }

    def encode_inputs(self, modality: Modality, inputs: TowerInputs) -> Tensor:
        with self._autocast:
            return self._forwards[modality](*inputs)

    def forward(self, log_scale_gradient: Tensor, surrogate_loss: Tensor | float) -> Tensor:
        """Return the scalar of a step's last backward pass, in which DDP averages all accumulated gradients.

        Only this call passes through DDP. The towers' earlier passes need no other process, so a process that runs
        out of memory can repeat them alone.
        """
        return self.log_scale * log_scale_gradient + surrogate_loss

    def set_training_mode(self, dropout: float, from_scratch: bool) -> None:
        """A pretrained BatchNorm keeps its statistics, so that an embedding never depends on the rest of its batch."""
        self.eval()
        for layer in self.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = dropout
                layer.train()
            elif from_scratch and isinstance(layer, nn.BatchNorm2d):
                layer.train()


def enable_gradient_checkpointing(student: Student) -> None:
    for tower in student.trainable_towers.values():
        module: Any
        for module in tower.children():
            if hasattr(module, "set_grad_checkpointing"):  # timm and open_clip
                module.set_grad_checkpointing(True)
        for module in tower.modules():  # transformers' own switch has no effect in eval mode
            if isinstance(module, GradientCheckpointingLayer | TransformerBlock):
                vars(module)["forward"] = partial(checkpoint, module.forward, use_reentrant=False)
