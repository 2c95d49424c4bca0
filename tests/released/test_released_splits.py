"""A run that a released version started keeps its splits, although its images are now read and split differently."""

import json

import numpy as np
import tiny
from PIL import Image

from clip_distill.recipes.inputs import read_inputs
from clip_distill.recipes.schema import build_recipe

RELEASED_FINGERPRINTS = {"training data": "efb0c9e837bfca7b", "held-out data": "b981b8a3610e0a52"}
"""From the run.json that e2dadaa wrote for the output of `write_images`."""


def write_images(directory):
    """Write uncompressed files, whose bytes do not depend on a codec's version, in train/ and test/."""
    for name in ("train", "test"):
        (directory / name).mkdir(parents=True)
    for seed in range(40):
        tiny.create_image(seed).save(directory / ("train" if seed < 30 else "test") / f"{seed}.bmp")
    for level in range(0, 250, 25):
        Image.new("RGB", (8, 8), (level, 0, 0)).save(directory / "train" / f"solid_{level}.bmp")
    for seed in range(40, 50):
        samples = np.asarray(tiny.create_image(seed).convert("L"), np.float32) / 255
        Image.fromarray(samples).save(directory / "train" / f"{seed}.tif")
    tiny.create_image(50).save(jpeg_path := directory / "train" / "no_end_marker.jpg")
    jpeg_path.write_bytes(jpeg_path.read_bytes()[:-2])
    return directory


def test_a_released_run_keeps_its_fingerprints_and_gets_the_keys_of_the_corrected_pixels(tmp_path):
    settings = {"data": write_images(tmp_path / "data"), "folders": "ignore", "out": tmp_path}
    new = read_inputs(build_recipe(settings, {}))
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": {}, "contents": RELEASED_FINGERPRINTS}))
    resumed = read_inputs(build_recipe(settings, {}))
    assert resumed.split_fingerprints == RELEASED_FINGERPRINTS != new.split_fingerprints
    resumed_keys, new_keys = (
        {key for part in (splits.train, splits.selection, splits.val) for key in part.get_keys("image")}
        for splits in (resumed.splits, new.splits)
    )
    assert len(resumed_keys) == 60
    assert resumed_keys < new_keys
