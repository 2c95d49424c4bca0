"""Field types and the base class of the config sections."""

from os import PathLike
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | PathLike) else value)


class ConfigSection(BaseModel):
    """An immutable section that rejects unknown keys. A field's docstring is its command-line help."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
