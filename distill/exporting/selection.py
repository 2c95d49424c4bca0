"""Benchmark each tower's quantization variants on validation data, and select one pair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from clip_distill.eval.agreement import compute_mean_cosine
from clip_distill.eval.performance import measure_latencies, sample_evenly
from clip_distill.eval.report.schema import VariantBenchmark, VariantMetrics
from clip_distill.eval.report.table import Table
from clip_distill.eval.retrieval import compute_mean_recall, compute_recalls
from clip_distill.eval.suite import encode_with_progress
from clip_distill.logging import show_elapsed_time
from clip_distill.runtime.encoder import MODALITIES, Encoder, FloatArray, Modality

LOSSLESS_VARIANT = "fp32"
_LOSSLESS_PAIR = (LOSSLESS_VARIANT, LOSSLESS_VARIANT)
_MIN_COSINE = 0.98
"""Checked besides recall, which a small sample can leave unchanged under a large quantization error."""
VARIANT_PREFERENCE = ("int8", "int8-block", "fp16", LOSSLESS_VARIANT)
"""Smallest first, and of the two int8 variants the one with the faster kernels. Measured latency is reported but never
selects a variant: it varies between runs, and the deployment's CPU may be another one."""
LARGE_MODEL_SAMPLE_COUNTS: dict[Modality, int] = {"image": 100, "text": 200}
_TIMING_SECONDS = 0.1
_TIE_MARGIN = 0.5
"""In standard deviations of an image's scores. Any rounding reorders texts this close, at no cost in real recall."""

_VariantPair = tuple[str, str]


@dataclass(frozen=True)
class ValidationSamples:
    items: Mapping[Modality, Sequence[Any]]
    positive_pairs: csr_array | None = None
    """Shape (images, texts). If None, an image's positives are the fp32 model's top text and its near ties."""
    image_embeddings: FloatArray | None = None
    """Cached embeddings, used instead of running the image tower when that is the teacher's."""
    synthetic: bool = False
    """Whether the items are probe inputs, which can measure latency but not recall."""


@dataclass(frozen=True)
class Variant:
    encoder: Encoder
    write_graph: Callable[[], int]
    """Creates the encoder's graph, and returns its size in bytes. It is called once, if the variant is needed."""
    is_selectable: bool = True
    """If False, it is exported only when forced."""


