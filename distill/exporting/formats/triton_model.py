"""Copied into a Triton repository as model.py. Maps an image file's bytes or a string to its embedding."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import Modality, encode_items
from clip_distill.runtime.onnx_encoder import OUTPUT_NAME, load_export, read_manifest

_INVALID_INPUT_ERRORS = (ClipDistillError, UnicodeError)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the one tower that this model's directory contains."""
        directory = Path(arguments["model_repository"], arguments["model_version"])
        self._encoder = load_export(directory)
        self._modality: Modality = "image" if self._encoder.graph_paths["image"].exists() else "text"
        self._encoder.get_session(self._modality)
        # Dynamic int8 computes its scales over the batch, so one client's embedding would depend on another's input.
        self._isolate_requests = read_manifest(directory)["towers"][self._modality]["form"] == "int8"

    def execute(self, requests: list[Any]) -> list[Any]:
        """Return one response for each request."""
        if not self._isolate_requests:
            with suppress(*_INVALID_INPUT_ERRORS):  # retried one by one below, so that only the invalid request fails
                return self._encode_batch(requests)
        return list(map(self._encode_request, requests))

    def _encode_request(self, request: Any) -> Any:
        try:
            return self._encode_batch([request])[0]
        except _INVALID_INPUT_ERRORS as error:
            triton_error = triton.TritonError(str(error), triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse(output_tensors=[], error=triton_error)

    def _encode_batch(self, requests: list[Any]) -> list[Any]:
        inputs = [triton.get_input_tensor_by_name(request, self._modality).as_numpy().ravel() for request in requests]
        # An image stays bytes: a string would be interpreted as a path on the server.
        items = [bytes(item) if self._modality == "image" else item.decode() for array in inputs for item in array]
        offsets = np.cumsum([len(array) for array in inputs])[:-1]
        outputs = np.split(encode_items(self._encoder, self._modality, items), offsets)
        return [triton.InferenceResponse(output_tensors=[triton.Tensor(OUTPUT_NAME, output)]) for output in outputs]
