"""Read and compare the files in a run directory."""

import json

import torch
from safetensors.torch import load_file


def read_weights(run_directory):
    return load_file(run_directory / "student" / "model.safetensors")


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(run_directory, other_directory):
    torch.testing.assert_close(read_weights(run_directory), read_weights(other_directory), rtol=0, atol=0)
