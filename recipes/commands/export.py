"""The `export` command."""

from pathlib import Path
from typing import Any

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.directory import is_export, require_replaceable
from clip_distill.exporting.manifest import ExportManifest
from clip_distill.filesystem import require_writable
from clip_distill.logging import logger
from clip_distill.recipes.commands.resolve import resolve_recipe
from clip_distill.recipes.loading import ModelSource, load_dual_encoder, resolve_model


def export(model: ModelSource, /, out: ModelSource, **settings: Any) -> ExportManifest:
    """Export a student or a teacher to ONNX, in the best quantization variant that keeps its recall on --data."""
    recipe, output_directory = resolve_recipe(None, settings), Path(out).expanduser().resolve()
    if is_export(source := resolve_model(model)):
        raise ClipDistillError(f"{model} is an export already. Pass the student that it was exported from.")
    if recipe.export.form == "none":
        raise ClipDistillError("--export.form none applies only to a run. Pass best or a quantization variant.")
    if Path(model).expanduser().resolve().is_relative_to(output_directory):
        raise ClipDistillError(f"--out {out} contains the model itself. Choose another --out.")
    for data_path in recipe.data:
        if data_path.resolve().is_relative_to(output_directory):
            raise ClipDistillError(f"--out {out} is or contains --data {data_path}. Choose another --out.")
    require_replaceable(output_directory)
    require_writable(output_directory.parent)

    from clip_distill.data.sources import read_dataset

    dataset = read_dataset(recipe.data, recipe, recipe.cache, logger.info)[0] if recipe.data else None

    # Imported after the arguments and the data are validated, since torch takes seconds to load.
    from clip_distill.data.splits import sample_selection_split
    from clip_distill.eval.suite import PLACEHOLDER_TEXT_COUNT
    from clip_distill.exporting import exporter
    from clip_distill.exporting.selection import build_variant_table
    from clip_distill.labels.vocabulary import get_phrases
    from clip_distill.models.hub import get_public_name
    from clip_distill.recipes import process_setup
    from clip_distill.recipes.inputs import select_ground_truth

    with process_setup.isolate_process_state():
        process_setup.configure_threads(recipe.threads)
        encoder = load_dual_encoder(source, "cpu", "fp32")
        exporter.require_supported_formats(encoder, recipe.export)
        selection_split = dataset and select_ground_truth(sample_selection_split(dataset, recipe.split.selection))
        samples = exporter.collect_validation_samples(
            selection_split, get_phrases()[:PLACEHOLDER_TEXT_COUNT], encoder.image.preprocess.size, None
        )
        sources = getattr(encoder, "sources", {"teacher": get_public_name(str(model))})
        manifest = exporter.export_model(encoder, sources, samples, recipe.export, output_directory, recipe.threads)
    logger.info(f"\n{build_variant_table(manifest['trial']).render_text()}\n\nThe export is in {out}.")
    return manifest
