"""Read and split a run's data. No model is loaded, so invalid input fails immediately."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clip_distill.data.dataset import IMAGE_DTYPE, PairDataset
from clip_distill.data.hashing import hash_bytes
from clip_distill.data.legacy import convert_to_version_1, restore_keys
from clip_distill.data.lists import read_class_names, read_list
from clip_distill.data.rows import ImageRef, PairOrigin, Row
from clip_distill.data.sources import read_dataset, read_rows
from clip_distill.data.splits import SPLIT_VERSION, Splits, select_declared_val_split, split_dataset
from clip_distill.data.validation import LEAKED_IMAGES, Problems, merge_problems, validate_rows
from clip_distill.embeddings.external import ExternalEmbeddings, read_external_embeddings
from clip_distill.errors import ClipDistillError
from clip_distill.labels.rules import parse_rules
from clip_distill.logging import escape_control_characters, logger
from clip_distill.recipes.schema import Recipe


@dataclass(frozen=True)
class TextLists:
    classes: list[str]
    """The class names of `--classes`."""
    pool: list[str]
    """The unpaired texts of `--texts`."""


def read_text_lists(recipe: Recipe) -> TextLists:
    """Read `--classes` and `--texts`, and validate `--clean.exclude` before any model is loaded."""
    parse_rules(recipe.clean.exclude)
    pool = read_list(recipe.texts, recipe.encoding) if recipe.texts else []
    return TextLists(read_class_names(recipe.classes, recipe.encoding), pool)


@dataclass(frozen=True)
class RunInputs:
    splits: Splits
    text_lists: TextLists
    problems: Problems
    available_images: list[ImageRef]
    """The images whose files exist. With `external_embeddings`, a text-only run needs only a few."""
    external_embeddings: ExternalEmbeddings | None
    drift: PairDataset | None
    split_fingerprints: dict[str, str]
    """The hashes of the training and validation splits, under the run's split version."""

    def get_fallback_texts(self) -> list[str]:
        """Return the texts to evaluate with if the dataset has too few to hold any out."""
        return self.text_lists.classes or self.text_lists.pool or self.splits.train.texts

    def compute_fingerprints(self) -> dict[str, str]:
        """Hash the inputs that must match when a run resumes. The keys and values are stored in run.json."""
        return {
            **self.split_fingerprints,
            "list of classes or texts": hash_bytes(
                json.dumps([self.text_lists.classes, self.text_lists.pool]).encode()
            ).hex(),
        }

    def describe_sizes(self) -> dict[str, str]:
        """Describe the size of each dataset, under its key in `compute_fingerprints`."""
        datasets = {"training data": self.splits.train, "held-out data": self.splits.val}
        return {
            name: f"{len(dataset.image_refs):,} images and {len(dataset.texts):,} texts"
            for name, dataset in datasets.items()
        }

    def format_problem_counts(self) -> str:
        """Return one line with the number of problems of each kind."""
        return "In the data: " + "; ".join(f"{kind}, {len(cases):,}" for kind, cases in self.problems.items())

    def format_problem_list(self) -> str:
        """Return one line per problem."""
        return "".join(
            escape_control_characters(f"{kind}: {case}\n") for kind, cases in self.problems.items() for case in cases
        )


