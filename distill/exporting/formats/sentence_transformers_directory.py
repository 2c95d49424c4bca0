"""A model as a directory that `SentenceTransformer` loads with its built-in modules: one route for each modality."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from clip_distill.exporting.formats import stock_towers
from clip_distill.exporting.formats.base import ExportContext
from clip_distill.exporting.formats.processor_files import (
    TOKENIZER_CLASS,
    build_resize_config,
    write_json,
    write_tokenizer_files,
)
from clip_distill.exporting.formats.sentence_transformers_towers import convert_towers
from clip_distill.exporting.formats.stock_towers import StockTower
from clip_distill.exporting.probes import MIN_PROBE_COSINE
from clip_distill.logging import logger
from clip_distill.models.isolation import silence_transformers
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.encoder import MODALITIES, Modality
from clip_distill.runtime.preprocessing import PreprocessConfig

CARD_NOTE = """`sentence_transformers/` loads in sentence-transformers, with no remote code:

```python
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence_transformers")
print(model.similarity(model.encode(["reference/picture.png"]), model.encode(["a red circle", "a dog"])))
```"""
_MODULE_TYPES = {
    "Pooling": "sentence_transformers.sentence_transformer.modules.pooling.Pooling",
    **{
        name: f"sentence_transformers.base.modules.{name.lower()}.{name}"
        for name in ("Dense", "Normalize", "Router", "Transformer")
    },
}
_BLACK_PADDING_SCALE = 1e-3
_IGNORED_FEATURE = "offset_mapping"
"""A feature name that sentence-transformers does not pass on to the next model."""


def require_supported(model: DualEncoder) -> None:
    """Raise with the reason if a tower has no equivalent among the architectures of transformers."""
    convert_towers(model)


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Write the exported model in sentence-transformers' format."""
    write_sentence_transformers(context.model, output_directory)


def write_sentence_transformers(model: DualEncoder, output_directory: Path) -> None:
    """Create `output_directory` with a `Router` over the two towers, followed by `Normalize`."""
    results = convert_towers(model)
    routes = {
        modality: _write_route(results[modality][0], model, modality, output_directory) for modality in MODALITIES
    }
    router_config = {
        "types": {name: _MODULE_TYPES[kind] for route in routes.values() for name, kind in route.items()},
        "structure": {modality: list(route) for modality, route in routes.items()},
        # Explicit, so that encode_query and encode_document also route by modality.
        "parameters": {"default_route": "text", "route_mappings": {str((None, name)): name for name in MODALITIES}},
    }
    write_json(output_directory / "router_config.json", router_config)
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": _MODULE_TYPES[kind]}
        for index, (kind, path) in enumerate([("Router", ""), ("Normalize", "normalize")])
    ]
    write_json(output_directory / "modules.json", modules)
    model_config = {"model_type": "SentenceTransformer", "similarity_fn_name": "cosine"}
    write_json(output_directory / "config_sentence_transformers.json", model_config)
    if (cosine := results["text"][1]) <= MIN_PROBE_COSINE:
        logger.info(
            "In sentence-transformers, the text tower computes all of its padding, as the teacher does. "
            f"It is slower than the student's, with a cosine of {cosine:.3f} or more to it on the probe texts."
        )


def _write_route(stock: StockTower, model: DualEncoder, modality: Modality, directory: Path) -> dict[str, str]:
    """Write one tower's modules, and return their types by subdirectory, in order."""
    route: dict[str, str] = {}
    if stock.column_map is not None:
        # Only a route's first module preprocesses, so a placeholder model does that.
        placeholder = StockTower(stock_towers.create_placeholder_image_model(model.image.preprocess.size), [])
        _write_transformer(placeholder, model, modality, directory / "image_input", _IGNORED_FEATURE)
        _write_dense(stock.column_map, None, "Identity", directory / "image_tokens", "pixel_values")
        route |= {"image_input": "Transformer", "image_tokens": "Dense"}
    feature_name = "token_embeddings" if stock.pooling_modes else "sentence_embedding"
    _write_transformer(stock, model, modality, directory / modality, feature_name)
    route[modality] = "Transformer"
    if stock.pooling_modes:
        token_dim = stock.layers[0][0].shape[1] // len(stock.pooling_modes)
        pooling_config = {"embedding_dimension": token_dim, "pooling_mode": stock.pooling_modes}
        write_json(directory / f"{modality}_pooling" / "config.json", pooling_config)
        route[f"{modality}_pooling"] = "Pooling"
    for index, (weight, bias) in enumerate(stock.layers):
        name, activation = f"{modality}_dense_{index}", "ReLU" if index < len(stock.layers) - 1 else "Identity"
        _write_dense(weight, bias, activation, directory / name, "sentence_embedding")
        route[name] = "Dense"
    return route


