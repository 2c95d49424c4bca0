import numpy as np
import pytest
from scipy.sparse import csr_array

from clip_distill.exporting import selection
from clip_distill.exporting.selection import ValidationSamples, Variant, benchmark_variants, limit_samples

ITEM_COUNT = 100
ITEMS = [f"{index:03}" for index in range(ITEM_COUNT)]
ANGLES = np.arange(ITEM_COUNT) * 0.01


class AngleEncoder:
    """Embeds item n at angle n / 100, tilted out of the plane by `tilt`. `shifted_indices` move by `shift`."""

    embedding_dim = 3

    def __init__(self, shifted_indices=(), tilt=0.0, shift=0.007):
        self.angles = ANGLES + shift * np.isin(np.arange(ITEM_COUNT), shifted_indices)
        self.tilt = tilt

    def encode_texts(self, items):
        angles, radius = self.angles[list(map(int, items))], np.cos(self.tilt)
        return np.stack([radius * np.cos(angles), radius * np.sin(angles), np.full(len(angles), np.sin(self.tilt))], 1)

    encode_images = encode_texts


def create_variant(encoder, size_bytes, is_selectable=True):
    return Variant(encoder, lambda: size_bytes, is_selectable)


def select_pair(image_int8, text_int8, has_captions=True, tolerance=1.0, forced_variants=None):
    variants = {
        modality: {"fp32": create_variant(AngleEncoder(), 100), "int8": int8_variant}
        for modality, int8_variant in {"image": image_int8, "text": text_int8}.items()
    }
    positive_pairs = csr_array(np.eye(ITEM_COUNT)) if has_captions else None
    samples = ValidationSamples(dict.fromkeys(variants, ITEMS), positive_pairs)
    return tuple(benchmark_variants(variants, samples, tolerance, forced_variants or {}, "CPU")["kept"].values())


@pytest.fixture(autouse=True)
def equal_latencies(monkeypatch):
    monkeypatch.setattr(selection, "measure_latencies", lambda encoders, *_, **__: dict.fromkeys(encoders, 1.0))


@pytest.mark.parametrize(("has_captions", "shift"), [(True, 0.007), (False, 0.4)])
def test_a_variant_that_exceeds_the_recall_tolerance_is_rejected(has_captions, shift):
    image, text = create_variant(AngleEncoder(range(40, 60), shift=shift), 25), create_variant(AngleEncoder(), 25)
    assert select_pair(image, text, has_captions) == ("fp32", "int8")


def test_without_captions_a_variant_may_reorder_near_ties():
    image, text = create_variant(AngleEncoder(range(50)), 25), create_variant(AngleEncoder(), 25)
    assert select_pair(image, text, has_captions=False) == ("int8", "int8")


def test_the_tolerance_applies_to_both_towers_together():
    image, text = create_variant(AngleEncoder((0, 1)), 50), create_variant(AngleEncoder((50, 51)), 25)
    assert select_pair(image, text, tolerance=0.7) == ("fp32", "int8")
    assert select_pair(image, text, tolerance=1.4) == ("int8", "int8")


def test_a_variant_with_a_low_cosine_to_fp32_is_rejected_regardless_of_recall():
    image, text = create_variant(AngleEncoder(tilt=0.3), 25), create_variant(AngleEncoder(tilt=0.1), 25)
    assert select_pair(image, text) == ("fp32", "int8")


def test_a_forced_variant_is_selected_regardless_of_recall():
    image, text = create_variant(AngleEncoder(range(50)), 25), create_variant(AngleEncoder(), 25)
    assert select_pair(image, text, forced_variants={"image": "int8", "text": "int8"}) == ("int8", "int8")


@pytest.mark.parametrize("fastest_name", selection.VARIANT_PREFERENCE)
def test_the_selection_is_independent_of_measured_latency(fastest_name, monkeypatch):
    def measure_latencies(encoders, *_, **__):
        return {name: 1.0 if name == fastest_name else 10.0 for name in encoders}

    monkeypatch.setattr(selection, "measure_latencies", measure_latencies)
    sizes = {"fp32": 100, "fp16": 50, "int8": 26, "int8-block": 25}
    text = {name: create_variant(AngleEncoder(), size) for name, size in sizes.items()}
    image = {"fp32": text["fp32"], "fp16": text["fp16"], "int8": create_variant(AngleEncoder(tilt=0.3), 25)}
    samples = ValidationSamples({"image": ITEMS, "text": ITEMS})
    result = benchmark_variants({"image": image, "text": text}, samples, 1.0, {}, "CPU")
    assert result["kept"] == {"image": "fp16", "text": "int8"}


def test_an_unselectable_variant_is_exported_only_when_forced():
    image, text = create_variant(AngleEncoder(), 25, is_selectable=False), create_variant(AngleEncoder(), 25)
    assert select_pair(image, text) == ("fp32", "int8")
    assert select_pair(image, text, forced_variants={"image": "int8", "text": "int8"}) == ("int8", "int8")


@pytest.mark.parametrize(
    ("text_int8_tilt", "measure_all", "expected_text_name", "expected_written"),
    [
        (0.0, False, "int8", {"image.int8", "text.int8"}),
        (0.3, False, "int8-block", {"image.int8", "text.int8", "text.int8-block"}),
        (
            0.0,
            True,
            "int8",
            {f"{tower}.{name}" for tower in ("image", "text") for name in ("int8", "int8-block", "fp16")},
        ),
    ],
)
def test_only_the_variants_that_the_selection_needs_are_written(
    text_int8_tilt, measure_all, expected_text_name, expected_written
):
    written = []

    def declare_variant(label):
        encoder = AngleEncoder(tilt=text_int8_tilt if label == "text.int8" else 0)
        return Variant(encoder, lambda: written.append(label) or 1)

    variants = {
        modality: {name: declare_variant(f"{modality}.{name}") for name in selection.VARIANT_PREFERENCE}
        for modality in ("image", "text")
    }
    samples = ValidationSamples(dict.fromkeys(variants, ITEMS))
    result = benchmark_variants(variants, samples, 1.0, {}, "CPU", measure_all=measure_all)
    assert result["kept"] == {"image": "int8", "text": expected_text_name}
    assert sorted(written) == sorted({"image.fp32", "text.fp32", *expected_written})
    assert sum(map(len, result["forms"].values())) == len(written)


@pytest.mark.parametrize("has_embeddings", [False, True])
def test_limited_samples_keep_each_image_with_its_own_captions(has_embeddings):
    images, texts = list(range(250)), [f"{index // 5} caption {index % 5}" for index in range(1250)]
    embeddings = np.arange(250.0)[:, None] if has_embeddings else None
    pairs = csr_array(np.eye(250).repeat(5, 1))
    limited = limit_samples(ValidationSamples({"image": images, "text": texts}, pairs, embeddings))
    image_ids = limited.image_embeddings[:, 0] if has_embeddings else limited.items["image"]
    assert (len(image_ids), len(limited.items["text"]), image_ids[-1]) == (100, 200, 247)
    rows, columns = limited.positive_pairs.nonzero()
    assert [image_ids[row] for row in rows] == [int(limited.items["text"][column].split()[0]) for column in columns]
    assert len(rows) == 200
