"""A teacher's image tower. It is below `teachers` because a text-only student contains one, and loads it offline."""

from typing import Any, Self

from torch import Tensor, nn

from clip_distill.models.towers import ImageTower
from clip_distill.runtime.preprocessing import PreprocessConfig

PLACEHOLDER_TEXT_CONFIG = {"vocab_size": 2, "width": 8, "heads": 1, "layers": 1}
"""A minimal open_clip `text_cfg`, for a model of which only the image tower is needed."""


class TeacherImageTower(ImageTower):
    """The fixed-resolution image tower of a transformers or open_clip model."""

    def __init__(
        self, encoder: nn.Module, projection: nn.Module, preprocess: PreprocessConfig, architecture: dict[str, Any]
    ) -> None:
        super().__init__(preprocess)
        self.encoder, self.projection, self.architecture = encoder, projection, architecture

    @classmethod
    def from_transformers(cls, model: Any, preprocess: PreprocessConfig) -> Self:
        """Wrap the image layers of a CLIP or SigLIP `model`."""
        architecture = {"library": "transformers", "config": strip_private_keys(model.config.to_dict())}
        return cls(model.vision_model, getattr(model, "visual_projection", nn.Identity()), preprocess, architecture)

    @classmethod
    def from_open_clip(cls, model: Any, preprocess: PreprocessConfig, config: dict[str, Any]) -> Self:
        """Wrap the image layers of `model`. `config` is open_clip's config of the whole model."""
        image_config = {key: config[key] for key in ("embed_dim", "vision_cfg", "quick_gelu") if key in config}
        return cls(model.visual, nn.Identity(), preprocess, {"library": "open_clip", "config": image_config})

    @classmethod
    def from_architecture(cls, architecture: dict[str, Any], preprocess: PreprocessConfig) -> Self:
        """Build the tower with random weights. Both libraries also build a text tower, so that one is minimal."""
        config = architecture["config"]
        if architecture["library"] == "open_clip":
            import open_clip

            vision_config = {**config["vision_cfg"], "timm_model_pretrained": False}
            model = open_clip.CLIP(**{**config, "vision_cfg": vision_config}, text_cfg=PLACEHOLDER_TEXT_CONFIG)
            return cls.from_open_clip(model, preprocess, config)
        from transformers import AutoConfig, AutoModel

        config = {**config, "text_config": {**config["text_config"], "num_hidden_layers": 1}}
        return cls.from_transformers(AutoModel.from_config(AutoConfig.for_model(**config)), preprocess)

    def project(self, *inputs: Tensor) -> Tensor:
        output = self.encoder(self.normalize_pixels(*inputs))
        if isinstance(output, tuple):  # CoCa also returns its patch tokens
            output = output[0]
        return self.projection(output if isinstance(output, Tensor) else output.pooler_output)


def strip_private_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return a transformers `config` without its private keys, which hold the path that it was loaded from."""
    public = {key: value for key, value in config.items() if not str(key).startswith("_")}
    return {key: strip_private_keys(value) if isinstance(value, dict) else value for key, value in public.items()}
