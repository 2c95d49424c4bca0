"""Search and indexing speed, each as a ratio to the bare operation that is timed in turn with it.

python benchmarks/search.py runs/flickr8k/export --photos photos/
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import clip_distill
from clip_distill.data.listing import scan_directory
from clip_distill.data.paths import is_image_path
from clip_distill.recipes.search_models import load_model
from clip_distill.runtime.encoder import FloatArray
from clip_distill.searching.entries import Entry, serialize_metadata
from clip_distill.searching.index_format import EmbeddingSet, EncoderId, IndexState, ModelLocation, map_embeddings
from clip_distill.searching.index_writer import IndexWriter, create_index, lock_index

QUERIES = [
    f"a {subject} {location}"
    for subject in ("dog", "small child", "red car", "woman", "bicycle", "white bird", "old man", "boat")
    for location in ("on a beach", "in snow", "at night", "in a park", "on a road", "by a lake", "in rain", "indoors")
]


def write_random_index(directory: Path, export: Path, entry_count: int) -> FloatArray:
    """Create an index of random embeddings with 100 brands, and return the memory-mapped embeddings."""
    model = load_model(export, None)
    embedding_dim = model.encoder.embedding_dim
    active = EmbeddingSet.create(EncoderId("student", model.get_fingerprint("image")))
    embeddings = np.random.default_rng(0).standard_normal((entry_count, embedding_dim), np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    entries = [
        Entry(str(row), f"/photos/{row}.jpg", "", row.to_bytes(16), metadata=serialize_metadata({"brand": row % 100}))
        for row in range(entry_count)
    ]
    with lock_index(directory):
        location = ModelLocation.create(str(export), directory)
        state = IndexState(model.encoder.space, embedding_dim, "image", active, location, model.fingerprint)
        create_index(directory, state)
        writer = IndexWriter(directory)
        writer.add_embeddings([entry.key for entry in entries], embeddings, entries)
    return map_embeddings(directory, writer.state.active, embedding_dim)


def time_interleaved(functions: dict[str, Callable[[], object]], repeat_count: int) -> None:
    """Print each function's median wall time and CPU time, and the ratio of the latter to the first function's."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in functions}
    for _ in range(repeat_count):
        for name, function in functions.items():
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            function()
            samples[name].append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    medians = {name: list(map(statistics.median, zip(*values, strict=True))) for name, values in samples.items()}
    _, baseline = next(iter(medians.values()))
    for name, (wall, cpu) in medians.items():
        print(f"{name}: {1000 * wall:,.1f} ms, {1000 * cpu:,.1f} ms of CPU time, {cpu / baseline:.2f}x")


def benchmark_search(export: Path, directory: Path, entry_count: int) -> None:
    embeddings = write_random_index(directory, export, entry_count)
    searcher, encoder = clip_distill.Searcher(directory), clip_distill.load(export)
    (query,) = encoder.encode_texts(QUERIES[:1])
    assert searcher.search(QUERIES[0])[0].id == str((embeddings @ query).argmax())
    functions = {
        f"Bare matrix product, {entry_count:,} rows": lambda: embeddings @ query,
        "Searcher.search": lambda: searcher.search(QUERIES[0]),
        "Searcher.search with a filter": lambda: searcher.search(QUERIES[0], where={"brand": 7}),
        f"Searcher.search_batch of {len(QUERIES)}": lambda: searcher.search_batch(QUERIES),
        "Of which encoding one text": lambda: encoder.encode_texts(QUERIES[:1]),
        f"Of which encoding {len(QUERIES)} texts": lambda: encoder.encode_texts(QUERIES),
    }
    time_interleaved(functions, 9)
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "clip_distill", "search", directory, QUERIES[0]], check=True, capture_output=True
    )
    print(f"The search command: {time.perf_counter() - start:.2f} s")


def benchmark_indexing(export: Path, directory: Path, photos: Path) -> None:
    """Both functions load the model, and `index` starts with an empty cache."""
    paths = list(filter(is_image_path, scan_directory(photos).files))

    def create_new_index() -> None:
        output_directory = Path(tempfile.mkdtemp(dir=directory))
        clip_distill.index(export, data=photos, out=output_directory / "index", cache=output_directory / "cache")

    functions = {
        f"Bare encode_images, {len(paths):,} photos": lambda: clip_distill.load(export).encode_images(paths),
        "index": create_new_index,
    }
    time_interleaved(functions, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("--entries", type=int, default=200_000)
    parser.add_argument("--photos", type=Path, help="A directory of photos, to time `index` too.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.entries:
            benchmark_search(arguments.export, Path(directory, "index"), arguments.entries)
        if arguments.photos:
            benchmark_indexing(arguments.export, Path(directory), arguments.photos)


if __name__ == "__main__":
    main()
