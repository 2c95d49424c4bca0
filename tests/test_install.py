import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"distill": "", "students": "students", "eval": "eval", "recipes": "recipes"}


def run_subprocess(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_is_complete_and_not_shadowed_by_user_modules(
    install_source, base_config, to_arguments, tmp_path
):
    source, site, working_directory = tmp_path / "source", tmp_path / "site", tmp_path / "working_directory"
    for directory in PACKAGES:
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if install_source == "wheel":
        run_subprocess(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for git_arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
        ):
            run_subprocess("git", *git_arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run_subprocess(*pip, "install", *offline, "--no-compile", "--target", site, requirement)
    for directory, package in PACKAGES.items():
        for path in filter(Path.is_file, (source / directory).rglob("*")):
            assert (site / "clip_distill" / package / path.relative_to(source / directory)).exists()

    working_directory.mkdir()
    for name in ("eval", "recipes", "students", "distill"):
        (working_directory / f"{name}.py").write_text("raise SystemExit('a user module was imported')")
    process_options = {"cwd": working_directory, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert str(site) in run_subprocess(
        sys.executable, "-c", "import clip_distill; print(clip_distill.__file__)", **process_options
    )
    run_subprocess(
        sys.executable,
        "-m",
        "clip_distill",
        "run",
        *to_arguments({**base_config, "steps": 3, "out": "run"}),
        **process_options,
    )
    assert (working_directory / "run" / "report.html").exists()


def test_the_command_line_starts_without_torch():
    script = "import sys; from clip_distill.cli.main import main; main(['run']); print('torch' in sys.modules)"
    assert run_subprocess(sys.executable, "-c", script).strip() == "False"
