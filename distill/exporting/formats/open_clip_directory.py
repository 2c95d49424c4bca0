"""A student as a directory that unmodified open_clip loads: a native architecture, or a timm tower with a BERT."""

from pathlib import Path
from typing import Any

import open_clip
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers import BertConfig, PreTrainedTokenizerFast

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.formats.base import ExportContext, create_refusal
from clip_distill.exporting.formats.processor_files import write_json
from clip_distill.exporting.formats.projection_heads import fold_standardization
from clip_distill.exporting.probes import MIN_PROBE_COSINE, create_probe_inputs
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.students.backbones import ProjectionHead, TimmImageTower, TransformersTextTower
from clip_distill.students.model import Student
from clip_distill.students.open_clip_towers import ClipImageTower

StateDict = dict[str, Tensor]

CARD_NOTE = '`open_clip/` loads with `open_clip.create_model_from_pretrained("local-dir:open_clip")`.'
# open_clip reads a text tower's config by hub name only. It fetches this one, and every value is then overridden.
_PLACEHOLDER_BERT = "google-bert/bert-base-uncased"
_BERT_CONFIG_KEYS = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"]
_BERT_CONFIG_KEYS += ["hidden_act", "max_position_embeddings", "type_vocab_size", "layer_norm_eps"]
_DISTILBERT_TO_BERT_NAMES = {
    "transformer.layer": "encoder.layer",
    "attention.q_lin": "attention.self.query",
    "attention.k_lin": "attention.self.key",
    "attention.v_lin": "attention.self.value",
    "attention.out_lin": "attention.output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}
_RESIZE_MODES = {"squash": "squash", "crop": "shortest", "pad": "longest"}


def require_supported(model: DualEncoder) -> Student:
    """Return `model` as a student, or raise with the reason that open_clip cannot represent it."""
    if not (isinstance(model, Student) and "image" in model.trainable_towers):
        reason = "it contains a teacher's tower, which is published in its own format"
    elif model.image.preprocess.resize_size not in (None, model.image.preprocess.size):
        reason = "its images are resized to more than their crop size, which open_clip does not support"
    elif isinstance(model.image, ClipImageTower):
        return model
    elif not (isinstance(model.image, TimmImageTower) and isinstance(model.text, TransformersTextTower)):
        reason = "only a timm image tower with a transformers text tower is convertible"
    elif (model_type := model.text.backbone.config.model_type) not in ("bert", "distilbert"):
        reason = f"its text tower is a {model_type} model, and only BERT and DistilBERT are convertible"
    elif (
        model.image.uses_pre_head_features
        and _count_required_units(model.image.head) > model.image.backbone.head_hidden_size
    ):
        reason = "its projection head is wider than the layer after its image backbone's pooling"
    else:
        return model
    raise create_refusal("open_clip", reason)


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Write the exported model in open_clip's format."""
    write_open_clip(context.model, output_directory)


@torch.no_grad()
def write_open_clip(model: DualEncoder, output_directory: Path) -> None:
    """Create `output_directory` with the weights and config that open_clip loads as `local-dir:<directory>`."""
    student = require_supported(model)
    output_directory.mkdir()
    if isinstance(student.image, TimmImageTower):
        clip, architecture = _convert_timm_student(student, output_directory)
    else:
        clip, architecture = _wrap_native_student(student)
    clip.logit_scale.copy_(student.log_scale)
    _require_equal_embeddings(clip, student)
    state_dict = {key: value.contiguous() for key, value in clip.state_dict().items()}
    save_file(state_dict, output_directory / "open_clip_model.safetensors")
    preprocess = student.image.preprocess
    config = {
        "model_cfg": {**architecture, "custom_text": True},
        "preprocess_cfg": {
            "mean": preprocess.mean,
            "std": preprocess.std,
            "interpolation": preprocess.interpolation,
            "resize_mode": _RESIZE_MODES[preprocess.resize_mode],
        },
    }
    write_json(output_directory / "open_clip_config.json", config)


def _wrap_native_student(student: Student) -> tuple[Any, dict[str, Any]]:
    """Return the open_clip model and its config, for a student whose towers are already open_clip's."""
    assert isinstance(student.image, ClipImageTower)
    clip = open_clip.CustomTextCLIP(**student.architecture).eval()
    clip.visual, clip.text = student.image.encoder, student.text.backbone
    return clip, student.architecture


def _convert_timm_student(student: Student, output_directory: Path) -> tuple[Any, dict[str, Any]]:
    """Return the equivalent open_clip model and its config. Also writes the tokenizer and the text tower's config."""
    assert isinstance(student.image, TimmImageTower)
    assert isinstance(student.text, TransformersTextTower)
    preprocess, tokenizer = student.image.preprocess, student.text.tokenizer
    timm_kwargs = {
        key: value for key, value in student.architecture.items() if key not in ("model_name", "global_pool")
    }
    vision_config = {
        "timm_model_name": student.architecture["model_name"],
        "timm_model_kwargs": timm_kwargs,
        "image_size": preprocess.size,
        "timm_pool": "avg" if student.image.uses_pre_head_features else student.architecture.get("global_pool", ""),
        "timm_proj": "" if student.image.uses_pre_head_features else "mlp",
        "timm_proj_bias": True,
    }
    bert_config = _build_bert_config(student.text)
    text_config = {
        "hf_model_name": _PLACEHOLDER_BERT,
        "hf_tokenizer_name": _PLACEHOLDER_BERT,  # a local directory's own tokenizer takes precedence
        "hf_model_config": bert_config,
        "hf_model_pretrained": False,
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": "linear",
        "context_length": tokenizer.truncation["max_length"],
    }
    BertConfig(**bert_config).save_pretrained(output_directory)
    fast_tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=tokenizer.padding["pad_token"])
    fast_tokenizer.save_pretrained(output_directory)
    local_text_config = {**text_config, "hf_model_name": str(output_directory)}
    clip = open_clip.CustomTextCLIP(student.embedding_dim, vision_config, local_text_config).eval()
    _load_image_weights(clip.visual, student.image)
    clip.text.load_state_dict(_convert_text_weights(student.text, bert_config))
    return clip, {"embed_dim": student.embedding_dim, "vision_cfg": vision_config, "text_cfg": text_config}


