"""Ablations of the loss terms and defaults: short runs from a warm cache, each with one override.

python benchmarks/ablations.py flickr8k/train.csv flickr8k/val.csv runs/ablations
"""

from harness import create_parser, evaluate_quality

import clip_distill

ABLATIONS = {
    "defaults": {},
    "another-seed": {"train.seed": 1},
    "no-cosine": {"loss.cosine": 0},
    "no-bank": {"loss.bank": 0},
    "no-links": {"loss.links": 0},
    "no-contrastive": {"loss.contrastive": 0},
    "no-kl": {"loss.kl": 0},
    "no-ridge": {"train.ridge": False},
    "no-augmentation": {"augment.crop": 1, "augment.flip": False},
    "no-feature-dropout": {"augment.features": 0},
    "no-calibration": {"train.calibrate": False},
    "whole-distilbert": {"prune.layers": 6},
    "nothing-frozen": {"train.frozen_stages": 0},
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--changes", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    common_settings = {"data": arguments.train, "val": arguments.val, "threads": arguments.threads}
    clip_distill.embed(**common_settings)
    for name in arguments.changes:
        run_directory = arguments.out / name
        clip_distill.train(**common_settings, **ABLATIONS[name], minutes=arguments.minutes, out=run_directory)
        report = evaluate_quality(run_directory / "student", arguments.val, run_directory / "report")
        scores = ", ".join(f"{pair} {score:.1f}" for pair, score in report["score"].items())
        print(f"{name} on {report['hardware']}: {scores}", flush=True)


if __name__ == "__main__":
    main()
