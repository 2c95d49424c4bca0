"""Latency, throughput and memory. Encoders are timed in interleaved rounds, so machine noise affects them equally."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from clip_distill.config.report import ReportConfig
from clip_distill.data.hashing import hash_bytes
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.report.schema import ModelPerformance, ReusedMeasurement, Timing, TowerPerformance
from clip_distill.eval.result_cache import ResultCache
from clip_distill.logging import show_elapsed_time
from clip_distill.runtime.encoder import MODALITIES, BatchedEncoder, Encoder, Modality, encode_items

_COOLDOWN_SECONDS = 0.02
_CALLS_PER_ROUND = 5
_SLOW_CALL_SECONDS = 0.025
"""A slower tower gets proportionally fewer samples, one a round. A warm-up would have a negligible effect on it."""
_MIN_SAMPLE_COUNT = 5
_BATCH_COUNT = 2
_SLOW_BATCH_SECONDS = 0.15
"""A batch that takes longer is timed once, without a warm-up."""
_MAX_BATCH_SECONDS = 0.6
"""On a CPU, a batch is limited to about this duration. So slow a tower is compute-bound at any batch size."""
_MEMORY_PROCESS_COUNT = 2
_MEMORY_SCRIPT = """
import sys, psutil, clip_distill
from PIL import Image
encoder = clip_distill.load(*sys.argv[1:])
encoder.encode_images([Image.new("RGB", (640, 480))]), encoder.encode_texts(["a query"])
print(psutil.Process().memory_info().rss)
"""


@dataclass(frozen=True)
class Deployment:
    """A candidate loaded on the device that it is timed on."""

    candidate: Candidate
    encoder: BatchedEncoder
    device: str
    runtime: str
    tower_bytes: dict[Modality, int]


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return `count` evenly spaced items, with repeats if there are too few."""
    return [items[index * len(items) // count] for index in range(count)]


def measure_latencies(
    encoders: Mapping[str, Encoder],
    modality: Modality,
    items: Sequence[Any],
    sample_count: int = 15,
    max_seconds: float = math.inf,
) -> dict[str, float]:
    """Return each encoder's median milliseconds for one of `items`, including preprocessing.

    An encoder that has run for `max_seconds` gets fewer than `sample_count` samples, but at least three.
    """

    def time_item(encoder: Encoder, item: Any) -> float:
        start = time.perf_counter()
        encode_items(encoder, modality, [item])
        return time.perf_counter() - start

    timers = {name: partial(time_item, encoder) for name, encoder in encoders.items()}
    durations = _run_interleaved(timers, sample_evenly(items, sample_count), max_seconds, min_count=3)
    return {name: 1000 * statistics.median(seconds) for name, seconds in durations.items()}


def measure_performance(
    deployments: Sequence[Deployment],
    items: Mapping[Modality, Sequence[Any]],
    config: ReportConfig,
    cache: ResultCache | None = None,
) -> dict[str, ModelPerformance]:
    """Return each deployment's speed, size and memory, by candidate name. `items` are image bytes and texts.

    Timings come from `cache` only if exactly these models were timed together, so a ratio never spans two sessions.
    """
    by_name = {deployment.candidate.name: deployment for deployment in deployments}
    timing_key = _get_timing_key(deployments, items, config.samples)
    cached_towers = cache.read_json(timing_key) if cache else None
    if cached_towers:
        towers = cast(dict[Modality, dict[str, TowerPerformance]], cached_towers)
    else:
        towers = {}
        for modality in MODALITIES:
            with show_elapsed_time(f"Timing the {modality} towers"):
                towers[modality] = profile_towers(by_name, modality, items[modality], config.samples)
        if cache:
            cache.write_json(timing_key, towers)
    with show_elapsed_time("Measuring memory"), ThreadPoolExecutor(_MEMORY_PROCESS_COUNT) as executor:
        futures = {name: executor.submit(_get_memory, model, cache) for name, model in by_name.items() if config.memory}
    results: dict[str, ModelPerformance] = {}
    for name, deployment in by_name.items():
        memory_bytes, is_memory_reused = futures[name].result() if config.memory else (None, False)
        is_reused: dict[ReusedMeasurement, bool] = {"timings": bool(cached_towers), "memory": is_memory_reused}
        results[name] = {
            "about": deployment.candidate.description,
            "runtime": f"{deployment.runtime}, {deployment.device.upper()}",
            "memory_bytes": memory_bytes,
            "image": towers["image"][name],
            "text": towers["text"][name],
            "reused": [measurement for measurement in is_reused if is_reused[measurement]],
        }
    return results


def estimate_timing_seconds(item_seconds: float, sample_count: int) -> float:
    """Return about how long `measure_performance` times a tower on a CPU that needs `item_seconds` for an item."""
    call_count = np.clip(sample_count * _SLOW_CALL_SECONDS / item_seconds, _MIN_SAMPLE_COUNT, sample_count)
    batch_seconds = np.clip(_MAX_BATCH_SECONDS, 2 * item_seconds, 64 * item_seconds)
    return float(1.3 * (1 + call_count) * item_seconds + batch_seconds)  # a single item is slower than one of a batch


def _get_timing_key(
    deployments: Sequence[Deployment], items: Mapping[Modality, Sequence[Any]], sample_count: int
) -> object:
    models = [(model.candidate.name, model.candidate.content_id, model.device, model.runtime) for model in deployments]
    image_hashes = [hash_bytes(content).hex() for content in items["image"]]
    return ["timings", models, image_hashes, list(items["text"]), sample_count]


def _run_interleaved[Result](
    timers: Mapping[str, Callable[[Any], Result]], inputs: Sequence[Any], max_seconds: float, min_count: int
) -> dict[str, list[Result]]:
    """Call each timer on `inputs`, in rounds. A timer with `min_count` results stops once it has run `max_seconds`."""
    results: dict[str, list[Result]] = {name: [] for name in timers}
    elapsed_seconds = dict.fromkeys(timers, 0.0)

    def is_pending(name: str) -> bool:
        count = len(results[name])
        return count < len(inputs) and (count < min_count or elapsed_seconds[name] < max_seconds)

    while pending_names := list(filter(is_pending, timers)):
        for name in pending_names:
            start = len(results[name])
            is_fast = elapsed_seconds[name] < start * _SLOW_CALL_SECONDS
            # Sleep and warm up: the previous model's threads still spin-wait, and it has evicted the CPU caches.
            time.sleep(_COOLDOWN_SECONDS)
            if is_fast or not start:
                timers[name](inputs[start - 1])
            start_time = time.perf_counter()
            results[name] += map(timers[name], inputs[start : start + (_CALLS_PER_ROUND if is_fast else 1)])
            elapsed_seconds[name] += time.perf_counter() - start_time
    return results


def profile_towers(
    deployments: Mapping[str, Deployment],
    modality: Modality,
    items: Sequence[Any],
    sample_count: int,
) -> dict[str, TowerPerformance]:
    """Return the latency, throughput and size of each deployment's tower for `modality`, by name."""

    def time_items(encoder: BatchedEncoder, batch: list[Any]) -> tuple[float, float]:
        """Return the seconds with preprocessing and without."""
        start = time.perf_counter()
        inputs = encoder.prepare_inputs(modality, batch)
        inference_start = time.perf_counter()
        encoder.run_inference(modality, inputs)
        end = time.perf_counter()
        return end - start, end - inference_start

    def time_full_batches(encoder: BatchedEncoder, batch_size: int) -> list[tuple[float, float]]:
        # Encoders batch texts of similar length, so the batch is the middle fifth of a sorted sample.
        batch = sorted(sample_evenly(items, 5 * batch_size), key=len)[2 * batch_size : 3 * batch_size]
        time.sleep(_COOLDOWN_SECONDS)
        warmup_seconds = time_items(encoder, batch)
        if warmup_seconds[0] > _SLOW_BATCH_SECONDS:
            return [warmup_seconds]
        return [time_items(encoder, batch) for _ in range(_BATCH_COUNT)]

    item_seconds = _run_interleaved(
        {name: partial(time_items, deployment.encoder) for name, deployment in deployments.items()},
        [[item] for item in sample_evenly(items, sample_count)],
        sample_count * _SLOW_CALL_SECONDS,
        _MIN_SAMPLE_COUNT,
    )
    towers: dict[str, TowerPerformance] = {}
    for name, deployment in deployments.items():
        p50, p95 = 1000 * np.percentile(item_seconds[name], (50, 95), axis=0)
        batch_size = deployment.encoder.get_batch_size(modality)
        if deployment.device == "cpu":
            batch_size = min(batch_size, max(2, int(1000 * _MAX_BATCH_SECONDS / p50[0])))
        throughput = batch_size / np.mean(time_full_batches(deployment.encoder, batch_size), axis=0)
        total, inference = (
            Timing(p50_ms=p50[column], p95_ms=p95[column], per_second=throughput[column]) for column in range(2)
        )
        towers[name] = {
            "samples": len(item_seconds[name]),
            "batch": batch_size,
            "whole": total,
            "model": inference,
            "bytes": deployment.tower_bytes[modality],
        }
    return towers


def _get_memory(deployment: Deployment, cache: ResultCache | None) -> tuple[int | None, bool]:
    """Return the resident bytes, and whether they are cached. They depend on the architecture, not on the weights."""
    key = ["memory", deployment.candidate.description, deployment.device, deployment.runtime, deployment.tower_bytes]
    if cache and (cached_bytes := cache.read_json(key)):
        return cast(int, cached_bytes), True
    byte_count = _measure_memory(deployment)
    if cache:
        cache.write_json(key, byte_count)
    return byte_count, False


def _measure_memory(deployment: Deployment) -> int | None:
    """Return the resident bytes of a new process that has run both towers, or None if it failed."""
    command = [sys.executable, "-P", "-c", _MEMORY_SCRIPT, deployment.candidate.source, deployment.device]
    result = subprocess.run(command, capture_output=True, text=True)
    return int(result.stdout.split()[-1]) if result.returncode == 0 else None
