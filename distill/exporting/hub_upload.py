"""Replace the model in a repository of the hub, in one commit."""

from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.exporting.directory import EXPORT_FILE_PATHS
from clip_distill.filesystem import STUDENT_CONFIG_NAME
from clip_distill.models.hub import limit_hub_timeouts
from clip_distill.runtime.onnx_encoder import EXPORT_MANIFEST_NAME

CARD_NAME = "README.md"
STUDENT_FILES = (STUDENT_CONFIG_NAME, "model.safetensors", "tokenizer.json")
EXPORT_FILES = tuple(sorted(path.as_posix() for path in EXPORT_FILE_PATHS))
_NEW_REPOSITORY_FILES = {".gitattributes", CARD_NAME, "LICENSE"}


def upload_model(files: Mapping[str, Path | bytes], repository: str, public: bool) -> str:
    """Commit `files`, by their path in `repository`, and delete an earlier model's other files. Returns the URL."""
    api = HfApi()
    fix = "Check the name and the network, and run `hf auth login` or set HF_TOKEN to a token with write access."
    with wrap_errors(f"Cannot push to {repository}", fix), limit_hub_timeouts():
        url = api.create_repo(repository, private=not public, exist_ok=True)
        info = api.model_info(repository)
        remote_files = {sibling.rfilename for sibling in info.siblings or []}
        _require_visibility(repository, bool(info.private), public)
        _require_replaceable(repository, remote_files)
        stale_files = remote_files & {*STUDENT_FILES, *EXPORT_FILES} - set(files)
        operations: list[CommitOperation] = [CommitOperationDelete(name) for name in sorted(stale_files)]
        operations += [CommitOperationAdd(name, content) for name, content in files.items()]
        # With `parent_commit`, the hub rejects the commit if another push has changed the files since the listing.
        api.create_commit(repository, operations, commit_message="Upload with clip-distill", parent_commit=info.sha)
    return str(url)


def _require_visibility(repository: str, is_private: bool, public: bool) -> None:
    if not is_private and not public:
        raise ClipDistillError(
            f"The repository {repository} is public, so nothing was uploaded. "
            "Pass --public to publish the model there, or choose another repository."
        )
    if is_private and public:
        raise ClipDistillError(
            f"The repository {repository} is private, and --public would also publish its history. "
            "Omit --public, or change the visibility in the repository's settings."
        )


def _require_replaceable(repository: str, remote_files: set[str]) -> None:
    other_files = remote_files - _NEW_REPOSITORY_FILES
    if other_files and other_files.isdisjoint({STUDENT_CONFIG_NAME, EXPORT_MANIFEST_NAME}):
        raise ClipDistillError(
            f"The repository {repository} contains {min(other_files)}, and no student or export. "
            "Choose a new or an empty repository."
        )
