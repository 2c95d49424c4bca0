"""Save a student, and load it offline."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from tokenizers import Tokenizer

from clip_distill.device import resolve_dtype
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.filesystem import STUDENT_CONFIG_NAME, write_atomically
from clip_distill.models.isolation import isolate_model_loading
from clip_distill.students.backbones import TimmImageTower, TransformersTextTower
from clip_distill.students.frozen_tower import FrozenTeacherImageTower
from clip_distill.students.model import Student
from clip_distill.students.open_clip_towers import ClipImageTower, ClipTextTower
from clip_distill.students.routed_text import RoutedTextTower
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.towers import StudentImageTower, StudentTextTower, StudentTower
from clip_distill.students.vit import VitImageTower
from clip_distill.students.weight_names import use_stored_weight_names

STUDENT_FORMAT_VERSION = 2

TOWER_TYPES: tuple[type[StudentTower], ...] = (
    TimmImageTower,
    VitImageTower,
    FrozenTeacherImageTower,
    ClipImageTower,
    TransformersTextTower,
    ClipTextTower,
    TeacherTextTower,
    RoutedTextTower,
)
"""Every tower type that `student.json` can describe."""


def save_student(student: Student, directory: Path, half: bool = False) -> None:
    """Write the config, tokenizer and weights to `directory` atomically. `half` stores the weights in fp16."""
    config = {
        "format": STUDENT_FORMAT_VERSION,
        "space": student.space,
        "width": student.embedding_dim,
        "sources": student.sources,
        "preprocess": student.image.preprocess.to_json(),
        **student.image.to_config(),
        **student.text.to_config(),
    }
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / STUDENT_CONFIG_NAME).write_text(json.dumps(config, indent=2), encoding="utf-8")
        student.text.tokenizer.save(str(temporary_path / "tokenizer.json"))
        module = deepcopy(student.module).half() if half else student.module
        with use_stored_weight_names(module):
            save_model(module, str(temporary_path / "model.safetensors"))


def load_student(directory: Path, device: torch.device, precision: str = "auto") -> Student:
    """Load what `save_student` wrote. `precision` applies to a frozen teacher tower; trainable towers run in fp32."""
    with (
        wrap_errors(f"Cannot load the student in {directory}", "Copy the whole directory from its run again."),
        isolate_model_loading(),
    ):
        config = json.loads((directory / STUDENT_CONFIG_NAME).read_text(encoding="utf-8"))
        if config["format"] > STUDENT_FORMAT_VERSION:
            raise ClipDistillError(
                f"{directory} was saved by a newer clip-distill, in format {config['format']}. Upgrade to load it."
            )
        tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        image_tower = _build_tower(StudentImageTower, config, tokenizer)
        text_tower = _build_tower(StudentTextTower, config, tokenizer)
        student = Student(image_tower, text_tower, config["space"], config["sources"])
        with use_stored_weight_names(student.module):
            load_model(student.module, directory / "model.safetensors")
    student.module.to(device)
    for tower in student.towers.values():
        if not tower.is_trainable:
            tower.to(resolve_dtype(precision, device))
    return student


def _build_tower[T: StudentTower](base_class: type[T], config: dict[str, Any], tokenizer: Tokenizer) -> T:
    for tower_type in TOWER_TYPES:
        if issubclass(tower_type, base_class) and tower_type.matches_config(config):
            return tower_type.from_config(config, tokenizer)
    raise ValueError(f"{STUDENT_CONFIG_NAME} describes no known {base_class.__name__}")
