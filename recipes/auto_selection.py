"""The decision of `--student auto`: which towers to measure, and which pair meets the request."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

from clip_distill.errors import ClipDistillError
from clip_distill.runtime.encoder import Modality
from clip_distill.students.search_space import TowerOption

_TEXT_LOSS_FRACTION = 0.5
_MAX_IMAGE_LOSS_FRACTION = 0.65
_FORECAST_TOLERANCE = 0.05
"""A request is refused only if the forecast misses it by more than this."""

type OptionPair = tuple[TowerOption, TowerOption]
"""The image tower and the text tower."""


class ExportCost(NamedTuple):
    latency_ms: float
    size_mb: float


class Measurements(Protocol):
    """Each is slow, and computed once for an option."""

    def forecast_retention(self, option: TowerOption) -> float: ...

    def measure_export(self, option: TowerOption) -> ExportCost: ...


@dataclass(frozen=True)
class Request:
    min_retention: float | None
    """None asks for the best pair within the limits."""
    margin: float
    """What the retention must exceed `min_retention` by, for the report's lower bound to reach it."""
    max_latency_ms: float | None
    max_size_mb: float | None
    is_required: bool = True
    """Whether to refuse if no pair reaches `min_retention`, instead of returning the best."""

    @property
    def allowed_loss(self) -> float:
        if self.min_retention is None:
            return 0
        return max(1 - self.min_retention - self.margin, (1 - self.min_retention) / 2)


def select_towers(
    options: Mapping[Modality, Sequence[TowerOption]], request: Request, measurements: Measurements
) -> OptionPair:
    """Return the fastest pair that meets `request`, or raise `ClipDistillError` with the nearest request that is met.

    Each modality's `options` are ordered fastest first. A text tower from the teacher is preferred, since a small one
    fails on unfamiliar queries.
    """
    texts = _build_shortlist(options["text"], _TEXT_LOSS_FRACTION * request.allowed_loss, request, measurements)
    remaining_loss = request.allowed_loss - (1 - measurements.forecast_retention(texts[-1]))
    max_image_loss = min(remaining_loss, _MAX_IMAGE_LOSS_FRACTION * request.allowed_loss)
    images = _build_shortlist(options["image"], max_image_loss, request, measurements)
    if (image_loss := 1 - measurements.forecast_retention(images[-1])) > remaining_loss:  # a limit excludes better ones
        texts = _build_shortlist(options["text"], request.allowed_loss - image_loss, request, measurements)
    pairs = [(image, text) for text, image in product(reversed(texts), images)]

    def measure_size(pair: OptionPair) -> float:
        return sum(measurements.measure_export(option).size_mb for option in pair)

    if request.max_size_mb:
        smallest = min(pairs, key=measure_size)
        pairs = [pair for pair in pairs if measure_size(pair) <= request.max_size_mb]
        if not pairs:
            raise ClipDistillError(
                f"No student fits in {request.max_size_mb:g} MB. The smallest, {describe_pair(smallest)}, needs "
                f"--max-size-mb {math.ceil(measure_size(smallest))}."
            )
    retentions = {pair: forecast_pair(pair, measurements) for pair in pairs}
    best = max(pairs, key=retentions.__getitem__)
    if request.is_required and retentions[best] < (request.min_retention or 0) - _FORECAST_TOLERANCE:
        raise ClipDistillError(
            f"No student is expected to keep {request.min_retention:.0%} within the limits. The nearest, "
            f"{describe_pair(best)}, is expected to keep {retentions[best]:.0%}. Lower --min-kept to "
            f"{math.floor(100 * retentions[best]) / 100:g}, or raise --minutes, --max-latency-ms or --max-size-mb."
        )
    return next((pair for pair in pairs if retentions[pair] >= 1 - request.allowed_loss), best)


def forecast_pair(pair: OptionPair, measurements: Measurements) -> float:
    return math.prod(map(measurements.forecast_retention, pair))


def describe_pair(pair: OptionPair) -> str:
    return " and ".join(option.name for option in pair)


def _build_shortlist(
    options: Sequence[TowerOption], max_loss: float, request: Request, measurements: Measurements
) -> list[TowerOption]:
    """Return the options within the latency limit that can be part of the answer, fastest first.

    The teacher's options get slower and better in order, so bisection finds the one that matters.
    """

    def is_too_slow(option: TowerOption) -> bool:
        return bool(request.max_latency_ms and measurements.measure_export(option).latency_ms > request.max_latency_ms)

    def is_accurate(option: TowerOption) -> bool:
        return max_loss > 0 and 1 - measurements.forecast_retention(option) <= max_loss

    reduced = [option for option in options if option.is_from_teacher]
    if reduced and is_too_slow(reduced[0]):  # the usual case under a limit, which then costs one export
        reduced = []
    reduced = reduced[: bisect_left(reduced, True, key=is_too_slow)]
    index = bisect_left(reduced[:-1], True, key=is_accurate)
    shortlist = reduced[index : index + 1]
    # A backbone is faster than any of the teacher's options, and can be accurate enough only if all of those are.
    has_spare_accuracy = options[0].modality == "image" and index == 0
    if not shortlist or request.max_size_mb or has_spare_accuracy:
        shortlist = [option for option in options if not (option.is_from_teacher or is_too_slow(option))] + shortlist
    if not shortlist:
        backbones = [option for option in options if not option.is_from_teacher]
        fastest = min(backbones or options[:1], key=measurements.measure_export)
        required_ms = math.ceil(10 * measurements.measure_export(fastest).latency_ms) / 10
        raise ClipDistillError(
            f"No {fastest.modality} tower runs in {request.max_latency_ms:g} ms on this CPU. The fastest, "
            f"{fastest.name}, needs --max-latency-ms {required_ms:g}."
        )
    return shortlist