def _require_equal_embeddings(clip: Any, student: Student) -> None:
    for modality in MODALITIES:
        tower = student.get_tower(modality)
        inputs = tower.prepare_inputs(create_probe_inputs(modality))
        actual = clip.visual(student.image.normalize_pixels(*inputs)) if modality == "image" else clip.text(inputs[0])
        if not torch.cosine_similarity(actual, tower(*inputs)).min() > MIN_PROBE_COSINE:  # also rejects NaN
            raise ClipDistillError(
                f"open_clip cannot express this {modality} tower. Remove open_clip from --export.extras."
            )


def _load_image_weights(visual: Any, tower: TimmImageTower) -> None:
    """Copy the backbone, and put the head in an MLP: MobileNet's own, which open_clip cannot skip, or open_clip's."""
    trunk = visual.trunk
    trunk.load_state_dict(tower.backbone.state_dict(), strict=not tower.uses_pre_head_features)
    if tower.uses_pre_head_features:
        hidden_layer, output_layer = trunk.conv_head, trunk.classifier
    else:
        hidden_layer, output_layer = visual.head.mlp.fc1, visual.head.mlp.fc2
    hidden_weight, hidden_bias, output_weight, output_bias = _convert_head_to_mlp(tower.head, len(hidden_layer.weight))
    hidden_layer.weight.copy_(hidden_weight.view_as(hidden_layer.weight))
    if hidden_layer.bias is None:  # MobileNetV4 has a BatchNorm here, which with unit variance only adds its bias.
        trunk.norm_head.running_var.fill_(1 - trunk.norm_head.eps)
        trunk.norm_head.bias.copy_(hidden_bias)
    else:
        hidden_layer.bias.copy_(hidden_bias)
    output_layer.load_state_dict({"weight": output_weight, "bias": output_bias})


def _count_required_units(head: ProjectionHead) -> int:
    """Return the smallest hidden size of an MLP that can represent `head`."""
    correction_units = head.hubness_correction.hidden.out_features if head.hubness_correction else 0
    return min(head.linear.weight.shape) + correction_units


