"""The commands that train a model in a run directory: `run`, `train`, `train-teacher` and `demo`."""

import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clip_distill.errors import ClipDistillError
from clip_distill.filesystem import STUDENT_CONFIG_NAME
from clip_distill.logging import is_main_process, logger
from clip_distill.recipes.commands.resolve import resolve_recipe, resolve_recipe_with_data
from clip_distill.recipes.loading import ModelSource, find_student_directory

if TYPE_CHECKING:
    from accelerate import Accelerator

    from clip_distill.recipes.inputs import RunInputs
    from clip_distill.recipes.run_directory import RunDirectory
    from clip_distill.recipes.schema import Recipe


def run(recipe: ModelSource | None = None, /, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Embed, train, save, score and export a student. The same call resumes.

    Returns:
        The report, whose `next` is advice on how to search with the student. With `dry_run`, nothing is written and
        the result is `{"plan": text}`.
    """
    with _open_run(resolve_recipe_with_data(recipe, settings), dry_run) as (inputs, run_directory, accelerator):
        from clip_distill.recipes.run_pipeline import plan_run, run_all_stages

        if dry_run:
            return {"plan": plan_run(inputs, run_directory, accelerator, dry_run).description}
        report = run_all_stages(inputs, run_directory, accelerator)
    return report | {"next": _format_next_steps(run_directory.recipe, run_directory.path)}


def train(recipe: ModelSource | None = None, /, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Train and save a student. `run` with the same options then exports and scores it."""
    if dry_run:
        return run(recipe, dry_run=True, **settings)
    with _open_run(resolve_recipe_with_data(recipe, settings), dry_run) as (inputs, run_directory, accelerator):
        from clip_distill.recipes.run_pipeline import train_student

        summary = train_student(inputs, run_directory, accelerator)
    logger.info(f"The student is in {run_directory.path / 'student'}.")
    return dict(summary)


def train_teacher(recipe: ModelSource | None = None, /, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Train a CLIP from random weights on captioned images. Its --out is then a --teacher."""
    resolved = resolve_recipe_with_data(recipe, settings, "teacher")
    with _open_run(resolved, dry_run) as (inputs, run_directory, accelerator):
        from clip_distill.recipes.teacher_pipeline import plan_teacher_run, run_teacher_stages

        if dry_run:
            return {"plan": plan_teacher_run(inputs, run_directory, accelerator).description}
        report = run_teacher_stages(inputs, run_directory, accelerator)
    return report | {"next": f"To distill it: clip-distill run --teacher {shlex.quote(str(run_directory.path))} ..."}


def demo(out: ModelSource = "runs/demo", dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Distill a student on Font Awesome's icons and their names. It needs no data from you."""
    from clip_distill.recipes.demo_icons import write_icons

    with tempfile.TemporaryDirectory() as temporary_directory:
        icon_directory = resolve_recipe("demo", settings).cache / "demo-icons-v1"
        table = write_icons(Path(temporary_directory, "icons") if dry_run else icon_directory)
        return run("demo", dry_run=dry_run, **{"data": table, "out": out, **settings})


@contextmanager
def _open_run(recipe: Recipe, dry_run: bool) -> Iterator[tuple[RunInputs, RunDirectory, Accelerator]]:
    from clip_distill.recipes.inputs import read_inputs
    from clip_distill.recipes.run_directory import RunDirectory

    if recipe.out is None:
        raise ClipDistillError("No directory was given for the run. Name one with --out.")
    with ExitStack() as stack:
        if dry_run:
            cache = stack.enter_context(_mirror_cache(recipe.cache))
            recipe = resolve_recipe(None, {**recipe.overrides, "cache": cache, "log_with": []})
        assert recipe.out
        run_directory = RunDirectory(recipe.out, recipe, is_writable=is_main_process() and not dry_run)
        stack.enter_context(run_directory.acquire_lock())
        starts_from_student = recipe.init and not run_directory.is_claimed
        if (
            recipe.init
            and starts_from_student
            and not (find_student_directory(recipe.init) / STUDENT_CONFIG_NAME).exists()
        ):
            raise ClipDistillError(f"{recipe.init} holds no student. Give --init the directory of a finished run.")
        inputs = read_inputs(run_directory.recipe)
        from clip_distill.recipes.process_setup import open_accelerator

        yield inputs, run_directory, stack.enter_context(open_accelerator(run_directory.recipe))


@contextmanager
def _mirror_cache(cache: Path) -> Iterator[Path]:
    """Yield a temporary cache with the same contents, so that a dry run reads `cache` and never changes it."""

    def mirror_file(source: str, destination: str) -> None:
        if source.endswith(".sqlite"):
            shutil.copy(source, destination)
        else:
            Path(destination).symlink_to(source)

    with tempfile.TemporaryDirectory() as directory:
        if cache.exists():
            ignored = shutil.ignore_patterns("given-v1", "*lock")
            shutil.copytree(cache.absolute(), directory, copy_function=mirror_file, ignore=ignored, dirs_exist_ok=True)
        yield Path(directory)


def _format_next_steps(recipe: Recipe, run_directory: Path) -> str:
    model = run_directory / ("export" if (run_directory / "export").exists() else "student")
    locations = f"The model is in {model}, and its report in {run_directory / 'report.html'}."
    if recipe.image_vectors:
        snippet = f"clip_distill.load({str(model)!r}).encode_texts([query])"
        return f"{locations}\nTo query the embeddings that you hold:\n  {snippet}"
    settings = recipe.model_dump(include={"image_column", "image_root", "encoding", "cache"}, exclude_unset=True)
    options = [part for key, value in settings.items() if value for part in (f"--{key.replace('_', '-')}", value)]
    commands = [
        ["index", model, "--data", *recipe.data, *recipe.val, *options, "--out", run_directory / "index"],
        ["search", run_directory / "index", "your query"],
    ]
    return "\n  ".join(
        [
            f"{locations}\nTo search these images:",
            *(shlex.join(["clip-distill", *map(str, command)]) for command in commands),
        ]
    )
