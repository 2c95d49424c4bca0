"""The recipe schema: every setting of a run, merged from YAML files and overrides."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
import yaml
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, PrivateAttr, ValidationError, model_validator
from pydantic.fields import FieldInfo

from clip_distill.config.base import ConfigSection, OneOrMore, UserPath
from clip_distill.config.data import ReadingConfig, SplitConfig
from clip_distill.config.exporting import ExportConfig
from clip_distill.config.labels import CleaningConfig, LabelConfig
from clip_distill.config.report import ReportConfig
from clip_distill.config.students import PruningConfig, RoutingConfig
from clip_distill.config.training import AugmentationConfig, BalanceConfig, LossConfig, TrainingConfig
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.filesystem import STUDENT_CONFIG_NAME
from clip_distill.recipes.loading import find_student_directory
from clip_distill.recipes.suggestions import normalize_key, suggest_keys
from clip_distill.students.presets import (
    AUTO_STUDENT,
    REDUCED_TEACHER_TOWER,
    STUDENT_PRESETS,
    TEACHER_TOWER,
    get_preset_defaults,
)

_BUDGET_KEYS = ("minutes", "epochs", "steps")
_TOWER_KEYS = ("image_model", "image_size", "text_model")

PathList = Annotated[list[UserPath], OneOrMore]
ModelName = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


def get_default_cache_directory() -> Path:
    """Return $CLIP_DISTILL_CACHE, or else the platform's user cache directory."""
    return Path(os.environ.get("CLIP_DISTILL_CACHE") or platformdirs.user_cache_dir("clip-distill"))


