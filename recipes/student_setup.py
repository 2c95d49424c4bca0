"""Create the student that a recipe describes: build or load it, check its tokenizer, and prune it."""

import math
from pathlib import Path

import torch
from PIL import Image

from clip_distill.config.students import PruningConfig
from clip_distill.errors import ClipDistillError, wrap_errors
from clip_distill.eval.performance import sample_evenly
from clip_distill.labels.vocabulary import get_phrases
from clip_distill.logging import logger
from clip_distill.models.hub import get_public_name
from clip_distill.recipes.candidates import find_run_directory
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.loading import find_student_directory
from clip_distill.recipes.routing_stage import add_fallback_tower
from clip_distill.recipes.run_state import read_run_state
from clip_distill.recipes.schema import Recipe
from clip_distill.recipes.teacher_text_setup import reduce_padding
from clip_distill.runtime.encoder import MODALITIES, Modality
from clip_distill.runtime.preprocessing import PreprocessConfig
from clip_distill.students.factory import build_image_tower, build_student, build_text_tower
from clip_distill.students.language import measure_untokenizable_fraction
from clip_distill.students.model import Student
from clip_distill.students.open_clip_towers import build_clip_towers, read_architecture
from clip_distill.students.presets import REDUCED_TEACHER_TOWER, TEACHER_TOWER
from clip_distill.students.routed_text import RoutedTextTower
from clip_distill.students.serialization import load_student
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.teacher_text_conversion import convert_text_tower
from clip_distill.students.towers import StudentTextTower, StudentTower
from clip_distill.teachers import portable_tokenizers
from clip_distill.teachers.loading import load_teacher
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.objective import MAX_LOG_SCALE
from clip_distill.training.staged_pruning import create_pruner

_MAX_UNTOKENIZABLE_FRACTION = 0.2
_MEASURED_IMAGE_COUNT = 8


def create_student(recipe: Recipe, inputs: RunInputs, teacher: Teacher) -> Student:
    """Return the student to train, on the CPU. Seeds torch's global generator with `train.seed`."""
    torch.manual_seed(recipe.train.seed)
    if recipe.init:
        student = _load_initial_student(recipe.init, teacher, recipe.teacher)
    else:
        if recipe.architecture:
            student = create_clip_student(recipe, teacher)
        else:
            student = _create_backbone_student(recipe, inputs, teacher)
        student.log_scale.data.fill_(min(math.log(recipe.loss.sharpness * teacher.logit_scale), MAX_LOG_SCALE))
    text_lists = [inputs.splits.train.texts, inputs.text_lists.classes, inputs.text_lists.pool]
    _check_tokenizer_coverage(
        recipe, max(measure_untokenizable_fraction(student.text.tokenizer, texts) for texts in text_lists)
    )
    if recipe.route.enabled and not recipe.init:
        add_fallback_tower(student, recipe, load_fp32_teacher(recipe))
    _prepare_text_tower(student.text, recipe, inputs, teacher)
    create_pruner(student, recipe.prune)  # refuses an image tower that cannot be pruned
    return student


def create_tower(modality: Modality, recipe: Recipe, inputs: RunInputs, teacher: Teacher) -> StudentTower:
    """Return one tower of the student that `recipe` describes."""
    image_model, text_model = recipe.backbones
    if modality == "image":
        images = load_sample_images(inputs, teacher)
        return build_image_tower(image_model, load_fp32_teacher(recipe), recipe.pretrained, recipe.image_size, images)
    tower: StudentTextTower
    if text_model == TEACHER_TOWER:
        tower = convert_text_tower(load_fp32_teacher(recipe), recipe.teacher, recipe.max_tokens)
    else:
        tower = build_text_tower(text_model, teacher.embedding_dim, recipe.max_tokens, recipe.pretrained)
    _prepare_text_tower(tower, recipe, inputs, teacher)
    return tower


def _prepare_text_tower(tower: StudentTextTower, recipe: Recipe, inputs: RunInputs, teacher: Teacher) -> None:
    """Apply the text keys of `recipe.prune`."""
    user_texts = [*inputs.splits.train.texts, *inputs.text_lists.classes, *inputs.text_lists.pool]
    teacher_tower = tower.fallback if isinstance(tower, RoutedTextTower) else tower
    if isinstance(teacher_tower, TeacherTextTower) and not recipe.init:
        reduce_padding(teacher_tower, user_texts, recipe, teacher.cache_id)
    if (pruning := _get_remaining_pruning(recipe)).prunes_text_weights:
        tower.prune(pruning, user_texts or get_phrases())


