"""Helpers for the tests of indexes."""

import json
import shutil

import numpy as np
import onnx
import tiny

import clip_distill


def write_export(run_directory, directory, seed=0):
    """Copy a run's export with its fp32 graphs. A nonzero `seed` perturbs their weights, like retraining."""
    directory.mkdir(parents=True)
    shutil.copy(run_directory / "export" / "tokenizer.json", directory)
    manifest = json.loads((run_directory / "export" / "export.json").read_text())
    generator = np.random.default_rng(seed)
    for modality in ("image", "text"):
        model = onnx.load(run_directory / "export" / "forms" / f"{modality}.fp32.onnx")
        for initializer in model.graph.initializer:
            weights = onnx.numpy_helper.to_array(initializer)
            if seed and weights.ndim == 2 and weights.dtype == np.float32:
                noise = weights.std() * generator.standard_normal(weights.shape, np.float32)
                initializer.CopyFrom(onnx.numpy_helper.from_array(weights + noise, initializer.name))
        onnx.save(model, directory / f"{modality}.onnx")
        manifest["towers"][modality] = {"form": "fp32", "bytes": (directory / f"{modality}.onnx").stat().st_size}
    (directory / "export.json").write_text(json.dumps(manifest))
    return directory


def write_images(directory, seeds):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        tiny.create_image(1000 + seed).save(directory / f"{seed}.png")
    return directory


def get_search_scores(index, query="a cat", **options):
    """`index` is a directory or a `Searcher`."""
    searcher = index if isinstance(index, clip_distill.Searcher) else clip_distill.Searcher(index)
    return dict(searcher.search(query, top=1000, **options))


def compute_expected_scores(model, *directories, image_model=None):
    """Score every PNG file under `directories` for the default query of `get_search_scores`."""
    paths = [str(path) for directory in directories for path in sorted(directory.rglob("*.png"))]
    query = clip_distill.load(model, "cpu").encode_texts(["a cat"])[0]
    return dict(zip(paths, clip_distill.load(image_model or model, "cpu").encode_images(paths) @ query, strict=True))