def read_inputs(recipe: Recipe) -> RunInputs:
    """Read, validate and split all the data that `recipe` names. A run in `recipe.out` keeps its split version."""
    text_lists = read_text_lists(recipe)
    external = None
    if recipe.image_vectors:
        refs = {row.image for row in read_rows([*recipe.data, *recipe.val], recipe, recipe.cache) if row.image}
        external = read_external_embeddings(recipe.image_vectors, recipe.encoding, refs)
    get_placeholder_hashes = external.get_placeholder_hashes if external and recipe.text_only else None
    dataset, problems = read_dataset(recipe.data, recipe, recipe.cache, logger.info, get_placeholder_hashes)
    val_dataset = None
    if recipe.val:
        val_dataset, val_problems = read_dataset(recipe.val, recipe, recipe.cache, logger.info, get_placeholder_hashes)
        problems = merge_problems(problems, val_problems)
    available_images = dataset.image_refs
    if external and recipe.text_only:
        available_images = [ref for ref in dataset.image_refs if os.path.isfile(ref.path)]
        dataset = _add_unlisted_images(dataset, external, recipe.cache)
    version = _read_split_version(recipe.out) if recipe.out else SPLIT_VERSION
    if version == 1:
        legacy_dataset = convert_to_version_1(dataset, recipe.cache, get_placeholder_hashes)
        legacy_val_dataset = val_dataset and convert_to_version_1(val_dataset, recipe.cache, get_placeholder_hashes)
        splits = split_dataset(legacy_dataset, legacy_val_dataset, recipe.split, recipe.cache, version)
    else:
        splits = split_dataset(dataset, val_dataset, recipe.split, recipe.cache)
    if splits.leaked_images:
        problems[LEAKED_IMAGES] = list(map(str, splits.leaked_images))
    splits = replace(splits, selection=select_ground_truth(splits.selection), val=select_ground_truth(splits.val))
    fingerprints = {
        "training data": splits.train.compute_fingerprint(),
        "held-out data": splits.val.compute_fingerprint(),
    }
    if version == 1:
        splits = replace(
            splits,
            train=restore_keys(splits.train, dataset),
            selection=restore_keys(splits.selection, dataset),
            val=restore_keys(splits.val, val_dataset or dataset),
        )
    return RunInputs(splits, text_lists, problems, available_images, external, read_drift_set(recipe), fingerprints)


def _read_split_version(run_directory: Path) -> int:
    from clip_distill.recipes.run_state import read_run_state  # imports torch, which `check` must not

    state = read_run_state(run_directory)
    return state.split_version if state else SPLIT_VERSION


def read_evaluation_sets(recipe: Recipe) -> dict[str, PairDataset]:
    """Read each path of `--data` as a separate dataset, for `eval`."""
    datasets = {f"Set {number}": _read_evaluation_set(path, recipe) for number, path in enumerate(recipe.data, 1)}
    for name, path in zip(datasets, recipe.data, strict=True):
        logger.info(f"{name} is {path}.")
    return datasets


def read_drift_set(recipe: Recipe) -> PairDataset | None:
    """Read `--report.drift`, ignoring the column and path options, which describe `--data`."""
    drift_recipe = recipe.model_copy(update=dict.fromkeys(("image_column", "caption_column", "image_root", "group")))
    return _read_evaluation_set(recipe.report.drift, drift_recipe) if recipe.report.drift else None


def _read_evaluation_set(path: Path, recipe: Recipe) -> PairDataset:
    dataset, problems = read_dataset([path], recipe, recipe.cache, logger.info)
    for kind, cases in problems.items():
        logger.info(f"  {kind}: {len(cases):,}")
    if dataset.declared_splits is not None:
        name, dataset = select_declared_val_split(dataset)
        logger.info(f"{path} declares its splits. The report uses the {len(dataset.image_refs):,} images of {name}.")
    if len(dataset.image_refs) < 2:
        raise ClipDistillError(f"{path} contains one image, which every query would retrieve. Provide at least 2.")
    return select_ground_truth(dataset)


def _add_unlisted_images(dataset: PairDataset, external: ExternalEmbeddings, cache_directory: Path) -> PairDataset:
    """Add a placeholder image for each unmatched id of `external`, whose embedding a text-only student trains on."""
    matched_rows = set(external.rows.values())
    # The parent of each placeholder path is a file, so it cannot resolve to a real image.
    placeholder_rows = {
        ImageRef(f"{external.path}/{image_id}"): row
        for row, image_id in enumerate(external.ids)
        if row not in matched_rows
    }
    external.rows.update(placeholder_rows)
    placeholders, _ = validate_rows(
        (Row(ref, None, "") for ref in placeholder_rows), cache_directory, external.get_placeholder_hashes
    )
    placeholders = placeholders.select_subset(~np.isin(placeholders.get_keys("image"), dataset.get_keys("image")))
    declared_splits = dataset.declared_splits
    return PairDataset(
        dataset.image_refs + placeholders.image_refs,
        np.concatenate([dataset.image_hashes, placeholders.image_hashes], dtype=IMAGE_DTYPE),
        dataset.texts,
        dataset.positive_pairs,
        None if declared_splits is None else np.append(declared_splits, ["train"] * len(placeholders.image_refs)),
    )


def select_ground_truth(dataset: PairDataset) -> PairDataset:
    """Keep only the user's captions and classes, since metrics must not depend on pseudo-labels."""
    return dataset.select_pairs(dataset.filter_pairs(PairOrigin.CAPTION, PairOrigin.CLASS))
