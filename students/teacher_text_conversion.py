"""Copy a teacher's text tower, from transformers or open_clip, into a `TeacherTextTower`."""

from typing import Any

import torch
from torch import nn

from clip_distill.errors import ClipDistillError
from clip_distill.models.towers import DualEncoder
from clip_distill.students.teacher_text import TeacherTextTower, TextEncoder, TextEncoderConfig
from clip_distill.students.transformer import convert_block, copy_linear, find_attribute

_PROBE_TEXTS = ["a cat", "a photo of a red square on the left"]
_MAX_PROBE_DISTANCE = 0.01


@torch.no_grad()
def convert_text_tower(teacher: DualEncoder, teacher_name: str, max_tokens: int) -> TeacherTextTower:
    """Return an exact copy of `teacher.text`, which must be in fp32 on the CPU, or raise `ClipDistillError`."""
    error = ClipDistillError(
        f"The text tower of {teacher_name} is not a plain CLIP or SigLIP transformer, so a student cannot start from "
        "it. Set --student to balanced, default or tiny, or --text-model to a transformers text encoder."
    )
    try:
        encoder = _copy_encoder(teacher.text, teacher.embedding_dim)
    except (AttributeError, IndexError, ValueError, RuntimeError) as cause:  # a part is missing, or has another shape
        raise error from cause
    tokenizer = teacher.text.get_portable_tokenizer()
    tokenizer.enable_padding(**{**tokenizer.padding, "length": None})
    tower = TeacherTextTower(encoder, tokenizer).eval()
    actual, expected = (model(*model.prepare_inputs(_PROBE_TEXTS)) for model in (tower, teacher.text))
    if not (actual - expected).norm(dim=1).max() < _MAX_PROBE_DISTANCE:
        raise error
    tokenizer.enable_truncation(min(max_tokens, encoder.config.context_length))
    return tower


def _copy_encoder(source: Any, embedding_dim: int) -> TextEncoder:
    if hasattr(source, "encoder"):  # transformers
        model = source.encoder
        tokens, positions = model.embeddings.token_embedding.weight, model.embeddings.position_embedding.weight
        layers, final_norm = model.encoder.layers, model.final_layer_norm
        projection, is_causal = getattr(model, "head", source.projection), not hasattr(model, "head")
    else:
        model = find_attribute(source.model, "text") or source.model
        tokens, positions = model.token_embedding.weight, model.positional_embedding
        layers, final_norm = model.transformer.resblocks, model.ln_final
        projection, is_causal = model.text_projection, model.attn_mask is not None
    config = TextEncoderConfig(len(tokens), len(positions), is_causal)
    encoder = TextEncoder(config, [convert_block(layer) for layer in layers], embedding_dim)
    encoder.token_embedding.weight.copy_(tokens)
    encoder.position_embedding.weight.copy_(positions)
    encoder.final_norm.load_state_dict(final_norm.state_dict())
    if isinstance(projection, nn.Linear):
        copy_linear(encoder.projection, projection.weight, projection.bias)
    else:
        copy_linear(encoder.projection, torch.eye(embedding_dim) if projection is None else projection.T, None)
    return encoder
