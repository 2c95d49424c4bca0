"""The `serve` command. `--help` imports this module, so the launcher is imported on first use."""

from pathlib import Path

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.directory import is_export
from clip_distill.logging import logger
from clip_distill.recipes.loading import ModelSource, resolve_model


def serve(model: ModelSource, /, host: str = "127.0.0.1", port: int = 8000, batching: bool = True) -> None:
    """Serve an export with Triton Inference Server, until Ctrl-C.

    Args:
        model: An export's directory or hub name.
        host: The address to listen on. Triton has no authentication.
        port: The HTTP port. gRPC uses `port + 1`.
        batching: Whether to enable dynamic batching.
    """
    from clip_distill.server.triton_launcher import run_triton

    if not is_export(directory := resolve_model(model)):
        raise ClipDistillError(f"{model} is not an export. Pass a run's export directory.")
    if not 0 < port < 65535:
        raise ClipDistillError(f"port must be between 1 and 65534, got {port}.")
    logger.info(f"Starting the models `image` and `text` on {host}: HTTP on port {port}, gRPC on {port + 1}.")
    run_triton(Path(directory).expanduser(), host, port, batching)
