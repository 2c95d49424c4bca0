"""The state that is passed to every reader."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clip_distill.config.data import ReadingConfig
from clip_distill.data.validation import Problems


@dataclass(frozen=True)
class ReaderContext:
    config: ReadingConfig
    cache_directory: Path
    classes: dict[str, str]
    """The class names in `--classes`, by the `get_class_key` of their directory names."""
    log_layout: Callable[[str], None]
    """Receives the lines that describe a source's detected layout and its skipped files."""
    with_metadata: bool = False
    """Whether to fill `Row.metadata`."""
    problems: Problems = field(default_factory=dict)

    def add_problems(self, category: str, occurrences: Sequence[str]) -> None:
        if occurrences:
            self.problems.setdefault(category, []).extend(occurrences)
