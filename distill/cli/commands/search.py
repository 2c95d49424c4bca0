"""`clip-distill search`."""

from pathlib import Path
from typing import Any

import clip_distill
from clip_distill.cli.declaration import JSON_OPTION, MODEL_HELP, ArgumentSpecs, Command
from clip_distill.cli.output import print_row

SEARCHER_ARGUMENTS: ArgumentSpecs = {
    "INDEX": {"help": "A directory that `clip-distill index` wrote."},
    "--model": {"help": f"The query encoder, by default the model that built the index. {MODEL_HELP}"},
    "--device": {
        "choices": ["auto", "cpu", "cuda", "mps"],
        "metavar": "auto|cpu|cuda|mps",
        "help": "The encoder's device. auto is the CPU for an export, and otherwise a GPU if there is one. [auto]",
    },
}


def execute_command(index: str, query: str, /, json: bool = False, **options: Any) -> int:
    from clip_distill.data.paths import is_image_path
    from clip_distill.searching.searcher import parse_conditions

    if options.get("device") == "auto":  # the default of `search`
        del options["device"]
    options["where"] = parse_conditions(options.get("where", []))
    for hit in clip_distill.search(index, Path(query) if is_image_path(query) else query, **options):
        row = {"score": hit.score, "id": hit.id}
        print_row({**row, "metadata": hit.metadata} if json and hit.metadata else row, json)
    return 0


COMMAND = Command(
    summary="Print the entries of an index that are nearest to a text or an image.",
    usage="INDEX QUERY [options]",
    arguments={
        **SEARCHER_ARGUMENTS,
        "QUERY": {"help": "A text, or the path of an image."},
        "--top": {"type": int, "metavar": "N", "help": "The number of results. [10]"},
        "--where": {
            "action": "append",
            "metavar": "COLUMN=VALUE",
            "help": "Require this metadata. Repeat it for other columns, or to allow several values of one.",
        },
        "--path-prefix": {"metavar": "DIR", "help": "Return only images in this directory."},
        "--min-score": {"type": float, "metavar": "X", "help": "The lowest cosine similarity to return."},
        **JSON_OPTION,
    },
    execute=execute_command,
)
