"""Time an export on synthetic inputs with the report's method, without torch."""

import io
import platform
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from clip_distill.errors import ClipDistillError
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.performance import Deployment, profile_towers
from clip_distill.eval.suite import encode_dataset_images
from clip_distill.exporting.probes import create_probe_image
from clip_distill.runtime.onnx_encoder import load_export, read_manifest

_QUERIES = [
    "sunset",
    "red shoes",
    "black leather wallet",
    "a dog on a beach",
    "blue cotton shirt with stripes",
    "two children playing in the snow",
]


def benchmark_export(directory: Path, device: str, threads: int | None, sample_count: int) -> dict[str, Any]:
    """Return the result of `clip_distill.benchmark`, for each tower whose graph is in `directory`."""
    encoder, manifest = load_export(directory, device, threads), read_manifest(directory)
    tower_bytes = {modality: path.stat().st_size for modality, path in encoder.graph_paths.items() if path.exists()}
    if not tower_bytes:
        raise ClipDistillError(f"{directory} has neither image.onnx nor text.onnx. Copy the whole export again.")
    runtime = f"ONNX Runtime {onnxruntime.__version__} on {device.upper()}"
    embed_images = partial(encode_dataset_images, encoder)
    candidate = Candidate(
        "Export", str(directory), encoder, embed_images, encoder.encode_texts, base_models={}, content_id=str(directory)
    )
    deployments = {candidate.name: Deployment(candidate, encoder, device.lower(), runtime, tower_bytes)}
    items: dict[str, list[Any]] = {"image": list(map(_create_photo, range(3))), "text": _QUERIES}
    towers = {
        modality: {
            "form": manifest["towers"][modality]["form"],
            **profile_towers(deployments, modality, items[modality], sample_count)[candidate.name],
        }
        for modality in tower_bytes
    }
    return {"cpu": _get_cpu_name(), "threads": threads, "runtime": runtime, "towers": towers}


def _create_photo(seed: int) -> bytes:
    """Return a 640 x 480 JPEG. Noise gives it a photo's file size, on which the decoding time depends."""
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (480, 640, 3), np.uint8))
    Image.blend(create_probe_image(seed).resize(noise.size), noise, 0.1).save(
        stream := io.BytesIO(), "JPEG", quality=90
    )
    return stream.getvalue()


def _get_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", path.read_text(), re.MULTILINE) if path.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
