"""The `serve-index` command. Only it needs FastAPI and uvicorn, so they are imported on first use."""

import os
import socket
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path

from clip_distill.errors import ClipDistillError, format_cause
from clip_distill.logging import logger
from clip_distill.recipes.commands.search import Searcher
from clip_distill.recipes.loading import ModelSource

TOKEN_VARIABLE = "CLIP_DISTILL_TOKEN"
_MIN_TOKEN_LENGTH = 16


def serve_index(
    index: ModelSource,
    /,
    model: ModelSource | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    compare: ModelSource | None = None,
    device: str | None = None,
) -> None:
    """Serve an index over HTTP, until Ctrl-C.

    Args:
        index: A directory that `clip_distill.index` wrote.
        model: The model that encodes queries. By default, the one that last updated the index.
        host: The address to listen on. Any but loopback needs a bearer token in $CLIP_DISTILL_TOKEN.
        port: The port. 0 selects a free one.
        compare: A second model for the same index, or a second index, whose results the page also shows.
        device: The device of the models, as in `load`.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise ClipDistillError("serve-index needs two more packages. Run `pip install fastapi uvicorn`.")
    import uvicorn

    from clip_distill.searching.index_format import is_index
    from clip_distill.server.index_app import create_app

    if not 0 <= port <= 65535:
        raise ClipDistillError(f"port must be between 0 and 65535, got {port}.")
    is_local = is_loopback(host)
    token = _read_token(host, is_local)
    searchers = [Searcher(index, model, device)]
    if compare and is_index(Path(compare).expanduser()):
        searchers.append(Searcher(compare, None, device))
    elif compare:
        searchers.append(Searcher(index, compare, device))
    url_host = f"[{host}]" if ":" in host else host
    allowed_hosts = ["localhost", "127.0.0.1", "[::1]", url_host] if is_local else None
    config = uvicorn.Config(create_app(searchers, token, allowed_hosts), log_level="warning")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ClipDistillError(
            f"Cannot listen on {url_host}:{port} ({format_cause(error)}). Choose another --host or --port."
        ) from error
    with listener:
        # Inherited by each connection. Otherwise a response's body waits 40 ms for the client's delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        logger.info(f"Serving {index} at http://{url_host}:{listener.getsockname()[1]}/")
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:  # uvicorn raises the signal again after a graceful shutdown
            logger.info("Stopped.")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read_token(host: str, is_local: bool) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if not token and is_local:
        return None
    if not token or len(token) < _MIN_TOKEN_LENGTH or not token.isascii():
        raise ClipDistillError(
            f"Serving on {host} needs a bearer token of at least {_MIN_TOKEN_LENGTH} ASCII characters in "
            f"${TOKEN_VARIABLE}. Create one with `openssl rand -hex 16`."
        )
    return token
