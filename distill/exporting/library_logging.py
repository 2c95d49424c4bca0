"""Isolate the caller's logging from the ONNX libraries."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Make `logging.basicConfig` a no-op, which it is whenever the root logger has a handler.

    ONNX Runtime's quantizer calls it on import, and again through the module-level `logging.warning`.
    """
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """Drop warnings and log records up to WARNING: the exporter's and the quantizer's are meant for developers."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with preserve_root_logger(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
