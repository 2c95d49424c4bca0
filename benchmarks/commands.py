"""End-to-end time of each command and Python API call, on small and large synthetic inputs.

python benchmarks/commands.py runs/flickr8k/export
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from synthetic import WORDS, write_table

import clip_distill
from clip_distill.device import describe_device


def write_noisy_images(directory: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Write JPEGs with pixel noise, so that a 12-megapixel file is as large as a phone camera's."""
    rng = np.random.default_rng(count)
    noise = Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8))
    paths = [directory / f"{index // 1000}" / f"{index}.jpg" for index in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        smooth = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        Image.blend(smooth, noise, 0.1).save(path, quality=90)
    return paths


def time_call(label: str, function: Callable[[], object]) -> None:
    start = time.perf_counter()
    function()
    print(f"{label}: {time.perf_counter() - start:.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--indexed", type=int, default=5_000)
    arguments = parser.parse_args()
    export, rng = arguments.export.absolute(), np.random.default_rng(0)
    print(describe_device(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)

        def time_command(label: str, command: str, *options: object) -> None:
            cache_options = [] if command in ("--help", "benchmark", "push", "search") else ["--cache", root / "cache"]
            argv = [sys.executable, "-m", "clip_distill", command, *map(str, [*options, *cache_options])]
            time_call(label, partial(subprocess.run, argv, check=True, capture_output=True))

        write_noisy_images(root / "vga", 20, (640, 480))
        write_noisy_images(root / "qvga", arguments.indexed, (320, 240))
        large_images = write_noisy_images(root / "large", 100, (4000, 3000))
        small_images = write_noisy_images(root / "small", arguments.files, (64, 48))
        captions = [" ".join(rng.choice(WORDS, 500)) for _ in range(1000)]
        rows = [(path, f"{index} {captions[index % 1000]}") for index, path in enumerate(small_images)]
        small_csv = write_table(root / "small.csv", rows)
        texts_path = root / "texts.txt"
        texts_path.write_text("\n".join(captions))

        time_command("--help", "--help")
        time_command("benchmark", "benchmark", export)
        time_command("push --dry-run", "push", export, "owner/model", "--dry-run")
        time_command("check, 20 images", "check", "--data", root / "vga")
        for state in ("new", "unchanged"):
            time_command(f"check, {arguments.files:,} {state} files", "check", "--data", root / "small")
        time_command(f"check, {arguments.files:,} captions of 500 words", "check", "--data", small_csv)
        for name, description in {"vga": "20", "large": "100 12-megapixel", "qvga": f"{arguments.indexed:,}"}.items():
            options = ["--data", root / name, "--out", root / f"{name}.index"]
            for state in ("new", "unchanged"):
                time_command(f"index, {description} images, {state}", "index", export, *options)
        options = ["--texts", texts_path, "--out", root / "texts.index"]
        time_command("index, 1,000 texts of 500 words", "index", export, *options)
        time_command("search by text", "search", root / "qvga.index", "a dog on a beach")
        time_command("search by a 12-megapixel image", "search", root / "qvga.index", large_images[0])
        for state in ("new", "cached"):
            label = f"classify among 1,000 {state} classes"
            time_command(label, "classify", export, "--classes", "imagenet", large_images[0])

        data_options = ["--data", write_table(root / "large.csv", list(zip(large_images, captions, strict=False)))]
        for state in ("new", "cached"):
            time_command(f"embed, 100 12-megapixel images with captions of 500 words, {state}", "embed", *data_options)
        time_command("run --minutes 1, same data", "run", *data_options, "--minutes", 1, "--out", root / "run")
        time_command("export, same data", "export", root / "run" / "student", *data_options, "--out", root / "export")
        for state in ("cold cache", "warm cache"):
            time_command(f"eval, same data, {state}", "eval", export, *data_options, "--out", root / "report")

        time_call("Python: load and a first text", lambda: clip_distill.load(export).encode_texts(["a dog"]))
        encoder = clip_distill.load(export)
        time_call("Python: 100 12-megapixel images", partial(encoder.encode_images, large_images))
        time_call("Python: 1,000 small images", partial(encoder.encode_images, small_images[:1000]))
        time_call("Python: 1,000 texts of 500 words", partial(encoder.encode_texts, captions))


if __name__ == "__main__":
    main()
