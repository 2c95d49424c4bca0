"""Run an export on ONNX Runtime, without torch."""

import hashlib
import json
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Tokenizer

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.runtime.encoder import MODALITIES, BatchedEncoder, FloatArray, Modality
from clip_distill.runtime.preprocessing import PreprocessConfig

EXPORT_FORMAT_VERSION = 1
EXPORT_MANIFEST_NAME = "export.json"
INPUT_NAMES: dict[Modality, tuple[str, ...]] = {"image": ("pixels",), "text": ("input_ids", "attention_mask")}
"""The input names of each graph. A teacher's text tower has no `attention_mask`."""
OUTPUT_NAME = "vector"
_REPAIR_HINT = "Copy the whole export again, or recreate it with `clip-distill export`."


class _GraphFile:
    """A graph file that is held open, so that its content stays readable after the export is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stream = path.open("rb")
        weakref.finalize(self, self._stream.close)
        self._signature = _get_signature(self._stream.fileno())
        self._lock = threading.Lock()

    def is_at_path(self) -> bool:
        """Return whether the path still names the file as it was opened."""
        return self._path.exists() and _get_signature(self._path) == self._signature

    def read_bytes(self) -> bytes:
        with self._lock:
            self._stream.seek(0)
            content = self._stream.read()
        if _get_signature(self._stream.fileno()) != self._signature:
            raise ClipDistillError(f"{self._path} was overwritten after the export was loaded. Load the export again.")
        return content


def _get_signature(file: Path | int) -> tuple[int, int, int]:
    stat = os.stat(file)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class OnnxEncoder(BatchedEncoder):
    """An `Encoder` with one ONNX graph for each modality. It keeps the graphs that exist when it is created."""

    def __init__(
        self,
        graph_paths: Mapping[Modality, Path],
        preprocess: PreprocessConfig,
        tokenizer: Tokenizer,
        embedding_dim: int,
        space: str,
        threads: int | None = None,
        provider: str = "CPUExecutionProvider",
    ) -> None:
        self.graph_paths = graph_paths
        self.preprocess = preprocess
        self.tokenizer = tokenizer
        self.embedding_dim = embedding_dim
        self.space = space
        self._threads = threads
        self._provider = provider
        self._sessions: dict[Modality, Any] = {}
        self._session_locks = {modality: threading.Lock() for modality in MODALITIES}
        self._graph_files = {modality: _GraphFile(path) for modality, path in graph_paths.items() if path.exists()}

    def hash_graph(self, modality: Modality) -> str:
        """Return the SHA-256 digest of the tower's graph, or an empty string if the export omits that tower."""
        graph_file = self._graph_files.get(modality)
        return hashlib.sha256(graph_file.read_bytes()).hexdigest() if graph_file else ""

    def get_session(self, modality: Modality) -> Any:
        """Return the tower's session. It is created on first use, so a text search never loads the image tower."""
        with self._session_locks[modality]:  # a server's first requests would each create a session
            if modality not in self._sessions:
                with wrap_errors(f"Cannot load {self.graph_paths[modality]}", _REPAIR_HINT):
                    session = self._create_session(modality)
                    input_names = {node.name for node in session.get_inputs()}
                    output_dim = session.get_outputs()[0].shape[-1]
                    if not input_names <= set(INPUT_NAMES[modality]) or output_dim != self.embedding_dim:
                        raise ValueError(f"it is not this export's {modality} tower")
                self._sessions[modality] = session
        return self._sessions[modality]

    def _create_session(self, modality: Modality) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads or 0, 4
        # Threads that spin between calls would compete with the other tower's session for the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph_file = self._graph_files.get(modality)
        if graph_file is None or graph_file.is_at_path():  # a session created from bytes keeps a copy of them
            session = onnxruntime.InferenceSession(self.graph_paths[modality], options, [self._provider])
            if graph_file is None or graph_file.is_at_path():
                return session
        return onnxruntime.InferenceSession(graph_file.read_bytes(), options, [self._provider])

    def prepare_inputs(self, modality: Modality, items: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """Return the graph's input arrays for `items`, by name."""
        if modality == "image":
            arrays = [self.preprocess.load_batch(items, self._threads or os.cpu_count())]
        else:
            encodings = self.tokenizer.encode_batch_fast(items) if len(items) > 1 else [self.tokenizer.encode(items[0])]
            arrays = [
                np.array([encoding.ids for encoding in encodings], np.int64),
                np.array([encoding.attention_mask for encoding in encodings], np.int64),
            ]
        inputs = dict(zip(INPUT_NAMES[modality], arrays, strict=True))
        return {node.name: inputs[node.name] for node in self.get_session(modality).get_inputs()}

    def get_batch_size(self, modality: Modality) -> int:
        batch_dim = self.get_session(modality).get_inputs()[0].shape[0]
        return batch_dim if isinstance(batch_dim, int) else super().get_batch_size(modality)

    def run_inference(self, modality: Modality, inputs: dict[str, NDArray[Any]]) -> FloatArray:
        return self.get_session(modality).run(None, inputs)[0]


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read `export.json` in `directory`, rejecting a newer format version."""
    with wrap_errors(f"Cannot load the export in {directory}", _REPAIR_HINT):
        manifest = json.loads((directory / EXPORT_MANIFEST_NAME).read_bytes())
        if manifest["format"] > EXPORT_FORMAT_VERSION:
            raise ClipDistillError(f"{directory} was exported by a newer clip-distill. Upgrade to load it.")
    return manifest


def load_export(directory: Path, device: str | None = None, threads: int | None = None) -> OnnxEncoder:
    """Load an export. A deployment that needs only one tower may omit the other's graph.

    Args:
        directory: The output of `clip-distill export`.
        device: `cpu` (the default), or an installed execution provider, such as `cuda` or `coreml`.
        threads: The number of CPU threads. By default all cores are used.
    """
    manifest = read_manifest(directory)
    graph_paths = {modality: directory.absolute() / f"{modality}.onnx" for modality in MODALITIES}
    provider = _find_provider(device or "cpu")
    with wrap_errors(f"Cannot load the export in {directory}", _REPAIR_HINT):
        for modality, path in graph_paths.items():
            if path.exists() and path.stat().st_size != manifest["towers"][modality]["bytes"]:
                raise ValueError(f"{path.name} is truncated or belongs to another export")
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        preprocess = PreprocessConfig.from_json(manifest["preprocess"])
        embedding_dim, space = manifest["width"], manifest["space"]
        encoder = OnnxEncoder(graph_paths, preprocess, tokenizer, embedding_dim, space, threads, provider)
    if read_manifest(directory) != manifest:  # the export was replaced while its files were being opened
        return load_export(directory, device, threads)
    return encoder


def _find_provider(device: str) -> str:
    """Return the execution provider's name, which is case-sensitive: `coreml` gives `CoreMLExecutionProvider`."""
    for provider in onnxruntime.get_available_providers():
        if provider.removesuffix("ExecutionProvider").lower() == device.lower():
            return provider
    raise ClipDistillError(
        f"device {device!r} is not available to ONNX Runtime. Use cpu, or cuda with onnxruntime-gpu."
    )
