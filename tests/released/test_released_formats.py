"""Files that a released version wrote open unchanged. `make_fixtures.py` wrote the archive."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import clip_distill


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return the results that the release computed."""
    shutil.unpack_archive(Path(__file__).with_name("e2dadaa.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def read_cache_sizes():
    return {path: path.stat().st_size for path in Path("cache/vectors-v1").rglob("*.bin")}


@pytest.mark.parametrize("model", ["finished/student", "finished/export", "text_only/student"])
def test_a_model_gives_the_same_embeddings(model, expected):
    encoder = clip_distill.load(model, "cpu")
    embeddings = np.concatenate([encoder.encode_images(expected["images"]), encoder.encode_texts(expected["queries"])])
    # The teacher's image tower runs in bf16 on a CPU that supports it.
    np.testing.assert_allclose(embeddings, expected["embeddings"][model], atol=0.02 if "text_only" in model else 1e-4)


def test_an_index_gives_the_same_hits(expected):
    hits = clip_distill.search("index", expected["queries"][0], model="finished/export", top=5)
    assert [[Path(hit.id).name, pytest.approx(hit.score, abs=1e-4)] for hit in hits] == expected["hits"]


def test_a_new_run_finds_every_embedding_in_the_cache(expected):
    sizes = read_cache_sizes()
    training = clip_distill.train(**{**expected["settings"], "steps": 3}, out="new")
    assert training["embedded"] == {"image": training["images"], "text": training["texts"]}
    assert read_cache_sizes() == sizes


def test_a_finished_run_is_not_trained_or_exported_again(expected):
    model_paths = [Path("finished/student/model.safetensors"), Path("finished/export/image.onnx")]
    modification_times = [path.stat().st_mtime_ns for path in model_paths]
    stored_report = json.loads(Path("finished/report.json").read_text())
    report = clip_distill.run(**expected["settings"], out="finished")
    assert report["training"] == stored_report["training"]
    assert report["mean_recall"] == pytest.approx(stored_report["mean_recall"])
    assert [path.stat().st_mtime_ns for path in model_paths] == modification_times


def test_a_finished_run_is_evaluated_with_its_history_and_its_training_hashes(expected):
    stored_report = json.loads(Path("finished/report.json").read_text())
    options = {
        key: value for key, value in expected["settings"].items() if key.startswith(("report.", "data", "cache"))
    }
    report = clip_distill.evaluate("finished/export", out="report", **options)
    assert report["training"] == stored_report["training"]
    assert report["gallery"] == stored_report["gallery"]


def test_an_interrupted_run_resumes_to_the_weights_of_the_finished_run(expected, capsys):
    clip_distill.train(**expected["settings"], out="interrupted")
    assert "Resuming at step 6 of phase 2" in capsys.readouterr().err
    resumed, finished = (load_file(f"{run}/student/model.safetensors") for run in ("interrupted", "finished"))
    assert resumed.keys() == finished.keys()
    # The hubness correction is fitted afterwards, and amplifies the rounding differences between CPUs.
    trained = [name for name in finished if "leveller" not in name]
    torch.testing.assert_close(
        *([weights[name] for name in trained] for weights in (resumed, finished)), rtol=0, atol=2e-4
    )
