"""Draws a plot as SVG."""

import io
import statistics
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benches.blowup.findings import Plot, number
from benches.blowup.target import STARTABLE_ARMS

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#555555", "#0072b2", "#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_MARKERS = "soDv^PX"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "blowup", "text.parse_math": False}


def svg(plot: Plot) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 4.2), layout="constrained")
        axes = figure.subplots()
        axes.set_yscale("log")
        (_draw_lines if plot.x_label else _draw_groups)(axes, plot)
        axes.set(title=f"{plot.title}: median and range", ylabel=plot.y_label)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(plot.series), frameon=False)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _draw_lines(axes: Any, plot: Plot) -> None:
    axes.set_xscale("log")
    ticks = sorted({float(x) for points in plot.series.values() for x in points})
    places = [*ticks, *plot.marks.values()]
    axes.set_xlim(min(places) / 1.2, max(places) * 1.3)
    for arm, points in plot.series.items():
        _draw(axes, plot, arm, [(float(x), samples) for x, samples in points.items()], "-")
    for name, x in plot.marks.items():
        axes.axvline(x, color="grey", linestyle=":")
        axes.annotate(f" {name}", (x, 0.02), xycoords=("data", "axes fraction"), color="dimgrey")
    axes.set_xticks(ticks, [f"{x:.1f}" for x in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(plot.x_label)


def _draw_groups(axes: Any, plot: Plot) -> None:
    names = list(dict.fromkeys(name for points in plot.series.values() for name in points))
    for index, (arm, points) in enumerate(plot.series.items()):
        shift = 0.14 * (index - (len(plot.series) - 1) / 2)
        _draw(axes, plot, arm, [(names.index(n) + shift, s) for n, s in points.items()], "none")
    axes.set_xticks(range(len(names)), names, fontsize=9)
    axes.set_xlim(-0.5, len(names) - 0.5)


def _draw(
    axes: Any, plot: Plot, arm: str, points: list[tuple[float, Sequence[float]]], line: str
) -> None:
    if not (points := [(x, samples) for x, samples in points if samples]):
        return
    style = list(dict.fromkeys([*STARTABLE_ARMS, *plot.series])).index(arm) % len(COLOURS)
    medians = [statistics.median(samples) for _, samples in points]
    ranges = [(m - min(s), max(s) - m) for m, (_, s) in zip(medians, points, strict=True)]
    axes.errorbar(
        [x for x, _ in points],
        medians,
        list(zip(*ranges, strict=True)),
        label=arm,
        color=COLOURS[style],
        marker=_MARKERS[style],
        linestyle=line,
        capsize=3,
    )