def _write_dense(weight: Tensor, bias: Tensor | None, activation: str, directory: Path, feature_name: str) -> None:
    config = {
        "in_features": weight.shape[1],
        "out_features": weight.shape[0],
        "bias": bias is not None,
        "activation_function": f"torch.nn.{activation}",
        "module_input_name": feature_name,
    }
    write_json(directory / "config.json", config)
    weights = {"linear.weight": weight, "linear.bias": bias}
    tensors = {name: value.detach().contiguous() for name, value in weights.items() if value is not None}
    save_file(tensors, directory / "model.safetensors")


def _write_transformer(
    stock: StockTower, model: DualEncoder, modality: Modality, directory: Path, feature_name: str
) -> None:
    output_name = "last_hidden_state" if stock.pooling_modes else "pooler_output"
    config: dict[str, Any] = {
        "modality_config": {modality: {"method": stock.method, "method_output_name": output_name}},
        "module_output_name": feature_name,
        "model_kwargs": stock.model_kwargs,
    }
    if modality == "image":
        processor_config = _build_processor_config(model.image.preprocess)
        write_json(directory / "preprocessor_config.json", processor_config)
        stock.model.config.pretrained_cfg = processor_config.get("pretrained_cfg", {})  # timm's processor reads it here
        if processor_config["processor_class"] == "CLIPProcessor":  # it also loads a tokenizer
            write_tokenizer_files(model.text.get_portable_tokenizer(), directory)
        stock.model.config.num_features = stock.model.timm_model.num_features
    else:
        input_names = ["input_ids"] if stock.fixed_length else ["input_ids", "attention_mask"]
        tokenizer = model.text.get_portable_tokenizer()
        write_tokenizer_files(tokenizer, directory, processor_class=TOKENIZER_CLASS, model_input_names=input_names)
        if stock.fixed_length:
            config["processing_kwargs"] = {"text": {"padding": "max_length"}}
    write_json(directory / "sentence_bert_config.json", config)
    with silence_transformers():
        stock.model.save_pretrained(directory)


def _build_processor_config(preprocess: PreprocessConfig) -> dict[str, Any]:
    """Return the config of the transformers image processor that resizes as `preprocess` does, with Pillow."""
    if preprocess.resize_mode == "crop" and preprocess.round_crop_offset:
        pretrained_config = {
            "input_size": [3, preprocess.size, preprocess.size],
            "crop_pct": preprocess.size / ((preprocess.resize_size or preprocess.size) + 0.5),  # timm floors
            "interpolation": preprocess.interpolation,
            "mean": preprocess.mean,
            "std": preprocess.std,
        }
        # Only timm's processor rounds the offset. It cannot open a path, which CLIP's composite processor does for it.
        classes = {"processor_class": "CLIPProcessor", "image_processor_type": "TimmWrapperImageProcessor"}
        return {**classes, "pretrained_cfg": pretrained_config}
    config, scale = {"processor_class": "CLIPImageProcessorPil", **build_resize_config(preprocess)}, 1.0
    if preprocess.resize_mode == "pad":
        # Janus pads with int(255 * mean). Scaling the pixels, mean and std alike makes that 0 and changes nothing else.
        config |= {"processor_class": "JanusImageProcessorPil", "do_pad": True, "min_size": 1}
        scale = _BLACK_PADDING_SCALE
    return config | {
        "do_convert_rgb": True,
        "rescale_factor": scale / 255,
        "image_mean": [scale * value for value in preprocess.mean],
        "image_std": [scale * value for value in preprocess.std],
    }
