"""Run Triton Inference Server as a subprocess."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.exporting.formats.triton import BACKEND_PYTHON_VERSION, write_repository


def run_triton(export_directory: Path, host: str, port: int, batching: bool) -> None:
    """Run the server from NVIDIA's wheel, which has only the Python backend, until SIGINT or SIGTERM."""
    venv = Path(sys.prefix, "triton")
    python_name = f"python{BACKEND_PYTHON_VERSION}"
    server_directory = venv / "lib" / python_name / "site-packages" / "pytriton" / "tritonserver"
    stub = server_directory / "python_backend_stubs" / BACKEND_PYTHON_VERSION / "triton_python_backend_stub"
    if not stub.exists():
        # Python 3.12's own pip predates dependency groups.
        pip_install = shlex.join([sys.executable, "-m", "pip", "--python", str(venv), "install"])
        raise ClipDistillError(
            "Serving needs Triton, on Linux, in a separate virtual environment. "
            f"In a clone of clip-distill, run: {python_name} -m venv {shlex.quote(str(venv))} && "
            f"{pip_install} --group triton && {pip_install} --no-deps nvidia-pytriton"
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        repository = Path(temporary_directory, "models")
        backend_directory = Path(temporary_directory, "backends", "python")
        write_repository(export_directory, repository, batching, include_graph_models=False)
        backend_directory.mkdir(parents=True)
        for path in (stub, *(server_directory / "backends" / "python").glob("*.*")):
            (backend_directory / path.name).symlink_to(path)
        options = {
            "model-repository": repository,
            "backend-directory": backend_directory.parent,
            "http-address": host,
            "http-port": port,
            "grpc-address": host,
            "grpc-port": port + 1,
            "allow-metrics": "false",
            "log-info": "false",
            "pinned-memory-pool-byte-size": 0,
            "exit-timeout-secs": 5,
        }
        command = [
            str(server_directory / "bin" / "tritonserver"),
            *(f"--{name}={value}" for name, value in options.items()),
            "--disable-auto-complete-config",  # auto-completion would enable dynamic batching
        ]
        exit_status = _wait_for_exit(subprocess.Popen(command, env=_build_environment(venv)))
    if exit_status:
        raise ClipDistillError(
            f"Triton exited with status {exit_status}. If port {port} is in use, pass another --port."
        )


def _build_environment(venv: Path) -> dict[str, str]:
    """Put `venv` first on the search paths: the backend uses the packages and libpython of the first Python."""
    command = [str(venv / "bin" / "python"), "-c", "import sys; print(sys.base_prefix, end='')"]
    with wrap_errors(f"Cannot run the Python in {venv}", "Delete that directory, and serve again."):
        base_prefix = subprocess.check_output(command, text=True)
    environment = dict(os.environ)
    for name, directory in (("PATH", venv / "bin"), ("LD_LIBRARY_PATH", Path(base_prefix, "lib"))):
        environment[name] = os.pathsep.join(filter(None, [str(directory), environment.get(name)]))
    return environment


def _wait_for_exit(server: subprocess.Popen[bytes]) -> int:
    """Return the exit status of `server`. On SIGINT or SIGTERM, terminate it and return 0."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return server.wait()
    except KeyboardInterrupt:
        server.terminate()
        server.wait()
        return 0
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
