"""Load a report's models on the device that they are timed on."""

from pathlib import Path

import onnxruntime
import torch

from clip_distill.device import resolve_dtype
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.performance import Deployment
from clip_distill.models.towers import DualEncoder
from clip_distill.recipes.loading import load_dual_encoder
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.runtime.onnx_encoder import OnnxEncoder, load_export
from clip_distill.teachers.teacher import Teacher


def load_deployment(candidate: Candidate, device: torch.device) -> Deployment:
    """Reuse the candidate's encoder if it is on `device`, or else load it there.

    A teacher is timed in its fastest precision, whichever it embedded in. An export stays on the CPU unless ONNX
    Runtime supports `device`. A tower's size is that of its ONNX file, or of its weights in fp32.
    """
    encoder = candidate.encoder
    if isinstance(encoder, DualEncoder):
        has_slower_dtype = isinstance(encoder, Teacher) and encoder.text.dtype != resolve_dtype("auto", device)
        if has_slower_dtype or encoder.text.device.type != device.type:
            encoder = load_dual_encoder(candidate.source, device.type)
        runtime = f"PyTorch, {str(encoder.text.dtype).removeprefix('torch.')}"
        tower_bytes = {modality: 4 * encoder.get_tower(modality).count_parameters() for modality in MODALITIES}
        return Deployment(candidate, encoder, device.type, runtime, tower_bytes)
    assert isinstance(encoder, OnnxEncoder)
    use_cuda = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if use_cuda:
        encoder = load_export(Path(candidate.source).expanduser(), "cuda")
    tower_bytes = {modality: encoder.graph_paths[modality].stat().st_size for modality in MODALITIES}
    return Deployment(candidate, encoder, "cuda" if use_cuda else "cpu", "ONNX Runtime", tower_bytes)
