import io
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import tiny
from tritonclient import http
from tritonclient.utils import InferenceServerException

import clip_distill

needs_triton = pytest.mark.skipif(
    sys.platform != "linux" or not Path(sys.prefix, "triton").exists(), reason="Triton needs Linux and a Python 3.12"
)


def find_free_ports():
    """Return the first of two consecutive free ports."""
    while True:
        with socket.socket() as first, socket.socket() as second, suppress(OSError):
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", first.getsockname()[1] + 1))
            return first.getsockname()[1]


@pytest.fixture(scope="module")
def server(exported_run):
    port = find_free_ports()
    process = subprocess.Popen(
        [sys.executable, "-m", "clip_distill", "serve", exported_run / "export", "--port", str(port)]
    )
    client, deadline, ready = http.InferenceServerClient(f"127.0.0.1:{port}", concurrency=16), time.time() + 120, False
    try:
        while not ready:
            assert process.poll() is None
            assert time.time() < deadline
            time.sleep(0.1)
            with suppress(OSError):
                ready = client.is_server_ready()
        (triton,) = psutil.Process(process.pid).children()
        yield client, triton
    finally:
        client.close()
        process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert not triton.is_running()


def send_request(client, modality, *items):
    tensor = http.InferInput(modality, [len(items), 1], "BYTES")
    return client.async_infer(modality, [tensor.set_data_from_numpy(np.array(items, object)[:, None])])


def create_png(seed):
    stream = io.BytesIO()
    tiny.create_image(seed, (400, 400)).save(stream, "PNG")
    return stream.getvalue()


@needs_triton
def test_server_matches_load_and_listens_on_loopback_only(server, exported_run):
    (client, triton), encoder = server, clip_distill.load(exported_run / "export")
    texts, images = ["a red circle", "bleu carré"], [create_png(0), create_png(1)]
    for modality, items, encode in (("text", texts, encoder.encode_texts), ("image", images, encoder.encode_images)):
        np.testing.assert_allclose(
            send_request(client, modality, *items).get_result().as_numpy("vector"), encode(items), atol=1e-5
        )
    addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in triton.net_connections()
        if connection.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}


@needs_triton
def test_malformed_request_does_not_fail_its_batch(server, exported_run):
    client, encoder = server[0], clip_distill.load(exported_run / "export")
    image_path = str(exported_run / "export" / "reference" / "picture.png").encode()
    items = [*map(create_png, range(8)), b"junk", image_path, *map(create_png, range(6))]
    requests = [send_request(client, "image", item) for item in items]
    for item, request in zip(items, requests, strict=True):
        if item in (b"junk", image_path):
            with pytest.raises(InferenceServerException, match="Cannot read an image"):
                request.get_result()
        else:
            np.testing.assert_allclose(
                request.get_result().as_numpy("vector"), encoder.encode_images([item]), atol=1e-5
            )
    with pytest.raises(InferenceServerException, match="utf-8"):
        send_request(client, "text", b"\xff").get_result()


def test_repository_shapes_omit_the_batch_axis(exported_run):
    repository = exported_run / "export" / "triton"
    image, text = ((repository / f"{modality}_graph" / "config.pbtxt").read_text() for modality in ("image", "text"))
    assert '{ name: "pixels" data_type: TYPE_UINT8 dims: [32, 32, 3] }' in image
    token_dims = [-1, -1] if "max_batch_size: 0" in text else [-1]  # a dynamic int8 graph is not batched
    assert f'{{ name: "attention_mask" data_type: TYPE_INT64 dims: {token_dims} }}' in text
    assert '{ name: "vector" data_type: TYPE_FP32 dims: [16] }' in image
    assert "dynamic_batching" in image
    assert clip_distill.load(repository / "text" / "1").encode_texts(["a cat"]).shape == (1, 16)


def test_missing_triton_error_gives_the_install_command(exported_run, run_failing_command, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "my env"))
    message = run_failing_command("serve", exported_run / "export")
    assert f"python3.12 -m venv '{tmp_path}/my env/triton' && " in message
    assert f"--python '{tmp_path}/my env/triton' install --group triton && " in message


def test_importing_serve_loads_no_numerical_library():
    script = "import sys; from clip_distill import serve; print({'numpy', 'onnxruntime', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
