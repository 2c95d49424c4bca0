"""The table of commands, in the order of the help. Each module declares one command."""

from clip_distill.cli.commands import (
    benchmark,
    check,
    classify,
    demo,
    embed,
    evaluate,
    export,
    index,
    label,
    push,
    run,
    search,
    serve,
    serve_index,
    train,
    train_teacher,
)

COMMANDS = {
    "run": run.COMMAND,
    "demo": demo.COMMAND,
    "check": check.COMMAND,
    "label": label.COMMAND,
    "embed": embed.COMMAND,
    "train": train.COMMAND,
    "train-teacher": train_teacher.COMMAND,
    "export": export.COMMAND,
    "eval": evaluate.COMMAND,
    "benchmark": benchmark.COMMAND,
    "push": push.COMMAND,
    "index": index.COMMAND,
    "search": search.COMMAND,
    "serve-index": serve_index.COMMAND,
    "classify": classify.COMMAND,
    "serve": serve.COMMAND,
}
