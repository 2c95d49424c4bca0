"""The two pipelines that write a report: the last stage of a run, and `eval`."""

import time
from dataclasses import replace
from pathlib import Path

import yaml
from accelerate import Accelerator

from clip_distill.data.dataset import PairDataset
from clip_distill.data.rows import PairOrigin
from clip_distill.device import release_memory
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.errors import ClipDistillError
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.report.schema import Report
from clip_distill.eval.suite import EvaluationSuite
from clip_distill.exporting.model_size import is_large_model
from clip_distill.labels.vocabulary import get_phrases
from clip_distill.logging import logger, show_elapsed_time
from clip_distill.recipes.candidates import (
    create_teacher_candidate,
    has_int8_baseline,
    load_candidate,
)
from clip_distill.recipes.inputs import RunInputs, TextLists
from clip_distill.recipes.run_directory import RunDirectory
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.scoring import score_candidates
from clip_distill.recipes.teacher_setup import create_precomputer
from clip_distill.runtime.encoder import MODALITIES
from clip_distill.students.model import Student
from clip_distill.teachers.teacher import Teacher


def write_run_report(
    precomputer: Precomputer[Teacher],
    model_directories: list[Path],
    inputs: RunInputs,
    run_directory: RunDirectory,
    accelerator: Accelerator,
) -> None:
    """Evaluate the run's saved models. Without `model_directories`, the run's output is the teacher itself."""
    start_time, recipe, train_split = time.monotonic(), run_directory.recipe, inputs.splits.train
    _precompute_embeddings(precomputer, [inputs.splits.val, inputs.drift])
    if not accelerator.is_main_process:
        return
    if model_directories:
        teacher = replace(create_teacher_candidate(recipe.teacher, precomputer.cache), run_directory=None)
    else:
        teacher = create_teacher_candidate(str(run_directory.path), precomputer.cache)
    # Zero-shot classification is among all known classes, not only those in the validation split.
    train_classes = train_split.select_pairs(train_split.filter_pairs(PairOrigin.CLASS)).texts
    suite = EvaluationSuite(
        datasets={"Held-out data": inputs.splits.val},
        drift_dataset=inputs.drift,
        timing_images=inputs.available_images,
        class_names=[*train_classes, *inputs.text_lists.classes],
        prompt_templates=recipe.label.templates,
        queries=run_directory.state.held_out_queries,
        placeholder_texts=run_directory.state.held_out_pseudo_labels or inputs.get_fallback_texts() or get_phrases(),
        min_gallery_size=recipe.report.gallery,
    )
    candidates = _load_candidates(list(map(str, model_directories)), recipe, accelerator)
    if len(candidates) > 1 and isinstance(student := candidates[0].encoder, Student) and is_large_model(student):
        logger.info("The student is large, so the report scores only its export. `clip-distill eval` can score both.")
        del student, candidates[0]
    if recipe.text_only:
        candidates = [_reuse_teacher_images(candidate, teacher) for candidate in candidates]
    score_candidates(
        teacher,
        candidates,
        suite,
        recipe,
        run_directory.path,
        start_time,
        compares_int8=bool(model_directories) and has_int8_baseline(recipe) and suite.has_image_files,
        problem_counts={kind: len(cases) for kind, cases in inputs.problems.items()},
    )


def write_eval_report(
    sources: list[str],
    datasets: dict[str, PairDataset],
    drift_dataset: PairDataset | None,
    text_lists: TextLists,
    recipe: Recipe,
    output_directory: Path,
    accelerator: Accelerator,
) -> Report | None:
    """Evaluate the models at `sources`. Returns the report on the main process, and None on the others."""
    start_time = time.monotonic()
    with accelerator.local_main_process_first():
        candidates = _load_candidates(sources, recipe, accelerator)
    teacher_source = recipe.teacher if "teacher" in recipe.overrides else _infer_teacher(candidates)
    recipe = recipe.model_copy(update={"teacher": teacher_source})
    precomputer = create_precomputer(recipe, accelerator)
    candidates = [
        candidate
        for candidate in candidates
        if getattr(candidate.encoder, "cache_id", None) != precomputer.teacher.cache_id
    ]
    release_memory()
    if recipe.min_kept is not None and not candidates:
        raise ClipDistillError("--min-kept needs a model other than the teacher. Name the reference with --teacher.")
    for candidate in candidates:
        message = f"{candidate.name} is {candidate.source}."
        if candidate.encoder.space != precomputer.teacher.space:
            message += " It is not in the teacher's embedding space, so no towers are mixed."
        logger.info(message)
    _precompute_embeddings(precomputer, [*datasets.values(), drift_dataset])
    if not accelerator.is_main_process:
        return None
    teacher = create_teacher_candidate(teacher_source, precomputer.cache)
    suite = EvaluationSuite(
        datasets=datasets,
        drift_dataset=drift_dataset,
        timing_images=next(iter(datasets.values())).image_refs,
        class_names=text_lists.classes,
        prompt_templates=recipe.label.templates,
        queries=text_lists.pool,
        placeholder_texts=text_lists.pool or text_lists.classes or get_phrases(),
        min_gallery_size=recipe.report.gallery,
    )
    compares_int8 = recipe.report.teacher_int8
    return score_candidates(
        teacher, candidates, suite, recipe, output_directory, start_time, compares_int8=compares_int8
    )


def _load_candidates(sources: list[str], recipe: Recipe, accelerator: Accelerator) -> list[Candidate]:
    candidates: list[Candidate] = []
    with show_elapsed_time("Loading the models"):
        for source in sources:
            names, precision = [candidate.name for candidate in candidates], recipe.train.precision
            candidates.append(
                load_candidate(source, names, accelerator.device, precision, recipe.cache, recipe.report.reuse)
            )
    return candidates


def _reuse_teacher_images(candidate: Candidate, teacher: Candidate) -> Candidate:
    """A text-only student has the teacher's image tower, so the cached embeddings apply unless it is quantized."""
    if candidate.variant_benchmark and candidate.variant_benchmark["kept"]["image"] != "fp32":
        return candidate
    return replace(candidate, embed_images=teacher.embed_images)


def _infer_teacher(candidates: list[Candidate]) -> str:
    """Return the first student's teacher if it is listed or recorded, or else the first listed teacher."""
    teachers = [candidate for candidate in candidates if isinstance(candidate.encoder, Teacher)]
    if student := next((candidate for candidate in candidates if candidate not in teachers), None):
        sources = [teacher.source for teacher in teachers if teacher.encoder.space == student.encoder.space]
        if hub_name := student.base_models.get("teacher"):
            sources.append(hub_name)
        if student.run_directory and (recipe_path := student.run_directory / "recipe.yaml").exists():
            local_path = yaml.safe_load(recipe_path.read_bytes())["teacher"]
            if Path(local_path).expanduser().exists():
                sources.append(local_path)
        if sources:
            return sources[0]
    if not teachers:
        raise ClipDistillError(f"{candidates[0].source} does not name its teacher. Specify it with --teacher.")
    return teachers[0].source


def _precompute_embeddings(precomputer: Precomputer[Teacher], datasets: list[PairDataset | None]) -> None:
    """Fill the teacher's cache on all processes, before the main process continues alone."""
    for dataset in filter(None, datasets):
        for modality in MODALITIES:
            precomputer.embed_dataset(dataset, modality)
