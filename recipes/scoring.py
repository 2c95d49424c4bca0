"""Score and time loaded models, and write their report. Runs on the main process only."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from clip_distill.device import describe_device
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.evaluator import Evaluator
from clip_distill.eval.performance import measure_performance
from clip_distill.eval.report.schema import PerformanceResults, Report, RunHistory
from clip_distill.eval.report.sections import format_reuse
from clip_distill.eval.report.writer import write_report
from clip_distill.eval.suite import EvaluationSuite
from clip_distill.logging import logger
from clip_distill.recipes.candidates import get_int8_cache_directory, load_int8_teacher, open_result_cache
from clip_distill.recipes.run_state import read_run_state
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.timing import load_deployment
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.checkpoints import Checkpoints


def score_candidates(
    teacher: Candidate,
    candidates: Sequence[Candidate],
    suite: EvaluationSuite,
    recipe: Recipe,
    output_directory: Path,
    start_time: float,
    *,
    compares_int8: bool,
    problem_counts: dict[str, int] | None = None,
) -> Report:
    """Compare `candidates` with `teacher`, and write the report to `output_directory`.

    `start_time` is the `time.monotonic()` at which the stage began. `compares_int8` adds the teacher's int8 export.
    `problem_counts` are the training data's, by kind.
    """
    assert isinstance(teacher.encoder, Teacher)
    config, baselines = recipe.report, []
    if compares_int8 and (int8 := load_int8_teacher(teacher, get_int8_cache_directory(teacher.encoder, recipe))):
        baselines.append(int8)
    evaluator = Evaluator(teacher, candidates, baselines, suite)
    logger.info("Scoring the models.")
    evaluation = evaluator.evaluate_quality(recipe.min_kept)

    logger.info("Timing the models.")
    device = torch.device(config.device)
    deployments = [load_deployment(model, device) for model in [teacher, *candidates, *baselines]]
    cache = open_result_cache(recipe.cache, device, config.reuse)
    performance: PerformanceResults = {
        "speed": measure_performance(deployments, evaluator.read_timing_items(config.samples), config, cache),
        "hardware": describe_device(device),
        "samples": config.samples,
    }

    report = evaluator.build_report(evaluation.quality, performance, recipe.min_kept, recipe.deploy)
    report = {**report, **_read_run_history(evaluator.primary_model.run_directory, time.monotonic() - start_time)}
    if problem_counts is not None:
        report["problems"] = problem_counts
    if reuse_note := format_reuse(report):
        logger.info(reuse_note)
    write_report(report, evaluation.examples, output_directory)
    return report


def _read_run_history(run_directory: Path | None, scoring_seconds: float) -> RunHistory:
    state = read_run_state(run_directory) if run_directory else None
    if not (run_directory and state and state.training):
        return {}
    seconds = {"teacher": state.teacher_seconds, "budgeted": state.budgeted_seconds, "scoring": scoring_seconds}
    if state.export_seconds is not None:
        seconds["export"] = state.export_seconds
    curves = Checkpoints(run_directory).read_loss_curves()
    return {"training": state.training, "seconds": seconds, "curves": curves, "problems": {}}
