"""The image tower of a text-only student: the teacher's, unchanged."""

from typing import Any, Self

from tokenizers import Tokenizer

from clip_distill.errors import ClipDistillError
from clip_distill.models.teacher_towers import TeacherImageTower
from clip_distill.models.towers import DualEncoder
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students.towers import StudentImageTower


class FrozenTeacherImageTower(TeacherImageTower, StudentImageTower):
    is_trainable = False

    @classmethod
    def from_teacher(cls, teacher: DualEncoder) -> Self:
        """Return a tower that shares its modules with `teacher.image`."""
        tower = teacher.image
        if not isinstance(tower, TeacherImageTower):
            raise ClipDistillError(
                "A text-only student cannot use a NaFlex image tower. Set --teacher to a model of fixed resolution."
            )
        return cls(tower.encoder, tower.projection, tower.preprocess, tower.architecture)

    @classmethod
    def matches_config(cls, config: dict[str, Any]) -> bool:
        return "library" in config.get("image", {})

    @classmethod
    def from_config(cls, config: dict[str, Any], tokenizer: Tokenizer) -> Self:
        return cls.from_architecture(config["image"], PreprocessConfig.from_json(config["preprocess"]))

    def to_config(self) -> dict[str, Any]:
        return {"image": self.architecture}
