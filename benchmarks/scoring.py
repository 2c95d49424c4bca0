"""Compare our recall and zero-shot metrics and their run time with clip_benchmark's, on the same embeddings.

python benchmarks/scoring.py

The embeddings are synthetic, with enough noise that no metric is near 0 or 100.
"""

import argparse
import time
import tracemalloc
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from clip_benchmark.metrics import zeroshot_classification, zeroshot_retrieval
from scipy.sparse import csr_array

from clip_distill.data.classes import build_prompts, compute_class_embeddings
from clip_distill.device import describe_device
from clip_distill.eval.intervals import compute_intervals
from clip_distill.eval.retrieval import RECALL_KS, compute_ranks, count_recall_hits

EMBEDDING_DIM, CAPTIONS_PER_IMAGE, CLASS_COUNT, BATCH_SIZE = 768, 5, 100, 64
TEMPLATES = ["{}", "a photo of {}", "a drawing of {}"]
RNG = np.random.default_rng(0)
IDENTITY_MODEL = SimpleNamespace(encode_image=lambda embeddings: embeddings, encode_text=lambda embeddings: embeddings)


def add_noise(centers: np.ndarray, noise: float) -> np.ndarray:
    embeddings = centers + noise * RNG.standard_normal(centers.shape, np.float32) / EMBEDDING_DIM**0.5
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def encode_one_hot(columns: np.ndarray) -> csr_array:
    return csr_array((np.ones(len(columns)), (np.arange(len(columns)), columns)))


def iterate_batches(images: np.ndarray, labels: Any) -> Iterator[tuple[torch.Tensor, Any]]:
    for start in range(0, len(images), BATCH_SIZE):
        yield torch.from_numpy(images[start : start + BATCH_SIZE]), labels[start : start + BATCH_SIZE]


def benchmark_retrieval(image_count: int) -> None:
    images = add_noise(np.zeros((image_count, EMBEDDING_DIM), np.float32), 1)
    texts, image_indices = (
        add_noise(images.repeat(CAPTIONS_PER_IMAGE, 0), 8),
        np.arange(image_count).repeat(CAPTIONS_PER_IMAGE),
    )
    tracemalloc.start()
    start = time.perf_counter()
    counts = count_recall_hits(images, texts, encode_one_hot(image_indices).T.tocsr())
    compute_intervals({"model": counts}, "model", slice(None))
    seconds = time.perf_counter() - start
    peak_bytes = tracemalloc.get_traced_memory()[1] + images.nbytes + texts.nbytes
    tracemalloc.stop()

    start, text_indices = time.perf_counter(), np.arange(len(texts)).reshape(image_count, CAPTIONS_PER_IMAGE).tolist()
    reference = zeroshot_retrieval.evaluate(
        IDENTITY_MODEL,
        iterate_batches(images, text_indices),
        lambda indices: torch.from_numpy(texts[indices]),
        "cpu",
        False,
        RECALL_KS,
    )
    reference_seconds = time.perf_counter() - start
    reference_recalls = [
        reference[f"{modality}_retrieval_recall@{k}"] for modality in ("image", "text") for k in RECALL_KS
    ]
    print_difference("recall", counts.compute_percentages(), reference_recalls)
    print(f"{image_count:,} x {len(texts):,}: {seconds:.1f} s with intervals, in {peak_bytes / 1e9:.2f} GB of arrays")
    print(f"clip_benchmark: {reference_seconds:.1f} s, {reference_seconds / seconds:.1f}x as long")


def benchmark_zero_shot(image_count: int) -> None:
    names = [f"class {index}" for index in range(CLASS_COUNT)]
    centers = add_noise(np.zeros((CLASS_COUNT, EMBEDDING_DIM), np.float32), 1)
    prompt_embeddings = dict(
        zip(build_prompts(names, TEMPLATES), add_noise(centers.repeat(len(TEMPLATES), 0), 1), strict=True)
    )
    labels = np.arange(image_count) % CLASS_COUNT
    images = add_noise(centers[labels], 9)

    def encode_texts(texts: list[str]) -> np.ndarray:
        return np.stack([prompt_embeddings[text] for text in texts])

    ranks = compute_ranks(images, compute_class_embeddings(names, TEMPLATES, encode_texts), encode_one_hot(labels))
    templates = [template.replace("{}", "{c}") for template in TEMPLATES]
    classifier = zeroshot_classification.zero_shot_classifier(
        IDENTITY_MODEL, lambda texts: torch.from_numpy(encode_texts(texts)), names, templates, "cpu", False
    )
    logits, targets = zeroshot_classification.run_classification(
        IDENTITY_MODEL, classifier, iterate_batches(images, torch.from_numpy(labels)), "cpu", False
    )
    # Its own `accuracy` calls float() on an array, which current NumPy refuses. This is that function's formula.
    reference = [(logits.topk(k).indices == targets[:, None]).any(1).float().mean().item() for k in (1, 5)]
    print_difference("zero-shot", [100 * (ranks < k).mean() for k in (1, 5)], reference)


def print_difference(name: str, percentages: list[float], reference_fractions: list[float]) -> None:
    max_difference = np.abs(np.array(percentages) - 100 * np.array(reference_fractions)).max()
    print(f"{name}: {np.round(percentages, 2)}, largest difference {max_difference:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    image_count = parser.parse_args().images
    print(describe_device(torch.device("cpu")))
    benchmark_retrieval(image_count)
    benchmark_zero_shot(image_count)


if __name__ == "__main__":
    main()
