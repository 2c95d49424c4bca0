"""`clip-distill classify`."""

import os
from pathlib import Path
from typing import Any

import clip_distill
from clip_distill.cli.declaration import INFERENCE_KEYS, JSON_OPTION, MODEL_ARGUMENT, Command
from clip_distill.cli.output import print_row
from clip_distill.errors import ClipDistillError


def execute_command(model: str, paths: list[str], /, json: bool = False, **options: Any) -> int:
    from clip_distill.data.listing import scan_directory
    from clip_distill.data.paths import is_image_path

    image_paths = []
    for path in paths:
        matches = [path]
        if os.path.isdir(path):
            matches = list(filter(is_image_path, scan_directory(Path(path), options.get("exclude", ())).files))
        if not matches:
            raise ClipDistillError(f"The directory {path} holds no images. Check the path.")
        image_paths += matches
    for image_path, hits in zip(image_paths, clip_distill.classify(model, image_paths, **options), strict=True):
        for hit in hits:
            print_row({"image": image_path, "class": hit.id, "score": hit.score}, json)
    return 0


COMMAND = Command(
    summary="Classify images by the class names in --classes, or by the example images in --examples.",
    usage="MODEL IMAGE... --classes FILE [options]",
    arguments={
        **MODEL_ARGUMENT,
        "IMAGE": {"nargs": "+", "help": "Image files, or directories of them."},
        "--classes": {"metavar": "FILE", "help": "A file of class names, one per line, or `imagenet`."},
        "--examples": {"metavar": "DIR", "help": "A directory with one subdirectory of example images per class."},
        "--top": {"type": int, "metavar": "N", "help": "The number of classes per image. [1]"},
        **JSON_OPTION,
    },
    shown_keys=[*INFERENCE_KEYS, "label.templates", "exclude", "encoding", "cache"],
    execute=execute_command,
)