def load_fp32_teacher(recipe: Recipe) -> Teacher:
    """Load the teacher as a student copies it: on the CPU, at full precision."""
    return load_teacher(recipe.teacher, torch.device("cpu"), "fp32", recipe.cache)


def load_sample_images(inputs: RunInputs, teacher: Teacher) -> list[Image.Image]:
    """Return the images on which a reduced teacher's position embeddings are chosen."""
    image_refs = sample_evenly(inputs.splits.train.image_refs, _MEASURED_IMAGE_COUNT)
    return [teacher.image.preprocess.load_square(ref.read_bytes()) for ref in image_refs]


def _get_remaining_pruning(recipe: Recipe) -> PruningConfig:
    """`prune.width` is a fraction of the pretrained width, so what the run of `init` removed counts toward it."""
    earlier_run = find_run_directory(str(recipe.init)) if recipe.init else None
    state = read_run_state(earlier_run) if earlier_run else None
    earlier_width = state.settings.get("prune.width", 1) if state else 1
    return recipe.prune.model_copy(update={"width": min(1.0, recipe.prune.width / earlier_width)})


def _create_backbone_student(recipe: Recipe, inputs: RunInputs, teacher: Teacher) -> Student:
    image_model, text_model = recipe.backbones
    sample_images = load_sample_images(inputs, teacher) if image_model == REDUCED_TEACHER_TOWER else []
    if image_model in (None, REDUCED_TEACHER_TOWER) or text_model == TEACHER_TOWER:
        teacher = load_fp32_teacher(recipe)
    return build_student(
        image_model,
        text_model,
        teacher,
        recipe.teacher,
        recipe.max_tokens,
        recipe.pretrained,
        recipe.image_size,
        sample_images,
    )


def _load_initial_student(run_directory: Path, teacher: Teacher, teacher_name: str) -> Student:
    student = load_student(find_student_directory(run_directory), torch.device("cpu"), "fp32")
    if student.space != teacher.space:
        original_teacher = student.sources["teacher"] or "a local model"
        raise ClipDistillError(
            f"{run_directory} learned from {original_teacher}, and is not in the embedding space of {teacher_name}. "
            "Check --teacher."
        )
    for tower in student.towers.values():
        tower.reset_calibration()  # it is valid only for the current weights, and is refitted after training
    return student


def create_clip_student(recipe: Recipe, teacher: Teacher | None) -> Student:
    """Build `recipe.architecture` with random weights, and the embedding_dim and preprocessing of `teacher`, if any."""
    import open_clip

    config = read_architecture(str(recipe.architecture))
    with wrap_errors(f"Cannot build {recipe.architecture}", "Compare it with open_clip's model_configs."):
        size = config["vision_cfg"]["image_size"]
        if teacher:
            config["embed_dim"] = teacher.embedding_dim
            preprocess = teacher.image.preprocess.with_size(size)
        else:
            preprocess = PreprocessConfig(size, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        tokenizer = portable_tokenizers.convert_open_clip_tokenizer(
            open_clip.SimpleTokenizer(context_length=config["text_cfg"]["context_length"])
        )
        tokenizer.enable_padding(pad_id=0)  # to the longest in a batch: under causal attention, more has no effect
        towers = build_clip_towers(config, preprocess, tokenizer)
    sources = {"teacher": get_public_name(recipe.teacher) if teacher else None}
    sources |= dict.fromkeys(MODALITIES, get_public_name(str(recipe.architecture)))
    return Student(*towers, teacher.space if teacher else "", sources)


def _check_tokenizer_coverage(recipe: Recipe, untokenizable_fraction: float) -> None:
    """Raise for poor coverage, or only log it if the user chose the text model or the multilingual student."""
    if untokenizable_fraction > _MAX_UNTOKENIZABLE_FRACTION:
        model_name = recipe.init or recipe.backbones[1]
        problem = f"The tokenizer of {model_name} cannot read {untokenizable_fraction:.0%} of the texts."
        if not recipe.text_model and recipe.student != "multilingual":
            raise ClipDistillError(f"{problem} Use the multilingual recipe: clip-distill run multilingual --data ...")
        logger.info(problem)
