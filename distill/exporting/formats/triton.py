"""An export as a model repository for Triton Inference Server. Importing this module loads no torch."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clip_distill.exporting.directory import BACKEND_MODULES
from clip_distill.exporting.formats.base import ExportContext
from clip_distill.exporting.graph_inspection import is_batch_dependent
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.runtime.onnx_encoder import EXPORT_MANIFEST_NAME, load_export

if TYPE_CHECKING:
    from clip_distill.models.towers import DualEncoder

CARD_NOTE = "`triton/` is a model repository for Triton Inference Server."
BACKEND_PYTHON_VERSION = "3.12"
"""The newest that NVIDIA's Python backend supports: it was built for NumPy 1, and misreads NumPy 2's arrays."""
_TRITON_DTYPES = {"tensor(uint8)": "UINT8", "tensor(int64)": "INT64", "tensor(float)": "FP32"}
_MAX_BATCH_SIZE = 32

TensorSpec = tuple[str, str, Sequence[int | str]]
"""A tensor's name, Triton data type, and shape with the batch axis."""


def require_supported(model: DualEncoder) -> None:
    """Accept every model: the repository serves the ONNX graphs."""


def write_files(context: ExportContext, output_directory: Path) -> None:
    """Write a repository with all four models and dynamic batching."""
    write_repository(context.export_directory, output_directory)


def write_repository(
    export_directory: Path, output_directory: Path, batching: bool = True, include_graph_models: bool = True
) -> None:
    """Write a model repository whose models `image` and `text` take an image file's bytes or a string.

    Args:
        export_directory: The export to serve.
        output_directory: The repository's directory.
        batching: Whether to enable dynamic batching.
        include_graph_models: Whether to add `image_graph` and `text_graph`, which take the ONNX graphs' input tensors.
    """
    encoder = load_export(export_directory)
    for modality in MODALITIES:
        session = encoder.get_session(modality)
        inputs, outputs = (
            [(tensor.name, _TRITON_DTYPES[tensor.type], tensor.shape) for tensor in tensors]
            for tensors in (session.get_inputs(), session.get_outputs())
        )
        if include_graph_models:
            # Batching such a graph would make one client's embedding depend on another's input. A max_batch_size of 0
            # rules that out, whereas Triton may add dynamic batching to a config that only omits it.
            max_batch_size = 0 if is_batch_dependent(encoder.graph_paths[modality]) else _MAX_BATCH_SIZE
            graph_config = _render_model_config("onnxruntime", inputs, outputs, max_batch_size, batching)
            version_directory = _create_model_directory(output_directory / f"{modality}_graph", graph_config)
            shutil.copy(encoder.graph_paths[modality], version_directory / "model.onnx")
        python_inputs: list[TensorSpec] = [(modality, "STRING", ["batch", 1])]
        python_config = _render_model_config("python", python_inputs, outputs, _MAX_BATCH_SIZE, batching)
        version_directory = _create_model_directory(output_directory / modality, python_config)
        _copy_backend_code(version_directory)
        for name in (EXPORT_MANIFEST_NAME, "tokenizer.json", f"{modality}.onnx"):
            shutil.copy(export_directory / name, version_directory)


def _create_model_directory(model_directory: Path, model_config: str) -> Path:
    """Write config.pbtxt, and return the directory of model version 1."""
    version_directory = model_directory / "1"
    version_directory.mkdir(parents=True)
    (model_directory / "config.pbtxt").write_text(model_config)
    return version_directory


def _render_tensors(specs: Sequence[TensorSpec], max_batch_size: int) -> str:
    """The batch axis is implicit if `max_batch_size` is positive, and explicit otherwise."""
    entries = []
    for name, dtype, shape in specs:
        dims = [size if isinstance(size, int) else -1 for size in (shape[1:] if max_batch_size else shape)]
        entries.append(f'{{ name: "{name}" data_type: TYPE_{dtype} dims: {dims} }}')
    return ", ".join(entries)


def _render_model_config(
    backend: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], max_batch_size: int, batching: bool
) -> str:
    lines = [
        f'backend: "{backend}"',
        f"max_batch_size: {max_batch_size}",
        f"input [ {_render_tensors(inputs, max_batch_size)} ]",
        f"output [ {_render_tensors(outputs, max_batch_size)} ]",
    ]
    if backend == "python":
        lines.append("instance_group [ { kind: KIND_CPU } ]")
    if batching and max_batch_size:
        # With no queue delay, a single request never waits: a batch is what arrived during the previous one.
        lines.append("dynamic_batching { }")
    return "\n".join(lines) + "\n"


def _copy_backend_code(version_directory: Path) -> None:
    """Vendor the modules that model.py imports, since the backend's Python is too old to install clip-distill."""
    module_path, package_directory = Path(__file__), version_directory / "clip_distill"
    shutil.copy(module_path.with_name("triton_model.py"), version_directory / "model.py")
    (package_directory / "runtime").mkdir(parents=True)
    (package_directory / "__init__.py").touch()
    for name in BACKEND_MODULES:
        shutil.copy(module_path.parents[2] / name, package_directory / name)
