import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
import clip_distill
from clip_distill.cli.main import main
from clip_distill.eval.report import writer
from clip_distill.logging import logger

def evaluate(*_, **__):
    logger.info("Timing the models.")
    return {"gate": {"passed": sys.argv[1] == "True"}, "next": ""}

clip_distill.evaluate, writer.format_summary = evaluate, lambda _: "summary"
sys.exit(main(["eval", "model", "--out", "report"]))
"""


@pytest.mark.parametrize(
    ("streams", "unbuffered", "passed", "expected_status"),
    [
        (["stdout"], "", False, 2),
        (["stdout"], "1", False, 2),
        (["stdout", "stderr"], "", False, 2),
        (["stdout", "stderr"], "", True, 0),
    ],
)
def test_closed_pipe_does_not_change_the_exit_status(streams, unbuffered, passed, expected_status):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, "-P", "-c", SCRIPT, str(passed)],
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
            **dict.fromkeys(streams, pipe),
        )
    assert result.returncode == expected_status
