"""Latency of an export's transformers_js directory in headless Chromium, on WASM, and its agreement with the export.

python benchmarks/browser.py flickr8k/val.csv runs/flickr8k/export

Batch size 1, from an image file's bytes or a string to its embedding. Everything is served from 127.0.0.1.
Needs chromium on PATH, and the Node.js packages of `make .venv/node/installed`.
"""

import argparse
import shutil
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from playwright.sync_api import CDPSession, sync_playwright

import clip_distill
from clip_distill.data.sources import read_dataset
from clip_distill.device import describe_device
from clip_distill.recipes.schema import Recipe
from clip_distill.runtime.encoder import MODALITIES, encode_items

SAMPLE_COUNT = 30
CHROMIUM_ARGUMENTS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
SETUP_SCRIPT = """async ({ texts, threads }) => {
  const library = await import("/node_modules/@huggingface/transformers/dist/transformers.min.js");
  Object.assign(library.env, { allowLocalModels: true, allowRemoteModels: false, useBrowserCache: false });
  const wasmPrefix = "/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
  library.env.backends.onnx.wasm.wasmPaths = { mjs: `${wasmPrefix}.mjs`, wasm: `${wasmPrefix}.wasm` };
  library.env.backends.onnx.wasm.numThreads = threads;
  const load = (name) => library[name].from_pretrained("student", { device: "wasm" });

  const loadStart = performance.now();
  const [tokenizer, processor] = [await load("AutoTokenizer"), await load("AutoImageProcessor")];
  const textModel = await load("CLIPTextModelWithProjection");
  const imageModel = await load("CLIPVisionModelWithProjection");
  const load_ms = performance.now() - loadStart;

  async function measure(items, encode) {
    const result = { latencies_ms: [], embeddings: [] };
    for (const item of items) {
      const start = performance.now();
      const embedding = await encode(item);
      result.latencies_ms.push(performance.now() - start);
      result.embeddings.push(...embedding.tolist());
    }
    return result;
  }
  const encodeText = async (text) => (await textModel(tokenizer(text, { truncation: true }))).text_embeds;
  const encodeImage = async (blob) =>
    (await imageModel(await processor(await library.RawImage.read(blob)))).image_embeds;
  const blobs = await Promise.all(texts.map(async (_, index) => (await fetch(`/images/${index}`)).blob()));
  await encodeText(texts[0]); // warm-up
  await encodeImage(blobs[0]);
  globalThis.measurements = { text: () => measure(texts, encodeText), image: () => measure(blobs, encodeImage) };
  return { load_ms };
}"""


class IsolatingHandler(SimpleHTTPRequestHandler):
    """Sends the headers for cross-origin isolation, without which WASM runs on one thread."""

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def read_cpu_seconds(devtools: CDPSession) -> float:
    """Return the CPU time of the page's process, which depends less on other processes than latency does."""
    metrics = devtools.send("Performance.getMetrics")["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")


def measure_in_browser(export_directory: Path, items: dict[str, Any], threads: int) -> dict[str, Any]:
    """Return the load time, and each modality's latencies, mean CPU time and embeddings."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for name in ("images", "models"):
            (root / name).mkdir()
        (root / "node_modules").symlink_to(Path(sys.prefix, "node", "node_modules"))
        (root / "models" / "student").symlink_to(export_directory.absolute() / "transformers_js")
        for index, content in enumerate(items["image"]):
            (root / "images" / str(index)).write_bytes(content)
        with (
            ThreadingHTTPServer(("127.0.0.1", 0), partial(IsolatingHandler, directory=root)) as server,
            sync_playwright() as playwright,
        ):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS)
            print(f"Chromium {browser.version}, {threads} WASM thread(s), {describe_device(torch.device('cpu'))}")
            page = browser.new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            result = page.evaluate(SETUP_SCRIPT, {"texts": items["text"], "threads": threads})
            devtools = page.context.new_cdp_session(page)
            devtools.send("Performance.enable")
            for modality in MODALITIES:
                start_seconds = read_cpu_seconds(devtools)
                result[modality] = page.evaluate("(modality) => measurements[modality]()", modality)
                result[modality]["cpu_ms"] = 1000 * (read_cpu_seconds(devtools) - start_seconds) / len(items[modality])
            server.shutdown()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("export", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    arguments, recipe = parser.parse_args(), Recipe()
    dataset, _ = read_dataset([arguments.data], recipe, recipe.cache)
    images = [ref.read_bytes() for ref in dataset.image_refs[:SAMPLE_COUNT]]
    items = {"image": images, "text": dataset.texts[: len(images)]}
    result = measure_in_browser(arguments.export, items, arguments.threads)
    print(f"Loading both towers: {result['load_ms']:.0f} ms")
    encoder = clip_distill.load(arguments.export, threads=arguments.threads)
    for modality in MODALITIES:
        expected = np.concatenate([encode_items(encoder, modality, [item]) for item in items[modality]])
        cosines, latencies_ms = (expected * result[modality]["embeddings"]).sum(1), result[modality]["latencies_ms"]
        print(
            f"{modality}: median {np.median(latencies_ms):.1f} ms, minimum {min(latencies_ms):.1f} ms; "
            f"CPU time {result[modality]['cpu_ms']:.1f} ms; "
            f"cosine to the export: mean {cosines.mean():.4f}, minimum {cosines.min():.4f}"
        )


if __name__ == "__main__":
    main()
