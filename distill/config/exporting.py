"""The `export` section of a recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from clip_distill.config.base import ConfigSection, OneOrMore

FormatName = Literal[
    "fastembed", "forms", "mobile", "open_clip", "safetensors", "sentence_transformers", "transformers_js", "triton"
]
"""The keys of `exporting.formats.registry.FORMATS`. Each also names a subdirectory of the export."""


class ExportConfig(ConfigSection):
    form: Literal["best", "fp32", "fp16", "int8", "int8-block", "none"] = "best"
    """The quantization variant. best selects a small one that keeps the recall. none makes a run skip its export."""
    tolerance: NonNegativeFloat = 1.0
    """The largest drop in mean recall, in points for both towers together, that best accepts."""
    extras: Annotated[list[FormatName], OneOrMore] = []
    """Additional formats: fastembed, forms (every benchmarked variant), mobile, open_clip, safetensors,
    sentence_transformers, transformers_js, triton."""
    mobile_tokens: int = Field(default=32, ge=4)
    """The fixed sequence length of the mobile text graph."""
