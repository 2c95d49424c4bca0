"""Write the archive of stored files that `test_released_formats.py` opens.

Run it with the release installed, in a checkout of that release, so that `tiny` is that release's too:

    PYTHONPATH=tests python PATH/TO/make_fixtures.py e2dadaa.zip

An archive is never regenerated: it stands for the files that users of that release hold.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import tiny
import torch
from PIL import Image

import clip_distill

QUERIES = ["a red circle", "blue square on the left"]
SETTINGS = {
    "data": "photos/captions.csv",
    "teacher": "clip",
    "image_model": "image_model",
    "text_model": "text_model",
    "cache": "cache",
    "steps": 30,
    "threads": 1,
    "augment.views": 1,
    "export.form": "fp16",
    "report.memory": False,
    "report.samples": 2,
    "report.teacher_int8": False,
    "split.selection": 60,
    "train.batch_size": 8,
    "train.rate_batch": 8,
    "train.precision": "fp32",
}
INTERRUPTED_AFTER_STEPS = 18


def write_inputs():
    for name in ("clip", "text_model"):
        os.mkdir(name)
    tiny.clip(Path("clip"))
    tiny.text_backbone(Path("text_model"))
    tiny.photos(Path("photos"), 260)  # calibration needs 200 training images
    for path in Path("photos").glob("*.png"):
        Image.open(path).resize((20, 16)).save(path, optimize=True)
    arguments = {"channel_multiplier": 0.25}
    backbone = timm.create_model("test_efficientnet", num_classes=0, bn_momentum=1.0, **arguments)
    backbone(torch.randn(16, 3, 32, 32) + 2 * torch.randn(16, 3, 1, 1))
    backbone.pretrained_cfg = {**backbone.pretrained_cfg, "input_size": (3, 32, 32), "num_classes": 0}
    timm.models.save_for_hf(backbone, "image_model", model_args=arguments, safe_serialization=True)


def write_interrupted_run():
    optimizer_step, step_count = torch.optim.AdamW.step, 0

    def step_until_interrupted(self, *arguments):
        nonlocal step_count
        step_count += 1
        if step_count > INTERRUPTED_AFTER_STEPS:
            raise KeyboardInterrupt
        return optimizer_step(self, *arguments)

    with mock.patch.object(torch.optim.AdamW, "step", step_until_interrupted), suppress(KeyboardInterrupt):
        clip_distill.train(**SETTINGS, **{"train.checkpoint_seconds": 0}, out="interrupted")
    min(Path("interrupted/checkpoints").glob("*.pt")).unlink()


def write_expected_results():
    images = [f"photos/{index}.png" for index in range(3)]
    embeddings = {}
    for model in ("finished/student", "finished/export", "text_only/student"):
        encoder = clip_distill.load(model, "cpu")
        embeddings[model] = np.concatenate([encoder.encode_images(images), encoder.encode_texts(QUERIES)]).tolist()
    hits = [[Path(hit.id).name, hit.score] for hit in clip_distill.search("index", QUERIES[0], top=5)]
    expected = {"settings": SETTINGS, "images": images, "queries": QUERIES, "embeddings": embeddings, "hits": hits}
    Path("expected.json").write_text(json.dumps(expected))


def main():
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_inputs()
        clip_distill.run(**SETTINGS, out="finished")
        clip_distill.train(**{**SETTINGS, "image_model": "teacher", "augment.views": 0}, out="text_only")
        write_interrupted_run()
        clip_distill.index("finished/export", data="photos", cache="cache", out="index")
        write_expected_results()
        for path in Path("finished").glob("*.html"):
            path.unlink()
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    main()
