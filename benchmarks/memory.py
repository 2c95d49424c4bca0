"""Peak memory of training at a large batch in micro-batches, against a batch of one micro-batch.

python benchmarks/memory.py flickr8k/train.csv

Run it on a warm cache, to exclude the teacher from both measurements. Other options are passed to `clip-distill train`.
"""

import argparse
import tempfile

from subprocesses import run_module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--micro-batch", type=int, default=64)
    arguments, extra_options = parser.parse_known_args()
    # Train both towers for two steps, so that the optimizer state is allocated, without the decoded-image cache.
    common_options = ["--train.phases", "joint=1", "--steps", 2, "--train.ridge", "false"]
    common_options += ["--train.pixel-memory", 0, *extra_options]
    peaks_gb = []
    for batch_size in (arguments.micro_batch, arguments.batch):
        with tempfile.TemporaryDirectory() as run_directory:
            options = ["--data", arguments.data, "--out", run_directory]
            options += ["--train.batch-size", batch_size, "--train.micro-batch", arguments.micro_batch]
            peaks_gb.append(run_module("clip_distill", "train", *options, *common_options).peak_memory_gb)
        print(f"batch {batch_size}: {peaks_gb[-1]:.2f} GB, {peaks_gb[-1] / peaks_gb[0]:.2f}x")


if __name__ == "__main__":
    main()
