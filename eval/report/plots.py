"""Render a report's plots as SVG that inherits the page's text color."""

import io
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from clip_distill.eval.recommendation import get_deployed_modalities
from clip_distill.eval.report.schema import Report
from clip_distill.eval.report.verdict import find_worst_set, get_label
from clip_distill.logging import format_duration
from clip_distill.runtime.encoder import MODALITIES, Modality

_PLACEHOLDER_COLOR = "#010203"
"""Replaced by `currentColor` in the SVG."""
_COLORS = ["#888888", "#3b82d6", "#e07b28", "#2fa36b", "#b868c9", "#d1495b"]
_MARKERS = "osD^vP"
_MAX_PLOTTED_BOUND = 1.2
"""The upper bound of a retention is arbitrarily large where the teacher scores almost zero."""
_STYLE: Any = {
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _PLACEHOLDER_COLOR
    ),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"], False),
    "svg.fonttype": "none",
    "font.size": 9,
}


def render_plots(report: Report) -> dict[str, dict[str, str]]:
    """Return the SVG markup by section, then by caption."""
    with mpl.rc_context(_STYLE):
        return {
            "options": dict(_render_option_plots(report)),
            "variants": dict(_render_variant_plots(report)),
            "run": dict(_render_training_plots(report)),
        }


def _create_axes(x_label: str, y_label: str = "", height: float = 3.2) -> Axes:
    return Figure((4.4, height), layout="constrained").subplots(subplot_kw={"xlabel": x_label, "ylabel": y_label})


def _render_svg(axes: Axes) -> str:
    figure, buffer = axes.get_figure(root=True), io.StringIO()
    assert figure
    if labels := axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside lower center", ncols=2 if max(map(len, labels)) > 14 else 4, columnspacing=1)
    empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(buffer, format="svg", transparent=True, metadata=empty_metadata)
    svg = buffer.getvalue().replace(_PLACEHOLDER_COLOR, "currentColor")
    return svg[svg.index("<svg") :]


def _scale_axes(axes: Axes) -> None:
    """Make latency logarithmic. The y axis spans at least 4% of its maximum, so noise does not look significant."""
    (min_latency, low), (max_latency, high) = axes.dataLim.get_points()
    axes.set(xscale="log", xlim=(min_latency / 1.7, max_latency * 1.7))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    margin = 0.02 * abs(high) + 0.05 * (high - low) or 1
    axes.set_ylim(low - margin, high + margin)


def _plot_latency_scatter(points: dict[str, tuple[float, float]], modality: Modality, y_label: str) -> Axes:
    axes = _create_axes(f"Milliseconds for one {modality}", y_label)
    for index, (name, point) in enumerate(points.items()):
        axes.scatter(*point, 50, _COLORS[index % len(_COLORS)], marker=_MARKERS[index % len(_MARKERS)], label=name)
    _scale_axes(axes)
    return axes


def _plot_options(report: Report, modality: Modality) -> Axes:
    """Plot each option that deploys a tower for `modality`. The color is its model, and the marker its mode."""
    axes, colors = _create_axes(f"Milliseconds for one {modality}", "Kept, in percent", 4), cycle(_COLORS)
    model_colors = dict(zip(report["speed"], colors, strict=False))
    for option in report["verdict"]["options"]:
        if modality not in get_deployed_modalities(option["way"]):
            continue
        estimate = find_worst_set(option) if option["criteria"] else option
        latency, color = option["ms"][modality], model_colors[option["model"]]
        if estimate["interval"]:
            bounds = [100 * min(bound, _MAX_PLOTTED_BOUND) for bound in estimate["interval"]]
            axes.plot([latency] * 2, bounds, color=color, alpha=0.5)
        axes.plot(
            latency,
            100 * (estimate["kept"] or 0),
            "o" if option["way"] == "both" else "^",
            color=color,
            markersize=7,
            fillstyle="full" if option["outcome"] == "pass" else "none",
            label=get_label(option),
        )
    axes.axhline(100 * report["verdict"]["enough"], color=_COLORS[0], linestyle=":")
    _scale_axes(axes)
    return axes


def _render_option_plots(report: Report) -> Iterator[tuple[str, str]]:
    for modality in MODALITIES:
        caption = f"Retention against {modality} latency. The dotted line is the minimum; filled markers qualify"
        yield caption, _render_svg(_plot_options(report, modality))


def _render_variant_plots(report: Report) -> Iterator[tuple[str, str]]:
    for model_name, benchmark in report["forms"].items():
        has_recall = "gallery" in benchmark
        for modality, variants in benchmark["forms"].items():
            points = {}
            for name, variant in variants.items():
                label = f"{name} (selected)" if benchmark["kept"][modality] == name else name
                points[label] = variant["ms"], variant["mean_recall"] if has_recall else variant["cosine"]
            axes = _plot_latency_scatter(points, modality, "Mean recall" if has_recall else "Cosine to fp32")
            yield f"{model_name}: the {modality} tower's quantization variants, measured at export", _render_svg(axes)


def _render_training_plots(report: Report) -> Iterator[tuple[str, str]]:
    if "training" not in report:
        return
    phases = report["training"]["phases"]
    loss_axes, recall_axes = (_create_axes("Elapsed minutes", y_label) for y_label in ("Loss", "Mean recall"))
    for color, phase in zip(_COLORS[1:], phases, strict=False):
        curve = report["curves"].get(phase["phase"], {"seconds": [], "loss": []})
        minutes = [seconds / 60 for seconds in curve["seconds"]]
        loss_axes.plot(minutes, curve["loss"], ".-", color=color, label=phase["phase"], linewidth=1, markersize=2)
        if phase["selection"] and minutes:
            recall_axes.scatter(minutes[-1], phase["selection"]["mean recall"], 50, color, label=phase["phase"])
    yield "The loss in each phase", _render_svg(loss_axes)
    if len(recall_axes.collections) > 1:
        recall_axes.margins(0.15)
        yield "The selection split after each phase", _render_svg(recall_axes)

    durations = report["seconds"]
    phase_seconds = {f"{phase['phase'].capitalize()} phase": phase["seconds"] for phase in phases}
    overhead_seconds = durations["budgeted"] - durations["teacher"] - sum(phase_seconds.values())
    stages = {"Teacher": durations["teacher"], "Startup, selection": overhead_seconds, **phase_seconds}
    stages |= {name.capitalize(): durations[name] for name in ("export", "scoring") if name in durations}
    axes = _create_axes("Minutes")
    bars = axes.barh(list(stages), [seconds / 60 for seconds in stages.values()], color=_COLORS[1])
    axes.bar_label(bars, [format_duration(max(seconds, 0)) for seconds in stages.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    yield "The duration of each stage", _render_svg(axes)
