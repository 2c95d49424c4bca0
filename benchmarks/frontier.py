"""Train each student on Flickr8k, and plot its towers' retention against their speed over the teacher's int8 export.

python benchmarks/frontier.py flickr8k/train.csv flickr8k/val.csv runs/frontier --classes caltech101/val --minutes 40

It writes OUT/frontier.json and OUT/frontier.png. `--rows NAME...` only trains those students, and `--rows` alone only
scores the students that are in OUT.
"""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from frontier_plot import draw_frontier
from harness import create_parser

import clip_distill
from clip_distill.data.classes import compute_class_embeddings
from clip_distill.device import describe_device
from clip_distill.embeddings.cache import EmbeddingCache
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.derived_queries import add_typos
from clip_distill.eval.performance import measure_latencies
from clip_distill.eval.retrieval import compute_mean_recall, compute_ranks, compute_recalls
from clip_distill.recipes.candidates import (
    create_teacher_candidate,
    get_int8_cache_directory,
    load_candidate,
    load_int8_teacher,
)
from clip_distill.recipes.inputs import read_evaluation_sets
from clip_distill.recipes.schema import make_recipe

ROWS: dict[str, dict[str, Any]] = {
    "160 px": {"student": "accurate", "image_size": 160, "prune.padding_stride": 3},
    "accurate": {"student": "accurate"},
    "pruned": {"student": "accurate", "prune.image_layers": 9, "prune.image_heads": 8, "prune.image_units": 1280},
    "balanced": {"student": "balanced", "text_model": "teacher"},
    "default": {"student": "default"},
    "text-only": {"student": "text-only"},
}
TEXT_ROWS = {"160 px": "stride 3", "accurate": "accurate", "default": "default", "text-only": "text-only"}
"""The rows with a text tower of their own, and its label."""
FORWARDED_OPTIONS = {"minutes": float, "steps": int, "epochs": float, "threads": int, "teacher_pass": str}


