import os
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from importlib.metadata import version

import pytest

import clip_distill
from clip_distill.cli.commands import COMMANDS
from clip_distill.cli.main import main
from clip_distill.cli.parser import parse_arguments
from clip_distill.recipes.schema import iterate_fields
from clip_distill.recipes.suggestions import _KEYS_BY_STANDARD_TERMS

RECIPE_KEYS = [key for key, _ in iterate_fields()]


@pytest.fixture
def read_output(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def run_until_exit(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return capsys.readouterr().out

    return run_until_exit


def list_options(help_text):
    return set(re.findall(r"^  (--[\w.-]+)", help_text, re.MULTILINE))


def test_version_is_the_installed_version(read_output):
    assert read_output("--version") == f"clip-distill {version('clip-distill')}\n"


def test_help_lists_choices_and_defaults_by_section(read_output):
    sections = {section.partition(":")[0]: section for section in read_output("run", "--help").split("\n\n")}
    assert "--train.precision auto|fp32|bf16|fp16" in sections["train"]
    assert "[text=0.4,image=0.55,joint=0.05]" in sections["train"]
    assert "--train.warmup X" in sections["train"]
    assert "--export.extras fastembed|forms|mobile|" in sections["export"]
    assert "--student auto|accurate|balanced|default|tiny|" in sections["models"]
    assert "--data PATH" in sections["data"]


def test_run_help_lists_every_recipe_key(read_output):
    expected = {f"--{key.replace('_', '-')}" for key in RECIPE_KEYS} | {"--dry-run"}
    assert list_options(read_output("run", "--help")) == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_device_only_for_commands_that_use_it(name, read_output):
    assert ("--device" in list_options(read_output(name, "--help"))) == (
        name not in ("check", "export", "push", "serve")
    )


def test_key_patterns_and_suggestions_refer_to_existing_keys():
    patterns = [pattern for command in COMMANDS.values() for pattern in (*command.shown_keys, *command.hidden_keys)]
    assert [pattern for pattern in patterns if not any(fnmatchcase(key, pattern) for key in RECIPE_KEYS)] == []
    assert {key for keys in _KEYS_BY_STANDARD_TERMS.values() for key in keys} - set(RECIPE_KEYS) == {"top"}


def test_train_hides_export_and_report_options_but_accepts_them(read_output):
    assert not re.search(r"^(export|report):|^  --(export|report)\.", read_output("train", "--help"), re.MULTILINE)
    _, positional_values, options = parse_arguments(["train", "cpu", "--export.form", "int8", "--report.memory"])
    assert (positional_values, options) == (["cpu"], {"export.form": "int8", "report.memory": "true"})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("run --lr 0.001", "Did you mean --train.image-rate or --train.text-rate?"),
        ("run --train.learning-rate=0.001", "Did you mean --train.image-rate or --train.text-rate?"),
        ("run --output_dir run", "Did you mean --out?"),
        ("run --batch-size 8", "Did you mean --train.batch-size?"),
        ("run --train.batch_size 8", "Did you mean --train.batch-size?"),
        ("run --minuts 5", "Did you mean --minutes?"),
        ("run --dryrun", "Did you mean --dry-run?"),
        ("search index cat --top-k 3", "Did you mean --top?"),
        ("search index cat --lr 3", "Unknown option --lr. See `clip-distill search --help`."),
        ("search index black cat", "Unexpected argument 'cat'; quote a text that contains spaces."),
    ],
)
def test_unrecognized_argument_gets_a_suggestion(arguments, expected, run_failing_command):
    assert expected in run_failing_command(*arguments.split())


@pytest.mark.parametrize("name", ["run", "train", "train-teacher", "demo"])
def test_dry_run_is_passed_to_the_function_and_prints_no_report(name, monkeypatch, capsys):
    calls = []

    def record_call(*_, **options):
        calls.append(options)
        return {"plan": "text"}

    monkeypatch.setitem(vars(clip_distill), name.replace("-", "_"), record_call)
    assert main([name, "--dry-run", "--device", "cpu"]) == 0
    assert calls == [{"dry_run": True, "device": "cpu"}]
    assert capsys.readouterr().out == ""


def test_libraries_are_silenced_without_being_imported():
    script = """
import logging, sys
from clip_distill.cli.main import main
main(["run"])
print([name for name in ("timm", "httpx2", "transformers") if name in sys.modules])
import transformers
print([logging.getLogger(name).level for name in ("timm", "httpx2", "transformers")])
print(transformers.logging.is_progress_bar_enabled())
"""
    environment = {name: value for name, value in os.environ.items() if not re.search("VERBOSITY|PROGRESS_BARS", name)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["[]", "[40, 40, 40]", "False"]
