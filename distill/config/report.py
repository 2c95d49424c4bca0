"""The `report` section of a recipe."""

from typing import Literal

from pydantic import PositiveInt

from clip_distill.config.base import ConfigSection, UserPath


class ReportConfig(ConfigSection):
    gallery: PositiveInt = 1000
    """The number of images that you search. The retention on a smaller holdout is estimated for this size."""
    drift: UserPath | None = None
    """Out-of-domain images, to show how the student generalizes. They do not affect the recommendation."""
    teacher_int8: bool = True
    """Compare with the teacher's own int8 export. A run with no export skips it."""
    device: Literal["cpu", "cuda", "mps"] = "cpu"
    """The device type that the models are timed on. Use the one that you will deploy on."""
    samples: PositiveInt = 30
    """The number of single items to time for each tower. A tower that takes over 25 ms gets fewer."""
    memory: bool = True
    """Measure each model's resident memory in a separate process."""
    reuse: bool = True
    """Reuse the embeddings, timings and memory that an earlier report measured for the same models and hardware."""
