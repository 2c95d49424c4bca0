"""A run directory: its lock, its state, and the check that a resume repeats the same run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from clip_distill.data.splits import SPLIT_VERSION
from clip_distill.errors import ClipDistillError
from clip_distill.eval.leakage import TRAINING_HASHES_NAME, TRAINING_THUMBNAILS_NAME, save_training_thumbnails
from clip_distill.eval.report.writer import REPORT_FILE_NAMES
from clip_distill.filesystem import require_writable, write_text_atomically
from clip_distill.logging import logger
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.run_state import RUN_STATE_NAME, RunState, read_run_state
from clip_distill.recipes.schema import Recipe, build_recipe, flatten_settings

_RESERVED_NAMES = ["student", "teacher", "export", "checkpoints", "recipe.yaml", "metrics.jsonl", "problems.txt"]
_RESERVED_NAMES += [
    "associations.csv",
    "selection.npy",
    TRAINING_HASHES_NAME,
    TRAINING_THUMBNAILS_NAME,
    *REPORT_FILE_NAMES,
]
# These may differ on a resume: they change no weight, or their contents are compared instead of their values.
_MUTABLE_KEYS = {"out", "cache", "threads", "device", "data", "val", "teacher", "image_root", "classes", "texts"}
_MUTABLE_KEYS |= {"train.checkpoint_seconds", "train.pixel_memory", "image_vectors", "log_with", "exclude", "id_column"}
_MUTABLE_KEYS |= {
    "train.micro_batch",
    "train.workers",
    "train.compile",
    "train.cuda_graphs",
    "train.gradient_checkpointing",
}
_UNRECORDED_SETTINGS = {"augment.queries": 0.0, "augment.typos": 0.0, "route.enabled": False, "teacher_pass": "exact"}
"""What a run trains with if its `run.json` lacks the key."""
_POST_TRAINING_PREFIXES = ("export.", "report.", "min_kept", "deploy")


class RunDirectory:
    """Every process reads it. Only the one with `is_writable` set changes it."""

    def __init__(self, path: Path, recipe: Recipe, is_writable: bool) -> None:
        """Raises `ClipDistillError` if `path` holds a run with other settings, or files that a run would replace."""
        self.path, self.recipe, self.is_writable = path, recipe, is_writable
        self._state = read_run_state(path)
        if self._state:
            self.recipe = build_recipe(recipe.overrides, self._find_stored_defaults(self._state))
        elif taken := [name for name in _RESERVED_NAMES if (path / name).exists()]:
            raise ClipDistillError(f"{path} already holds a {taken[0]} of its own. Choose another --out.")
        else:
            for option, sources in (("--data", recipe.data), ("--val", recipe.val)):
                if path.resolve() in [source.resolve() for source in sources]:
                    raise ClipDistillError(f"--out {path} is the directory of {option}. Choose another --out.")

    @property
    def is_claimed(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> RunState:
        assert self._state, "claim() creates the state"
        return self._state

    @property
    def is_reported(self) -> bool:
        return (self.path / "report.json").exists() and self.state.report_settings == self._get_report_settings()

    def apply_defaults(self, defaults: dict[str, Any]) -> None:
        """Replace the recipe's defaults, by dotted key. A run that has started keeps those that it started with."""
        if not self.is_claimed:
            self.recipe = build_recipe(self.recipe.overrides, defaults)

    def mark_reported(self) -> None:
        self.update_state(report_settings=self._get_report_settings())

    def read_report(self) -> dict[str, Any]:
        return json.loads((self.path / "report.json").read_bytes())

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Raises `ClipDistillError` if the directory is in use or cannot be written."""
        lock = FileLock(self.path / ".lock", timeout=0)
        if self.is_writable:
            require_writable(self.path)
            try:
                lock.acquire()
            except Timeout:
                raise ClipDistillError(f"Another run is using {self.path}. Choose another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def claim(self, inputs: RunInputs, teacher_cache_id: str) -> None:
        """Start a run on `inputs` and this teacher, or check that the existing run started with them."""
        fingerprints, sizes = {"teacher": teacher_cache_id, **inputs.compute_fingerprints()}, inputs.describe_sizes()
        if self._state:
            previous_sizes = self._state.sizes
            self._reject_differences(
                [
                    f"the {name} differs"
                    + (f" (it had {previous_sizes[name]}, and has {sizes[name]})" if name in previous_sizes else "")
                    for name in fingerprints
                    if self._state.fingerprints[name] != fingerprints[name]
                ]
            )
        else:
            settings, override_keys = self._get_training_settings(), sorted(self.recipe.overrides)
            self._state = RunState(
                settings=settings,
                override_keys=override_keys,
                fingerprints=fingerprints,
                split_version=SPLIT_VERSION,
                sizes=sizes,
            )
            self.update_state()
        if self.is_writable and self.state.split_version > 1 and not (self.path / TRAINING_THUMBNAILS_NAME).exists():
            from clip_distill.recipes.candidates import find_run_directory  # imports torch

            init_directory = find_run_directory(str(self.recipe.init)) if self.recipe.init else None
            datasets = inputs.splits.train, inputs.splits.selection
            save_training_thumbnails(self.path, datasets, self.recipe.cache, init_directory)
        if inputs.problems:
            self._write_file("problems.txt", inputs.format_problem_list())
            logger.info(f"{inputs.format_problem_counts()}. They are listed in {self.path / 'problems.txt'}.")
        if not (self.path / "recipe.yaml").exists():
            self._write_file("recipe.yaml", yaml.safe_dump(self.recipe.model_dump(mode="json"), sort_keys=False))

    def update_state(self, **fields: Any) -> None:
        """Set `fields` of the `RunState`, and write it."""
        for name, value in fields.items():
            setattr(self.state, name, value)
        self._write_file(RUN_STATE_NAME, json.dumps(self.state.model_dump(by_alias=True), indent=2))

    def _write_file(self, name: str, text: str) -> None:
        if self.is_writable:
            write_text_atomically(self.path / name, text)

    def _get_training_settings(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in flatten_settings(self.recipe.model_dump(mode="json")).items()
            if key not in _MUTABLE_KEYS and not key.startswith(_POST_TRAINING_PREFIXES)
        }

    def _get_report_settings(self) -> dict[str, Any]:
        settings = flatten_settings(self.recipe.model_dump(mode="json"))
        return {key: value for key, value in settings.items() if key.startswith(_POST_TRAINING_PREFIXES)}

    def _find_stored_defaults(self, state: RunState) -> dict[str, Any]:
        """Return the defaults that the run started with, where they differ. A changed override is an error."""
        stored = _UNRECORDED_SETTINGS | state.settings
        changed = {
            key: value for key, value in self._get_training_settings().items() if stored.get(key, value) != value
        }
        overridden = {*self.recipe.overrides, *state.override_keys}
        self._reject_differences(
            [f"{key} was {stored[key]} and is now {value}" for key, value in changed.items() if key in overridden]
        )
        return {key: stored[key] for key in changed}

    def _reject_differences(self, differences: list[str]) -> None:
        if differences:
            raise ClipDistillError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Choose another --out; the teacher's cache carries over, and --init starts from a finished student."
            )
