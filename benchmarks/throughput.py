"""Training throughput against open_clip's distillation, with peak memory. Runs offline.

python benchmarks/throughput.py

It is sized for a CPU; gpu.py is its counterpart for a GPU. Other options, such as --train.compile, are passed to
clip-distill. Its pair count is the minimum of the trained image and text counts, over all phases' time.
"""

import argparse
import json
import re
import statistics
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import synthetic
import transformers
from harness import compute_pairs_per_second
from subprocesses import run_module, run_open_clip

from clip_distill.device import describe_device, get_default_device, get_fastest_precision

DEVICE = get_default_device()
BATCH_SIZE, IMAGE_COUNT, MINUTES, PEER_STEP_COUNT = 64, 300, 1, 4
# Train the same layers as clip-distill: the MobileNet from its fourth stage, and the text tower except its embeddings.
PEER_FREEZE_OPTIONS = [
    *("--lock-image", "--lock-image-unlocked-groups", 11, "--lock-image-freeze-bn-stats"),
    *("--lock-text", "--lock-text-unlocked-layers", synthetic.TEXT_LAYER_COUNT + 1, "--lock-text-freeze-layer-norm"),
]


def measure_clip_distill(root: Path, csv_path: Path, extra_options: list[str]) -> tuple[dict[str, Any], float]:
    """Return the state of a run from a warm cache, and its peak training memory in GB."""
    # Training reads only the cached embeddings, so the teacher's depth affects nothing but the time to fill the cache.
    teacher = synthetic.write_teacher(root / "shallow_teacher", layer_count=1)
    options = ["--data", csv_path, "--teacher", teacher, "--cache", root / "cache", *extra_options]
    run_module("clip_distill", "embed", *options)
    options += ["--out", root / "run"]
    options += ["--image-model", synthetic.write_mobilenet(root / "image")]
    options += ["--text-model", synthetic.write_distilbert(root / "text")]
    options += ["--minutes", MINUTES, "--train.batch-size", BATCH_SIZE, "--train.frozen-stages", 0.5]
    options += ["--split.holdout", 16, "--split.selection", 16]
    peak_memory_gb = run_module("clip_distill", "train", *options).peak_memory_gb
    return json.loads((root / "run" / "run.json").read_text()), peak_memory_gb


def measure_open_clip(
    root: Path, csv_path: Path, student: Path, teacher: Path, batch_size: int, window_steps: int, *extra_options: str
) -> tuple[float, float]:
    """Return pairs per second in the median window of `window_steps` steps, and the peak memory in GB."""
    options = ["--model", f"local-dir:{student}", "--distill-model", f"local-dir:{teacher}", "--distill-pretrained", ""]
    options += ["--batch-size", batch_size, "--logs", root, "--save-frequency", 0]
    options += ["--log-every-n-steps", window_steps, *extra_options]
    result = run_open_clip(csv_path, *options, *PEER_FREEZE_OPTIONS)
    step_seconds = [float(match) for match in re.findall(r"Batch \(t\): ([\d.]+)", result.stderr)]
    return batch_size / statistics.median(step_seconds[1:]), result.peak_memory_gb  # The first step is kernel warm-up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    extra_options = parser.parse_known_args()[1]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{describe_device(DEVICE)}; batch {BATCH_SIZE}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        rows = synthetic.write_captioned_images(root / "images", IMAGE_COUNT)
        teacher = synthetic.write_teacher(root / "teacher")
        csv_path = synthetic.write_table(root / "train.csv", rows)
        state, peak_memory_gb = measure_clip_distill(root, csv_path, extra_options)
        peer_rows = list(islice(cycle(rows), BATCH_SIZE * PEER_STEP_COUNT))
        peer_csv_path = synthetic.write_table(root / "peer.csv", peer_rows)
        peer_student = synthetic.write_peer_student(root / "peer")
        peer_throughput, peer_memory_gb = measure_open_clip(root, peer_csv_path, peer_student, teacher, BATCH_SIZE, 1)

    phases = state["training"]["phases"]
    throughput = compute_pairs_per_second(state, sum(phase["seconds"] for phase in phases))
    speedup = throughput / peer_throughput
    print(f"open_clip in {get_fastest_precision(DEVICE)}: {peer_throughput:.1f} pairs/s, {peer_memory_gb:.1f} GB")
    print(f"clip-distill, warm cache: {throughput:.1f} pairs/s ({speedup:.1f}x), {peak_memory_gb:.1f} GB")
    for phase in phases:
        print(f"  {phase['phase']} phase: {phase['items'] / phase['seconds']:.0f} items/s")


if __name__ == "__main__":
    main()
