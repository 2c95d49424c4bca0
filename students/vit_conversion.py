"""Copy a ViT of transformers, open_clip or timm into a `VisionTransformer`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clip_distill.students.transformer import convert_block, copy_linear, copy_mlp, find_attribute, join_projections
from clip_distill.students.vit import AttentionPool, Pooling, VisionTransformer, VitConfig


class _VitParts(NamedTuple):
    patch_embedding: nn.Conv2d
    class_token: Tensor | None
    position_embeddings: Tensor  # (class token and patches, hidden_size)
    input_norm: nn.Module | None
    blocks: nn.ModuleList
    output_norm: nn.LayerNorm
    attention_pool: Any = None
    register_tokens: Tensor | None = None


def _find_parts(model: Any) -> _VitParts:
    if hasattr(model, "conv1"):  # open_clip
        parts = model.conv1, model.class_embedding, model.positional_embedding, model.ln_pre
        return _VitParts(*parts, model.transformer.resblocks, model.ln_post)
    if hasattr(model, "trunk"):  # timm, within open_clip
        trunk = model.trunk
        parts = trunk.patch_embed.proj, trunk.cls_token, trunk.pos_embed[0], trunk.norm_pre
        return _VitParts(*parts, trunk.blocks, trunk.norm, trunk.attn_pool, trunk.reg_token)
    embeddings = model.embeddings
    if hasattr(embeddings, "patch_embedding"):  # CLIP and SigLIP
        class_token, input_norm = find_attribute(embeddings, "class_embedding"), find_attribute(model, "pre_layrnorm")
        parts = embeddings.patch_embedding, class_token, embeddings.position_embedding.weight, input_norm
        return _VitParts(*parts, model.encoder.layers, model.post_layernorm, find_attribute(model, "head"))
    parts = embeddings.patch_embeddings.projection, embeddings.cls_token, embeddings.position_embeddings[0], None
    blocks = find_attribute(find_attribute(model, "encoder") or model, "layer", "layers")
    return _VitParts(*parts, blocks, model.layernorm, None, find_attribute(embeddings, "register_tokens"))


@torch.no_grad()
def convert_vit(model: nn.Module, pooling: Pooling) -> VisionTransformer:
    """Return a copy at the resolution of `model`. `pooling` applies unless `model` pools by attention.

    A layout that is not a plain ViT raises an arbitrary exception or gives other outputs, so compare those.
    """
    parts = _find_parts(model)
    blocks, size = list(map(convert_block, parts.blocks)), parts.patch_embedding.out_channels
    positions, prefix_tokens = parts.position_embeddings, torch.zeros(0, size)
    if parts.class_token is not None:
        prefix_tokens, positions = parts.class_token.view(1, size) + positions[:1], positions[1:]
    if parts.register_tokens is not None:
        prefix_tokens = torch.cat([prefix_tokens, parts.register_tokens.view(-1, size)])
    config = VitConfig(
        patch_size=parts.patch_embedding.kernel_size[0],
        prefix_token_count=len(prefix_tokens),
        has_input_norm=isinstance(parts.input_norm, nn.LayerNorm),
        pooling=pooling if parts.attention_pool is None else "attention",
        layer_count=len(blocks),
        block=blocks[0].config,
        pool_mlp_size=blocks[0].config.mlp_size,
    )
    vit = VisionTransformer(config)
    vit.patch_embedding.load_state_dict({"bias": torch.zeros(size), **parts.patch_embedding.state_dict()})
    vit.prefix_tokens.copy_(prefix_tokens)
    vit.set_tokens(torch.arange(len(positions)), positions)
    vit.input_norm.load_state_dict(parts.input_norm.state_dict() if parts.input_norm else {})
    vit.blocks = nn.ModuleList(blocks)
    vit.output_norm.load_state_dict(parts.output_norm.state_dict())
    if vit.attention_pool:
        _copy_attention_pool(vit.attention_pool, parts.attention_pool)
    return vit.eval()


def _copy_attention_pool(pool: AttentionPool, source: Any) -> None:
    if hasattr(source, "latent"):  # timm
        query, key_value, output = source.q(source.latent), (source.kv.weight, source.kv.bias), source.proj
    else:
        attention = source.attention
        query_part, *rest = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
        query, key_value, output = (
            nn.functional.linear(source.probe, *query_part),
            join_projections(rest),
            attention.out_proj,
        )
    pool.query.copy_(query.view_as(pool.query))
    copy_linear(pool.key_value, *key_value)
    copy_linear(pool.attention_output, output.weight, output.bias)
    copy_mlp(pool, source.mlp, find_attribute(source, "layernorm", "norm"))
