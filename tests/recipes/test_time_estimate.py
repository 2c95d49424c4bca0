import pytest
import torch

from clip_distill.recipes import time_estimate
from clip_distill.recipes.commands.resolve import resolve_recipe_with_data
from clip_distill.recipes.inputs import read_inputs
from clip_distill.recipes.teacher_setup import open_precomputer
from clip_distill.students.serialization import load_student


def test_estimate_counts_the_missing_embeddings_and_the_students_speed(exported_run, base_config, cache, monkeypatch):
    monkeypatch.setattr(time_estimate, "_measure_interpreter_slowdown", lambda: 0)
    student = load_student(exported_run / "student", torch.device("cpu"))

    def estimate_seconds(cache_directory, student_image_seconds):
        seconds = {"image": student_image_seconds, "text": 1e-9}
        monkeypatch.setattr(time_estimate, "measure_item_seconds", lambda _, __, modality: seconds[modality])
        settings = {**base_config, "export.form": "best", "report.teacher_int8": True, "cache": cache_directory}
        recipe = resolve_recipe_with_data(None, settings)
        inputs, teacher_seconds = read_inputs(recipe), {"image": 100, "text": 1e-9}
        with open_precomputer(recipe) as precomputer:
            estimate = time_estimate.estimate_export_and_report(student, precomputer, teacher_seconds, inputs, recipe)
        return estimate, len(inputs.splits.val.image_refs)

    warm, image_count = estimate_seconds(exported_run.parent / "cache", 1)
    cold, _ = estimate_seconds(cache, 1)
    slow, _ = estimate_seconds(cache, 10)
    # The teacher and its int8 export each embed the held-out images, and the export is verified on 20 images.
    assert cold.report_seconds - warm.report_seconds == pytest.approx(100 * (1.5 * image_count + 20))
    assert slow.export_seconds == pytest.approx(10 * cold.export_seconds)
    assert slow.report_seconds - cold.report_seconds > 9 * 1.5 * image_count
