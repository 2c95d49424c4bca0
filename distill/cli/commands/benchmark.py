"""`clip-distill benchmark`."""

import json
from typing import Any

import clip_distill
from clip_distill.cli.declaration import Command

_ROW_FORMAT = "{:<6}{:>12}{:>10}{:>11}{:>9}{:>16}{:>9}{:>7}"


def execute_command(export: str, /, **options: Any) -> int:
    as_json = options.pop("json", False)
    result = clip_distill.benchmark(export, **options)
    print(json.dumps(result) if as_json else _format_result(result))
    return 0


def _format_result(result: dict[str, Any]) -> str:
    lines = [
        f"{result['cpu']}, threads: {result['threads'] or 'all cores'}, {result['runtime']}",
        _ROW_FORMAT.format("Tower", "Variant", "Size MB", "Median ms", "p95 ms", "Inference ms", "Items/s", "Batch"),
    ]
    for modality, tower in result["towers"].items():
        total = tower["whole"]
        values = tower["bytes"] / 1e6, total["p50_ms"], total["p95_ms"], tower["model"]["p50_ms"], total["per_second"]
        lines.append(_ROW_FORMAT.format(modality, tower["form"], *(f"{value:.1f}" for value in values), tower["batch"]))
    lines.append("Latency is for one 640 x 480 JPEG or one short query. Only Inference excludes preprocessing.")
    return "\n".join(lines)


COMMAND = Command(
    summary="Measure an export's latency and throughput on this machine. It needs no torch and no data.",
    usage="EXPORT [options]",
    arguments={
        "EXPORT": {"help": "An export's directory or hub name, or a run directory for its export."},
        "--threads": {"type": int, "metavar": "N", "help": "The number of CPU threads. [all cores]"},
        "--device": {"help": "cpu, or another execution provider of ONNX Runtime, such as cuda or coreml. [cpu]"},
        "--samples": {"type": int, "metavar": "N", "help": "The number of single items to time for each tower. [100]"},
        "--json": {"action": "store_true", "help": "Print one JSON object."},
    },
    execute=execute_command,
)