def _convert_head_to_mlp(head: ProjectionHead, unit_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the hidden weight, hidden bias, output weight and output bias of a two-layer MLP that computes `head`.

    The activation f may be ReLU, hard swish or GELU. Each satisfies f(x) - f(-x) = x, so a singular direction takes two
    hidden units. If `unit_count` is too small, the weakest directions take one each, offset into f's linear region.
    With a large gain, f approximates the ReLU of the hubness correction.
    """
    left_vectors, singular_values, right_vectors = torch.linalg.svd(head.linear.weight, full_matrices=False)
    rank, input_scale, linear_offset, relu_gain = len(singular_values), 8.0, 8.0, 256.0
    paired_count = min(rank, unit_count - _count_required_units(head))
    hidden_bias = torch.zeros(rank + paired_count)
    hidden_bias[paired_count:rank] = linear_offset
    hidden_weight = torch.cat([right_vectors, -right_vectors[:paired_count]]) / input_scale
    directions = left_vectors * singular_values
    output_weight = torch.cat([directions, -directions[:, :paired_count]], dim=1) * input_scale
    output_bias = head.linear.bias - output_weight @ hidden_bias
    if correction := head.hubness_correction:
        hidden_weight = torch.cat([hidden_weight, relu_gain * correction.hidden.weight @ head.linear.weight])
        hidden_bias = torch.cat([hidden_bias, relu_gain * correction.hidden(head.linear.bias)])
        output_weight = torch.cat([output_weight, -correction.axis[:, None] * correction.out.weight / relu_gain], dim=1)
        output_bias = output_bias - correction.out.bias * correction.axis
    hidden_weight = hidden_weight / head.feature_std
    hidden_bias = hidden_bias - hidden_weight @ head.feature_mean
    padding = (0, unit_count - len(hidden_weight))
    return pad(hidden_weight, (0, 0, *padding)), pad(hidden_bias, padding), pad(output_weight, padding), output_bias


def _build_bert_config(tower: TransformersTextTower) -> dict[str, Any]:
    config = tower.backbone.config
    values = {key: getattr(config, key, None) for key in _BERT_CONFIG_KEYS}
    if config.model_type == "distilbert":
        values |= {"intermediate_size": config.hidden_dim, "hidden_act": config.activation}
        values |= {"type_vocab_size": 1, "layer_norm_eps": 1e-12}
    return {**values, "pad_token_id": tower.tokenizer.padding["pad_id"]}


def convert_to_bert_state_dict(backbone: Any) -> StateDict:
    """Return the weights of a BERT or DistilBERT `backbone` under BERT's names.

    open_clip has no DistilBERT, but a BERT with a single all-zero token type embedding computes the same function.
    """
    weights = {"embeddings.token_type_embeddings.weight": torch.zeros(1, backbone.config.hidden_size)}
    for name, value in backbone.state_dict().items():
        for distilbert_name, bert_name in _DISTILBERT_TO_BERT_NAMES.items():
            name = name.replace(distilbert_name, bert_name)
        weights[name] = value
    return weights


def _convert_text_weights(tower: TransformersTextTower, bert_config: dict[str, Any]) -> StateDict:
    hidden_size = bert_config["hidden_size"]
    weights = convert_to_bert_state_dict(tower.backbone)
    # open_clip's projection has no bias. A LayerNorm with gain 1 and bias 1 outputs features whose mean is always 1,
    # so the bias can be folded into the projection's weight.
    final_norm = f"encoder.layer.{bert_config['num_hidden_layers'] - 1}.output.LayerNorm"
    weight, bias = fold_standardization(tower.head)
    weight, bias = weight * weights[f"{final_norm}.weight"], bias + weight @ weights[f"{final_norm}.bias"]
    weights |= {f"{final_norm}.weight": torch.ones(hidden_size), f"{final_norm}.bias": torch.ones(hidden_size)}
    projection = weight + ((bias - weight.sum(1)) / hidden_size)[:, None]
    return {"proj.weight": projection, **{f"transformer.{name}": value for name, value in weights.items()}}
