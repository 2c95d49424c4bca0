"""Checks on the output directory of an export."""

import os
from pathlib import Path, PurePath

from clip_distill.errors import ClipDistillError

_BASE_FILES = ["export.json", "image.onnx", "text.onnx", "tokenizer.json"]
_BASE_FILES += ["reference/picture.png", "reference/pixels.png", "reference/values.json"]
BACKEND_MODULES = (
    "errors.py",
    "runtime/__init__.py",
    "runtime/color.py",
    "runtime/encoder.py",
    "runtime/jpeg.py",
    "runtime/memory_budget.py",
    "runtime/onnx_encoder.py",
    "runtime/preprocessing.py",
)
"""The modules that Triton's model.py imports from `clip_distill`. pyproject.toml restricts them to Python 3.12."""
_BACKEND_FILES = [
    "model.py",
    *(f"clip_distill/{name}" for name in ("__init__.py", *BACKEND_MODULES)),
    *(f"clip_distill/students/{name}.py" for name in ("__init__", "encoder", "errors", "images", "runtime")),
]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
_MODULE_FILES = ["config.json", "model.safetensors"]
_TRANSFORMER_FILES = [*_MODULE_FILES, *_TOKENIZER_FILES, "preprocessor_config.json", "sentence_bert_config.json"]
_DENSE_MODULES = ["image_tokens", "image_dense_0", "image_dense_1", "text_dense_0"]
_FILES_BY_DIRECTORY = {
    ".": [*_BASE_FILES, "README.md"],
    "fastembed": ["model.onnx", "onnx/model.onnx", "preprocessor_config.json", *_TOKENIZER_FILES],
    "forms": [
        f"{modality}.{variant}.onnx"
        for modality in ("image", "text")
        for variant in ("fp32", "fp16", "int8", "int8-block")
    ],
    "mobile": _BASE_FILES,
    "open_clip": [
        "open_clip_config.json",
        "open_clip_model.safetensors",
        "config.json",
        *_TOKENIZER_FILES,
    ],
    "safetensors": ["student.json", "tokenizer.json", "model.safetensors"],
    "sentence_transformers": [
        "config_sentence_transformers.json",
        "modules.json",
        "router_config.json",
        *(f"{module}/{name}" for module in ("text", "image", "image_input") for name in _TRANSFORMER_FILES),
        *(f"{module}/{name}" for module in _DENSE_MODULES for name in _MODULE_FILES),
        "image_pooling/config.json",
        "text_pooling/config.json",
    ],
    "transformers_js": [
        "config.json",
        "example.mjs",
        "onnx/text_model.onnx",
        "onnx/vision_model.onnx",
        "preprocessor_config.json",
        *_TOKENIZER_FILES,
    ],
    **{
        f"triton/{modality}": [
            "config.pbtxt",
            *(f"1/{name}" for name in ("export.json", "tokenizer.json", f"{modality}.onnx", *_BACKEND_FILES)),
        ]
        for modality in ("image", "text")
    },
    **{f"triton/{modality}_graph": ["config.pbtxt", "1/model.onnx"] for modality in ("image", "text")},
}
"""Every file that this or an earlier release writes into an export. Any other file is the user's."""
EXPORT_FILE_PATHS = {PurePath(directory, name) for directory, names in _FILES_BY_DIRECTORY.items() for name in names}
_EXPORT_PATHS = EXPORT_FILE_PATHS | {parent for file in EXPORT_FILE_PATHS for parent in file.parents}
_DISPOSABLE_NAMES = {".DS_Store", "__pycache__"}


def is_export(model: str | os.PathLike[str]) -> bool:
    """Return whether `model` is a directory with an export manifest."""
    return (Path(model).expanduser() / "export.json").exists()


def require_replaceable(directory: Path) -> None:
    """Raise unless `directory` is absent, empty or only an earlier export, since exporting replaces all of it."""
    if directory.is_file():
        raise ClipDistillError(f"{directory} is a file, and an export is a directory. Choose another --out.")
    # Annotation tools also write an export.json, so that name alone does not identify an export.
    replaceable_paths = _EXPORT_PATHS if is_export(directory) and any(directory.glob("*.onnx")) else set()
    for path in directory.rglob("*"):
        relative_path = path.relative_to(directory)
        if relative_path not in replaceable_paths and _DISPOSABLE_NAMES.isdisjoint(relative_path.parts):
            raise ClipDistillError(
                f"{directory} contains {relative_path}, which is something other than an earlier export. "
                "Move it elsewhere, or choose another --out."
            )
