"""Requests per second and latency of `serve-index`, while `index` adds photos to an index of random embeddings.

python benchmarks/serve_index.py runs/flickr8k/export photos/
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
from search import QUERIES, write_random_index

COMMAND = [sys.executable, "-m", "clip_distill"]


def search_during_update(port: int, update: subprocess.Popen[bytes]) -> list[tuple[float, bool]]:
    """Send one request after another until `update` exits. Return each one's seconds, and whether it succeeded."""
    results, queries = [], cycle(QUERIES)
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while update.poll() is None:
            start = time.perf_counter()
            connection.request("GET", f"/search?{urlencode({'q': next(queries)})}")
            response = connection.getresponse()
            body = response.read()
            results.append(
                (time.perf_counter() - start, response.status == 200 and len(json.loads(body)["hits"]) == 10)
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--entries", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        index = Path(directory, "index")
        write_random_index(index, arguments.export, arguments.entries)
        options = ["--data", arguments.photos, "--out", index, "--cache", Path(directory, "cache")]
        with subprocess.Popen([*COMMAND, "serve-index", index, "--port", "0"], stderr=subprocess.PIPE) as server:
            try:
                port = int(re.search(rb":(\d+)/$", server.stderr.readline())[1])
                start = time.perf_counter()
                with (
                    subprocess.Popen([*COMMAND, "index", arguments.export, *options]) as update,
                    ThreadPoolExecutor(arguments.clients) as executor,
                ):
                    futures = [executor.submit(search_during_update, port, update) for _ in range(arguments.clients)]
                    seconds, successes = np.concatenate([future.result() for future in futures]).T
                elapsed = time.perf_counter() - start
            finally:
                server.terminate()
    assert update.returncode == 0
    p50, p99 = 1000 * np.percentile(seconds, [50, 99])
    print(
        f"{arguments.entries:,} entries, {arguments.clients} clients, {elapsed:.0f} s: {len(seconds):,} requests, ",
        end="",
    )
    print(
        f"{np.sum(successes == 0)} errors, {len(seconds) / elapsed:.0f} per second, p50 {p50:.0f} ms, p99 {p99:.0f} ms"
    )


if __name__ == "__main__":
    main()
