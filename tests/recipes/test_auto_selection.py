import pytest

from clip_distill import ClipDistillError
from clip_distill.recipes.auto_selection import ExportCost, Request, select_towers
from clip_distill.students.search_space import TowerOption

# name: retention, milliseconds, megabytes
IMAGE_TOWERS = {
    "cnn": (0.75, 5, 8),
    "vit": (0.84, 15, 24),
    "teacher 96": (0.88, 30, 96),
    "teacher 128": (0.93, 50, 96),
    "teacher 160": (0.97, 80, 96),
    "teacher 192": (0.99, 110, 96),
    "teacher 224": (1.0, 150, 96),
}
TEXT_TOWERS = {"small": (0.97, 2, 34), "teacher 3": (0.96, 20, 120), "teacher 1": (0.99, 30, 120)}


class TableMeasurements:
    def __init__(self):
        self.probed, self.exported = set(), set()

    def forecast_retention(self, option):
        self.probed.add(option.name)
        return (IMAGE_TOWERS | TEXT_TOWERS)[option.name][0]

    def measure_export(self, option):
        self.exported.add(option.name)
        return ExportCost(*(IMAGE_TOWERS | TEXT_TOWERS)[option.name][1:])


def select_names(min_retention, max_latency_ms=None, max_size_mb=None, margin=0.0, measurements=None):
    options = {
        modality: [TowerOption(name, modality, name.startswith("teacher"), {}) for name in towers]
        for modality, towers in (("image", IMAGE_TOWERS), ("text", TEXT_TOWERS))
    }
    request = Request(min_retention, margin, max_latency_ms, max_size_mb)
    return [option.name for option in select_towers(options, request, measurements or TableMeasurements())]


@pytest.mark.parametrize(
    ("request_values", "expected"),
    [
        ((0.9,), ["teacher 160", "teacher 3"]),
        ((0.97,), ["teacher 192", "teacher 1"]),
        ((0.9, None, None, 0.04), ["teacher 160", "teacher 1"]),
        ((0.8,), ["vit", "teacher 3"]),
        ((0.7,), ["cnn", "teacher 3"]),
        ((None, 60), ["teacher 128", "teacher 1"]),
        ((None, 10), ["cnn", "small"]),
        ((None, None, 60), ["vit", "small"]),
        ((None, None, 140), ["teacher 224", "small"]),
        ((0.9, 60), ["teacher 128", "teacher 1"]),
    ],
)
def test_the_fastest_pair_that_meets_the_request_is_selected(request_values, expected):
    assert select_names(*request_values) == expected


def test_without_limits_nothing_is_exported_and_few_towers_are_probed():
    measurements = TableMeasurements()
    select_names(0.9, measurements=measurements)
    assert (measurements.probed, measurements.exported) == ({"teacher 3", "teacher 128", "teacher 160"}, set())


@pytest.mark.parametrize(
    ("request_values", "message"),
    [
        ((None, 3), r"No image tower runs in 3 ms.* cnn, needs --max-latency-ms 5\."),
        ((None, None, 30), r"cnn and small, needs --max-size-mb 42\."),
        ((0.9, 16), r"vit and small, is expected to keep 81%\. Lower --min-kept to 0\.81"),
    ],
)
def test_an_impossible_request_is_refused_with_the_nearest_possible_one(request_values, message):
    with pytest.raises(ClipDistillError, match=message):
        select_names(*request_values)


def test_a_tight_latency_limit_exports_only_the_fastest_of_the_teachers_towers():
    measurements = TableMeasurements()
    select_names(None, 10, measurements=measurements)
    assert {name for name in measurements.exported if name.startswith("teacher")} == {"teacher 96", "teacher 3"}
