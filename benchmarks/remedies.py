"""Zero-shot accuracy with each group of data remedies, on class directories with injected imbalance and noise.

python benchmarks/remedies.py caltech101/train caltech101/val runs/remedies

Classes are subsampled geometrically from 100% to 10%, 20% of the images get a random class, and 10% get a recompressed
duplicate. A warm-up run fills the embedding cache, so that the time budget goes to training.
"""

import shutil
from pathlib import Path

import numpy as np
from harness import create_parser
from PIL import Image

import clip_distill

REMEDY_GROUPS = {
    "none": {},
    "cleaning": {"clean.mismatched": "drop", "clean.duplicates": True},
    "imbalance": {"balance.resample": 0.5, "balance.beta": 0.9},
    "augmentation": {"augment.jitter": 0.3, "augment.randaugment": 7, "augment.synonyms": 0.1, "train.dropout": 0.1},
    "debias": {"loss.debias": 0.1},
}


def write_corrupted_dataset(source: Path, target: Path) -> None:
    rng = np.random.default_rng(0)
    classes = rng.permutation(sorted(path.name for path in source.iterdir() if path.is_dir()))
    for name in classes:
        (target / name).mkdir(parents=True)
    for name, fraction in zip(classes, np.geomspace(1, 0.1, len(classes)), strict=True):
        images = sorted((source / name).iterdir())
        for image in images[: round(fraction * len(images))]:
            path = target / (rng.choice(classes) if rng.random() < 0.2 else name) / f"{name}-{image.name}"
            shutil.copyfile(image, path)
            if rng.random() < 0.1:
                Image.open(image).convert("RGB").save(path.with_suffix(".copy.jpg"), quality=85)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--groups", nargs="+", choices=REMEDY_GROUPS, default=list(REMEDY_GROUPS))
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    data_directory = arguments.out / "data"
    if not data_directory.exists():
        write_corrupted_dataset(arguments.train, data_directory)
    common_settings = {"data": data_directory, "val": arguments.val, "threads": arguments.threads}
    common_settings |= {"split.selection": 0, "export.form": "none"}
    # `embed` would not cache the pseudo-labels' texts.
    clip_distill.run(**common_settings, steps=3, out=arguments.out / "warm-up")
    for group in arguments.groups:
        report = clip_distill.run(**common_settings, **REMEDY_GROUPS[group], minutes=3, out=arguments.out / group)
        print(f"{group}: top-1 {report['zero_shot']['student']['top1']:.1f} on {report['hardware']}", flush=True)


if __name__ == "__main__":
    main()
