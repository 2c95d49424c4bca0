"""The interface of a format module. Importing it loads no torch, so that `serve` can use the Triton format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from clip_distill.config.exporting import ExportConfig, FormatName
from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import Modality

if TYPE_CHECKING:
    from clip_distill.models.towers import DualEncoder


@dataclass(frozen=True)
class ExportContext:
    """The inputs of a format's writer."""

    model: DualEncoder
    config: ExportConfig
    export_directory: Path
    """A loadable export of the selected variants."""
    variants_directory: Path
    """Every benchmarked graph, as `<modality>.<variant>.onnx`. It is deleted after the writers have run."""
    fp32_graph_paths: Mapping[Modality, Path]


class ExportFormat(Protocol):
    """The names that each format module defines."""

    CARD_NOTE: str
    """The format's paragraph in the model card."""

    def require_supported(self, model: DualEncoder) -> object:
        """Raise `ClipDistillError` if the format cannot represent `model`. A run calls this before it trains."""

    def write_files(self, context: ExportContext, output_directory: Path) -> None:
        """Create `output_directory` and write the format into it."""


def create_refusal(name: FormatName, reason: str) -> ClipDistillError:
    """Return the error for a model that the format `name` cannot represent."""
    return ClipDistillError(f"{name} cannot express this model: {reason}. Remove {name} from --export.extras.")
