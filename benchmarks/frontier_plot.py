"""The plot of `frontier.py`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

SERIES = {
    "mean_recall": ("Flickr8k recall", "#1f6fb2", "o"),
    "top1": ("Caltech-101 top-1, never trained on", "#d9822b", "s"),
}
SPEEDUP_TICKS = (1, 2, 4, 8, 16, 32)


def draw_frontier(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9.5, 3.7), layout="constrained")
    panels = {"image": ("Image tower", "median"), "text": ("Text tower, timed on captions", "captions")}
    for axes, (modality, (title, timing)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        towers = [result[modality] for result in results.values() if modality in result]
        speedups = [tower["speedup"][timing] for tower in towers]
        retentions = {key: [tower["retention"][key] for tower in towers] for key in SERIES}
        axes.vlines(speedups, *retentions.values(), color="#c8c8c8", linewidth=1, zorder=1)
        for key, (label, color, marker) in SERIES.items():
            axes.scatter(speedups, retentions[key], color=color, marker=marker, label=label, s=26, zorder=2)
        for index, tower in enumerate(sorted(towers, key=lambda tower: tower["speedup"][timing])):
            point = tower["speedup"][timing], max(tower["retention"][key] for key in SERIES)
            offset = (0, 6 + 10 * (index % 2))
            axes.annotate(tower["label"], point, offset, textcoords="offset points", ha="center", fontsize=9)
        axes.set(
            title=title, xscale="log", xlabel="Speed over the teacher's int8 export", xlim=(0.55, 40), ylim=(0, 1.18)
        )
        axes.set_xticks(SPEEDUP_TICKS, [f"{tick}x" for tick in SPEEDUP_TICKS])
        axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="y", color="#ececec")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Retention of the teacher's score")
    figure.axes[0].legend(loc="lower left", frameon=False)
    figure.savefig(path, dpi=130)
