"""Context managers that keep model loading from affecting the calling program."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import dynamic_module_utils
from transformers.utils import logging as transformers_logging

from clip_distill.errors import ClipDistillError


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' warnings and progress bars, and restore its settings on exit."""
    library_logger = transformers_logging.get_logger()
    previous_level = library_logger.level
    library_logger.setLevel(logging.ERROR)
    # `disable_progress_bar` would also overwrite huggingface_hub's settings, and hide downloads.
    previous_hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)
        library_logger.setLevel(previous_level)


@contextmanager
def _refuse_remote_code() -> Iterator[None]:
    """Make transformers raise where it would prompt. open_clip calls it without `trust_remote_code=False`."""
    previous_timeout = dynamic_module_utils.TIME_OUT_REMOTE_CODE
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ClipDistillError(
            "The model needs custom code from its repository, and clip-distill never runs remote code. "
            "Use a model whose architecture and tokenizer are built into transformers or open_clip."
        ) from error
    finally:
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = previous_timeout


@contextmanager
def isolate_model_loading() -> Iterator[None]:
    """Silence transformers, refuse remote code, and restore torch's global generator, which initialization consumes."""
    # Models are built on the CPU. Forking a GPU's generator would initialize that GPU.
    with torch.random.fork_rng(devices=[]), silence_transformers(), _refuse_remote_code():
        yield
