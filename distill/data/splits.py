"""Hash-based training, selection and validation splits that keep duplicates together and are stable as data grows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clip_distill.config.data import SplitConfig
from clip_distill.data.dataset import Indices, Mask, PairDataset
from clip_distill.data.duplicates import find_duplicate_clusters
from clip_distill.data.hashing import load_thumbnails
from clip_distill.data.rows import ImageRef
from clip_distill.errors import ClipDistillError
from clip_distill.logging import logger

SPLIT_VERSION = 2
"""Version 1 finds near-duplicates by perceptual hash alone. A run keeps the version that it started with."""
MIN_TRAIN_IMAGES = 8
MIN_HELD_OUT_IMAGES = 4
_VAL_FRACTION = 0.1
_SELECTION_FRACTION = 0.05


@dataclass(frozen=True)
class Splits:
    train: PairDataset
    selection: PairDataset
    val: PairDataset
    leaked_images: list[ImageRef]
    """Images excluded from training because `--val` or a declared split holds out a near-duplicate or their group."""


def split_dataset(
    dataset: PairDataset,
    val_dataset: PairDataset | None,
    config: SplitConfig,
    cache_directory: Path | None = None,
    version: int = SPLIT_VERSION,
) -> Splits:
    """Split `dataset` by duplicate cluster. Its declared val and test splits are never trained or selected on.

    Args:
        dataset: The images of `--data`.
        val_dataset: The validation split. If None, a declared split is used, or else one is held out.
        config: The maximum sizes of the held-out splits.
        cache_directory: The cache in which `dataset` was scanned. If None, its images are decoded again.
        version: See `SPLIT_VERSION`.
    """
    datasets = [dataset, val_dataset] if val_dataset else [dataset]
    refs = [ref for part in datasets for ref in part.image_refs]
    all_cluster_ids = find_duplicate_clusters(
        np.concatenate([part.image_hashes for part in datasets]),
        load_thumbnails(refs, cache_directory) if version > 1 else None,
    )
    cluster_ids, val_cluster_ids = np.split(all_cluster_ids, [len(dataset.image_refs)])
    declared_mask = _get_declared_held_out_mask(dataset)
    available_mask = ~np.isin(cluster_ids, np.concatenate([val_cluster_ids, cluster_ids[declared_mask]]))
    leaked_mask = ~available_mask & ~declared_mask
    split_keys = _compute_split_keys(dataset.image_hashes, cluster_ids)
    val_name = "--val"
    if declared_mask.any() and not val_dataset:
        val_name, val_dataset = select_declared_val_split(dataset)
    if val_dataset:
        val_mask = np.zeros_like(available_mask)
    else:
        val_mask = _select_clusters(split_keys, available_mask, _VAL_FRACTION, config.holdout)
    selection_mask = _select_clusters(1 - split_keys, available_mask & ~val_mask, _SELECTION_FRACTION, config.selection)
    train_mask = available_mask & ~val_mask & ~selection_mask
    if train_mask.sum() < MIN_TRAIN_IMAGES or not (val_dataset or val_mask.any()):
        held_out_name = "a held-out split" if declared_mask.any() else "--val"
        overlap = f", {(~available_mask).sum():,} of them also in {held_out_name}" if not available_mask.all() else ""
        raise ClipDistillError(
            f"Too few images to split: {len(dataset.image_refs):,} in all, "
            f"{len(np.unique(cluster_ids)):,} distinct{overlap}. --data needs at least "
            f"{MIN_TRAIN_IMAGES + 2 * MIN_HELD_OUT_IMAGES} distinct images that are not in {held_out_name}."
        )
    splits = Splits(
        train=dataset.select_images(train_mask),
        selection=dataset.select_images(selection_mask),
        val=val_dataset or dataset.select_images(val_mask),
        leaked_images=dataset.select_images(leaked_mask).image_refs,
    )
    if declared_mask.any():
        unused_count = declared_mask.sum() - (0 if val_name == "--val" else len(splits.val.image_refs))
        logger.info(
            f"The data declares its splits. Training and selection use {available_mask.sum():,} images of train, "
            f"and the report uses {len(splits.val.image_refs):,} of {val_name}."
            + (f" The other {unused_count:,} held-out images are not used." if unused_count else "")
        )
    return splits


def select_declared_val_split(dataset: PairDataset) -> tuple[str, PairDataset]:
    """Return the name and the images of the declared split to report on: val, or test if there is no val."""
    assert dataset.declared_splits is not None
    name = "val" if "val" in dataset.declared_splits else "test"
    return name, dataset.select_images(dataset.declared_splits == name)


def sample_selection_split(dataset: PairDataset, image_count: int) -> PairDataset:
    """Return `image_count` images, preferring those that `split_dataset` assigns to the selection split."""
    dataset = dataset.select_images(~_get_declared_held_out_mask(dataset))
    split_keys = _compute_split_keys(dataset.image_hashes, find_duplicate_clusters(dataset.image_hashes))
    indices = np.argsort(-split_keys, kind="stable")[:image_count]
    return dataset.select_images(np.isin(np.arange(len(dataset.image_refs)), indices))


def _get_declared_held_out_mask(dataset: PairDataset) -> Mask:
    if dataset.declared_splits is None:
        return np.zeros(len(dataset.image_refs), bool)
    return np.isin(dataset.declared_splits, ("val", "test"))


def _compute_split_keys(image_hashes: NDArray[np.void], cluster_ids: Indices) -> NDArray[np.float64]:
    """Return a deterministic pseudorandom value in [0, 1] for each image, constant within a cluster."""
    _, cluster_indices = np.unique(cluster_ids, return_inverse=True)

    def compute_cluster_minimum(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        minimums = np.full(cluster_indices.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(minimums, cluster_indices, values.astype(np.uint64))
        return minimums

    seeds = compute_cluster_minimum(
        np.where(image_hashes["group"], image_hashes["group"], image_hashes["perceptual_hash"])
    )
    # Distinct clusters can share a perceptual hash, and then the content keys separate them.
    _, seed_indices, seed_counts = np.unique(seeds, return_inverse=True, return_counts=True)
    content_seeds = compute_cluster_minimum(image_hashes["key"].astype("S8").view(">u8"))
    mixed = np.where(seed_counts[seed_indices] > 1, content_seeds, seeds)[cluster_indices]
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # perceptual hashes are not uniformly distributed
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(multiplier)
    return mixed / 2.0**64


def _select_clusters(split_keys: NDArray[np.float64], available_mask: Mask, fraction: float, max_images: int) -> Mask:
    """Mask the clusters with a key below `fraction`, extended to `MIN_HELD_OUT_IMAGES` and capped at `max_images`."""
    cluster_keys, sizes = np.unique(split_keys[available_mask], return_counts=True)
    eligible_mask = sizes <= min(max_images, available_mask.sum() / 3)  # one large cluster must not fill the split
    cluster_keys, sizes = cluster_keys[eligible_mask], sizes[eligible_mask]
    cumulative_sizes = np.cumsum(sizes)
    selected_mask = (cluster_keys < fraction) | (cumulative_sizes - sizes < MIN_HELD_OUT_IMAGES)
    return available_mask & np.isin(split_keys, cluster_keys[selected_mask & (cumulative_sizes <= max_images)])
