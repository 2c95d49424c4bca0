"""Time and peak memory of an end-to-end run on a large dataset, with the tests' tiny models, from a cold cache.

python benchmarks/scale.py 30000 300000
python benchmarks/scale.py 2000000 --minutes 3

The dataset has ten distinct captions per image. Without --minutes, a run embeds every row and trains for 100 steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import tiny

CAPTIONS_PER_IMAGE = 10


def write_dataset(directory: Path, row_count: int) -> Path:
    directory.mkdir()
    for index in range(row_count // CAPTIONS_PER_IMAGE):
        tiny.create_image(index, (32, 32)).save(directory / f"{index}.bmp")
    # A caption spells its row index in base 16, one word per digit.
    captions = ([tiny.WORDS[row // 16**position % 16] for position in range(6)] for row in range(row_count))
    rows = ((f"{row // CAPTIONS_PER_IMAGE}.bmp", " ".join(words)) for row, words in enumerate(captions))
    return tiny.write_table(directory / "captions.csv", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", type=int)
    parser.add_argument("--minutes")
    arguments = parser.parse_args()
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory)
            settings = {
                "data": write_dataset(root / "data", row_count),
                "teacher": tiny.write_clip(root / "teacher"),
                "image-model": tiny.write_image_backbone(root / "image"),
                "text-model": tiny.write_text_backbone(root / "text"),
                "cache": root / "cache",
                "out": root / "run",
                "export.form": "none",
                "report.memory": False,
                "train.precision": "fp32",
                **({"minutes": arguments.minutes} if arguments.minutes else {"steps": 100}),
            }
            options = [f"--{key}={value}" for key, value in settings.items()]
            command = [sys.executable, "-m", "clip_distill", "run", *options]
            start = time.monotonic()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, peak_gb = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9
            if status:
                sys.exit(f"The run on {row_count:,} rows exited with status {os.waitstatus_to_exitcode(status)}.")
            phases = json.loads((root / "run" / "report.json").read_bytes())["training"]["phases"]
            step_count = sum(phase["steps"] for phase in phases)
            print(f"{row_count:,} rows: {seconds:.0f} s, {step_count} steps, peak {peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
