import io

import numpy as np
import pytest
import tiny
from PIL import Image

from clip_distill.config.data import SplitConfig
from clip_distill.data.dataset import IMAGE_DTYPE, PAIR_DTYPE, PairDataset
from clip_distill.data.perceptual import compute_perceptual_hash
from clip_distill.data.rows import ImageRef
from clip_distill.data.splits import split_dataset

PERCEPTUAL_HASHES = np.random.default_rng(0).integers(0, 2**64, 20_000, np.uint64)


def create_dataset(perceptual_hashes, groups=0):
    image_hashes, pairs = np.zeros(len(perceptual_hashes), IMAGE_DTYPE), np.zeros(len(perceptual_hashes), PAIR_DTYPE)
    image_hashes["perceptual_hash"], image_hashes["group"] = perceptual_hashes, groups
    pairs["image"] = pairs["text"] = np.arange(len(perceptual_hashes))
    pairs["weight"] = 1
    names = [str(index) for index in range(len(perceptual_hashes))]
    return PairDataset([ImageRef(name) for name in names], image_hashes, names, pairs)


def get_image_ids(subset):
    return {int(ref.path) for ref in subset.image_refs}


def test_splits_partition_the_images_and_preserve_their_pairs():
    splits = split_dataset(create_dataset(PERCEPTUAL_HASHES[:2000]), None, SplitConfig())
    subsets = [splits.train, splits.selection, splits.val]
    assert sorted(index for subset in subsets for index in get_image_ids(subset)) == list(range(2000))
    assert [len(subset.image_refs) for subset in subsets] == pytest.approx([1700, 100, 200], rel=0.25)
    for subset in subsets:
        assert all(
            subset.image_refs[pair["image"]].path == subset.texts[pair["text"]] for pair in subset.positive_pairs
        )


def test_the_holdout_is_capped_and_no_training_image_enters_it_as_the_data_grows():
    small, large = (
        split_dataset(create_dataset(PERCEPTUAL_HASHES[:count]), None, SplitConfig()) for count in (2000, 20_000)
    )
    assert (len(large.val.image_refs), len(large.selection.image_refs)) == (1000, 250)
    assert not get_image_ids(small.train) & (get_image_ids(large.val) | get_image_ids(large.selection))


@pytest.mark.parametrize("relation", ["near-duplicates", "group"])
def test_duplicates_and_groups_stay_in_one_split(relation):
    if relation == "group":
        dataset = create_dataset(PERCEPTUAL_HASHES[:1000], np.tile(PERCEPTUAL_HASHES[5000:5500], 2))
    else:
        dataset = create_dataset(
            np.concatenate([PERCEPTUAL_HASHES[:500], PERCEPTUAL_HASHES[:500] ^ np.uint64(1 << 62 | 1 << 30 | 1)])
        )
    splits = split_dataset(dataset, None, SplitConfig())
    assert len(splits.val.image_refs) > 50
    assert not {index % 500 for index in get_image_ids(splits.val)} & {
        index % 500 for index in get_image_ids(splits.train)
    }


def test_near_duplicates_of_val_images_are_excluded_from_training():
    splits = split_dataset(
        create_dataset(PERCEPTUAL_HASHES[:100]),
        create_dataset(PERCEPTUAL_HASHES[90:120] ^ np.uint64(1)),
        SplitConfig(selection=0),
    )
    assert get_image_ids(splits.train) == set(range(90))
    assert (len(splits.leaked_images), len(splits.val.image_refs)) == (10, 30)


def test_perceptual_hash_is_robust_to_resizing_and_distinguishes_images():
    source, jpeg_stream = tiny.create_image(0, (400, 300)), io.BytesIO()
    source.resize((200, 150)).save(jpeg_stream, "JPEG", quality=60)
    original, duplicate, other = (
        int.from_bytes(compute_perceptual_hash(image))
        for image in (source, Image.open(jpeg_stream), tiny.create_image(1))
    )
    assert (original ^ duplicate).bit_count() <= 2
    assert (original ^ other).bit_count() > 16
