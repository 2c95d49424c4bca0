"""Triton's throughput and p99 latency under 16 clients on the same machine, with and without dynamic batching.

python benchmarks/serve.py flickr8k/val.csv runs/flickr8k/export
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gevent
import numpy as np
from tritonclient import http

import clip_distill
from clip_distill.data.sources import read_dataset
from clip_distill.recipes.schema import Recipe
from clip_distill.runtime.encoder import encode_items

CLIENT_COUNT = 16
ITEM_COUNT = 128


@contextmanager
def start_server(export: Path, port: int, batching: bool) -> Iterator[http.InferenceServerClient]:
    options = ["--port", str(port), "--batching" if batching else "--no-batching"]
    with subprocess.Popen([sys.executable, "-m", "clip_distill", "serve", export, *options]) as process:
        client, ready = http.InferenceServerClient(f"127.0.0.1:{port}", concurrency=CLIENT_COUNT), False
        try:
            while not ready:
                if process.poll() is not None:
                    raise SystemExit(f"The server exited with status {process.returncode} before it was ready.")
                time.sleep(0.2)
                with suppress(OSError):
                    ready = client.is_server_ready()
            yield client
        finally:
            client.close()
            process.terminate()


def run_load_test(
    client: http.InferenceServerClient,
    modality: str,
    items: list[bytes] | list[str],
    expected: np.ndarray,
    seconds: float,
) -> str:
    """Send single-item requests for `seconds`; describe the throughput and the cosine to the `expected` rows."""
    latencies, cosines, deadline = [], [], time.perf_counter() + seconds

    def run_client(row: int) -> None:
        while (start := time.perf_counter()) < deadline:
            tensor = http.InferInput(modality, [1, 1], "BYTES").set_data_from_numpy(np.array([[items[row]]], object))
            embedding = client.infer(modality, [tensor]).as_numpy("vector")[0]
            latencies.append(time.perf_counter() - start)
            cosines.append(embedding @ expected[row])
            row = (row + CLIENT_COUNT) % len(items)

    gevent.joinall([gevent.spawn(run_client, row) for row in range(CLIENT_COUNT)], raise_error=True)
    p99 = 1000 * np.percentile(latencies, 99)
    return f"{len(latencies) / seconds:.0f} requests/s, p99 {p99:.0f} ms, minimum cosine to load() {min(cosines):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("export", type=Path)
    parser.add_argument("--port", type=int, default=18000)
    parser.add_argument("--seconds", type=float, default=5)
    arguments, recipe = parser.parse_args(), Recipe()
    dataset, _ = read_dataset([arguments.data], recipe, recipe.cache)
    items = {"image": [ref.read_bytes() for ref in dataset.image_refs[:ITEM_COUNT]], "text": dataset.texts[:ITEM_COUNT]}
    encoder = clip_distill.load(arguments.export)
    expected = {
        modality: np.concatenate([encode_items(encoder, modality, [item]) for item in items[modality]])
        for modality in items
    }
    for batching in (True, False):
        with start_server(arguments.export, arguments.port, batching) as client:
            for modality in items:
                result = run_load_test(client, modality, items[modality], expected[modality], arguments.seconds)
                print(f"{modality}, {'with' if batching else 'without'} batching: {result}", flush=True)


if __name__ == "__main__":
    main()
