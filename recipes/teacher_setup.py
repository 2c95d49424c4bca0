"""Create the teacher, its embedding cache and the pseudo-labeler from a recipe."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from accelerate import Accelerator

from clip_distill.embeddings.cache import EmbeddingCache
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.labels.pseudo import PseudoLabeler
from clip_distill.logging import show_elapsed_time
from clip_distill.recipes.inputs import TextLists
from clip_distill.recipes.process_setup import open_accelerator, require_shared_directory
from clip_distill.recipes.schema import Recipe
from clip_distill.teachers.loading import load_teacher
from clip_distill.teachers.teacher import Teacher

_TYPICAL_BATCH_SIZE = 64
_MIN_VOCABULARY_SIZE = 256
"""Covers the common subjects, so that even the shortest run has meaningful labels."""


@contextmanager
def open_precomputer(recipe: Recipe) -> Iterator[Precomputer[Teacher]]:
    """Set up the process for a command that only embeds, so the teacher's time budget is all of `--minutes`."""
    with open_accelerator(recipe) as accelerator:
        precomputer = create_precomputer(recipe, accelerator)
        precomputer.deadline = recipe.minutes and 60 * recipe.minutes
        yield precomputer


def create_precomputer(recipe: Recipe, accelerator: Accelerator) -> Precomputer[Teacher]:
    """Load the teacher on `accelerator.device`, with its embedding cache and no deadline."""
    require_shared_directory(recipe.cache, "--cache")
    with accelerator.local_main_process_first(), show_elapsed_time("Loading the teacher"):
        teacher = load_teacher(recipe.teacher, accelerator.device, recipe.train.precision, recipe.cache)
    return Precomputer(teacher, EmbeddingCache(teacher, teacher.cache_id, recipe.cache))


def create_labeler(recipe: Recipe, text_lists: TextLists, precomputer: Precomputer[Teacher]) -> PseudoLabeler:
    """Create a labeler whose logit scale is the teacher's times `loss.sharpness`."""
    logit_scale = recipe.loss.sharpness * precomputer.teacher.logit_scale
    labeler = PseudoLabeler(recipe.label, text_lists.classes, text_lists.pool, logit_scale, precomputer.embed_texts)
    if not recipe.steps:  # a deadline limits the teacher, and an epoch uses every text
        return labeler
    sample_count = recipe.steps * (recipe.train.batch_size or _TYPICAL_BATCH_SIZE)
    return replace(labeler, max_text_count=max(sample_count, _MIN_VOCABULARY_SIZE))
