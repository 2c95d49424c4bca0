"""Reduce the padding of a text tower that was copied from the teacher, with statistics that the cache keeps."""

import json
import random
from collections.abc import Sequence

from filelock import FileLock
from safetensors.torch import load_file, save_file

from clip_distill.data.hashing import hash_bytes
from clip_distill.filesystem import write_atomically
from clip_distill.labels.queries import generate_queries
from clip_distill.recipes.schema import Recipe
from clip_distill.students.pruning import sample_texts
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.teacher_text_padding import PaddingConfig, PaddingStatistics

_TEXT_COUNT = 1000


def reduce_padding(tower: TeacherTextTower, user_texts: Sequence[str], recipe: Recipe, teacher_cache_id: str) -> None:
    """Apply `prune.padding` and `prune.padding_stride`. A causal encoder never computes its padding, and is skipped."""
    if tower.backbone.config.is_causal:
        return
    texts = sample_texts(user_texts, _TEXT_COUNT) + generate_queries(user_texts, _TEXT_COUNT, recipe.augment.withheld)
    random.Random(0).shuffle(texts)
    key = hash_bytes(json.dumps([recipe.max_tokens, texts]).encode()).hex()
    path = recipe.cache / "padding-v1" / teacher_cache_id / f"{key}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            statistics = tower.measure_padding(texts)
            with write_atomically(path) as temporary_path:
                save_file(statistics._asdict(), temporary_path)
    config = PaddingConfig(recipe.prune.padding, recipe.prune.padding_stride)
    tower.reduce_padding(config, PaddingStatistics(**load_file(path)))
