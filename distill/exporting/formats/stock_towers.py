"""Rebuild a tower from an architecture that transformers ships, followed by pooling and linear layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from clip_distill.exporting.formats.processor_files import get_end_token_id
from clip_distill.exporting.formats.projection_heads import LinearWeights, convert_head
from clip_distill.students.backbones import TimmImageTower, TransformersTextTower
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.transformer import TransformerBlock
from clip_distill.students.vit import VisionTransformer, VitImageTower

type StateDict = dict[str, Tensor]

_TIMM_VIT = "vit_base_patch16_224"
_TIMM_NORM_EPS = 1e-6
_TRANSFORMERS_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "quick_gelu": "quick_gelu"}
_PLACEHOLDER_VISION_CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


@dataclass(frozen=True)
class StockTower:
    """A transformers model, and the steps from its output to the embedding before normalization."""

    model: Any
    layers: list[LinearWeights]
    """Applied to the pooled output, with a ReLU between consecutive layers."""
    pooling_modes: Sequence[str] = ()
    """`cls` and `mean` of `last_hidden_state`, concatenated. With none, the model's `pooler_output` is used."""
    method: str = "forward"
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments of `from_pretrained`."""
    fixed_length: int | None = None
    """The length to which a text is padded, with no attention mask."""
    column_map: Tensor | None = None
    """A matrix (new width, width) that rearranges an image's columns before the model."""


def create_timm_model(architecture: str, model_args: dict[str, Any], do_pooling: bool) -> Any:
    """Return transformers' wrapper of a timm model, with random weights."""
    config = transformers.TimmWrapperConfig(architecture=architecture, model_args=model_args, do_pooling=do_pooling)
    return transformers.TimmWrapperModel(config).eval()


def create_placeholder_image_model(size: int) -> Any:
    """Return a model of negligible cost that accepts images of `size` pixels."""
    return create_timm_model(_TIMM_VIT, {"img_size": size, "patch_size": size, "embed_dim": 1, "depth": 0}, True)


def convert_timm_tower(tower: TimmImageTower) -> StockTower:
    model_args = {key: value for key, value in tower.architecture.items() if key != "model_name"}
    model = create_timm_model(tower.architecture["model_name"], model_args, not tower.uses_pre_head_features)
    # The layers after the pooling, which such a tower lacks, keep their random weights and never run.
    model.timm_model.load_state_dict(tower.backbone.state_dict(), strict=not tower.uses_pre_head_features)
    return StockTower(model, convert_head(tower.head), ["mean"] if tower.uses_pre_head_features else [])


def convert_transformers_text_tower(tower: TransformersTextTower) -> StockTower:
    model_kwargs = {"add_pooling_layer": False} if getattr(tower.backbone, "pooler", True) is None else {}
    model = tower.backbone
    if tower.config.is_encoder_decoder:  # the bare encoder has other weight names than a loadable model
        model = transformers.AutoModelForTextEncoding.from_config(tower.config.from_dict(tower.config.to_dict())).eval()
        model.get_encoder().load_state_dict(tower.backbone.state_dict())
    return StockTower(model, convert_head(tower.head), ["mean"], model_kwargs=model_kwargs)


def _pad_block(block: TransformerBlock, mlp_size: int) -> StateDict:
    """Return `block`'s weights with all-zero heads and MLP units added, up to its hidden size and `mlp_size`."""
    weights, size = block.state_dict(), block.config.hidden_size

    def pad_to(name: str, part_count: int, length: int) -> None:
        for key in (f"{name}.weight", f"{name}.bias"):
            parts = weights[key].chunk(part_count)
            weights[key] = torch.cat(
                [torch.cat([part, part.new_zeros(length - len(part), *part.shape[1:])]) for part in parts]
            )

    pad_to(*(("qkv", 3) if "qkv.weight" in weights else ("key_value", 2)), size)
    pad_to("mlp_input", 1, mlp_size)
    for key, length in (("attention_output.weight", size), ("mlp_output.weight", mlp_size)):
        weights[key] = pad(weights[key], (0, length - weights[key].shape[1]))
    return weights


