"""Config sections for building a student."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from clip_distill.config.base import ConfigSection


class PruningConfig(ConfigSection):
    layers: PositiveInt | None = None
    """Number of text tower layers to keep. The default depends on --student, and is all with --text-model."""
    width: float = Field(default=1.0, gt=0, le=1)
    """Fraction of the text tower's feed-forward units to keep. Defaults to 1 with --text-model or --prune.layers."""
    vocabulary: NonNegativeInt | None = None
    """Number of vocabulary tokens to keep, in addition to single characters and special tokens."""
    padding: PositiveInt = 10
    """Padding positions that --text-model teacher computes for SigLIP, for an empty text."""
    padding_stride: PositiveInt = 1
    """It computes one more for each this many tokens. 3 is faster on long texts, and less accurate."""
    image_layers: PositiveInt | None = None
    """Number of a ViT image tower's layers to keep."""
    image_heads: PositiveInt | None = None
    """Number of attention heads to keep in each of those layers."""
    image_units: PositiveInt | None = None
    """Number of MLP units to keep in each of those layers."""

    @property
    def image_limits(self) -> tuple[int | None, int | None, int | None]:
        return self.image_layers, self.image_heads, self.image_units

    @property
    def prunes_text_weights(self) -> bool:
        return bool(self.layers) or self.width < 1 or self.vocabulary is not None


class RoutingConfig(ConfigSection):
    enabled: bool = False
    """Also ship the teacher's text tower, for queries that the small one would get wrong. On for text-only."""
    max_error: PositiveFloat = 0.375
    """Route a query whose predicted error exceeds this fraction of the error of a constant, mean embedding."""
