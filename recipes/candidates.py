"""Load students, exports and teachers as the candidates of a report."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path

import onnxruntime
import torch
from filelock import FileLock

from clip_distill.config.exporting import ExportConfig
from clip_distill.data.dataset import PairDataset
from clip_distill.data.hashing import hash_files
from clip_distill.device import describe_device, release_memory
from clip_distill.embeddings.cache import EmbeddingCache, create_dataset_items, create_text_items
from clip_distill.errors import ClipDistillError
from clip_distill.eval.candidate import Candidate
from clip_distill.eval.recommendation import TEACHER_NAME
from clip_distill.eval.result_cache import ResultCache
from clip_distill.eval.suite import encode_dataset_images, encode_with_progress
from clip_distill.exporting.directory import is_export
from clip_distill.logging import logger
from clip_distill.models.hub import get_public_name
from clip_distill.recipes.loading import find_student_directory, load_dual_encoder
from clip_distill.recipes.run_state import RUN_STATE_NAME
from clip_distill.recipes.schema import Recipe
from clip_distill.runtime.encoder import BatchedEncoder, FloatArray
from clip_distill.runtime.onnx_encoder import load_export, read_manifest
from clip_distill.students.model import Student
from clip_distill.teachers.teacher import Teacher

_MEASURED_PACKAGES = ("clip-distill", "pillow", "timm", "tokenizers", "transformers")


def find_run_directory(source: str) -> Path | None:
    """Return the run directory that `source` is, or whose student, export or teacher it is."""
    directory = Path(source).expanduser().resolve()
    paths = [directory, directory.parent] if directory.name in ("student", "export", "teacher") else [directory]
    return next((path for path in paths if (path / RUN_STATE_NAME).exists()), None)


def open_result_cache(cache_directory: Path, device: torch.device, reuse: bool) -> ResultCache:
    """Return the cache of what reports measure on `device`, with this thread count and these library versions."""
    versions = [sys.version, torch.__version__, onnxruntime.__version__, *map(version, _MEASURED_PACKAGES)]
    environment = [describe_device(torch.device("cpu")), describe_device(device), *versions]
    return ResultCache(cache_directory / "reports-v1", "; ".join(environment), reuse)


def create_teacher_candidate(source: str, cache: EmbeddingCache, name: str = TEACHER_NAME) -> Candidate:
    """Return a candidate for the encoder of `cache`, which reads and writes its embeddings there."""
    return Candidate(
        name=name,
        source=source,
        encoder=cache.encoder,
        embed_images=lambda dataset: cache.get_or_compute(create_dataset_items(dataset, "image"))[:],
        embed_texts=lambda texts: cache.get_or_compute(create_text_items(texts))[:],
        base_models={"teacher": get_public_name(source)},
        content_id=f"{cache.encoder.space}/{cache.stores['text'].directory.parent.name}",
        run_directory=find_run_directory(source),
    )


def load_candidate(
    source: str,
    used_names: Sequence[str],
    device: torch.device,
    precision: str,
    cache_directory: Path,
    reuse: bool = True,
) -> Candidate:
    """Load an export, a student or a teacher, under a name that is not in `used_names`.

    Unless `reuse` is False, a student's or an export's embeddings of the same items come from an earlier report.
    """
    encoder: BatchedEncoder
    if is_export(source):
        directory = Path(source).expanduser()
        encoder, manifest = load_export(directory, threads=torch.get_num_threads()), read_manifest(directory)
        name, benchmark = "Export", manifest.get("trial")
        base_models = manifest.get("sources", {"image": None, "text": None})
    elif isinstance(encoder := load_dual_encoder(source, str(device), precision), Student):
        directory, name, benchmark, base_models = find_student_directory(source), "Student", None, encoder.sources
    else:
        assert isinstance(encoder, Teacher)
        cache = EmbeddingCache(encoder, encoder.cache_id, cache_directory)
        return create_teacher_candidate(source, cache, _make_unique(get_public_name(source) or "Model", used_names))
    name, results = _make_unique(name, used_names), open_result_cache(cache_directory, device, reuse)
    content_id = hash_files(sorted(filter(Path.is_file, directory.iterdir())), cache_directory).hex()

    def embed_images(dataset: PairDataset) -> FloatArray:
        key = ["images", content_id, precision, dataset.get_keys("image").tobytes().hex()]
        return results.get_or_compute_embeddings(key, partial(encode_dataset_images, encoder, dataset, name))

    def embed_texts(texts: Sequence[str]) -> FloatArray:
        key = ["texts", content_id, precision, list(texts)]
        return results.get_or_compute_embeddings(key, partial(encode_with_progress, encoder, "text", texts, name))

    return Candidate(
        name=name,
        source=source,
        encoder=encoder,
        embed_images=embed_images,
        embed_texts=embed_texts,
        base_models=base_models,
        content_id=content_id,
        run_directory=find_run_directory(source),
        variant_benchmark=benchmark,
    )


def _make_unique(name: str, used_names: Sequence[str]) -> str:
    names = chain([name], (f"{name} {number}" for number in count(2)))
    return next(unique_name for unique_name in names if unique_name not in used_names)


def has_int8_baseline(recipe: Recipe) -> bool:
    """Return whether a run's report compares its student with the teacher's int8 export."""
    return recipe.report.teacher_int8 and recipe.export.form != "none"


def get_int8_cache_directory(teacher: Teacher, recipe: Recipe) -> Path:
    """The int8 embeddings are separate from the float ones, so that an index never reuses them."""
    return recipe.cache / "int8-v2" / teacher.cache_id


def open_int8_embeddings(encoder: BatchedEncoder, cache_directory: Path) -> EmbeddingCache:
    """Return the int8 teacher's embeddings. For lookups alone, `encoder` may be the teacher itself."""
    return EmbeddingCache(encoder, "int8", cache_directory)


def load_int8_teacher(teacher: Candidate, cache_directory: Path) -> Candidate | None:
    """Return the teacher's int8 export, a baseline that needs no training, or None if it cannot be exported.

    The export and its embeddings are computed once and kept in `cache_directory`.
    """
    export_directory = cache_directory / "export"
    try:
        with FileLock(cache_directory / "lock"):
            if not is_export(export_directory):
                logger.info("Exporting the teacher in int8 as a baseline. Later reports reuse it.")
                _export_int8(teacher, export_directory)
                release_memory()
    except ClipDistillError as error:
        logger.warning(f"The report omits the int8 teacher. {error.args[0].partition('. ')[0]}.")
        return None
    encoder = load_export(export_directory, threads=torch.get_num_threads())
    cache = open_int8_embeddings(encoder, cache_directory)
    return replace(
        create_teacher_candidate(str(export_directory), cache, f"{TEACHER_NAME} int8"),
        base_models=teacher.base_models,
        content_id=f"{teacher.content_id}/int8",
        variant_benchmark=read_manifest(export_directory)["trial"],
    )


def _export_int8(teacher: Candidate, output_directory: Path) -> None:
    from clip_distill.exporting import exporter  # ONNX is slow to import, and a cached export does not need it

    model = load_dual_encoder(teacher.source, "cpu", "fp32")
    synthetic_samples = exporter.collect_validation_samples(None, [], 0, None)
    config = ExportConfig(form="int8")
    exporter.export_model(
        model, teacher.base_models, synthetic_samples, config, output_directory, torch.get_num_threads()
    )
