"""The transformers back end: CLIP, SigLIP and SigLIP 2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

from clip_distill.errors import ClipDistillError
from clip_distill.models.hub import TRANSFORMERS_WEIGHT_PATTERNS, find_weight_files, load_pretrained_transformer
from clip_distill.models.teacher_towers import TeacherImageTower
from clip_distill.models.towers import ImageTower, TextTower
from clip_distill.runtime.preprocessing import ImageInput, PreprocessConfig, open_image
from clip_distill.teachers import portable_tokenizers
from clip_distill.teachers.teacher import Teacher, find_config_files


class _NaFlexImageTower(ImageTower):
    """SigLIP 2's NaFlex models preserve an image's aspect ratio, and take a padded sequence of patches."""

    def __init__(self, model: Any, processor: Any) -> None:
        size = processor.patch_size * round(processor.max_num_patches**0.5)
        super().__init__(PreprocessConfig(size, tuple(processor.image_mean), tuple(processor.image_std)))
        self.encoder, self.processor = model.vision_model, processor

    def prepare_inputs(self, items: Sequence[ImageInput]) -> tuple[Tensor, ...]:
        images = [open_image(item, 2 * self.preprocess.size) for item in items]
        batch = self.processor(images=images, return_tensors="pt")
        return batch["pixel_values"], batch["pixel_attention_mask"], batch["spatial_shapes"]

    def project(self, *inputs: Tensor) -> Tensor:
        return self.encoder(*inputs).pooler_output


class _TransformersTextTower(TextTower):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.encoder = model.text_model
        self.projection = getattr(model, "text_projection", nn.Identity())
        self.tokenizer = tokenizer
        self.max_length = model.config.text_config.max_position_embeddings
        self.is_clip = model.config.model_type == "clip"

    def prepare_inputs(self, items: Sequence[str]) -> tuple[Tensor, ...]:
        # CLIP is causal and pools at the end of the text, so padding has no effect. SigLIP pools its last
        # position and was trained on lowercase text, padded to `max_length`, with no mask.
        batch = self.tokenizer(
            list(items) if self.is_clip else [text.lower() for text in items],
            padding="longest" if self.is_clip else "max_length",
            padding_side="right",
            max_length=self.max_length,
            truncation=True,
            return_tensors="pt",
        )
        return (batch["input_ids"],)

    def get_portable_tokenizer(self) -> Tokenizer:
        normalizers, pad_id = [] if self.is_clip else portable_tokenizers.LOWERCASE, self.tokenizer.pad_token_id
        return portable_tokenizers.convert_transformers_tokenizer(
            self.tokenizer, normalizers, self.max_length, not self.is_clip, pad_id
        )

    def project(self, *inputs: Tensor) -> Tensor:
        return self.projection(self.encoder(*inputs).pooler_output)


def load_from_directory(directory: Path, name: str, cache_directory: Path | None) -> Teacher:
    """Load the model in `directory`. `name` appears in error messages."""
    model_type = AutoConfig.from_pretrained(directory, trust_remote_code=False).model_type
    if model_type not in ("clip", "siglip", "siglip2"):
        raise ClipDistillError(f"{name} is a {model_type} model. Use a CLIP, SigLIP, SigLIP 2 or open_clip model.")
    model = load_pretrained_transformer(directory, name)
    processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers' fallback for missing files
        raise ClipDistillError(f"{name} has no tokenizer files. Save the processor in the model's directory.")
    image_tower = (
        _NaFlexImageTower(model, processor)
        if model_type == "siglip2"
        else TeacherImageTower.from_transformers(model, _read_preprocess_config(processor))
    )
    logit_scale = model.logit_scale.detach().exp().item()
    files = find_weight_files(directory, TRANSFORMERS_WEIGHT_PATTERNS), find_config_files(directory)
    return Teacher(
        image_tower, _TransformersTextTower(model, tokenizer), logit_scale, "transformers", *files, cache_directory
    )


def _read_preprocess_config(processor: Any) -> PreprocessConfig:
    center_crop = bool(getattr(processor, "do_center_crop", False) and processor.size.get("shortest_edge"))
    return PreprocessConfig(
        size=processor.crop_size["height"] if center_crop else processor.size["height"],
        mean=tuple(processor.image_mean),
        std=tuple(processor.image_std),
        resize_mode="crop" if center_crop else "squash",
        interpolation=Image.Resampling(processor.resample).name.lower(),
        resize_size=processor.size["shortest_edge"] if center_crop else None,
    )