def _rename_layers(weights: StateDict, prefix: str, names: dict[str, str]) -> StateDict:
    """Return the weight and the bias of each layer in `names`, as `prefix` and the layer's new name."""
    kinds = ("weight", "bias")
    return {f"{prefix}{new}.{kind}": weights[f"{old}.{kind}"] for old, new in names.items() for kind in kinds}


def convert_teacher_text_tower(tower: TeacherTextTower) -> StockTower:
    """Return CLIP's or SigLIP's text model. SigLIP's computes all of the padding, which `tower` may predict."""
    encoder, block_config = tower.backbone, tower.backbone.blocks[0].config
    mlp_size = max(block.mlp_input.out_features for block in encoder.blocks)
    config = {
        "vocab_size": encoder.config.vocabulary_size,
        "max_position_embeddings": encoder.config.context_length,
        "hidden_size": block_config.hidden_size,
        "intermediate_size": mlp_size,
        "num_hidden_layers": len(encoder.blocks),
        "num_attention_heads": block_config.hidden_size // block_config.head_dim,
        "hidden_act": _TRANSFORMERS_ACTIVATIONS[block_config.activation],
        "layer_norm_eps": block_config.norm_eps,
        "bos_token_id": None,
        "eos_token_id": get_end_token_id(tower.tokenizer),
        "pad_token_id": tower.tokenizer.padding["pad_id"],
    }
    weights = _rename_layers(encoder.state_dict(), "", {"final_norm": "final_layer_norm"})
    weights["embeddings.token_embedding.weight"] = encoder.token_embedding.weight
    weights["embeddings.position_embedding.weight"] = encoder.position_embedding.weight
    names = {"attention_norm": "layer_norm1", "attention_output": "self_attn.out_proj", "mlp_norm": "layer_norm2"}
    names |= {"mlp_input": "mlp.fc1", "mlp_output": "mlp.fc2"}
    for index, block in enumerate(encoder.blocks):
        block_weights, prefix = _pad_block(block, mlp_size), f"encoder.layers.{index}."
        weights |= _rename_layers(block_weights, prefix, names)
        for kind in ("weight", "bias"):
            parts = zip("qkv", block_weights[f"qkv.{kind}"].chunk(3), strict=True)
            weights |= {f"{prefix}self_attn.{letter}_proj.{kind}": part for letter, part in parts}
    if encoder.config.is_causal:
        model = transformers.CLIPTextModel(transformers.CLIPTextConfig(**config)).eval()
        model.load_state_dict(weights)
        return StockTower(model, [(encoder.projection.weight, encoder.projection.bias)])
    # AutoModel has no entry for SigLIP's text model alone.
    text_config = {**config, "projection_size": tower.embedding_dim}
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=text_config, vision_config=_PLACEHOLDER_VISION_CONFIG)
    ).eval()
    model.text_model.load_state_dict(weights | _rename_layers(encoder.state_dict(), "", {"projection": "head"}))
    # Without a last layer, sentence-transformers would report the hidden size as the embedding dimension.
    identity = torch.eye(tower.embedding_dim), torch.zeros(tower.embedding_dim)
    return StockTower(model, [identity], method="get_text_features", fixed_length=encoder.config.context_length)


def convert_vit_tower(tower: VitImageTower) -> StockTower:
    """Return timm's ViT. Raises `ValueError` if its tokens cannot be pooled as `tower` pools them."""
    vit, size = tower.backbone, tower.preprocess.size
    config, block_config = vit.config, vit.config.block
    if config.pooling == "class_and_mean" and config.prefix_token_count > 1:
        raise ValueError("its mean pooling excludes the register tokens")
    kernel, column_map = _arrange_patches(vit, size)
    mlp_size = max(block.mlp_input.out_features for block in vit.modules() if isinstance(block, TransformerBlock))
    model_args = {
        "img_size": [size, size if column_map is None else len(column_map)],
        "patch_size": list(kernel.shape[2:]),
        "embed_dim": block_config.hidden_size,
        "depth": len(vit.blocks),
        "num_heads": block_config.hidden_size // block_config.head_dim,
        "mlp_ratio": (mlp_size + 0.5) / block_config.hidden_size,  # timm floors the product
        "act_layer": block_config.activation,
        "class_token": config.prefix_token_count > 0,
        "reg_tokens": max(config.prefix_token_count - 1, 0),
        "no_embed_class": True,
        "pre_norm": config.has_input_norm,
        "global_pool": "map" if vit.attention_pool else "token",
        "pool_include_prefix": True,
    }
    model = create_timm_model(_TIMM_VIT, model_args, do_pooling=True)
    # timm's LayerNorm has a fixed eps. Scaling its input by s is equivalent to dividing eps by s ** 2.
    scale = math.sqrt(_TIMM_NORM_EPS / block_config.norm_eps)
    model.timm_model.load_state_dict(_convert_vit_weights(vit, kernel, mlp_size, scale))
    (weight, bias), *other_layers = convert_head(tower.head)
    pooling_modes = []
    if vit.attention_pool:
        weight = weight / scale
    elif config.pooling == "class_and_mean":  # the mean of all tokens includes the class token, which is subtracted
        pooling_modes, patch_count = ["cls", "mean"], len(vit.patch_indices)
        class_weight, mean_weight = weight.chunk(2, dim=1)
        weight = torch.cat([class_weight - mean_weight / patch_count, mean_weight * (1 + 1 / patch_count)], dim=1)
    return StockTower(model, [(weight, bias), *other_layers], pooling_modes, column_map=column_map)


