"""Configuration of pseudo-labeling and data filtering."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from clip_distill.config.base import ConfigSection, OneOrMore


class LabelConfig(ConfigSection):
    templates: list[Annotated[str, Field(pattern=r"\{\}")]] = Field(
        default=["{}", "a photo of a {}.", "a picture of the {}", "a close-up of a {}", "an image that shows {}"],
        min_length=1,
    )
    """Prompt templates, with {} for the class name. Their embeddings are averaged."""
    top: PositiveInt = 5
    """Maximum number of texts or classes that the teacher pairs with an image (top-k)."""
    vocabulary: PositiveInt = 14_000
    """Maximum number of built-in vocabulary entries to embed. A small --minutes or --steps embeds fewer."""
    sentences: NonNegativeInt = 3
    """Number of sentences generated per image from its nearest vocabulary phrases."""
    captioned: bool = False
    """Also pseudo-label images that have captions."""


class CleaningConfig(ConfigSection):
    mismatched: Literal["keep", "weigh", "drop"] = "keep"
    """Keep, down-weight or drop a pair whose text the teacher matches better with many unrelated images."""
    duplicates: bool = False
    """Merge each cluster of near-duplicate images into one image with all their texts."""
    associations: NonNegativeInt = 0
    """Number of the strongest associations between a caption word and a visual concept to write to a CSV file."""
    exclude: Annotated[list[str], OneOrMore] = []
    """Exclude captions that contain WORD, or with WORD=CONCEPT only those of images that show CONCEPT."""
