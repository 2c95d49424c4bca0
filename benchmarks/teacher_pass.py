"""The teacher's batched throughput in PyTorch and with its int8 graph, interleaved, and the cosine between the two.

python benchmarks/teacher_pass.py flickr8k/val.csv
"""

import argparse
import time
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

import clip_distill
from clip_distill.data.sources import read_dataset
from clip_distill.device import configure_allocator, describe_device
from clip_distill.embeddings.cache import EmbeddingCache
from clip_distill.eval.agreement import compute_mean_cosine
from clip_distill.recipes.candidates import create_teacher_candidate, get_int8_cache_directory, load_int8_teacher
from clip_distill.recipes.schema import Recipe
from clip_distill.runtime.encoder import encode_items

BATCH_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    recipe = Recipe()
    configure_allocator()
    dataset, _ = read_dataset([parser.parse_args().data], recipe, recipe.cache)
    teacher: Any = clip_distill.load(recipe.teacher, "cpu")
    candidate = create_teacher_candidate(recipe.teacher, EmbeddingCache(teacher, teacher.cache_id, recipe.cache))
    encoders = {
        "exact": teacher,
        "int8": load_int8_teacher(candidate, get_int8_cache_directory(teacher, recipe)).encoder,
    }
    print(describe_device(torch.device("cpu")))
    images = [ref.read_bytes() for ref in dataset.image_refs[: BATCH_COUNT * teacher.get_batch_size("image")]]
    for modality, items in (("image", images), ("text", dataset.texts[: BATCH_COUNT * teacher.get_batch_size("text")])):
        seconds, embeddings = dict.fromkeys(encoders, 0.0), {name: [] for name in encoders}
        for encoder in encoders.values():
            encode_items(encoder, modality, items[:1])
        for batch in batched(items, teacher.get_batch_size(modality), strict=False):
            for name, encoder in encoders.items():
                start = time.perf_counter()
                embeddings[name].append(encode_items(encoder, modality, batch))
                seconds[name] += time.perf_counter() - start
        rates = ", ".join(f"{name} {len(items) / total:.2f}" for name, total in seconds.items())
        cosine = compute_mean_cosine(*map(np.concatenate, embeddings.values()))
        print(f"{modality}s per second: {rates} ({seconds['exact'] / seconds['int8']:.2f}x), cosine {cosine:.4f}")


if __name__ == "__main__":
    main()
