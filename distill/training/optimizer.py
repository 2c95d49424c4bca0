"""AdamW for one phase, with a learning rate that a CUDA graph can read."""

from typing import Any

import torch

from clip_distill.config.training import Phase, TrainingConfig
from clip_distill.training.phase_model import PhaseModel

_LOG_SCALE_LEARNING_RATE = 1e-3


def create_optimizer(
    model: PhaseModel, phase: Phase, config: TrainingConfig, learning_rate_scale: float
) -> torch.optim.Optimizer:
    """Each parameter group holds its `max_learning_rate`. Checkpoints depend on the order of the parameters."""
    scale = learning_rate_scale * (config.joint_rate if phase == "joint" else 1)
    groups: list[dict[str, Any]] = [
        {"params": [model.log_scale], "max_learning_rate": _LOG_SCALE_LEARNING_RATE, "weight_decay": 0.0}
    ]
    tower: Any
    for modality, tower in model.towers.items():
        max_learning_rate = scale * (config.image_rate if modality == "image" else config.text_rate)
        for decays in (True, False):
            by_scale: dict[float, list[torch.Tensor]] = {}
            for name, parameter in tower.named_parameters():
                if parameter.requires_grad and (parameter.ndim > 1) == decays:
                    layer_scale = 1 if name.startswith("head.") else tower.backbone_learning_rate_scale
                    by_scale.setdefault(layer_scale, []).append(parameter)
            weight_decay = config.weight_decay if decays else 0.0
            groups += [
                {
                    "params": parameters,
                    "max_learning_rate": layer_scale * max_learning_rate,
                    "weight_decay": weight_decay,
                }
                for layer_scale, parameters in by_scale.items()
            ]
    is_cuda = model.log_scale.is_cuda
    for group in groups:
        group["lr"] = model.log_scale.new_zeros(()) if is_cuda else 0.0
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True, capturable=is_cuda)


def set_learning_rates(optimizer: torch.optim.Optimizer, factor: float) -> float:
    """Set each group's learning rate to `factor` times its maximum, and return the last group's."""
    for group in optimizer.param_groups:
        learning_rate = factor * group["max_learning_rate"]
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = learning_rate
    return learning_rate


def load_moments(optimizer: torch.optim.Optimizer, moments: dict[int, Any]) -> None:
    """Load the per-parameter state of a checkpoint. The groups' settings stay, since they depend on the device."""
    optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
