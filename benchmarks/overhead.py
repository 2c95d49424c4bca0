"""The wall time of `run --minutes 1` and of a repeated `eval` in this version and another, and the plan's estimate.

pip install --no-deps --target /tmp/other_site PATH_OF_THE_OTHER_CHECKOUT
python benchmarks/overhead.py flickr8k/val.csv /tmp/other_site

Each version gets its own copy of --cache, and embeds the data before it is timed. The first run of each version
creates whatever that copy lacks, such as the int8 teacher. Further options go to `run`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch

from clip_distill.device import describe_device

_ESTIMATE_PATTERN = re.compile(r"Scoring +about ([\d.]+) (s|min) more")


@dataclass(frozen=True)
class TimedOutput:
    seconds: float
    lines: list[tuple[float, str]]
    """Each line, with the seconds from the start until it was printed."""

    def compute_longest_silence(self) -> float:
        times = [0.0, *(seconds for seconds, _ in self.lines), self.seconds]
        return max(end - start for start, end in pairwise(times))


def time_command(site_directory: Path | None, *arguments: object) -> TimedOutput:
    """Run clip-distill from `site_directory`, or this version if it is None. Exit with its output if it fails."""
    environment = os.environ | ({"PYTHONPATH": str(site_directory.absolute())} if site_directory else {})
    command, start = [sys.executable, "-P", "-m", "clip_distill", *map(str, arguments)], time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        assert process.stdout
        lines = [(time.monotonic() - start, line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    return TimedOutput(time.monotonic() - start, lines)


def describe_estimate(output: TimedOutput, minutes: float) -> str:
    """Compare the plan's estimate with the time from the plan to the exit, less the training budget."""
    plan_time, match = next(
        (seconds, match) for seconds, line in output.lines if (match := _ESTIMATE_PATTERN.search(line))
    )
    estimate, actual = float(match[1]) * (60 if match[2] == "min" else 1), output.seconds - plan_time - 60 * minutes
    silence = output.compute_longest_silence()
    return (
        f"  Start-up took {plan_time:.0f} s. The plan estimated {estimate:.0f} s after training, and it took "
        f"{actual:.0f} s ({estimate / actual - 1:+.0%}). The longest silence was {silence:.0f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("other_site", type=Path)
    parser.add_argument("--cache", type=Path, help="a cache to start from; by default an empty one")
    parser.add_argument("--teacher")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--runs", type=int, default=1, help="the number of runs of each version, on the same cache")
    arguments, run_options = parser.parse_known_args()
    if not (arguments.other_site / "clip_distill").is_dir():
        parser.error(f"other_site {arguments.other_site} contains no clip_distill package")
    print(describe_device(torch.device("cpu")))
    sites = {"other": arguments.other_site, "this": None}
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)

        def time_version(version: str, command: str, *options: object) -> TimedOutput:
            teacher_options = ["--teacher", arguments.teacher] if arguments.teacher else []
            shared_options = ["--data", arguments.data, "--cache", root / version / "cache", *teacher_options]
            return time_command(sites[version], command, *options, *shared_options)

        def print_comparison(label: str, outputs: dict[str, TimedOutput]) -> None:
            other, this = outputs["other"].seconds, outputs["this"].seconds
            print(f"{label}: other {other:.1f} s, this {this:.1f} s, {other / this:.2f}x", flush=True)

        for version in sites:
            if arguments.cache:
                shutil.copytree(arguments.cache, root / version / "cache")
            time_version(version, "embed")
        for index in range(arguments.runs):
            options = ["--minutes", arguments.minutes, *run_options]
            outputs = {
                name: time_version(name, "run", *options, "--out", root / name / f"run{index}") for name in sites
            }
            print_comparison(f"run --minutes {arguments.minutes:g}, number {index + 1}", outputs)
            print(describe_estimate(outputs["this"], arguments.minutes), flush=True)
        for state in ("first", "repeated"):
            outputs = {
                name: time_version(name, "eval", root / name / "run0" / "export", "--out", root / name / "report")
                for name in sites
            }
            print_comparison(f"eval, {state}", outputs)


if __name__ == "__main__":
    main()
