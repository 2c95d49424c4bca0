import json

import numpy as np
import pytest
import tiny
import torch
from tokenizers import Tokenizer

from clip_distill import ClipDistillError
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students import serialization
from clip_distill.students.factory import build_student
from clip_distill.students.model import Student
from clip_distill.students.open_clip_towers import build_clip_towers, read_architecture
from clip_distill.students.serialization import TOWER_TYPES, load_student, save_student
from clip_distill.students.towers import StudentImageTower
from clip_distill.teachers.loading import load_teacher

CPU = torch.device("cpu")
IMAGES = [tiny.create_image(seed) for seed in range(2)]
TEXTS = ["a red circle", "blue"]


def create_student(variant, base_config, tmp_path):
    teacher_path = tiny.write_open_clip(tmp_path) if variant == "frozen_open_clip" else base_config["teacher"]
    teacher = load_teacher(str(teacher_path), CPU, "fp32")
    if variant == "open_clip":
        tokenizer = Tokenizer.from_file(str(base_config["text_model"] / "tokenizer.json"))
        tokenizer.enable_padding()
        preprocess = teacher.image.preprocess.with_size(64)
        return Student(*build_clip_towers(read_architecture("small-vit"), preprocess, tokenizer), "space", {})
    image_model = str(base_config["image_model"]) if variant == "timm" else None
    return build_student(image_model, str(base_config["text_model"]), teacher, "teacher", 16)


@pytest.mark.parametrize(
    ("variant", "expected_keys", "expected_trainable"),
    [
        ("timm", ["image", "text"], ["image", "text"]),
        ("frozen_transformers", ["image", "text"], ["text"]),
        ("frozen_open_clip", ["image", "text"], ["text"]),
        ("open_clip", ["open_clip"], ["image", "text"]),
    ],
)
def test_each_tower_type_round_trips(variant, expected_keys, expected_trainable, base_config, tmp_path):
    student = create_student(variant, base_config, tmp_path)
    save_student(student, tmp_path / "student")
    config = json.loads((tmp_path / "student" / "student.json").read_text())
    assert list(config) == ["format", "space", "width", "sources", "preprocess", *expected_keys]
    matching_types = [tower_type for tower_type in TOWER_TYPES if tower_type.matches_config(config)]
    assert matching_types == [type(student.image), type(student.text)]

    rng_state = torch.get_rng_state()
    loaded = load_student(tmp_path / "student", CPU, "fp32")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert list(loaded.trainable_towers) == expected_trainable
    np.testing.assert_allclose(loaded.encode_images(IMAGES), student.encode_images(IMAGES), atol=1e-6)
    np.testing.assert_allclose(loaded.encode_texts(TEXTS), student.encode_texts(TEXTS), atol=1e-6)


class MeanColorTower(StudentImageTower):
    def __init__(self, preprocess, embedding_dim):
        super().__init__(preprocess)
        self.linear = torch.nn.Linear(3, embedding_dim)

    @classmethod
    def matches_config(cls, config):
        return "mean_color" in config

    @classmethod
    def from_config(cls, config, tokenizer):
        return cls(PreprocessConfig.from_json(config["preprocess"]), config["width"])

    def to_config(self):
        return {"mean_color": True}

    def project(self, pixels):
        return self.linear(self.normalize_pixels(pixels).mean((2, 3)))


def test_new_tower_type_needs_only_a_table_entry(base_config, tmp_path, monkeypatch):
    base = create_student("timm", base_config, tmp_path)
    student = Student(MeanColorTower(base.image.preprocess, base.embedding_dim), base.text, base.space, base.sources)
    save_student(student, tmp_path / "student")
    with pytest.raises(ClipDistillError, match="describes no known StudentImageTower"):
        load_student(tmp_path / "student", CPU)
    monkeypatch.setattr(serialization, "TOWER_TYPES", (*TOWER_TYPES, MeanColorTower))
    loaded = load_student(tmp_path / "student", CPU)
    np.testing.assert_array_equal(loaded.encode_images(IMAGES), student.encode_images(IMAGES))
