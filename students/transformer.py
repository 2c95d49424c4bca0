"""A pre-norm transformer block that takes its weights from a block of transformers, open_clip or timm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda inputs: inputs * torch.sigmoid(1.702 * inputs),
}


@dataclass(frozen=True)
class BlockConfig:
    """Its fields are stored in `student.json`."""

    hidden_size: int
    head_count: int
    head_dim: int
    mlp_size: int
    activation: str
    norm_eps: float


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map (n, heads, tokens, head_dim) tensors to (n, queries, heads * head_dim). `bias` is added to the logits."""
    if torch.compiler.is_exporting():  # the fused operator exports with NaN guards, which are slow
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-2, -1)
        outputs = (logits if bias is None else logits + bias).softmax(-1) @ values
    else:
        outputs = functional.scaled_dot_product_attention(queries, keys, values, bias)
    return outputs.transpose(1, 2).flatten(2)


class TransformerBlock(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config, size, attention_size = config, config.hidden_size, config.head_count * config.head_dim
        self.attention_norm, self.mlp_norm = nn.LayerNorm(size, config.norm_eps), nn.LayerNorm(size, config.norm_eps)
        self.qkv, self.attention_output = nn.Linear(size, 3 * attention_size), nn.Linear(attention_size, size)
        self.mlp_input, self.mlp_output = nn.Linear(size, config.mlp_size), nn.Linear(config.mlp_size, size)

    def resize_layers(self, config: BlockConfig) -> None:
        """Adopt the head count and MLP size of `config`. A weight whose shape changes is uninitialized."""
        self.config, size, attention_size = config, config.hidden_size, config.head_count * config.head_dim
        shapes = {self.qkv: (3 * attention_size, size), self.attention_output: (size, attention_size)}
        shapes |= {self.mlp_input: (config.mlp_size, size), self.mlp_output: (size, config.mlp_size)}
        for layer, shape in shapes.items():
            layer.out_features, layer.in_features = shape
            if layer.weight.shape != shape:
                layer.weight = nn.Parameter(layer.weight.new_empty(shape))
                layer.bias = nn.Parameter(layer.bias.new_empty(shape[0]))

    def project_qkv(self, states: Tensor) -> tuple[Tensor, ...]:
        """Return queries, keys and values, each (n, heads, tokens, head_dim), for `states` (n, tokens, hidden_size)."""
        shape = self.config.head_count, self.config.head_dim
        return tuple(
            part.unflatten(-1, shape).transpose(1, 2) for part in self.qkv(self.attention_norm(states)).chunk(3, -1)
        )

    def apply_mlp(self, states: Tensor) -> Tensor:
        """Return `states` plus the MLP's output."""
        return states + self.mlp_output(ACTIVATIONS[self.config.activation](self.mlp_input(self.mlp_norm(states))))

    def forward(self, states: Tensor, attention_bias: Tensor | None = None) -> Tensor:
        queries, keys, values = self.project_qkv(states)
        attended = compute_attention(queries, keys, values, attention_bias)
        return self.apply_mlp(states + self.attention_output(attended))


def find_attribute(owner: Any, *names: str) -> Any:
    """Return the first of `names` that `owner` has, which the libraries spell differently, or None."""
    return next((value for name in names if (value := getattr(owner, name, None)) is not None), None)


@torch.no_grad()
def convert_block(source: Any) -> TransformerBlock:
    """Copy a block, with any LayerScale folded in. Compare the outputs afterwards: unusual parts are not copied."""
    attention = find_attribute(source, "self_attn", "attn", "attention")
    if hasattr(attention, "q_proj"):
        projections = [(layer.weight, layer.bias) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    elif hasattr(attention, "qkv"):
        projections = [(attention.qkv.weight, attention.qkv.bias)]
    else:
        projections = [(attention.in_proj_weight, attention.in_proj_bias)]
    norms = [module for module in source.children() if isinstance(module, nn.LayerNorm)]
    output = find_attribute(attention, "out_proj", "o_proj", "proj")
    block = TransformerBlock(describe_block(attention, source.mlp, norms[0]))
    copy_linear(block.qkv, *join_projections(projections))
    copy_linear(block.attention_output, output.weight, output.bias, _find_layer_scale(source, 1))
    block.attention_norm.load_state_dict(norms[0].state_dict())
    copy_mlp(block, source.mlp, norms[1], _find_layer_scale(source, 2))
    return block


def describe_block(attention: Any, mlp: nn.Module, norm: nn.LayerNorm) -> BlockConfig:
    mlp_input, _ = (module for module in mlp.modules() if isinstance(module, nn.Linear))
    (source_activation,) = (
        module
        for module in mlp.children()
        if not (list(module.parameters()) or isinstance(module, nn.Dropout | nn.Identity))
    )
    probe = torch.linspace(-4, 4, 33)
    activation = min(ACTIVATIONS, key=lambda name: float((ACTIVATIONS[name](probe) - source_activation(probe)).norm()))
    size, head_dim = mlp_input.in_features, attention.head_dim
    return BlockConfig(size, size // head_dim, head_dim, mlp_input.out_features, activation, norm.eps)


def join_projections(projections: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor]:
    """Concatenate (weight, bias) pairs along the output axis."""
    biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in projections]
    return torch.cat([weight for weight, _ in projections]), torch.cat(biases)


def copy_linear(target: nn.Linear, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None) -> None:
    """`scale` (out_features,) multiplies the outputs."""
    weight, bias = join_projections([(weight, bias)])
    scale = torch.ones_like(bias) if scale is None else scale
    target.load_state_dict({"weight": weight * scale[:, None], "bias": bias * scale})


def copy_mlp(block: TransformerBlock, mlp: nn.Module, norm: nn.LayerNorm, scale: Tensor | None = None) -> None:
    first, second = (module for module in mlp.modules() if isinstance(module, nn.Linear))
    block.mlp_norm.load_state_dict(norm.state_dict())
    copy_linear(block.mlp_input, first.weight, first.bias)
    copy_linear(block.mlp_output, second.weight, second.bias, scale)


def _find_layer_scale(source: Any, number: int) -> Tensor | None:
    return find_attribute(
        find_attribute(source, f"ls{number}", f"ls_{number}", f"layer_scale{number}"), "gamma", "lambda1"
    )