def limit_samples(samples: ValidationSamples) -> ValidationSamples:
    """Return at most `LARGE_MODEL_SAMPLE_COUNTS` samples: evenly spaced images, each with its first captions."""
    image_count = len(samples.items["image"] if samples.image_embeddings is None else samples.image_embeddings)
    max_images, max_texts = (LARGE_MODEL_SAMPLE_COUNTS[modality] for modality in MODALITIES)
    rows = sample_evenly(range(image_count), min(image_count, max_images))
    texts, positive_pairs = samples.items["text"][:max_texts], samples.positive_pairs
    if positive_pairs is not None:
        positive_pairs = positive_pairs[rows]
        captions = np.split(positive_pairs.indices, positive_pairs.indptr[1:-1])
        columns = np.unique(np.concatenate([indices[: max_texts // len(rows)] for indices in captions]))
        if not len(columns):  # too few images have captions to score a subset on
            return samples
        texts, positive_pairs = [samples.items["text"][column] for column in columns], positive_pairs[:, columns]
    if samples.image_embeddings is None:
        images, embeddings = [samples.items["image"][row] for row in rows], None
    else:
        images, embeddings = list(samples.items["image"]), samples.image_embeddings[rows]
    return ValidationSamples({"image": images, "text": texts}, positive_pairs, embeddings, samples.synthetic)


class _VariantScorer:
    """Writes and scores each variant when it is first needed."""

    def __init__(self, variants: Mapping[Modality, Mapping[str, Variant]], samples: ValidationSamples) -> None:
        self._variants, self._samples = variants, samples
        self._embeddings: dict[Modality, dict[str, FloatArray]] = {modality: {} for modality in MODALITIES}
        self._sizes: dict[tuple[Modality, str], int] = {}
        images, texts = (self.embed_samples(modality, LOSSLESS_VARIANT) for modality in MODALITIES)
        if samples.positive_pairs is None:
            scores = images @ texts.T
            thresholds = scores.max(1, keepdims=True) - _TIE_MARGIN * scores.std(1, keepdims=True)
            self.positive_pairs = csr_array(scores >= thresholds, dtype=float)
        else:
            self.positive_pairs = samples.positive_pairs

    def embed_samples(self, modality: Modality, name: str) -> FloatArray:
        if name not in self._embeddings[modality]:
            variant, samples = self._variants[modality][name], self._samples
            self._sizes[modality, name] = variant.write_graph()
            if modality == "image" and samples.image_embeddings is not None:
                embeddings = samples.image_embeddings
            else:
                embeddings = encode_with_progress(variant.encoder, modality, samples.items[modality], f"Scoring {name}")
            self._embeddings[modality][name] = embeddings
        return self._embeddings[modality][name]

    def compute_recall(self, pair: _VariantPair) -> float:
        images, texts = self.embed_samples("image", pair[0]), self.embed_samples("text", pair[1])
        return compute_mean_recall(compute_recalls(images, texts, self.positive_pairs))

    def _compute_cosine(self, modality: Modality, name: str) -> float:
        return compute_mean_cosine(self.embed_samples(modality, name), self.embed_samples(modality, LOSSLESS_VARIANT))

    def select_pair(self, tolerance: float) -> _VariantPair:
        """Return the smallest acceptable pair of the first rank that has one. Later ranks are never written."""

        def compute_rank(pair: _VariantPair) -> int:
            return sum(map(VARIANT_PREFERENCE.index, pair))

        def is_acceptable(pair: _VariantPair) -> bool:
            # A variant that is already scored goes first, since it may rule out the pair at no cost.
            towers = sorted(zip(MODALITIES, pair, strict=True), key=lambda tower: tower not in self._sizes)
            has_high_cosines = all(self._compute_cosine(*tower) >= _MIN_COSINE for tower in towers)
            return has_high_cosines and self.compute_recall(pair) >= self.compute_recall(_LOSSLESS_PAIR) - tolerance

        image_names, text_names = (
            [name for name, variant in self._variants[modality].items() if variant.is_selectable]
            for modality in MODALITIES
        )
        for _, pairs in groupby(sorted(product(image_names, text_names), key=compute_rank), compute_rank):
            if acceptable := list(filter(is_acceptable, pairs)):
                return min(acceptable, key=lambda pair: self._sizes["image", pair[0]] + self._sizes["text", pair[1]])
        return _LOSSLESS_PAIR

    def measure_variants(self, modality: Modality) -> dict[str, VariantMetrics]:
        """Time the variants of one tower that were scored, and return their metrics."""
        variants, samples = self._variants[modality], self._samples
        encoders = {name: variant.encoder for name, variant in variants.items() if name in self._embeddings[modality]}
        with show_elapsed_time(f"Timing the {modality} variants"):
            latencies = measure_latencies(encoders, modality, samples.items[modality], max_seconds=_TIMING_SECONDS)
        metrics: dict[str, VariantMetrics] = {}
        for name, latency in latencies.items():
            cosine = self._compute_cosine(modality, name)
            metrics[name] = {"bytes": self._sizes[modality, name], "ms": latency, "cosine": cosine}
            if not samples.synthetic:
                pair = (name, LOSSLESS_VARIANT) if modality == "image" else (LOSSLESS_VARIANT, name)
                metrics[name]["mean_recall"] = self.compute_recall(pair)
        return metrics


def benchmark_variants(
    variants: Mapping[Modality, Mapping[str, Variant]],
    samples: ValidationSamples,
    tolerance: float,
    forced_variants: Mapping[Modality, str],
    hardware: str,
    *,
    measure_all: bool = False,
) -> VariantBenchmark:
    """Select the (image, text) pair that ranks first among those accurate enough, and measure the variants tried.

    Args:
        variants: Each tower's variants by name, including `LOSSLESS_VARIANT`.
        samples: The inputs to measure on.
        tolerance: The largest acceptable drop in mean recall, in points, for both towers together.
        forced_variants: The pair to select regardless of its metrics, or an empty mapping.
        hardware: A description of this machine, recorded with the latencies.
        measure_all: Whether to write and measure the variants that the selection does not need. The pair is the same.
    """
    scorer = _VariantScorer(variants, samples)
    pair = (forced_variants["image"], forced_variants["text"]) if forced_variants else scorer.select_pair(tolerance)
    selected = dict(zip(MODALITIES, pair, strict=True))
    for modality in MODALITIES:
        for name in variants[modality] if measure_all else [selected[modality]]:
            scorer.embed_samples(modality, name)
    metrics = {modality: scorer.measure_variants(modality) for modality in MODALITIES}
    result: VariantBenchmark = {"forms": metrics, "kept": selected, "hardware": hardware}
    if not samples.synthetic:
        image_count, text_count = scorer.positive_pairs.shape
        result["mean_recall"] = {"lossless": scorer.compute_recall(_LOSSLESS_PAIR), "kept": scorer.compute_recall(pair)}
        result["gallery"] = {"images": image_count, "texts": text_count, "captions": samples.positive_pairs is not None}
    return result


def build_variant_table(result: VariantBenchmark) -> Table:
    """Return a table of `result` with one row for each measured variant of each tower."""
    note = f"Median latency for one input under ONNX Runtime on {result['hardware']}. Cosine is to the fp32 variant. "
    if gallery := result.get("gallery"):
        note += f"Mean recall is with the other tower in fp32, among {gallery['images']:,} images and "
        note += f"{gallery['texts']:,} texts"
        if not gallery["captions"]:
            note += ", with the fp32 model's top texts for an image taken as its captions"
        note += ". The kept pair scores {kept:.1f}, against {lossless:.1f} in fp32.".format(**result["mean_recall"])
    else:
        note += "There was no data to score on, so no variant was selected by its recall. Pass --data for that."
    rows = {
        f"{modality.capitalize()}, {name}": [
            f"{row['bytes'] / 1e6:.1f} MB",
            f"{row['ms']:.1f} ms",
            f"{row['cosine']:.4f}",
            f"{row['mean_recall']:.1f}" if gallery else "",
            "kept" if result["kept"][modality] == name else "",
        ]
        for modality in MODALITIES
        for name, row in result["forms"][modality].items()
    }
    return Table("Export", note, ["Size", "Time", "Cosine", "Mean recall" if gallery else "", ""], rows)
