"""Run a module, such as open_clip's trainer, in a subprocess and measure its peak memory."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from clip_distill.device import get_default_device, get_fastest_precision

# clip-distill sets these malloc thresholds itself, so open_clip gets them too.
_ALLOCATOR_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(256 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_WRAPPER_SCRIPT = """
import json, re, runpy, sys, torch
try:
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
finally:
    peak_rss = 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    print(json.dumps(torch.cuda.max_memory_allocated() or peak_rss))
"""


@dataclass(frozen=True)
class ProcessResult:
    stderr: str
    peak_memory_gb: float
    """Allocated CUDA memory if the process used a GPU, otherwise resident set size. Linux only."""


def run_module(module: str, *arguments: object) -> ProcessResult:
    """Run `python -m module arguments`, and exit with its stderr if it fails."""
    command = [sys.executable, "-P", "-c", _WRAPPER_SCRIPT, module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | _ALLOCATOR_ENVIRONMENT)
    if result.returncode:
        sys.exit(result.stderr)
    return ProcessResult(result.stderr, json.loads(result.stdout.splitlines()[-1]) / 1e9)


def run_open_clip(csv_path: Path, *arguments: object) -> ProcessResult:
    """Run one epoch of open_clip_train on `csv_path`, in the device's fastest precision unless `arguments` set one."""
    device = get_default_device()
    precision = {"bf16": "amp_bf16", "fp16": "amp", "fp32": "fp32"}[get_fastest_precision(device)]
    options = ["--train-data", csv_path, "--csv-separator", ","]
    options += ["--csv-img-key", "image", "--csv-caption-key", "caption"]
    options += ["--epochs", 1, "--precision", precision, "--device", device.type]
    options += ["--workers", 1 if device.type == "cpu" else torch.get_num_threads()]
    return run_module("open_clip_train.main", *options, *arguments)
