"""The types of `report.json`. Its keys are a documented format, so they never change."""

from typing import Literal, NotRequired, TypedDict

from clip_distill.eval.report.training_summary import TrainingSummary
from clip_distill.runtime.encoder import Modality

TowerPair = Literal["teacher", "student", "student_text", "student_image"]
"""`student_text` is a model's text tower with the teacher's image tower, and `student_image` is the reverse."""
DeploymentMode = Literal["both", "text", "image"]
"""Which of a model's towers replace the teacher's."""
Measure = Literal["retrieval", "zero_shot", "agreement"]
QueryGroupName = Literal["texts", "keywords", "typos"]
"""`texts` are the user's queries. The others are derived from the first set's texts."""
CriterionSource = Literal["set", QueryGroupName]
Outcome = Literal["pass", "fail", "inconclusive"]
ReusedMeasurement = Literal["timings", "memory"]
Interval = list[float]
"""The lower and upper bound of a 95% confidence interval."""
Recalls = dict[str, dict[str, float]]
"""Percentages by direction, then by `r1`, `r5` and `r10`."""


class ByTowerPair[Value](TypedDict, total=False):
    teacher: Value
    student: Value
    student_text: Value
    student_image: Value


class Accuracy(TypedDict):
    top1: float
    top5: float


_ClassName = TypedDict("_ClassName", {"class": str})


class ClassAccuracy(_ClassName, ByTowerPair[float]):
    """The top-1 accuracy on one class."""

    images: int


class ZeroShotMetrics(ByTowerPair[Accuracy]):
    images: int
    classes: int
    worst: list[ClassAccuracy]


class Agreement(TypedDict):
    """Percentages."""

    best_image: float
    """How often the teacher's top image is in the model's top k."""
    top_images: float
    """The overlap of the two top-k image lists."""
    best_text: float
    """How often both have the same top text for an image."""


class AgreementMetrics(ByTowerPair[Agreement]):
    k: int


class ConfidenceIntervals(TypedDict):
    figures: list[Interval]
    """One for each metric of the measure."""
    score: Interval
    kept: Interval | None


class SampleSize(TypedDict):
    count: int
    min_count: int
    """Below this `count`, an estimate is inconclusive whatever its interval."""
    unit: Literal["images", "texts", "queries"]
    gallery: int
    """The number of images that are searched, or of classes."""


class RetentionEstimate(SampleSize):
    kept: float | None
    interval: Interval | None


class ModelMetrics(TypedDict):
    """One model on one evaluation set."""

    cosine: NotRequired[dict[Modality, float]]
    retrieval: NotRequired[dict[TowerPair, Recalls]]
    mean_recall: NotRequired[dict[TowerPair, float]]
    zero_shot: NotRequired[ZeroShotMetrics]
    agreement: AgreementMetrics
    intervals: dict[Measure, dict[TowerPair, ConfidenceIntervals]]
    score: dict[TowerPair, float]
    """The main metric of the set's measure."""
    kept: dict[TowerPair, float | None]
    """The retention: `score` over the teacher's score, or None if that is zero."""
    estimates: dict[TowerPair, RetentionEstimate]
    """The retention in a gallery of at least `--report.gallery` images. The teacher has none."""


class GallerySize(TypedDict):
    images: int
    texts: int


class SetProperties(TypedDict):
    drift_only: bool
    """Whether the recommendation and the gate ignore the set."""
    texts_held_out: bool
    """Whether the placeholder texts are known to be absent from the training data."""
    leaked_images: int
    seen_captions: int


class SetResult(SetProperties):
    name: str
    measure: Measure
    gallery: GallerySize
    results: dict[str, ModelMetrics]


class TextGroupMetrics(TypedDict):
    texts: int
    cosine: float | None
    top_images: float


class QualityResults(TypedDict):
    sets: list[SetResult]
    queries: dict[str, dict[str, TextGroupMetrics]]
    """By model, then by query length."""
    drift: dict[str, dict[str, TextGroupMetrics]]
    """By model, then by subject. The first, `own`, is the first set's texts."""
    query_estimates: dict[str, dict[QueryGroupName, dict[TowerPair, RetentionEstimate]]]
    """By model."""


class Timing(TypedDict):
    p50_ms: float
    p95_ms: float
    per_second: float


class TowerPerformance(TypedDict):
    samples: int
    """The number of single items that were timed."""
    batch: int
    whole: Timing
    """With preprocessing."""
    model: Timing
    """Inference only."""
    bytes: int


class ModelPerformance(TypedDict):
    about: str
    runtime: str
    memory_bytes: int | None
    image: TowerPerformance
    text: TowerPerformance
    reused: list[ReusedMeasurement]
    """What an earlier report measured, on the same hardware and with the same library versions."""


class PerformanceResults(TypedDict):
    speed: dict[str, ModelPerformance]
    hardware: str
    samples: int


class VariantMetrics(TypedDict):
    bytes: int
    ms: float
    cosine: float
    mean_recall: NotRequired[float]


class BenchmarkGallery(GallerySize):
    captions: bool


class VariantBenchmark(TypedDict):
    """The `trial` object of an export's manifest."""

    forms: dict[Modality, dict[str, VariantMetrics]]
    kept: dict[Modality, str]
    """The selected quantization variant of each tower."""
    mean_recall: NotRequired[dict[str, float]]
    gallery: NotRequired[BenchmarkGallery]
    hardware: str


class Overlap(TypedDict):
    checked: list[str]
    """The models whose training hashes were found."""
    unchecked: list[str]
    leaked_queries: int


class Criterion(RetentionEstimate):
    """A retention estimate, compared with the minimum retention."""

    name: str
    """The evaluation set whose images are searched."""
    source: CriterionSource
    outcome: Outcome
    required_count: int | None
    """The approximate `count` that would resolve an inconclusive outcome."""


class DeploymentOption(TypedDict):
    model: str
    way: DeploymentMode
    set: str
    """The evaluation set with the lowest retention."""
    kept: float | None
    """This and `interval` are measured within `set` itself. The recommendation uses `criteria`."""
    interval: Interval | None
    criteria: list[Criterion]
    outcome: Outcome
    """The worst outcome of `criteria`."""
    ms: dict[Modality, float]
    faster: dict[Modality, float]
    """The speedup over the teacher."""
    bytes: int
    """The size of the towers that `way` deploys."""


class Recommendation(TypedDict):
    enough: float
    """The minimum retention."""
    pick: DeploymentOption
    options: list[DeploymentOption]


class GateResult(TypedDict):
    min_kept: float
    way: DeploymentMode
    passed: bool
    failed: dict[str, float | None]
    """The retention of each model that failed."""
    criteria: dict[str, Criterion]
    """The worst criterion of each model that supports `way`."""


class RunHistory(TypedDict, total=False):
    """Present when the first model has a run directory."""

    training: TrainingSummary
    seconds: dict[str, float]
    curves: dict[str, dict[str, list[float]]]
    """Each phase's `seconds` and `loss`."""
    problems: dict[str, int]
    """The number of data problems of each kind."""


class Report(ModelMetrics, QualityResults, PerformanceResults, RunHistory):
    """The top level repeats the first model's metrics on the first set."""

    models: dict[str, str | None]
    """The hub models that the first model derives from, by role."""
    gallery: GallerySize
    subjects: list[str]
    """The names of the user's models."""
    forms: dict[str, VariantBenchmark]
    overlap: Overlap
    verdict: Recommendation
    gate: NotRequired[GateResult]
