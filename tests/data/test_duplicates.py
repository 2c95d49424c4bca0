"""Similar images are distinct and copies are not, in the splits and in the leakage check."""

import colorsys
import itertools

import numpy as np
import pytest
import tiny
from PIL import Image, ImageDraw

import clip_distill
from clip_distill.config.data import ReadingConfig, SplitConfig
from clip_distill.data.duplicates import find_duplicate_clusters
from clip_distill.data.hashing import load_thumbnails
from clip_distill.data.sources import read_dataset
from clip_distill.data.splits import split_dataset
from clip_distill.embeddings.store import Embeddings
from clip_distill.eval.leakage import TRAINING_THUMBNAILS_NAME, read_training_hashes
from clip_distill.labels.cleaning import merge_duplicates

COLORS = list(itertools.product((20, 80, 140, 200), repeat=3))
SHIRT_OUTLINE = [(45, 20), (105, 20), (140, 50), (120, 65), (107, 55), (107, 135), (43, 135), (43, 55), (10, 50)]


def draw_shirt(color, logo_position=None):
    image = Image.new("RGB", (150, 150), "white")
    ImageDraw.Draw(image).polygon(SHIRT_OUTLINE, fill=color)
    if logo_position:
        ImageDraw.Draw(image).circle(logo_position, 6, fill="white")
    return image


def draw_stripes(colors, is_vertical):
    row = np.array(colors, np.uint8)[None]
    return Image.fromarray(row if is_vertical else row.swapaxes(0, 1)).resize((150, 100), Image.Resampling.NEAREST)


IMAGE_SETS = {
    "shirts": lambda: [draw_shirt(color) for color in COLORS],
    "logos": lambda: [draw_shirt("navy", position) for position in itertools.product((55, 75, 95), range(35, 130, 15))],
    "solids": lambda: [Image.new("RGB", (150, 100), color) for color in COLORS],
    "flags": lambda: [
        draw_stripes(colors, is_vertical)
        for colors in itertools.permutations(COLORS[::19], 3)
        for is_vertical in (False, True)
    ],
    "stripes": lambda: [
        draw_stripes([COLORS[0], COLORS[-1]] * count, is_vertical)
        for count in range(1, 6)
        for is_vertical in (False, True)
    ],
    "textures": lambda: [tiny.create_image(seed, (150, 100)) for seed in range(20)],
}


def write_images(directory, images, suffix="png"):
    directory.mkdir()
    for index, image in enumerate(images):
        image.save(directory / f"{index:03}.{suffix}", quality=60)
    return directory


def read_images(cache, *directories):
    return read_dataset(directories, ReadingConfig(), cache)[0]


@pytest.mark.parametrize("scale", [0.6, 1.75])
@pytest.mark.parametrize("name", IMAGE_SETS)
def test_each_image_clusters_with_its_resized_jpeg_copy_and_nothing_else(name, scale, tmp_path, cache):
    images = IMAGE_SETS[name]()
    copies = [image.resize((round(image.width * scale), round(image.height * scale))) for image in images]
    dataset = read_images(cache, write_images(tmp_path / "a", images), write_images(tmp_path / "b", copies, "jpg"))
    cluster_ids = find_duplicate_clusters(dataset.image_hashes, load_thumbnails(dataset.image_refs, cache))
    original_ids, copy_ids = np.split(cluster_ids, 2)
    assert len(set(original_ids)) == len(images)
    assert original_ids.tolist() == copy_ids.tolist()


def test_500_shirts_in_a_continuous_range_of_hues_fill_every_split(tmp_path, cache):
    colors = [tuple(round(220 * value) for value in colorsys.hsv_to_rgb(index / 500, 1, 1)) for index in range(500)]
    dataset = read_images(cache, write_images(tmp_path / "shirts", map(draw_shirt, colors), "bmp"))
    splits = split_dataset(dataset, None, SplitConfig(), cache)
    assert 25 <= len(splits.val.image_refs) <= 100
    assert len(splits.train.image_refs) >= 350
    assert splits.selection.image_refs


def test_solid_colors_with_one_perceptual_hash_are_split(tmp_path, cache):
    dataset = read_images(cache, write_images(tmp_path / "solids", IMAGE_SETS["solids"]()))
    assert len(set(dataset.image_hashes["perceptual_hash"])) == 1
    assert 4 <= len(split_dataset(dataset, None, SplitConfig(), cache).val.image_refs) <= 14


def test_cleaning_keeps_another_color_even_if_the_teacher_confuses_them(tmp_path, cache):
    images = [Image.new("RGB", (size, size), color) for size, color in ((40, "red"), (30, "red"), (40, "maroon"))]
    dataset = read_images(cache, write_images(tmp_path / "solids", images))
    _, duplicate_mask = merge_duplicates(dataset, Embeddings(np.ones((1, 1), np.float16), np.zeros(3, int)))
    assert duplicate_mask.tolist() == [False, True, False]


def test_leakage_check_finds_copies_but_not_other_colors(base_config, tmp_path, cache):
    def train_on(name, colors, **settings):
        directory = write_images(tmp_path / name, map(draw_shirt, colors))
        table = tiny.write_table(directory / "t.csv", [(f"{index:03}.png", f"shirt {index}") for index in range(30)])
        settings |= {"data": table, "val": base_config["data"], "out": tmp_path / f"{name}_run", "steps": 1}
        shared = {
            key: value for key, value in base_config.items() if not ("init" in settings and key.endswith("_model"))
        }
        clip_distill.train(**{**shared, **settings})
        return settings["out"]

    first_run = train_on("first", COLORS[:30])
    second_run = train_on("second", COLORS[30:60], init=first_run)
    copies = read_images(cache, write_images(tmp_path / "c", [draw_shirt(c).resize((99, 99)) for c in COLORS], "jpg"))
    assert np.flatnonzero(read_training_hashes(first_run).find_leaked_images(copies)).tolist() == list(range(30))
    assert np.flatnonzero(read_training_hashes(second_run).find_leaked_images(copies)).tolist() == list(range(60))

    (first_run / TRAINING_THUMBNAILS_NAME).unlink()
    assert read_training_hashes(first_run).find_leaked_images(read_images(cache, tmp_path / "second")).mean() > 0.5