class Scorer:
    """Scores towers on captioned images, and on classes with prompts and with misspelled names."""

    def __init__(self, val_path: Path, classes_path: Path) -> None:
        self.recipe = make_recipe(None, {"data": [val_path, classes_path]})
        self.captioned, self.classified = read_evaluation_sets(self.recipe).values()
        model: Any = clip_distill.load(self.recipe.teacher, "cpu")
        cache = EmbeddingCache(model, model.cache_id, self.recipe.cache)
        teacher = create_teacher_candidate(self.recipe.teacher, cache)
        self.int8_teacher = load_int8_teacher(teacher, get_int8_cache_directory(model, self.recipe))
        self.teacher_images, self.teacher_texts = self.embed_images(teacher), self.embed_texts(teacher)
        self.teacher_scores = self.compute_scores(self.teacher_images, self.teacher_texts)

    def embed_images(self, model: Candidate) -> list[np.ndarray]:
        return [model.embed_images(dataset) for dataset in (self.captioned, self.classified)]

    def embed_texts(self, model: Candidate) -> list[np.ndarray]:
        names, templates = self.classified.texts, self.recipe.label.templates
        classes = compute_class_embeddings(names, templates, model.embed_texts)
        return [model.embed_texts(self.captioned.texts), classes, model.embed_texts(add_typos(names))]

    def compute_scores(self, images: list[np.ndarray], texts: list[np.ndarray]) -> dict[str, float]:
        recalls = compute_recalls(images[0], texts[0], self.captioned.get_pair_weights("image"))
        labels = self.classified.get_pair_weights("image")
        top1, typo_top1 = (100 * float(np.mean(compute_ranks(images[1], names, labels) == 0)) for names in texts[1:])
        return {"mean_recall": compute_mean_recall(recalls), "top1": top1, "typo_top1": typo_top1}

    def compute_retentions(self, images: list[np.ndarray], texts: list[np.ndarray]) -> dict[str, float]:
        return {name: score / self.teacher_scores[name] for name, score in self.compute_scores(images, texts).items()}

    def measure_speedups(self, model: Candidate, modality: Any) -> dict[str, float]:
        """Return the int8 teacher's median latency over the model's. For `captions`, the mean of single texts."""
        encoders = {"model": model.encoder, "teacher": self.int8_teacher.encoder}
        images = [ref.read_bytes() for ref in self.captioned.image_refs[:20]]
        latencies = measure_latencies(encoders, modality, images if modality == "image" else self.classified.texts, 20)
        speedups = {"median": latencies["teacher"] / latencies["model"]}
        if modality == "text":
            seconds = dict.fromkeys(encoders, 0.0)
            for texts in np.reshape(self.captioned.texts[:: len(self.captioned.texts) // 200][:200], (10, -1)).tolist():
                for name, encoder in encoders.items():
                    start = time.perf_counter()
                    for text in texts:
                        encoder.encode_texts([text])
                    seconds[name] += time.perf_counter() - start
            speedups["captions"] = seconds["teacher"] / seconds["model"]
        return speedups

    def score_model(self, model: Candidate, labels: dict[str, str]) -> dict[str, Any]:
        """Return the results of the towers in `labels`, by modality, and of both together."""
        images = self.embed_images(model) if "image" in labels else self.teacher_images
        texts = self.embed_texts(model) if "text" in labels else self.teacher_texts
        pairs = {"image": (images, self.teacher_texts), "text": (self.teacher_images, texts)}
        results: dict[str, Any] = {"both": self.compute_retentions(images, texts)} if len(labels) == 2 else {}
        for modality, label in labels.items():
            results[modality] = {
                "label": label,
                "retention": self.compute_retentions(*pairs[modality]),
                "speedup": self.measure_speedups(model, modality),
                "megabytes": model.encoder.graph_paths[modality].stat().st_size / 1e6,
            }
        return results


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--classes", type=Path, required=True, help="A directory with one subdirectory for each class.")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    for option, option_type in FORWARDED_OPTIONS.items():
        parser.add_argument(f"--{option.replace('_', '-')}", type=option_type)
    arguments = parser.parse_args()
    withheld = [path.name.replace("_", " ") for path in sorted(arguments.classes.iterdir())]
    settings = {key: value for key in ("val", *FORWARDED_OPTIONS) if (value := getattr(arguments, key))}
    for row in arguments.rows:
        overrides = {**settings, **ROWS[row], "augment.withheld": withheld}
        clip_distill.train(data=arguments.train, out=arguments.out / row, **overrides)
    if 0 < len(arguments.rows) < len(ROWS):
        return

    torch.set_num_threads(arguments.threads or torch.get_num_threads())
    scorer, cpu = Scorer(arguments.val, arguments.classes), torch.device("cpu")
    results = {
        "int8 teacher": scorer.score_model(scorer.int8_teacher, dict.fromkeys(("image", "text"), "int8 teacher"))
    }
    for row in (row for row in ROWS if (arguments.out / row / "student").exists()):
        directory = arguments.out / f"{row} export"
        if not directory.exists():
            form = "best" if row == "default" else "int8"
            data = {"data": arguments.train, "split.selection": 100} if form == "best" else {}
            clip_distill.export(arguments.out / row, out=directory, export={"form": form}, **data)
        labels = ({} if row == "text-only" else {"image": row}) | ({"text": TEXT_ROWS[row]} if row in TEXT_ROWS else {})
        results[row] = scorer.score_model(load_candidate(str(directory), [], cpu, "auto", scorer.recipe.cache), labels)
        phases = json.loads((arguments.out / row / "run.json").read_text())["training"]["phases"]
        results[row]["samples"] = {phase["phase"]: phase["items"] for phase in phases}
        print(row, json.dumps(results[row]), flush=True)
    summary = {"hardware": describe_device(cpu), "teacher": scorer.teacher_scores, "rows": results}
    (arguments.out / "frontier.json").write_text(json.dumps(summary, indent=2))
    draw_frontier(results, arguments.out / "frontier.png")


if __name__ == "__main__":
    main()