class Recipe(ReadingConfig):
    """The complete configuration. Commands pass each component only the section that it needs."""

    data: PathList = []
    """A directory or a table of images, with or without captions. May be repeated."""
    val: PathList = []
    """The validation data for the report. By default a part of --data is held out."""
    texts: UserPath | None = None
    """A file of texts, such as a search log. They train the text tower and pseudo-label uncaptioned images."""
    image_vectors: UserPath | None = None
    """Precomputed teacher image embeddings: Parquet with the columns id and vector, or a .npy with a .txt of ids."""
    out: UserPath | None = None
    """The run directory. The same command resumes from it."""
    teacher: ModelName = "google/siglip-base-patch16-224"
    """A transformers or open_clip model: a hub name, a directory, ARCHITECTURE:TAG or ARCHITECTURE[:TAG]:FILE."""
    student: str = "default"
    """auto chooses. From best to fastest: accurate, balanced, default, tiny. text-only keeps the teacher's images."""
    image_model: ModelName | None = None
    """The image backbone: a timm model, DINOv2 from transformers, `reduced-teacher`, or `teacher` to keep it frozen."""
    image_size: int | None = Field(default=None, ge=16)
    """The image tower's resolution. By default the backbone's own, half the teacher's, or 8 x 8 patches for DINOv2."""
    text_model: ModelName | None = None
    """The text backbone: a transformers text encoder's name or directory, or `teacher` to start from the teacher's."""
    pretrained: bool = True
    """Load pretrained weights into both backbones. false initializes them randomly."""
    architecture: ModelName | None = None
    """Train from random weights: small-resnet, small-vit, an open_clip name such as ViT-B-32, or a JSON file."""
    init: UserPath | None = None
    """Initialize from an earlier run's student, instead of from the backbones."""
    minutes: PositiveFloat | None = None
    """The time budget for teacher inference and training. It excludes reading the data and evaluation."""
    epochs: PositiveFloat | None = None
    """Epochs for each tower, instead of --minutes. A joint phase that follows runs half as many."""
    steps: PositiveInt | None = None
    """The total number of optimizer steps, instead of --minutes."""
    cache: UserPath = Field(default_factory=get_default_cache_directory)
    """The embedding cache, shared by all runs. By default $CLIP_DISTILL_CACHE or the user's cache directory."""
    teacher_share: float = Field(default=0.5, gt=0, lt=1)
    """The maximum fraction of --minutes for teacher inference."""
    teacher_pass: Literal["auto", "exact", "int8"] = "auto"
    """What embeds the training data. auto uses the teacher's int8 graph on a CPU if the exact teacher is too slow."""
    max_tokens: int = Field(default=64, ge=4)
    """The student's maximum sequence length, in tokens."""
    threads: PositiveInt | None = None
    """CPU threads per process. By default the cores are divided among the processes."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The device that models run on. auto is a GPU if there is one, and the CPU for an export."""
    min_kept: float | None = Field(default=None, gt=0, le=1)
    """Exit with status 2 unless each model retains this fraction of the teacher's score, such as 0.9."""
    max_latency_ms: PositiveFloat | None = None
    """With --student auto, the most milliseconds that each exported tower may take for one item on this CPU."""
    max_size_mb: PositiveFloat | None = None
    """With --student auto, the most megabytes that both exported towers may take together."""
    deploy: Literal["both", "text", "image"] = "both"
    """The student towers that --min-kept evaluates. text and image pair one with the teacher's other tower."""
    log_with: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], OneOrMore] = []
    """Experiment trackers that also receive the training metrics."""
    split: SplitConfig = SplitConfig()
    label: LabelConfig = LabelConfig()
    clean: CleaningConfig = CleaningConfig()
    balance: BalanceConfig = BalanceConfig()
    loss: LossConfig = LossConfig()
    augment: AugmentationConfig = AugmentationConfig()
    prune: PruningConfig = PruningConfig()
    route: RoutingConfig = RoutingConfig()
    train: TrainingConfig = TrainingConfig()
    export: ExportConfig = ExportConfig()
    report: ReportConfig = ReportConfig()
    _overrides: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if sum(getattr(self, key) is not None for key in _BUDGET_KEYS) > 1:
            raise ValueError("set only one of minutes, epochs and steps")
        if self.student not in STUDENT_PRESETS:
            raise ValueError(
                f"unknown student {self.student!r}: choose one of {', '.join(STUDENT_PRESETS)}, "
                "or set the backbones with --image-model and --text-model"
            )
        if self.student != AUTO_STUDENT and (self.max_latency_ms or self.max_size_mb):
            raise ValueError(f"max_latency_ms and max_size_mb need student auto, got {self.student!r}")
        if self.student == AUTO_STUDENT and not self.pretrained:
            raise ValueError("student auto chooses among pretrained towers, so leave out pretrained")
        if not any(self.train.phases.values()):
            raise ValueError(f"train.phases needs a phase with a fraction above 0, got {self.train.phases}")
        model_keys = [key for key in ("init", "architecture", "image_model", "text_model") if getattr(self, key)]
        if len(model_keys) > 1 and model_keys[0] in ("init", "architecture"):
            raise ValueError(f"{model_keys[0]} decides both towers, so leave out {model_keys[1]}")
        if self.image_size and (self.init or self.architecture or self.backbones[0] is None):
            raise ValueError("image_size needs a new image backbone, or --image-model reduced-teacher")
        if not self.pretrained and self.backbones[0] == REDUCED_TEACHER_TOWER:
            raise ValueError("a reduced teacher starts from the teacher's weights, so leave out pretrained")
        return self

    @property
    def overrides(self) -> dict[str, Any]:
        """The values that the caller or a recipe file set, by dotted key. All other values are defaults."""
        return self._overrides

    @property
    def from_scratch(self) -> bool:
        """Whether training starts from random weights."""
        return not self.init and bool(self.architecture or not self.pretrained)

    @property
    def chooses_towers(self) -> bool:
        """Whether a new run starts with the search of `--student auto`."""
        return self.student == AUTO_STUDENT and not (self.init or self.architecture)

    @property
    def follows_teacher(self) -> bool:
        """Whether a loss term aligns the student with the teacher's embedding space.

        The joint phase's contrastive and KL terms only compare the student's two towers, so they do not.
        """
        has_single_tower_phase = any(fraction for phase, fraction in self.train.phases.items() if phase != "joint")
        loss = self.loss
        return bool(has_single_tower_phase or loss.cosine or loss.bank or loss.interactive or loss.custom)

    @property
    def backbones(self) -> tuple[str | None, str]:
        """The names of the image and text backbones. The first is None if the teacher's image tower is kept."""
        image_backbone, text_backbone = STUDENT_PRESETS[self.student]
        image_backbone = self.image_model or image_backbone
        return None if image_backbone == TEACHER_TOWER else image_backbone, self.text_model or text_backbone

    @property
    def text_only(self) -> bool:
        """Whether the student's image tower is the teacher's, frozen."""
        if self.init:  # a run can resume after its `init` student was deleted, so a missing file is no error here
            config_path = find_student_directory(self.init) / STUDENT_CONFIG_NAME
            with wrap_errors(f"Cannot read {config_path}", "Copy the whole student directory from its run again."):
                return config_path.exists() and "library" in json.loads(config_path.read_bytes()).get("image", {})
        return self.backbones[0] is None and not self.architecture


