"""One run of a student's recipe for each of the project's recall targets.

python benchmarks/targets.py both-towers flickr8k/train.csv flickr8k/val.csv runs/both-towers

The rows that compare with open_clip read its time for this CPU model from peer.json, which `peer.py --keep` writes.
"""

import tempfile
from pathlib import Path
from typing import Any

from harness import compute_pairs_per_second, create_parser, evaluate_quality, load_peer_result

import clip_distill

# The time budget as a fraction of open_clip's time, and whether the cache starts cold.
RELATIVE_BUDGETS = {"equal-time": (1.0, True), "half-cold": (0.5, True), "fifth-warm": (0.2, False)}
FIXED_BUDGETS = {"both-towers": {"minutes": 40}, "text-tower": {"minutes": 20, "train.phases": {"text": 1}}}


def build_settings(row: str, validation_path: Path, empty_cache_directory: str) -> dict[str, Any]:
    if row in FIXED_BUDGETS:
        return FIXED_BUDGETS[row]
    peer, (time_fraction, cold) = load_peer_result(validation_path), RELATIVE_BUDGETS[row]
    print("open_clip: {minutes:.1f} min, R@1 {r1:.1f}, mean recall {mean_recall:.1f}".format(**peer))
    settings = {"minutes": round(time_fraction * peer["minutes"], 1)}
    return settings | ({"cache": empty_cache_directory} if cold else {})


def main() -> None:
    parser = create_parser(__doc__, rows=[*RELATIVE_BUDGETS, *FIXED_BUDGETS])
    parser.add_argument("--student", default="default")
    arguments = parser.parse_args()
    data = {"data": arguments.train, "val": arguments.val}
    with tempfile.TemporaryDirectory() as temporary_directory:
        settings = build_settings(arguments.row, arguments.val, temporary_directory)
        if "cache" not in settings:
            clip_distill.embed(**data)
        clip_distill.train(**data, **settings, student=arguments.student, out=arguments.out)
    report = evaluate_quality(arguments.out / "student", arguments.val, arguments.out / "report")
    seconds = report["seconds"]["budgeted"]
    pairs_per_second = compute_pairs_per_second(report, seconds)
    print(f"{report['hardware']}: {seconds / 60:.1f} min, {pairs_per_second:.1f} pairs/s")
    for pair, mean_recall in report["mean_recall"].items():
        r1, retention = report["retrieval"][pair]["text_to_image"]["r1"], report["kept"][pair]
        print(f"{pair}: R@1 {r1:.1f}, mean recall {mean_recall:.1f}, {retention:.1%} of the teacher's")


if __name__ == "__main__":
    main()
