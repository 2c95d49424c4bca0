"""The teacher's stage of a run: embed, label and filter the training split, or reload the result on a resume."""

from dataclasses import replace
from itertools import compress

import numpy as np
from accelerate import Accelerator

from clip_distill.data.dataset import PairDataset
from clip_distill.data.rows import PairOrigin
from clip_distill.embeddings.cache import EmbeddingCache
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.labels.pipeline import label_and_clean
from clip_distill.labels.pseudo import add_class_prompts
from clip_distill.labels.queries import generate_queries
from clip_distill.labels.rules import parse_rules
from clip_distill.recipes.inputs import RunInputs
from clip_distill.recipes.run_directory import RunDirectory
from clip_distill.recipes.run_state import TeacherBudget
from clip_distill.recipes.teacher_budget import select_budgeted_items, use_int8_teacher
from clip_distill.recipes.teacher_setup import create_labeler
from clip_distill.teachers.teacher import Teacher
from clip_distill.training.balance import compute_balance_weights
from clip_distill.training.checkpoints import Checkpoints
from clip_distill.training.corpus import Corpus
from clip_distill.training.corpus_builder import CorpusSelection, hold_out_texts
from clip_distill.training.plan import Plan

_MAX_QUERIES_PER_SECOND = 20
"""So that a fast teacher or a warm cache does not fill a short run with queries."""


def run_corpus_stage(
    inputs: RunInputs, precomputer: Precomputer[Teacher], run_directory: RunDirectory, accelerator: Accelerator
) -> Corpus:
    recipe, path = run_directory.recipe, Checkpoints(run_directory.path).directory / "corpus.npz"
    is_stored, budget = path.exists(), run_directory.state.teacher_budget
    assert budget
    precomputer = use_int8_teacher(precomputer, budget.int8_modalities, recipe, inputs)
    accelerator.wait_for_everyone()
    if not is_stored:
        selection = _select_corpus(inputs, precomputer, run_directory, budget)
        if run_directory.is_writable:
            selection.write_file(path, inputs.splits.train)
        accelerator.wait_for_everyone()
    selection = CorpusSelection.read_file(path, inputs.splits.train)
    images, texts, *views = selection.load_embeddings(precomputer, recipe.augment)
    balance = compute_balance_weights(selection.dataset, images, recipe.balance)
    kl_scale = recipe.loss.sharpness * precomputer.teacher.logit_scale
    return Corpus(
        selection.dataset, {"image": images, "text": texts}, views, balance, kl_scale, selection.directional_mask
    )


def _select_corpus(
    inputs: RunInputs, precomputer: Precomputer[Teacher], run_directory: RunDirectory, budget: TeacherBudget
) -> CorpusSelection:
    recipe, train, text_lists = run_directory.recipe, inputs.splits.train, inputs.text_lists
    associations_path = run_directory.path / "associations.csv" if run_directory.is_writable else None
    plan = run_directory.state.plan
    assert plan
    # An online teacher's general texts are the same queries, without a limit.
    has_queries = "text" in plan.phase_fractions and not recipe.augment.general_texts
    query_fraction = recipe.augment.queries if has_queries else 0
    query_seconds = query_fraction * (precomputer.deadline or 0)
    data_precomputer = replace(precomputer, deadline=precomputer.deadline and precomputer.deadline - query_seconds)
    labeler = create_labeler(recipe, text_lists, data_precomputer)
    labeler = replace(labeler, max_text_count=min(labeler.max_text_count, budget.text_count or labeler.max_text_count))
    dataset = label_and_clean(
        _select_subset(train, budget, precomputer.cache), labeler, recipe.clean, data_precomputer, associations_path
    )
    dataset, held_out = hold_out_texts(dataset, train, text_lists.pool, not inputs.splits.val.texts)
    dataset = add_class_prompts(dataset, text_lists.classes, recipe.label.templates)
    query_count = count_queries(plan, len(dataset.texts), query_fraction, query_seconds)
    excluded_texts = {*held_out.pseudo_labels, *held_out.queries}
    withheld = [*recipe.augment.withheld, *(word for word, concept in parse_rules(recipe.clean.exclude) if not concept)]
    queries = [query for query in generate_queries(dataset.texts, query_count, withheld) if query not in excluded_texts]
    dataset = _add_queries(dataset, queries, precomputer, query_seconds)
    selection = CorpusSelection.embed_remaining(dataset, precomputer, recipe.augment)
    run_directory.update_state(
        teacher_seconds=precomputer.clock.get_elapsed(),
        held_out_pseudo_labels=held_out.pseudo_labels,
        held_out_queries=held_out.queries,
    )
    return selection


def _select_subset(train: PairDataset, budget: TeacherBudget, cache: EmbeddingCache) -> PairDataset:
    """Return the images of `budget`, and of their captions those of `budget`. Their class names are all kept."""
    if budget.image_count is None:
        return train
    image_mask = select_budgeted_items(train, "image", budget.image_count, cache)
    subset = train if image_mask.all() else train.select_images(image_mask)
    is_caption = subset.get_paired_mask("text", subset.filter_pairs(PairOrigin.CAPTION))
    text_mask = ~is_caption | select_budgeted_items(subset, "text", budget.text_count, cache)
    # An image keeps one caption regardless, or it would get pseudo-labels in place of them.
    pairs = subset.positive_pairs
    orphaned_pairs = pairs[~subset.get_paired_mask("image", pairs[text_mask[pairs["text"]]])[pairs["image"]]]
    text_mask[orphaned_pairs["text"][np.unique(orphaned_pairs["image"], return_index=True)[1]]] = True
    return subset.select_subset(text_mask=text_mask)


def count_queries(plan: Plan, text_count: int, fraction: float, teacher_seconds: float) -> int:
    """Return how many queries to generate. It grows with the budget, but never exceeds the other texts' count.

    A budget of steps or epochs gives them `fraction` of the text samples that would otherwise be repeats.
    """
    if plan.seconds:
        return min(text_count, round(_MAX_QUERIES_PER_SECOND * teacher_seconds))
    if not fraction:
        return 0
    sample_count = plan.get_phase_epochs("text") * text_count or plan.get_phase_steps("text") * plan.batch_size
    return min(text_count, round(fraction * max(0, sample_count - text_count)))


def _add_queries(
    dataset: PairDataset, queries: list[str], precomputer: Precomputer[Teacher], seconds: float
) -> PairDataset:
    """Return `dataset` with the `queries` that are cached or embedded. `seconds` applies if there is a deadline."""
    if not queries:
        return dataset
    deadline = precomputer.deadline and min(precomputer.deadline, precomputer.clock.get_elapsed() + seconds)
    valid_mask = replace(precomputer, deadline=deadline).embed_texts(queries, 1).valid_mask
    return dataset.add_texts(list(compress(queries, valid_mask)), dataset.positive_pairs[:0])
