"""Set up the process for a command: Accelerate, threads, the allocator and trackers."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import get_available_trackers
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs, broadcast_object_list, gather_object

from clip_distill.device import configure_allocator, get_default_device
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.filesystem import write_text_atomically
from clip_distill.recipes.schema import Recipe, flatten_settings


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Restore the caller's random generators, thread count and Accelerate singletons afterwards."""
    # Accelerate fixes a process's device and precision in these, and has no public way to reset them.
    shared_states = [vars(state)["_shared_state"] for state in (PartialState, AcceleratorState, GradientState)]
    previous_states, thread_count = list(map(dict, shared_states)), torch.get_num_threads()
    for state in shared_states:
        state.clear()
    # Forking a GPU's generator creates a context on it, so only a GPU that the caller already uses is forked.
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        torch.set_num_threads(thread_count)
        for state, previous in zip(shared_states, previous_states, strict=True):
            state.clear()
            state.update(previous)


@contextmanager
def open_accelerator(recipe: Recipe) -> Iterator[Accelerator]:
    with isolate_process_state():
        yield _create_accelerator(recipe)


def _create_accelerator(recipe: Recipe) -> Accelerator:
    configure_allocator()
    for option, device in (("--device", recipe.device), ("--report.device", recipe.report.device)):
        if device not in ("auto", "cpu", get_default_device().type):
            raise ClipDistillError(f"There is no {device} device on this machine. Leave out {option}.")
    if absent := set(recipe.log_with) - set(map(str, get_available_trackers())):
        raise ClipDistillError(f"--log-with needs a package that is not installed. Run: pip install {' '.join(absent)}")
    accelerator = Accelerator(
        cpu=recipe.device == "cpu",
        mixed_precision="no",  # the trainer has its own autocast and gradient scaler
        gradient_accumulation_steps=1,
        log_with=list(recipe.log_with) or None,
        project_dir=recipe.out if recipe.log_with else None,
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=True),
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),  # the others wait while the main process scores
        ],
    )
    configure_threads(recipe.threads)
    return accelerator


def configure_threads(thread_count: int | None) -> None:
    # `accelerate launch` sets OMP_NUM_THREADS to 1 when it is unset, which would leave all other cores idle.
    is_launched = "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if thread_count or is_launched:
        core_count = min(psutil.cpu_count(logical=False) or 1, os.process_cpu_count() or 1)
        torch.set_num_threads(thread_count or max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def require_shared_directory(directory: Path, option: str) -> None:
    """A node with a directory of its own would train on only its own part of the teacher's embeddings."""
    state = PartialState()
    if state.num_processes == int(os.environ.get("LOCAL_WORLD_SIZE", state.num_processes)):
        return
    marker = directory / f".shared-{broadcast_object_list([uuid.uuid4().hex])[0]}"
    if state.is_main_process:
        write_text_atomically(marker, "")
    state.wait_for_everyone()
    is_shared = all(gather_object([marker.exists()]))
    if state.is_main_process:
        marker.unlink()
    if not is_shared:
        raise ClipDistillError(f"Not every node sees {directory}. Put {option} on a file system that they share.")


@contextmanager
def open_trackers(accelerator: Accelerator, recipe: Recipe) -> Iterator[None]:
    """Trackers get the metrics and the training settings, and no path or text."""
    sections = flatten_settings(recipe.model_dump(mode="json", include={"train", "loss", "augment"}))
    settings = {key: value if isinstance(value, float | int) else str(value) for key, value in sections.items()}
    with wrap_errors(f"Cannot start {' and '.join(recipe.log_with)}", "Set it up, or leave out --log-with."):
        accelerator.init_trackers("clip-distill", settings, {"wandb": {"dir": recipe.out}})
    try:
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
