"""A loaded model in a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clip_distill.data.dataset import PairDataset
from clip_distill.eval.report.schema import VariantBenchmark
from clip_distill.runtime.encoder import BatchedEncoder, FloatArray


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    """The label in the report. It is never a path, so the report can be shared."""
    source: str
    """The path or hub name that it was loaded from."""
    encoder: BatchedEncoder
    embed_images: Callable[[PairDataset], FloatArray]
    """This and `embed_texts` may read a cache instead of running `encoder`."""
    embed_texts: Callable[[Sequence[str]], FloatArray]
    base_models: dict[str, str | None]
    """The hub models that it derives from, by role. A local model is None."""
    content_id: str
    """Identifies its files, so equal ids have equal embeddings in one precision."""
    run_directory: Path | None = None
    variant_benchmark: VariantBenchmark | None = None
    """Only an export has one."""

    @property
    def is_student(self) -> bool:
        """Whether it is a student or a student's export."""
        return "text" in self.base_models

    @property
    def is_locally_trained(self) -> bool:
        return self.run_directory is not None or self.is_student

    @property
    def description(self) -> str:
        roles = ("image", "text") if self.is_student else ("teacher",)
        names = " and ".join(dict.fromkeys(self.base_models[role] or "a local model" for role in roles))
        if not self.variant_benchmark:
            return names
        variants = self.variant_benchmark["kept"]
        return f"{names} as ONNX, image in {variants['image']} and text in {variants['text']}"
