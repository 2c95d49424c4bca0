"""Give a student the teacher's text tower as a fallback before it trains, and fit its router afterwards."""

from clip_distill.errors import ClipDistillError
from clip_distill.exporting.model_size import fits_one_graph
from clip_distill.logging import logger
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.run_directory import RunDirectory
from clip_distill.recipes.schema import Recipe
from clip_distill.students.backbones import TransformersTextTower
from clip_distill.students.model import Student
from clip_distill.students.routed_text import RoutedTextTower
from clip_distill.students.teacher_text import TeacherTextTower
from clip_distill.students.teacher_text_conversion import convert_text_tower
from clip_distill.students.vocabulary_transfer import transfer_vocabulary
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.corpus import Corpus
from clip_distill.training.router_fit import fit_router


def add_fallback_tower(student: Student, recipe: Recipe, teacher: Teacher) -> None:
    """`teacher` is on the CPU in fp32. If it gives no fallback, that is an error only if the user asked for one."""
    small = student.text
    if not isinstance(small, TransformersTextTower):
        raise ClipDistillError("route.enabled needs a transformers --text-model as the small tower. Leave it out.")
    try:
        fallback = convert_text_tower(teacher, recipe.teacher, recipe.max_tokens)
        if recipe.prune.vocabulary is None:
            _require_exportable(small, fallback)
    except ClipDistillError as error:
        if "route.enabled" in recipe.overrides:
            raise
        logger.warning(f"Unfamiliar queries get no fallback. {error.args[0].partition('. ')[0]}.")
        return
    transfer_vocabulary(small, fallback.tokenizer)
    fallback.tokenizer = small.tokenizer
    student.set_text_tower(RoutedTextTower(small, fallback))


def _require_exportable(small: TransformersTextTower, fallback: TeacherTextTower) -> None:
    table = small.backbone.get_input_embeddings()
    added_count = (fallback.tokenizer.get_vocab_size() - table.num_embeddings) * table.embedding_dim
    if not fits_one_graph(small.count_parameters() + added_count + fallback.count_parameters()):
        raise ClipDistillError("The two text towers exceed ONNX's limit of 2 GiB. Set --prune.vocabulary.")


def attach_router(
    tower: RoutedTextTower, student: Student, corpus: Corpus, inputs: RunInputs, run_directory: RunDirectory
) -> None:
    """Make `tower`, whose small tower `student` has trained, the student's text tower again."""
    recipe = run_directory.recipe
    student.set_text_tower(tower.to(tower.small.device))
    held_out_texts = inputs.splits.selection.texts or run_directory.state.held_out_pseudo_labels
    user_texts = [*inputs.splits.train.texts, *inputs.text_lists.pool] or corpus.dataset.texts
    fit_router(tower, user_texts, held_out_texts, recipe.route.max_error, recipe.augment.withheld)
