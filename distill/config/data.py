"""Configuration for reading and splitting datasets."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from clip_distill.config.base import ConfigSection, Fraction, OneOrMore, UserPath


class ReadingConfig(ConfigSection):
    image_column: str | None = None
    """The column of image paths. By default it is detected by name."""
    caption_column: str | None = None
    """The column or JSON field of captions. By default it is detected by name. `none` ignores all captions."""
    classes: UserPath | None = None
    """A file with one class name per line, or `imagenet`. The teacher labels uncaptioned images with these classes."""
    folders: Literal["auto", "classes", "ignore"] = "auto"
    """Whether subdirectory names are class names. auto uses them unless they are dates, numbers or generic names."""
    group: str | None = None
    """A column, such as a product ID. Rows with the same value stay in one split."""
    id_column: str | None = None
    """The column of your own IDs, such as a SKU, which an index returns instead of the image's path."""
    exclude: Annotated[list[str], OneOrMore] = []
    """Globs of files and directories to skip, such as '*.gif' or drafts."""
    image_root: UserPath | None = None
    """The base directory of a table's relative image paths. By default, the table's directory."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as cp1252."""
    max_unreadable: Fraction = 0.03
    """Fail if more than this fraction of the images is unreadable."""


class SplitConfig(ConfigSection):
    holdout: PositiveInt = 1000
    """The maximum size of the validation split. Without --val, 10% of the images are held out for the report."""
    selection: int = Field(default=250, ge=0)
    """The maximum size of the selection split: 5% of the images, to score phases and select quantization variants."""
