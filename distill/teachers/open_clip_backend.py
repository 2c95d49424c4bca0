"""The open_clip back end: a directory, a hub repository, or an architecture with a tag or a checkpoint."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import open_clip
from tokenizers import Tokenizer
from torch import Tensor, nn

from clip_distill.errors import ClipDistillError
from clip_distill.models import hub
from clip_distill.models.teacher_towers import TeacherImageTower
from clip_distill.models.towers import TextTower
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.teachers import portable_tokenizers
from clip_distill.teachers.teacher import Teacher, find_config_files

_RESIZE_MODES: dict[str, Literal["squash", "crop", "pad"]] = {
    "squash": "squash",
    "shortest": "crop",
    "longest": "pad",
}
_PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")


def _build_image_tower(model: Any, architecture: dict[str, Any]) -> TeacherImageTower:
    config = open_clip.get_model_preprocess_cfg(model)
    size = config["size"] if isinstance(config["size"], int) else config["size"][0]
    interpolation = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
    mean, std, resize_mode = tuple(config["mean"]), tuple(config["std"]), _RESIZE_MODES[config["resize_mode"]]
    preprocess = PreprocessConfig(size, mean, std, resize_mode, interpolation, round_crop_offset=True)
    return TeacherImageTower.from_open_clip(model, preprocess, architecture)


class _OpenClipTextTower(TextTower):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """Removes the other layers from `model`, because its text layers are not always a separate module."""
        super().__init__()
        model.visual = model.text_decoder = nn.Identity()
        self.model, self.tokenizer = model, tokenizer

    def prepare_inputs(self, items: Sequence[str]) -> tuple[Tensor, ...]:
        return (self.tokenizer(list(items)),)

    def get_portable_tokenizer(self) -> Tokenizer:
        return portable_tokenizers.convert_open_clip_tokenizer(self.tokenizer)

    def project(self, *inputs: Tensor) -> Tensor:
        return self.model.encode_text(*inputs)


def load_from_directory(directory: Path, name: str, cache_directory: Path | None) -> Teacher:
    """Load the model that `open_clip_config.json` in `directory` describes."""
    weight_files = hub.find_weight_files(
        directory, [*hub.OPEN_CLIP_WEIGHT_PATTERNS, *hub.TRANSFORMERS_WEIGHT_PATTERNS]
    ) or sorted(path for path in directory.iterdir() if path.suffix in (".safetensors", ".bin", ".pth"))
    model = _create_model(name, f"local-dir:{directory}")
    tokenizer = open_clip.get_tokenizer(f"local-dir:{directory}")
    config = json.loads((directory / hub.OPEN_CLIP_CONFIG_NAME).read_bytes())["model_cfg"]
    return Teacher(
        *_split_model(model, config, tokenizer),
        "open_clip",
        weight_files,
        find_config_files(directory),
        cache_directory,
    )


def load_from_architecture(architecture: str, weights: str, cache_directory: Path | None) -> Teacher:
    """Load `architecture` with `weights`: a pretrained `TAG`, a checkpoint `FILE`, or `TAG:FILE`.

    A checkpoint stores no preprocessing. It gets that of `TAG`, or else the one that the architecture's tags share.
    """
    tag, _, checkpoint = weights.partition(":")
    pretrained_config = open_clip.get_pretrained_cfg(architecture, tag)
    if pretrained_config and not checkpoint:
        weight_file = Path(open_clip.pretrained.download_pretrained(pretrained_config))
    else:
        weight_file = Path(checkpoint if pretrained_config else weights).expanduser()
    if not weight_file.is_file():
        tags = open_clip.list_pretrained_tags_by_model(architecture)
        raise ClipDistillError(
            f"open_clip has no weights {weights!r} for {architecture}. Specify {architecture}:CHECKPOINT_FILE"
            + (f", or a tag instead of the file: {', '.join(tags)}." if tags else ".")
        )
    # OpenAI's weights need QuickGELU, and open_clip only warns when the architecture lacks it.
    quick_gelu = bool(pretrained_config.get("quick_gelu"))
    model = _create_model(
        f"{architecture}:{weights}",
        architecture,
        pretrained=str(weight_file.absolute()),
        force_quick_gelu=quick_gelu,
        force_preprocess_cfg=pretrained_config or _find_shared_preprocessing(architecture, weights),
    )
    backend = f"open_clip {architecture} {quick_gelu}"
    config = open_clip.get_model_config(architecture) | ({"quick_gelu": True} if quick_gelu else {})
    return Teacher(
        *_split_model(model, config, open_clip.get_tokenizer(architecture)), backend, [weight_file], [], cache_directory
    )


def _find_shared_preprocessing(architecture: str, checkpoint: str) -> dict[str, Any]:
    """Return the preprocessing of all of `architecture`'s tags, or raise if they differ.

    With no tags it is empty, which selects the defaults that open_clip trains with.
    """
    tags_by_values: dict[tuple[Any, ...], list[str]] = {}
    for tag in open_clip.list_pretrained_tags_by_model(architecture):
        config = open_clip.get_pretrained_cfg(architecture, tag)
        tags_by_values.setdefault(tuple(map(config.get, _PREPROCESS_KEYS)), []).append(tag)
    if len(tags_by_values) > 1:
        groups = "; ".join(
            f"{', '.join(tags)} (mean {mean[0]:.2f}, {interpolation}, {resize_mode})"
            for (mean, _, interpolation, resize_mode), tags in tags_by_values.items()
        )
        raise ClipDistillError(
            f"The tags of {architecture} differ in their preprocessing, and {checkpoint} does not record its own. "
            f"Specify {architecture}:TAG:{checkpoint}, with the tag that it was trained from or like: {groups}."
        )
    return dict(zip(_PREPROCESS_KEYS, next(iter(tags_by_values), ()), strict=False))


def _create_model(name: str, model_name: str, **options: Any) -> Any:
    """Call `open_clip.create_model`. `name` appears in the error for a checkpoint of another architecture."""
    try:
        return open_clip.create_model(model_name, require_pretrained=True, **options)
    except RuntimeError as error:
        heading, *details = str(error).splitlines() or [""]
        if "in loading state_dict" not in heading:
            raise
        # torch lists every key, which can take tens of kilobytes: the missing, the unexpected, then a line per shape.
        cause = " ".join(textwrap.shorten(line, 240, placeholder=" ...") for line in details[:3])
        raise ClipDistillError(
            f"The weights of {name} do not match its architecture ({cause}). "
            "Specify the architecture that the checkpoint was trained with."
        ) from error


def _split_model(
    model: Any, architecture: dict[str, Any], tokenizer: Any
) -> tuple[TeacherImageTower, _OpenClipTextTower, float]:
    """Return the image tower, the text tower and the logit scale."""
    return (
        _build_image_tower(model, architecture),
        _OpenClipTextTower(model, tokenizer),
        model.logit_scale.detach().exp().item(),
    )