def _arrange_patches(vit: VisionTransformer, size: int) -> tuple[Tensor, Tensor | None]:
    """Return a patch embedding kernel, and the column map under which it yields `vit`'s tokens, if one is needed.

    A stock ViT has one token for each patch, whereas `vit` may repeat or omit patches. Each token then gets a square
    of the image's size, in which only the patch's columns are kept, shifted so that the patch lies on the diagonal.
    The kernel covers the square and is block diagonal, so it reads only that patch.
    """
    kernel, patch_size = vit.patch_embedding.weight, vit.config.patch_size
    grid_size = size // patch_size
    if vit.patch_indices.tolist() == list(range(grid_size**2)):
        return kernel, None
    selection = nn.functional.one_hot(vit.patch_indices, grid_size**2).view(-1, grid_size).float()
    return torch.kron(torch.eye(grid_size)[None, None], kernel.contiguous()), torch.kron(
        selection, torch.eye(patch_size)
    )


def _convert_vit_weights(vit: VisionTransformer, kernel: Tensor, mlp_size: int, scale: float) -> StateDict:
    """Return `vit`'s weights under timm's names, with the residual stream multiplied by `scale`."""
    assert vit.patch_embedding.bias is not None
    # With an input norm, timm's patch embedding has no bias.
    weights = {
        "patch_embed.proj.weight": kernel,
        "pos_embed": (vit.position_embeddings + vit.patch_embedding.bias)[None],
    }
    if vit.config.has_input_norm:
        weights |= _rename_layers(vit.state_dict(), "", {"input_norm": "norm_pre"})
    else:
        weights["patch_embed.proj.bias"] = torch.zeros(len(kernel))
    prefix_tokens = {"cls_token": vit.prefix_tokens[:1], "reg_token": vit.prefix_tokens[1:]}
    weights |= {name: tokens[None] for name, tokens in prefix_tokens.items() if len(tokens)}
    weights = {name: value * scale for name, value in weights.items()}
    weights |= _rename_layers(vit.state_dict(), "", {"output_norm": "norm"})

    def add_block(block: Any, prefix: str, names: dict[str, str]) -> None:
        block_weights = {
            name: value * scale if name.startswith(("attention_output.", "mlp_output.")) else value
            for name, value in _pad_block(block, mlp_size).items()
        }
        weights.update(
            _rename_layers(block_weights, prefix, {"mlp_input": "mlp.fc1", "mlp_output": "mlp.fc2", **names})
        )

    names = {"attention_norm": "norm1", "qkv": "attn.qkv", "attention_output": "attn.proj", "mlp_norm": "norm2"}
    for index, block in enumerate(vit.blocks):
        add_block(block, f"blocks.{index}.", names)
    if pool := vit.attention_pool:
        size = len(kernel)
        add_block(pool, "attn_pool.", {"key_value": "kv", "attention_output": "proj", "mlp_norm": "norm"})
        weights["attn_pool.latent"] = pad(pool.query.flatten(), (0, size - pool.query.numel()))[None, None]
        weights |= {"attn_pool.q.weight": torch.eye(size), "attn_pool.q.bias": torch.zeros(size)}
    return weights
