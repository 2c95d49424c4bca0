"""The `benchmark` command."""

from pathlib import Path
from typing import Any

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.directory import is_export
from clip_distill.recipes.loading import ModelSource, resolve_model


def benchmark(
    export: ModelSource, /, threads: int | None = None, device: str = "cpu", samples: int = 100
) -> dict[str, Any]:
    """Time each tower of an export on this machine, on synthetic photos and short queries. torch is not imported.

    Args:
        export: An export's directory or hub name, or a run directory for its export.
        threads: The number of CPU threads. By default all cores are used.
        device: `cpu`, or another execution provider of ONNX Runtime, as in `load`.
        samples: The number of single items to time for each tower. A slow tower gets fewer.

    Returns:
        `cpu`, `threads`, `runtime` and `towers`. A tower has its variant as `form`, and the keys that it has in
        report.json: `bytes`, `samples`, `batch`, and timings with preprocessing (`whole`) and without (`model`).
    """
    for name, value in {"threads": threads, "samples": samples}.items():
        if value is not None and value < 1:
            raise ClipDistillError(f"{name} must be at least 1, got {value}.")
    root = Path(resolve_model(export)).expanduser()
    directory = next(filter(is_export, (root, root / "export")), None)
    if directory is None:
        raise ClipDistillError(f"{export} is not an export. Pass the directory that `clip-distill export` wrote.")
    from clip_distill.recipes.export_benchmark import benchmark_export

    return benchmark_export(directory, "cpu" if device == "auto" else device, threads, samples)
