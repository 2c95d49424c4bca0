"""Resolve a model's hub name or directory to its files on disk."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clip_distill.errors import ClipDistillError, wrap_errors

_METADATA_PATTERNS = ["*.json", "*.txt", "*.model", "*.tiktoken", "README.md"]  # the card has the license
# Repositories often hold the same weights in several formats. Each list is in its library's order of preference.
OPEN_CLIP_WEIGHT_PATTERNS = [
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
    "open_clip_pytorch_model.pth",
]
TRANSFORMERS_WEIGHT_PATTERNS = ["model*.safetensors", "pytorch_model*.bin"]
"""timm uses the same file names."""
OPEN_CLIP_CONFIG_NAME = "open_clip_config.json"
_CONFIG_PATTERNS = ["config.json", OPEN_CLIP_CONFIG_NAME, "modules.json"]
_MODEL_SUBDIRECTORIES = [
    "teacher",  # the --out of train-teacher
    "0_CLIPModel",  # sentence-transformers
]
_SOURCE_PREFIX = re.compile(r"^(hf[-_]hub|local-dir):")
_REPOSITORY_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TOKEN_HINT = "run `hf auth login` or set HF_TOKEN to an access token"
_NAME_HINT = "Specify a model's directory, or its name on huggingface.co, and check the network."
_MAX_TIMEOUT_SECONDS = 86_400


@contextmanager
def limit_hub_timeouts() -> Iterator[None]:
    """Cap huggingface_hub's timeouts, which some proxies set to decades. `select` overflows above 24 days."""
    from huggingface_hub import constants

    previous = {name: getattr(constants, name) for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")}
    vars(constants).update({name: min(seconds, _MAX_TIMEOUT_SECONDS) for name, seconds in previous.items()})
    try:
        yield
    finally:
        vars(constants).update(previous)


@contextmanager
def explain_gated_repository(name: str) -> Iterator[None]:
    """Raise `ClipDistillError` with advice about a token if the hub denies access to a file of the model `name`."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except ClipDistillError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, GatedRepoError):  # open_clip and transformers wrap it in an OSError
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise ClipDistillError(
            f"{name} is in a gated repository. Accept its terms on huggingface.co, then {_TOKEN_HINT}."
        ) from error


def strip_source_prefix(name: str) -> str:
    """Return `name` without the `hf-hub:` or `local-dir:` that open_clip and timm put before it."""
    return _SOURCE_PREFIX.sub("", name)


def is_local_path(name: str) -> bool:
    return Path(name).expanduser().exists()


def is_repository_name(name: str) -> bool:
    """Return whether `name` has the form OWNER/NAME."""
    return bool(_REPOSITORY_NAME.fullmatch(name))


def require_hub_client(problem: str) -> None:
    """Raise `problem` if huggingface_hub is not installed, as in a deployment that only loads directories."""
    if not find_spec("huggingface_hub"):
        raise ClipDistillError(f"{problem}. Run `pip install huggingface_hub`.")


def get_public_name(name: str) -> str | None:
    """Return `name` without its source prefix, or None if it is a local path or ARCHITECTURE[:TAG]:FILE."""
    name = strip_source_prefix(name)
    suffixes = [name[match.end() :] for match in re.finditer("^|:", name)]
    return None if any(map(is_local_path, suffixes)) else name


def find_weight_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    """Return the files in `directory` for the first of `patterns` that matches any, or an empty list."""
    return next(filter(None, (sorted(directory.glob(pattern)) for pattern in patterns)), [])


def resolve_model_directory(name: str, prefer_open_clip: bool = False) -> Path:
    """Return the directory with a model's config and weights, downloading one format of the weights if needed.

    Args:
        name: A directory or a hub name, optionally with a source prefix.
        prefer_open_clip: Whether to download open_clip's weights from a repository that has open_clip's config.
    """
    name = strip_source_prefix(name)
    if Path(name).expanduser().is_dir():
        return _find_config_directory(Path(name).expanduser())
    if is_local_path(name) or name.startswith((".", "/", "~")):
        raise ClipDistillError(f"{name} is not a directory. {_NAME_HINT}")
    with _explain_download_errors(name):
        return _download_model(name, prefer_open_clip)


def download_if_marked(repository: str, marker_names: Sequence[str]) -> Path | None:
    """Download the top-level files of `repository` if one is named in `marker_names`, and otherwise return None."""
    from huggingface_hub import snapshot_download

    with _explain_download_errors(repository):
        # huggingface_hub warns if no file matches, and every teacher has a config.
        snapshot = Path(snapshot_download(repository, allow_patterns=[*marker_names, *_CONFIG_PATTERNS]))
        if not any((snapshot / name).exists() for name in marker_names):
            return None
        return Path(snapshot_download(repository, revision=snapshot.name, ignore_patterns="*/*"))


@contextmanager
def _explain_download_errors(name: str) -> Iterator[None]:
    with (
        wrap_errors(f"Cannot find the model {name}", f"{_NAME_HINT} For a private repository, {_TOKEN_HINT}."),
        explain_gated_repository(name),
        limit_hub_timeouts(),
    ):
        yield


def _find_config_directory(root: Path) -> Path:
    for directory in (root, *(root / name for name in _MODEL_SUBDIRECTORIES)):
        if (directory / "config.json").exists() or (directory / OPEN_CLIP_CONFIG_NAME).exists():
            return directory
    return root


def _download_model(repository: str, prefer_open_clip: bool) -> Path:
    from huggingface_hub import snapshot_download

    snapshot = Path(snapshot_download(repository, allow_patterns=_METADATA_PATTERNS))
    directory = _find_config_directory(snapshot)
    # The other library's names come last: open_clip also reads model.safetensors, and timm reads open_clip's files.
    if prefer_open_clip and (directory / OPEN_CLIP_CONFIG_NAME).exists():
        patterns = [*OPEN_CLIP_WEIGHT_PATTERNS, *TRANSFORMERS_WEIGHT_PATTERNS]
    else:
        patterns = [*TRANSFORMERS_WEIGHT_PATTERNS, *OPEN_CLIP_WEIGHT_PATTERNS]
    for pattern in patterns:
        # The snapshot is named after its commit. With that revision, the file listing comes from the cache.
        relative_pattern = (directory.relative_to(snapshot) / pattern).as_posix()
        snapshot_download(repository, revision=snapshot.name, allow_patterns=[*_METADATA_PATTERNS, relative_pattern])
        # Only this pattern is known to be complete. Another may match the shards of an interrupted download.
        if find_weight_files(directory, [pattern]):
            break
    return directory


def load_pretrained_transformer(directory: Path, name: str) -> Any:
    """Load a transformers model in fp32. Weights that transformers would initialize randomly are an error."""
    import torch
    from transformers import AutoModel

    # Without ignore_mismatched_sizes, transformers raises an error that only refers to its log for the keys.
    model, loading_info = AutoModel.from_pretrained(
        directory, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if mismatched := sorted(loading_info["mismatched_keys"]):
        key, stored_shape, expected_shape = mismatched[0]
        raise ClipDistillError(
            f"{name} has the wrong shape for {len(mismatched)} of its weights: {key} is {list(stored_shape)}, and "
            f"config.json requires {list(expected_shape)}. Use the config.json that was saved with the checkpoint."
        )
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
        problem = f"{name} lacks {len(missing)} of its weights, such as {missing[0]}"
        if unexpected := sorted(loading_info["unexpected_keys"]):
            problem += f", and has {len(unexpected)} with unexpected keys, such as {unexpected[0]}"
        raise ClipDistillError(f"{problem}. Use a complete checkpoint, as `save_pretrained` writes it.")
    return model
