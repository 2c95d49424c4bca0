"""Latency of exports against their teacher in plain transformers, in its fastest precision on this CPU.

python benchmarks/latency.py flickr8k/val.csv google/siglip-base-patch16-224 runs/flickr8k/export

Batch size 1, from an image file's bytes or a string to its embedding, with the models interleaved.
"""

import argparse
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

import clip_distill
from clip_distill.data.sources import read_dataset
from clip_distill.device import describe_device, has_native_bf16
from clip_distill.eval.performance import measure_latencies
from clip_distill.models.hub import resolve_model_directory
from clip_distill.recipes.schema import Recipe

SAMPLE_COUNT = 30


class TransformersEncoder:
    """The baseline encoder, which uses no clip-distill code."""

    def __init__(self, directory: Path, dtype: torch.dtype) -> None:
        self.model = AutoModel.from_pretrained(directory, dtype=dtype)
        self.processor = AutoProcessor.from_pretrained(directory)
        self.padding = True if self.model.config.model_type == "clip" else "max_length"

    @torch.no_grad()
    def encode_images(self, images: Sequence[bytes]) -> torch.Tensor:
        inputs = self.processor(images=[Image.open(io.BytesIO(image)) for image in images], return_tensors="pt")
        return self.model.get_image_features(**inputs.to(self.model.dtype)).pooler_output

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> torch.Tensor:
        inputs = self.processor(text=texts, padding=self.padding, max_length=64, truncation=True, return_tensors="pt")
        return self.model.get_text_features(input_ids=inputs["input_ids"]).pooler_output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("teacher")
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments, recipe = parser.parse_args(), Recipe()
    torch.set_num_threads(arguments.threads)
    dataset, _ = read_dataset([arguments.data], recipe, recipe.cache)
    items = {"image": [ref.read_bytes() for ref in dataset.image_refs[:SAMPLE_COUNT]], "text": dataset.texts}
    dtypes = [torch.float32, torch.bfloat16] if has_native_bf16() else [torch.float32]
    teacher_directory = resolve_model_directory(arguments.teacher)
    teachers = {f"teacher, {dtype}": TransformersEncoder(teacher_directory, dtype) for dtype in dtypes}
    exports = {str(path): clip_distill.load(path, threads=arguments.threads) for path in arguments.exports}
    print(describe_device(torch.device("cpu")))
    for modality, samples in items.items():
        latencies_ms = measure_latencies(teachers | exports, modality, samples, SAMPLE_COUNT)
        teacher_ms = min(latencies_ms[name] for name in teachers)
        for name, latency_ms in latencies_ms.items():
            size = f", {Path(name, f'{modality}.onnx').stat().st_size / 1e6:.1f} MB" if name in exports else ""
            print(f"{modality:6}{name}: {latency_ms:.2f} ms, {teacher_ms / latency_ms:.1f}x{size}")
    for name, export in exports.items():
        texts = dataset.texts[:32]
        unbatched = np.concatenate([export.encode_texts([text]) for text in texts])
        min_cosine = (unbatched * export.encode_texts(texts)).sum(1).min()
        print(f"{name}: minimum cosine between batched and unbatched text embeddings, {min_cosine:.4f}")


if __name__ == "__main__":
    main()
