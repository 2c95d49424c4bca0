"""Conv-BatchNorm fusion and other equivalent, faster forward passes for a CNN, applied while it trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn

from clip_distill.models.towers import ImageTower

Forward = Callable[[Tensor], Tensor]


@contextmanager
def use_fast_forwards(tower: ImageTower, has_frozen_norms: bool) -> Iterator[None]:
    """`has_frozen_norms` says that no BatchNorm updates its statistics, which the fusion requires."""
    has_norms = any(isinstance(module, nn.BatchNorm2d) for module in tower.modules())
    forwards = _create_fused_forwards(tower) if has_frozen_norms and has_norms else {}
    strides: dict[Any, Any] = {}
    if tower.device.type == "cpu":
        for module in filter(_is_slow_in_bf16, tower.modules()):
            forwards[module] = partial(_forward_without_autocast, module, forwards.get(module, module.forward))
        strides = {module: module.stride for module in tower.modules() if _is_strided_pointwise_stem(module)}
    for module, stride in strides.items():
        forwards[module] = partial(_forward_subsampled, stride, forwards.get(module, module.forward))
        module.stride = (1, 1)
    try:
        with _replace_forwards(forwards):
            yield
    finally:
        for module, stride in strides.items():
            module.stride = stride


@contextmanager
def _replace_forwards(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _is_strided_pointwise_stem(module: nn.Module) -> bool:
    """oneDNN's AVX2 kernel for its weight gradient crashes in channels-last. FastViT and MobileOne have one."""
    if not (isinstance(module, nn.Conv2d) and module.weight.requires_grad):
        return False
    return module.in_channels == 3 and module.kernel_size == (1, 1) and module.padding == (0, 0)


def _forward_subsampled(stride: tuple[int, int], forward: Forward, maps: Tensor) -> Tensor:
    return forward(maps[:, :, :: stride[0], :: stride[1]])


def _is_slow_in_bf16(module: nn.Module) -> bool:
    """oneDNN has no bf16 kernel for the gradients of a strided or wide depthwise convolution."""
    if not (isinstance(module, nn.Conv2d) and module.groups > 1 and module.weight.requires_grad):
        return False
    return max(module.stride) > 1 or max(module.kernel_size) > 3


def _forward_without_autocast(convolution: Any, forward: Forward, maps: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(maps.to(convolution.weight.dtype)).to(maps.dtype)


@torch.no_grad()
def _create_fused_forwards(tower: ImageTower) -> dict[nn.Module, Forward]:
    size, generator = tower.preprocess.size, torch.Generator().manual_seed(0)
    probe = torch.randint(256, (1, size, size, 3), dtype=torch.uint8, generator=generator).to(tower.device)
    pairs, expected = _trace_convolution_norm_pairs(tower, probe)
    forwards: dict[nn.Module, Forward] = {
        module: partial(_forward_squeeze_excite, module) for module in tower.modules() if type(module) is SqueezeExcite
    }
    for convolution, norm in pairs:
        forwards[convolution] = partial(_forward_fused, convolution, norm)
        forwards[norm] = getattr(norm, "act", nn.Identity()).forward
    with _replace_forwards(forwards):  # an architecture may also use a convolution's output elsewhere
        return forwards if (tower(probe) - expected).norm() <= 1e-2 else {}


def _trace_convolution_norm_pairs(tower: ImageTower, probe: Tensor) -> tuple[list[tuple[Any, Any]], Tensor]:
    """Return each convolution whose output a BatchNorm takes, with that BatchNorm, and the tower's output."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    hooks = [
        module.register_forward_hook(lambda module, inputs, output: calls.append((module, inputs[0], output)))
        for module in tower.modules()
        if type(module) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    ]
    embedding = tower(probe)
    for hook in hooks:
        hook.remove()
    producers = {id(output): module for module, _, output in calls if isinstance(module, nn.Conv2d)}
    norms = [(module, maps) for module, maps, _ in calls if isinstance(module, nn.BatchNorm2d) and module.affine]
    return [(producers[id(maps)], norm) for norm, maps in norms if id(maps) in producers], embedding


def _forward_fused(convolution: Any, norm: Any, maps: Tensor) -> Tensor:
    """Apply the BatchNorm to the kernel, instead of to the much larger feature map."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean if convolution.bias is None else convolution.bias - norm.running_mean
    kernel = convolution.weight * scale[:, None, None, None]
    return convolution._conv_forward(maps, kernel, norm.bias + shift * scale)


def _forward_squeeze_excite(block: SqueezeExcite, maps: Tensor) -> Tensor:
    """The gradient of a mean is a whole feature map in the wrong memory layout, and that of a sum is a view."""
    pooled = maps.sum((2, 3), keepdim=True) / (maps.shape[2] * maps.shape[3])
    return maps * block.gate(block.conv_expand(block.act1(block.conv_reduce(pooled))))
