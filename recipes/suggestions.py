"""Suggest valid keys for an unknown recipe key or option, by meaning and by spelling."""

import difflib
from collections.abc import Collection

_KEYS_BY_STANDARD_TERMS = {
    ("lr", "learning_rate", "base_lr", "max_lr", "rate"): ("train.image_rate", "train.text_rate"),
    ("image_lr", "image_learning_rate"): ("train.image_rate",),
    ("text_lr", "text_learning_rate"): ("train.text_rate",),
    ("wd",): ("train.weight_decay",),
    ("bs", "batch", "global_batch_size"): ("train.batch_size",),
    ("accum_freq", "gradient_accumulation_steps", "micro_batch_size"): ("train.micro_batch",),
    ("warmup_steps", "warmup_ratio", "warmup_epochs"): ("train.warmup",),
    ("temperature", "tau", "logit_scale"): ("loss.sharpness",),
    ("num_workers",): ("train.workers",),
    ("num_threads",): ("threads",),
    ("output", "output_dir", "output_directory", "out_dir", "save_dir"): ("out",),
    ("cache_dir",): ("cache",),
    ("dataset", "data_dir", "train_data", "input"): ("data",),
    ("validation", "val_data", "eval_data"): ("val",),
    ("num_epochs", "max_epochs", "num_train_epochs"): ("epochs",),
    ("max_steps", "num_steps", "iterations"): ("steps",),
    ("time", "max_time", "time_limit"): ("minutes",),
    ("amp", "bf16", "fp16", "dtype", "mixed_precision"): ("train.precision",),
    ("gpu", "cuda", "cpu"): ("device",),
    ("max_length", "context_length", "max_seq_length"): ("max_tokens",),
    ("backbone",): ("image_model", "text_model"),
    ("checkpoint", "init_from"): ("init",),
    ("freeze",): ("train.frozen_stages",),
    ("quantize", "quantization", "int8"): ("export.form",),
    ("report_to", "tensorboard", "wandb", "mlflow"): ("log_with",),
    ("k", "top_k", "topk", "limit"): ("top",),
}


def normalize_key(name: str) -> str:
    """Convert an option name or a YAML key to the schema's spelling: lowercase, with underscores."""
    return name.strip().replace("-", "_").lower()


def suggest_keys(unknown_key: str, valid_keys: Collection[str]) -> list[str]:
    """Return the members of `valid_keys` that `unknown_key` probably means. All keys are normalized and dotted.

    The first rule that matches decides: the same key, the same field in another section, a standard term for the
    key, the closest spelling.
    """
    if unknown_key in valid_keys:
        return [unknown_key]
    field_name = unknown_key.rpartition(".")[2]
    same_field = [key for key in valid_keys if key.rpartition(".")[2] == field_name]
    same_meaning = [
        key
        for terms, keys in _KEYS_BY_STANDARD_TERMS.items()
        if field_name in terms
        for key in keys
        if key in valid_keys
    ]
    return same_field or same_meaning or difflib.get_close_matches(unknown_key, valid_keys, 1)
