"""Export a model: benchmark its quantization variants, and package the selected pair."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from PIL import Image, ImageOps

from clip_distill.config.exporting import ExportConfig
from clip_distill.data.dataset import PairDataset
from clip_distill.device import describe_device, release_memory
from clip_distill.errors import ClipDistillError
from clip_distill.eval.report.schema import VariantBenchmark
from clip_distill.exporting import onnx_graph, quantization
from clip_distill.exporting.directory import require_replaceable
from clip_distill.exporting.formats.base import ExportContext
from clip_distill.exporting.formats.registry import select_formats
from clip_distill.exporting.graph_inspection import has_grouped_convolutions, is_convolutional
from clip_distill.exporting.manifest import ExportManifest
from clip_distill.exporting.metadata import build_base_manifest, write_metadata
from clip_distill.exporting.model_card import write_model_card
from clip_distill.exporting.model_size import get_quantizable_towers, is_large_model
from clip_distill.exporting.probes import create_probe_inputs
from clip_distill.exporting.routed_graph import delete_parts, write_routed_graph, write_routed_variant
from clip_distill.exporting.selection import (
    LOSSLESS_VARIANT,
    ValidationSamples,
    Variant,
    benchmark_variants,
    limit_samples,
)
from clip_distill.filesystem import write_atomically
from clip_distill.logging import logger, show_elapsed_time
from clip_distill.models.towers import DualEncoder, Tower
from clip_distill.runtime.encoder import MODALITIES, FloatArray, Modality
from clip_distill.runtime.onnx_encoder import OnnxEncoder
from clip_distill.runtime.preprocessing import open_image
from clip_distill.students.routed_text import RoutedTextTower

_CALIBRATION_IMAGE_COUNT = 32


def collect_validation_samples(
    dataset: PairDataset | None, fallback_texts: Sequence[str], image_size: int, image_embeddings: FloatArray | None
) -> ValidationSamples:
    """Load the inputs on which the variants are benchmarked.

    Args:
        dataset: The validation split. If it is None or has no images, the samples are synthetic.
        fallback_texts: The texts to use if `dataset` has none.
        image_size: The model's input resolution. Images are decoded once, at up to twice this size.
        image_embeddings: Cached embeddings of `dataset`'s images, shape (images, embedding_dim), which replace them.
    """
    if not (dataset and dataset.image_refs):
        return ValidationSamples({modality: create_probe_inputs(modality) for modality in MODALITIES}, synthetic=True)
    if image_embeddings is None:
        images = [_decode_image(ref.read_bytes(), 2 * image_size) for ref in dataset.image_refs]
    else:
        images = create_probe_inputs("image")  # only measures latency
    positive_pairs = dataset.get_pair_weights("image") if dataset.texts else None
    texts = dataset.texts or fallback_texts
    return ValidationSamples({"image": images, "text": texts}, positive_pairs, image_embeddings)


def _decode_image(content: bytes, max_short_edge: int) -> Image.Image:
    image = open_image(content, max_short_edge)
    return ImageOps.cover(image, (max_short_edge, max_short_edge)) if min(image.size) > max_short_edge else image


def require_supported_formats(model: DualEncoder, config: ExportConfig) -> None:
    """Raise if a format in `config.extras` cannot represent `model`."""
    for export_format in select_formats(config.extras).values():
        export_format.require_supported(model)


def export_model(
    model: DualEncoder,
    sources: dict[str, str | None],
    samples: ValidationSamples,
    config: ExportConfig,
    output_directory: Path,
    thread_count: int | None,
) -> ExportManifest:
    """Replace `output_directory` atomically with an export of `model`, and return its manifest.

    Args:
        model: A student or a teacher, on the CPU and in fp32.
        sources: The public name of the teacher and of each backbone, or None for a local model.
        samples: The inputs for benchmarking and for int8 calibration.
        config: Selects the quantization variant and the additional formats.
        output_directory: The export's directory.
        thread_count: ONNX Runtime's intra-op thread count, or None for its default.
    """
    tokenizer = model.text.get_portable_tokenizer()
    with write_atomically(output_directory) as temporary_directory:
        variants_directory = temporary_directory / ".variants"
        variants_directory.mkdir(parents=True)

        def open_variant(name: str) -> OnnxEncoder:
            """Sessions load lazily, so the graphs need not exist yet."""
            paths = {modality: variants_directory / f"{modality}.{name}.onnx" for modality in MODALITIES}
            return OnnxEncoder(paths, model.image.preprocess, tokenizer, model.embedding_dim, model.space, thread_count)

        result = _write_and_benchmark_variants(model, open_variant, samples, config)
        delete_parts(variants_directory)
        for modality, name in result["kept"].items():
            shutil.copy(open_variant(name).graph_paths[modality], temporary_directory / f"{modality}.onnx")
        fp32_encoder = open_variant(LOSSLESS_VARIANT)
        base_manifest = build_base_manifest(temporary_directory, fp32_encoder, result["kept"])
        manifest: ExportManifest = {**base_manifest, "sources": sources, "trial": result}
        with show_elapsed_time("Writing the reference outputs"):
            write_metadata(temporary_directory, manifest, fp32_encoder)

        formats = select_formats(config.extras)
        context = ExportContext(model, config, temporary_directory, variants_directory, fp32_encoder.graph_paths)
        for name, export_format in formats.items():
            with show_elapsed_time(f"Writing {name}/"):
                export_format.write_files(context, temporary_directory / name)
        shutil.rmtree(variants_directory)
        write_model_card(temporary_directory, manifest, [export_format.CARD_NOTE for export_format in formats.values()])
        require_replaceable(output_directory)  # a file may have been added since the caller's check
    return manifest


def _write_and_benchmark_variants(
    model: DualEncoder, open_variant: Callable[[str], OnnxEncoder], samples: ValidationSamples, config: ExportConfig
) -> VariantBenchmark:
    if is_large_model(model):
        samples = limit_samples(samples)
    variants: dict[Modality, dict[str, Variant]] = {}
    for modality in MODALITIES:
        logger.info(f"Exporting the {modality} tower.")
        fp32_encoder = open_variant(LOSSLESS_VARIANT)
        dynamic_length, fp32_path = fp32_encoder.tokenizer.padding["length"] is None, fp32_encoder.graph_paths[modality]
        with show_elapsed_time("Converting to ONNX"):
            if isinstance(tower := model.get_tower(modality), RoutedTextTower):
                write_routed_graph(tower, fp32_path)
            else:
                onnx_graph.write_graph(tower, modality, dynamic_length, fp32_path)
            onnx_graph.require_equal_embeddings(model, fp32_encoder, modality, "ONNX")
        variants[modality] = {LOSSLESS_VARIANT: Variant(fp32_encoder, partial(os.path.getsize, fp32_path))}
        if modality in get_quantizable_towers(model):
            variants[modality] |= _declare_variants(tower, open_variant, modality, samples, config.form)
        release_memory()

    logger.info("Benchmarking the quantization variants.")
    # With an explicit --export.form, each tower's last variant is the requested one, its substitute, or fp32.
    forced_variants = {} if config.form == "best" else {modality: [*variants[modality]][-1] for modality in MODALITIES}
    hardware, measure_all = describe_device(model.image.device), "forms" in config.extras
    return benchmark_variants(variants, samples, config.tolerance, forced_variants, hardware, measure_all=measure_all)


def _declare_variants(
    tower: Tower,
    open_variant: Callable[[str], OnnxEncoder],
    modality: Modality,
    samples: ValidationSamples,
    form: str,
) -> dict[str, Variant]:
    """Return the variants that `form` requests for one tower, by name. None is written yet."""
    if form == "best" and samples.synthetic:  # their recall could not be verified
        return {}
    fp32_encoder = open_variant(LOSSLESS_VARIANT)
    fp32_path = fp32_encoder.graph_paths[modality]
    convolutional = modality == "image" and is_convolutional(fp32_path)

    def load_calibration() -> quantization.CalibrationBatches:
        images = samples.items[modality][:_CALIBRATION_IMAGE_COUNT]
        return [fp32_encoder.prepare_inputs(modality, [image]) for image in images]

    def write_graph(name: str, output_path: Path) -> int:
        with show_elapsed_time(f"Quantizing the {modality} tower to {name}"):
            write = partial(
                quantization.write_variant, name, load_calibration=load_calibration if convolutional else None
            )
            if isinstance(tower, RoutedTextTower):
                write_routed_variant(write, fp32_path, output_path)
            else:
                write(fp32_path, output_path)
        release_memory()
        return output_path.stat().st_size

    variants = {}
    for name in quantization.resolve_variant_names(form, convolutional):
        if convolutional and samples.synthetic and quantization.QUANTIZATION_VARIANTS[name].write_calibrated:
            raise ClipDistillError(f"A CNN's {name} variant needs images to calibrate on. Pass them with --data.")
        encoder = open_variant(name)
        # On x86 without VNNI, MobileNet, FastViT and MobileOne are slower in int8 than in fp32.
        is_slow = name == "int8" and convolutional and has_grouped_convolutions(fp32_path)
        variants[name] = Variant(encoder, partial(write_graph, name, encoder.graph_paths[modality]), not is_slow)
    return variants
