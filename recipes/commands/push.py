"""The `push` command."""

import json
from pathlib import Path
from typing import Any

from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.exporting.directory import is_export
from clip_distill.filesystem import STUDENT_CONFIG_NAME
from clip_distill.logging import logger
from clip_distill.models.hub import is_repository_name, require_hub_client
from clip_distill.recipes.loading import ModelSource, find_student_directory


def push(directory: ModelSource, repository: str, /, public: bool = False, dry_run: bool = False) -> dict[str, Any]:
    """Upload a student or an export, with a model card, to the Hugging Face Hub. No other file is uploaded.

    Args:
        directory: An export, a student, or a run directory for its student.
        repository: `OWNER/NAME`. It is created if needed, and the model of an earlier push is replaced.
        public: Whether the repository is public. An existing repository must have this visibility already.
        dry_run: List the files without contacting the hub.

    Returns:
        `files`, the paths in the repository, and its `url`, which is None in a dry run.
    """
    if not is_repository_name(repository):
        raise ClipDistillError(f"repository must have the form OWNER/NAME, got {repository!r}.")
    require_hub_client("push needs huggingface_hub")
    from clip_distill.exporting.hub_upload import CARD_NAME, EXPORT_FILES, STUDENT_FILES, upload_model
    from clip_distill.exporting.model_card import render_hub_card
    from clip_distill.runtime.onnx_encoder import load_export, read_manifest

    if is_export(directory):
        kind, root = "export", Path(directory).expanduser()
        load_export(root)  # raises if a graph is truncated or belongs to another export
        if not any((root / name).exists() for name in ("image.onnx", "text.onnx")):
            raise ClipDistillError(f"{root} has neither image.onnx nor text.onnx. Copy the whole export again.")
        config, names = read_manifest(root), [name for name in EXPORT_FILES if (root / name).is_file()]
    else:
        kind, root, names = "student", find_student_directory(directory), list(STUDENT_FILES)
        fix = "Pass an export, a student or the directory of a finished run."
        if missing_names := [name for name in names if not (root / name).is_file()]:
            raise ClipDistillError(f"{directory} has no export.json and no {missing_names[0]}. {fix}")
        with wrap_errors(f"Cannot read {root / STUDENT_CONFIG_NAME}", fix):
            config = json.loads((root / STUDENT_CONFIG_NAME).read_bytes())

    files: dict[str, Path | bytes] = {name: root / name for name in names}
    files[CARD_NAME] = render_hub_card(root, config, repository, download_cards=not dry_run).encode()
    megabytes = sum((root / name).stat().st_size for name in names) / 1e6
    logger.info(
        f"{'Would upload' if dry_run else 'Uploading'} the {kind} in {root} ({megabytes:,.1f} MB) "
        f"to the {'public' if public else 'private'} repository {repository}:\n  " + "\n  ".join(sorted(files))
    )
    return {"files": sorted(files), "url": None if dry_run else upload_model(files, repository, public)}
