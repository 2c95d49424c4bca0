import json
import shutil
import subprocess
import sys

import pytest

from clip_distill.cli.main import main


def test_both_towers_are_timed_without_torch(exported_run):
    script = "import sys; from clip_distill.cli.main import main; sys.modules['torch'] = None; sys.exit(main())"
    arguments = ["benchmark", exported_run, "--threads", "1", "--samples", "6", "--json"]
    result = json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))
    assert result["cpu"]
    assert (result["threads"], list(result["towers"])) == (1, ["image", "text"])
    for modality, tower in result["towers"].items():
        assert tower["bytes"] == (exported_run / "export" / f"{modality}.onnx").stat().st_size
        assert 0 < tower["model"]["p50_ms"] < tower["whole"]["p50_ms"] <= tower["whole"]["p95_ms"]
        assert tower["whole"]["per_second"] > 0


def test_a_deployment_of_one_tower_gets_one_row(exported_run, tmp_path, capsys):
    for name in ("export.json", "text.onnx", "tokenizer.json"):
        shutil.copy(exported_run / "export" / name, tmp_path)
    assert main(["benchmark", str(tmp_path), "--samples", "2"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:-1]] == ["Tower", "text"]


@pytest.mark.parametrize(
    ("subdirectory", "options", "expected"),
    [
        ("student", [], "is not an export"),
        ("export", ["--threads", 0], "threads must be at least 1, got 0"),
        ("export", ["--samples", 0], "samples must be at least 1, got 0"),
        ("export", ["--device", "tpu"], "'tpu' is not available"),
    ],
)
def test_bad_input_is_named(subdirectory, options, expected, exported_run, run_failing_command):
    assert expected in run_failing_command("benchmark", exported_run / subdirectory, *options)