def iterate_fields(section: type[ConfigSection] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting in `section`, recursively."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, ConfigSection):
            yield from iterate_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested sections to dotted keys. An unknown key raises a `ClipDistillError` with suggestions."""
    valid_keys = dict(iterate_fields())
    flattened = {}
    for name, value in settings.items():
        key = prefix + normalize_key(str(name))
        if key in valid_keys:
            flattened[key] = value
        elif isinstance(value, Mapping | None) and any(valid_key.startswith(f"{key}.") for valid_key in valid_keys):
            flattened |= flatten_settings(value or {}, f"{key}.")
        else:
            suggestions = " or ".join(map(repr, suggest_keys(key, valid_keys)))
            fix = f"Did you mean {suggestions}?" if suggestions else "`clip-distill run --help` lists the keys."
            raise ClipDistillError(f"Unknown recipe key {key!r}. {fix}")
    return flattened


def make_recipe(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, Any], base_recipe: str | None = None
) -> Recipe:
    """Merge up to three layers of settings into a validated recipe.

    A layer that sets one of minutes, epochs and steps discards the training budget of the layers below it.

    Args:
        source: A packaged recipe's name, or the path of a YAML file.
        overrides: Nested or dotted keys, which take precedence over `source`.
        base_recipe: The name of a packaged base recipe, which has the lowest precedence.
    """
    merged: dict[str, Any] = {}
    for layer in map(
        flatten_settings, [*(_read_recipe_file(name) for name in (base_recipe, source) if name), overrides]
    ):
        if any(layer.get(key) is not None for key in _BUDGET_KEYS):
            merged = {key: value for key, value in merged.items() if key not in _BUDGET_KEYS}
        merged |= layer
    # A tower key that is None is unset, so that `student: auto` can choose its value.
    return build_recipe(
        {key: value for key, value in merged.items() if value is not None or key not in _TOWER_KEYS}, {}
    )


def build_recipe(overrides: dict[str, Any], defaults: Mapping[str, Any]) -> Recipe:
    """Validate `overrides` on top of `defaults`, which replace the schema's and the preset's. Keys are dotted."""
    nested: dict[str, Any] = {}
    for key, value in {**get_preset_defaults(overrides), **defaults, **overrides}.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        recipe = Recipe(**nested)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        key, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        problem = f"Bad value {error['input']!r} for {key}" if key else "Invalid recipe"
        raise ClipDistillError(f"{problem}: {message[0].lower()}{message[1:]}.") from None
    recipe._overrides = overrides
    if recipe.text_only:
        return recipe.model_copy(update={"train": recipe.train.model_copy(update={"phases": {"text": 1.0}})})
    return recipe


def _read_recipe_file(source: str | os.PathLike[str]) -> Mapping[str, Any]:
    packaged_paths = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
    path = packaged_paths.get(str(source), Path(source))
    with wrap_errors(f"Cannot read the recipe {source}", f"Pass a YAML file or one of: {', '.join(packaged_paths)}."):
        settings = yaml.safe_load(path.read_bytes()) or {}
        if not isinstance(settings, dict):
            raise ValueError(f"expected a mapping of `key: value` lines, got {type(settings).__name__}")
    return settings
