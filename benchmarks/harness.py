"""Argument parsing, evaluation and the stored peer results that the benchmarks share."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import clip_distill
from clip_distill.device import describe_device, get_default_device

PEER_RESULTS_PATH = Path(__file__).with_name("peer.json")


def create_parser(description: str, rows: Sequence[str] = ()) -> argparse.ArgumentParser:
    """Return a parser of the positional arguments `train`, `val` and `out`, preceded by `row` if `rows` is given."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    if rows:
        parser.add_argument("row", choices=rows)
    for name in ("train", "val", "out"):
        parser.add_argument(name, type=Path)
    return parser


def evaluate_quality(model: Path, validation_path: Path, output_directory: Path) -> dict[str, Any]:
    """Return a report without the int8 teacher and the memory measurement, and with one latency sample."""
    report_config = {"teacher_int8": False, "memory": False, "samples": 1}
    return clip_distill.evaluate(model, data=validation_path, out=output_directory, report=report_config)


def compute_pairs_per_second(report: dict[str, Any], seconds: float) -> float:
    """Return the minimum of the trained image count and text count, divided by `seconds`."""
    phases = report["training"]["phases"]
    image_count = sum(phase["items"] for phase in phases if phase["phase"] != "text")
    return min(image_count, sum(phase["texts"] for phase in phases)) / seconds


def load_peer_result(validation_path: Path) -> dict[str, Any]:
    """Return open_clip's stored result for this hardware and validation file name, or exit if there is none."""
    hardware, results = describe_device(get_default_device()), json.loads(PEER_RESULTS_PATH.read_text())
    if results.get(hardware, {}).get("val") != validation_path.name:
        missing = f"no result for {hardware!r} on {validation_path.name}"
        sys.exit(f"{PEER_RESULTS_PATH} has {missing}. Run benchmarks/peer.py --keep first.")
    return results[hardware]


def save_peer_result(result: dict[str, Any]) -> None:
    """Store open_clip's `result` under this hardware's description."""
    results = json.loads(PEER_RESULTS_PATH.read_text()) | {describe_device(get_default_device()): result}
    PEER_RESULTS_PATH.write_text(json.dumps(results, indent=2) + "\n")
