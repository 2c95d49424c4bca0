"""Embed, pseudo-label and filter the training dataset."""

from pathlib import Path

import numpy as np

from clip_distill.config.labels import CleaningConfig
from clip_distill.data.dataset import PairDataset
from clip_distill.embeddings.cache import create_dataset_items
from clip_distill.embeddings.precompute import Precomputer
from clip_distill.embeddings.store import Embeddings
from clip_distill.errors import ClipDistillError
from clip_distill.labels.associations import CSV_HEADER, detect_concepts, find_top_associations
from clip_distill.labels.cleaning import MISMATCHED_PAIR_WEIGHT, find_mismatched_pairs, merge_duplicates
from clip_distill.labels.pseudo import PseudoLabeler, add_class_prompts
from clip_distill.labels.rules import apply_exclusion_rules, parse_rules
from clip_distill.labels.table import write_csv
from clip_distill.logging import logger


def label_and_clean(
    dataset: PairDataset,
    labeler: PseudoLabeler,
    config: CleaningConfig,
    precomputer: Precomputer,
    associations_path: Path | None,
) -> PairDataset:
    """Return `dataset` with pseudo-labels added and the filters of `config` applied.

    The word associations are written to `associations_path`, which is None on all but the main process.
    """
    needs_labels = labeler.is_needed(dataset)
    # A text embedding is cheaper than an image embedding and supervises both towers, but labeling needs the images'.
    image_embeddings = precomputer.embed_dataset(dataset, "image", 0.7 if needs_labels else 0.5)
    prompted_dataset = add_class_prompts(dataset, [], labeler.config.templates)
    precomputer.embed_dataset(prompted_dataset, "text", 0.6 if needs_labels else 1)
    dataset = labeler.label_dataset(dataset, image_embeddings)

    rules = parse_rules(config.exclude)
    needs_concepts = config.associations or any(concept for _, concept in rules)
    concept_masks = detect_concepts(image_embeddings, precomputer.embed_texts) if needs_concepts else {}
    if config.associations and associations_path:
        associations = find_top_associations(dataset, concept_masks, config.associations)
        write_csv(associations_path, CSV_HEADER, associations)
        logger.info(f"Wrote the {len(associations)} strongest word-concept associations to {associations_path}.")
    if rules:
        dataset = apply_exclusion_rules(dataset, rules, concept_masks)
    if not dataset.texts:
        raise ClipDistillError("No text is left to train on. Remove rules from --clean.exclude, or add --texts.")
    return _clean_dataset(config, dataset, image_embeddings, precomputer)


def _clean_dataset(
    config: CleaningConfig, dataset: PairDataset, image_embeddings: Embeddings, precomputer: Precomputer
) -> PairDataset:
    if config.mismatched != "keep":
        text_embeddings = precomputer.cache.find_embeddings(create_dataset_items(dataset, "text"))
        mismatch_mask = find_mismatched_pairs(dataset, image_embeddings, text_embeddings)
        logger.info(f"The teacher flags {mismatch_mask.sum():,} of {len(mismatch_mask):,} pairs as mismatched.")
        pairs = dataset.positive_pairs.copy()
        pairs["weight"] *= np.where(mismatch_mask, MISMATCHED_PAIR_WEIGHT, 1)
        dataset = dataset.select_subset(pairs=pairs[~mismatch_mask] if config.mismatched == "drop" else pairs)
    if config.duplicates:
        pairs, duplicate_mask = merge_duplicates(dataset, image_embeddings)
        logger.info(f"Merged {duplicate_mask.sum():,} of {len(duplicate_mask):,} images as near-duplicates.")
        dataset = dataset.select_subset(image_mask=~duplicate_mask, pairs=pairs)
    return dataset
