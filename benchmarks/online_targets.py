"""Train the image tower of `balanced` for many epochs on few images, with cached targets and with the online teacher.

python benchmarks/online_targets.py TRAIN.csv VAL.csv OUT [--images N] [--epochs N]

Both runs take the same steps, and are scored with the teacher's text tower.
"""

import json
from itertools import islice

from harness import create_parser, evaluate_quality
from synthetic import write_table

import clip_distill

CASES = {
    "cached": {"train.online_teacher": False},
    "online": {"train.online_teacher": True, "augment.crop": 0.5, "augment.mixup": 0.5},
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=24)
    arguments = parser.parse_args()
    captions = {row["image"]: row["caption"] for row in clip_distill.check(data=arguments.train, rows=True)["rows"]}
    arguments.out.mkdir(parents=True, exist_ok=True)
    table = write_table(arguments.out / "subset.csv", list(islice(captions.items(), arguments.images)))
    train = {"phases": {"image": 1}, "device_batches": True, "batch_size": 32}
    settings = {"data": table, "val": arguments.val, "student": "balanced", "epochs": arguments.epochs}
    for name, overrides in CASES.items():
        clip_distill.train(**settings, **overrides, train=train, split={"selection": 0}, out=arguments.out / name)
        report = evaluate_quality(arguments.out / name, arguments.val, arguments.out / f"{name}-report")
        metrics = {"mean_recall": report["mean_recall"]["student_image"], "cosine": report["cosine"]["image"]}
        print(name, json.dumps(metrics), flush=True)


if __name__ == "__main__":
    main()
