import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import tiny

import clip_distill


@pytest.fixture
def export(exported_run, tmp_path):
    return shutil.copytree(exported_run / "export", tmp_path / "export")


def test_generators_and_arrays_are_encoded_like_lists_and_pil_images(export):
    encoder, texts = clip_distill.load(export), ["a red circle", "cat"]
    np.testing.assert_array_equal(encoder.encode_texts(text for text in texts), encoder.encode_texts(texts))
    images = [tiny.create_image(0), tiny.create_image(1)]
    arrays, expected = np.stack(images), encoder.encode_images(images)
    np.testing.assert_array_equal(encoder.encode_images(array for array in arrays), expected)
    np.testing.assert_array_equal(encoder.encode_images(arrays), expected)
    with pytest.raises(clip_distill.ClipDistillError, match=r"pass \[image\]"):
        encoder.encode_images(arrays[0])


def test_a_loaded_export_keeps_both_towers_after_it_is_replaced(export):
    images = [tiny.create_image(0)]
    expected, encoder = clip_distill.load(export).encode_images(images), clip_distill.load(export)
    encoder.encode_texts(["a cat"])
    shutil.rmtree(export)
    export.mkdir()
    (export / "image.onnx").write_bytes(b"another export")
    np.testing.assert_array_equal(encoder.encode_images(images), expected)


def test_a_graph_that_is_overwritten_in_place_is_not_loaded(export):
    encoder = clip_distill.load(export)
    shutil.copyfile(export / "forms" / "image.fp32.onnx", export / "image.onnx")
    with pytest.raises(clip_distill.ClipDistillError, match="overwritten after the export was loaded"):
        encoder.encode_images([tiny.create_image(0)])


def test_concurrent_first_calls_share_one_session(export, monkeypatch):
    encoder, create_session = clip_distill.load(export), onnxruntime.InferenceSession

    def create_session_slowly(*arguments):
        time.sleep(0.1)
        return create_session(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session_slowly)
    with ThreadPoolExecutor(4) as executor:
        assert len(set(executor.map(encoder.get_session, ["text"] * 4))) == 1


def test_a_device_selects_a_provider_with_a_mixed_case_name(export, monkeypatch):
    create_session, requested_providers = onnxruntime.InferenceSession, []

    def create_cpu_session(graph, options, providers):
        requested_providers.extend(providers)
        return create_session(graph, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CoreMLExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_session)
    clip_distill.load(export, "coreml").encode_texts(["a cat"])
    assert requested_providers == ["CoreMLExecutionProvider"]
