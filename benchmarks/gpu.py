"""Training throughput on a CUDA device against open_clip's distillation, and the GPU's busy time. Runs offline.

python benchmarks/gpu.py OUTPUT_DIRECTORY [CASE ...]

A case is TRAINER:BATCH_SIZE[:graphs][:compile], with a TRAINER of cached, online or open_clip. Start-up and compilation
are excluded from every rate. OUTPUT_DIRECTORY/gpu.json is rewritten after each case.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import synthetic
import torch
from throughput import measure_open_clip

import clip_distill

IMAGE_COUNT = 8192
DEFAULT_CASES = [
    *("cached:256", "cached:256:graphs", "cached:1024:graphs", "online:256", "online:256:graphs"),
    *("open_clip:256", "open_clip:512", "open_clip:1024"),
    *("cached:1024:graphs:compile", "online:256:graphs:compile", "open_clip:512:compile"),
]
SAMPLE_COUNTS = {"cached": 300_000, "online": 100_000}
WARMUP_STEP_COUNT = 20
PEER_WINDOW_COUNT = 5


def read_logged_steps(run_directory: Path) -> list[dict[str, Any]]:
    path = run_directory / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@contextmanager
def sample_image_phase_utilization(run_directory: Path) -> Iterator[list[int]]:
    """Collect the percentage of time in which a kernel ran, five times a second."""
    samples: list[int] = []
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def collect_samples() -> None:
            for line in process.stdout:
                for logged in read_logged_steps(run_directory)[-1:]:
                    if logged["phase"] == "image" and "loss" in logged and logged["step"] >= WARMUP_STEP_COUNT:
                        samples.append(int(line))

        threading.Thread(target=collect_samples, daemon=True).start()
        try:
            yield samples
        finally:
            process.terminate()


def measure_clip_distill(settings: dict[str, Any], targets: str, batch_size: int, flags: list[str]) -> dict[str, Any]:
    """Pairs a second are the fewer of the images and the texts that a run with the default phase fractions sees."""
    train = {"batch_size": batch_size, "online_teacher": targets == "online", "frozen_stages": 0.5}
    train["micro_batch"] = batch_size
    train |= {"cuda_graphs": "graphs" in flags, "compile": "compile" in flags}
    run_directory, step_count = settings["out"], SAMPLE_COUNTS[targets] // batch_size
    with tempfile.TemporaryDirectory() as directory:
        clip_distill.train(**{**settings, "out": directory}, train=train, steps=3)
        fractions = json.loads(Path(directory, "run.json").read_text())["plan"]["shares"]
    with sample_image_phase_utilization(run_directory) as utilization:
        phases = {"text": 1, "image": 1, "joint": 1}
        summary = clip_distill.train(**settings, train=train | {"phases": phases}, steps=max(step_count, 360))
    rates, logged = {}, read_logged_steps(run_directory)
    for phase in summary["phases"]:
        lines = [line for line in logged if line["phase"] == phase["phase"] and "loss" in line]
        first, last = next(line for line in lines if line["step"] >= WARMUP_STEP_COUNT), lines[-1]
        steps_per_second = (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])
        rates[phase["phase"]] = steps_per_second * phase["items"] / phase["steps"]
    seen = [sum(fractions[phase] * rates[phase] for phase in (alone, "joint")) for alone in ("image", "text")]
    return {
        "pairs_per_second": min(seen),
        "items_per_second": rates,
        "phase_seconds": {phase["phase"]: phase["seconds"] for phase in summary["phases"]},
        "image_phase_busy_percent": statistics.mean(utilization),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        rows = synthetic.write_captioned_images(root / "images", IMAGE_COUNT)
        settings = {
            "data": synthetic.write_table(root / "train.csv", rows),
            "teacher": synthetic.write_teacher(root / "teacher"),
            "image_model": synthetic.write_mobilenet(root / "image"),
            "text_model": synthetic.write_distilbert(root / "text"),
            "cache": root / "cache",
            "split": {"holdout": 16, "selection": 16},
            "train.calibrate": False,
        }
        peer_student = synthetic.write_peer_student(root / "peer")
        for case in arguments.cases:
            trainer, size, *flags = case.split(":")
            batch_size, case_directory = int(size), root / case.replace(":", "-")
            if trainer == "open_clip":
                # Workers deliver their batches in bursts, so each timed window holds one batch from every worker.
                window = torch.get_num_threads()
                peer_rows = list(islice(cycle(rows), batch_size * (window * PEER_WINDOW_COUNT + 1)))
                models = synthetic.write_table(root / "peer.csv", peer_rows), peer_student, settings["teacher"]
                options = ["--torchcompile"] if "compile" in flags else []
                rate, _ = measure_open_clip(case_directory, *models, batch_size, window, *options)
                results[case] = {"pairs_per_second": rate}
            else:
                results[case] = measure_clip_distill({**settings, "out": case_directory}, trainer, batch_size, flags)
                torch.cuda.empty_cache()
            print(case, json.dumps(results[case]), flush=True)
            (arguments.output_directory / "gpu.json").write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
