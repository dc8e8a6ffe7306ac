"""Drawing a leaderboard's figures. Colour and marker say which objective a point or a line has.

Their layout is fixed, in inches, and a grid of panels is one set of axes. Both make them several times faster to draw.
"""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from bench.reporting.leaderboard.board import BoardRow, Result
from bench.reporting.leaderboard.charts import Chart, Panels, Point, Scatter, pareto_front
from bench.reporting.render.plotting import (
    BLUE,
    COLUMN_INCHES,
    DPI,
    GREEN,
    GREY,
    ORANGE,
    PAGE_INCHES,
    VERMILLION,
    XY,
    compress_outliers,
    drawing,
    label_points,
    log_x_axis,
    wrapped,
)

FGSM: dict[str, Any] = {"color": ORANGE, "linestyle": "--", "linewidth": 0.9}
PGD: dict[str, Any] = {"color": BLUE, "linestyle": "-", "linewidth": 0.9}
OVERFIT_MARKER: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 5, "linestyle": ""}
# The style of each kind of curve, and of each objective's points.
KINDS: dict[str, dict[str, Any]] = {
    "plain": {"label": "without QUB", "color": BLUE, "marker": "o", "linestyle": "-"},
    "qub-static": {"label": "QUB-static", "color": VERMILLION, "marker": "s", "linestyle": "--"},
    "qub-decreasing": {"label": "QUB-decreasing", "color": GREEN, "marker": "^", "linestyle": ":"},
    "fgsm": {"label": "under FGSM", "marker": ".", **FGSM},
    "pgd": {"label": "under PGD10", "marker": ".", **PGD},
}
# With more names than this, a scatter plot takes the page's width.
COLUMN_LABELS = 8
MAX_LABELS = 45
PANELS_ACROSS = 6
# In inches: a panel, the distance from one to the next, and the room around the grid.
PANEL = np.array([0.95, 0.72])
PITCH = np.array([1.08, 1.05])
LEFT, BOTTOM, TOP = 0.5, 0.45, 0.25
MAX_PIXELS = 2400  # across a grid of panels


def draw(chart: Chart, stem: Path, key: str) -> None:
    """Write a chart as `stem`.png and `stem`.pdf, with `key` in their metadata."""
    if isinstance(chart, Scatter):
        _scatter(chart, stem, key)
    else:
        _panels(chart, stem, key)


def _scatter(chart: Scatter, stem: Path, key: str) -> None:
    """Plot every point, with an arrow from each base row to its QUB rows."""
    points = chart.points
    middle = statistics.geometric_mean(point.x or 1 for point in points)
    named = [(point.label, point.xy) for point in points if point.label]
    named += [(label, (middle, y)) for label, y in chart.levels]
    is_small = len(named) <= COLUMN_LABELS
    width, height = (COLUMN_INCHES, 3.4) if is_small else (PAGE_INCHES, 5.2)
    with drawing(stem, width, height, layout=None, key=key) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlabel=chart.xlabel, ylabel=chart.ylabel)
        _draw_points(axes, points)
        for _, y in chart.levels:
            axes.axhline(y, color=GREY, linestyle=":", linewidth=0.6)
        remarks = [*chart.remarks, *_scale(axes, chart)]
        if len(named) > MAX_LABELS:
            remarks.append(f"Only {MAX_LABELS} rows are named.")
        lines = [(point.base, point.xy) for point in points if point.base]
        left, right = axes.get_xlim()
        lines += [((left, y), (right, y)) for _, y in chart.levels]
        if chart.is_effort:
            lines += _draw_front(axes, points)
        remark = textwrap.fill(" ".join(remarks), round(21 * width))
        figure.text(0.5, 0.04 / height, remark, size=6, color=GREY, ha="center", va="bottom")
        _add_legend(figure, axes.get_legend_handles_labels()[0], 3 if is_small else 6)
        bottom = 0.42 + 0.1 * len(remark.splitlines())
        axes.set_position((0.5 / width, bottom / height, 1 - 0.58 / width, 1 - (bottom + 0.36) / height))
        labels = [(textwrap.shorten(label, 45, placeholder="..."), xy) for label, xy in named[:MAX_LABELS]]
        label_points(axes, labels, [point.xy for point in points], lines)


def _draw_points(axes: Axes, points: Sequence[Point]) -> None:
    for objective, kind in KINDS.items():
        if not (own := [point for point in points if point.objective == objective]):
            continue
        style: dict[str, Any] = kind | {"linestyle": "", "markersize": 3.4, "markeredgewidth": 0.6, "zorder": 3}
        axes.plot(*_columns(point.xy for point in own if point.is_trusted), **style)
        hollow: dict[str, Any] = style | {"markerfacecolor": "white", "label": None}
        axes.plot(*_columns(point.xy for point in own if not point.is_trusted), **hollow)
        arrow = {"arrowstyle": "->", "color": kind["color"], "lw": 0.5, "alpha": 0.55, "shrinkA": 2, "shrinkB": 2}
        for point in own:
            if point.base:
                axes.annotate("", point.xy, point.base, arrowprops=arrow | {"patchA": None})
    if not all(point.is_trusted for point in points):
        axes.plot([], [], "o", color=GREY, markerfacecolor="white", ms=3.4, mew=0.6, label="not to be trusted")


def _scale(axes: Axes, chart: Scatter) -> list[str]:
    """Set the axes' scales and limits, and return a remark if either is compressed."""
    xs, ys = _columns(point.xy for point in chart.points)
    axes.margins(0.07)
    if chart.is_effort:
        log_x_axis(axes, ticks=(1, 2, 3, 5, 7) if max(xs) > 3 * min(xs) else ())
    compressed = [
        compress_outliers(axes, "y", [*ys, *(y for _, y in chart.levels)]),
        not chart.is_effort and compress_outliers(axes, "x", xs),
    ]
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    return ["The shaded part of an axis is compressed."] if any(compressed) else []


def _draw_front(axes: Axes, points: Sequence[Point]) -> list[tuple[XY, XY]]:
    """Draw the Pareto front of the trusted points, and return its segments."""
    front = pareto_front(point for point in points if point.is_trusted)
    rights = [point.x for point in front[1:]] + [max(point.x for point in points)]
    corners = [corner for point, right in zip(front, rights, strict=False) for corner in (point.xy, (right, point.y))]
    axes.plot(*_columns(corners), color="0.85", linewidth=2.5, zorder=0.5, label="Pareto front" if front else None)
    return list(pairwise(corners))


def _panels(chart: Panels, stem: Path, key: str) -> None:
    """Draw every panel on one scale."""
    count = len(chart.panels)
    across = min(count, max(PANELS_ACROSS, math.ceil(math.sqrt(count))))
    down = math.ceil(count / across)
    width = max(COLUMN_INCHES, LEFT + across * PITCH[0])
    height = BOTTOM + down * PITCH[1] + TOP
    stretch = np.array([(width - LEFT) / across / PITCH[0], 1])  # a few panels fill a column's width
    highest = np.max([point for _, curves in chart.panels for curve in curves for point in curve.points], axis=0)
    limits = np.array([highest[0], max(20, 20 * math.ceil(highest[1] / 20))])
    scale = stretch * PANEL / limits
    dpi = min(DPI, MAX_PIXELS / width)
    with drawing(stem, width, height, layout=None, key=key, dpi=dpi) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
        axes.set_axis_off()
        lines: dict[str, list[np.ndarray]] = defaultdict(list)
        for index, (title, curves) in enumerate(chart.panels):
            line, column = divmod(index, across)
            origin = (LEFT, BOTTOM) + stretch * PITCH * (column, down - 1 - line)
            x, y = origin + scale * limits * (0.5, 1.04)
            axes.text(x, y, _panel_title(title), size=6, ha="center", va="bottom")
            lines["frame"].append(origin + scale * limits * [(0, 1), (0, 0), (1, 0)])
            lines["grid"] += [origin + scale * limits * [(0, level), (1, level)] for level in (0.5, 1)]
            for curve in curves:
                lines[curve.kind].append(origin + scale * curve.points)
                fallen = [point for point in curve.points if point[0] == curve.overfit_at]
                lines["overfit"] += [origin + scale * fallen] if fallen else []
            _label_ticks(axes, origin, scale, limits, is_left=column == 0, is_lowest=index + across >= count)
        _draw_lines(axes, lines)
        axes.text((LEFT + width) / 2, 0.13, "Epoch", ha="center", va="bottom")
        axes.text(width / 2, 0.02, " ".join(chart.remarks), size=6, color=GREY, ha="center", va="bottom")
        axes.text(0.06, (BOTTOM + height - TOP - 0.3) / 2, chart.ylabel, rotation=90, ha="left", va="center")
        _add_legend(figure, axes.get_legend_handles_labels()[0], 4 if width > COLUMN_INCHES else 2)


def _panel_title(title: str) -> str:
    return wrapped(textwrap.shorten(title, 60, placeholder="..."), 21)


def _label_ticks(
    axes: Axes, origin: np.ndarray, scale: np.ndarray, limits: np.ndarray, *, is_left: bool, is_lowest: bool
) -> None:
    left, bottom = origin
    for level in (0, limits[1] / 2, limits[1]) if is_left else ():
        axes.text(left - 0.04, bottom + scale[1] * level, f"{level:g}", size=6, ha="right", va="center")
    for epoch in MaxNLocator(3, integer=True).tick_values(0, limits[0]) if is_lowest else ():
        if 0 <= epoch <= limits[0]:
            axes.text(left + scale[0] * epoch, bottom - 0.04, f"{epoch:g}", size=6, ha="center", va="top")


def _draw_lines(axes: Axes, lines: dict[str, list[np.ndarray]]) -> None:
    """Draw all lines of one kind as a single line with gaps."""

    def plot(parts: list[np.ndarray], **style: Any) -> None:
        if parts:
            gap = [(math.nan, math.nan)]
            axes.plot(*np.concatenate([each for part in parts for each in (part, gap)]).T, **style)

    plot(lines["grid"], color="0.9", linewidth=0.4)
    plot(lines["frame"], color="black", linewidth=0.6)
    for name, kind in KINDS.items():
        plot(lines[name], **kind | {"marker": "", "linewidth": 0.7})
        single = [part for part in lines[name] if len(part) == 1]  # one point makes no line
        plot(single, **kind | {"label": None, "markersize": 2.5})
    plot(lines["overfit"], label="validation finds overfitting", **OVERFIT_MARKER | {"markersize": 4})


def _add_legend(figure: Figure, handles: Sequence[Any], across: int) -> None:
    figure.legend(handles=handles, loc="upper center", ncols=across, columnspacing=1, handletextpad=0.4)


def _columns(points: Iterable[XY]) -> np.ndarray:
    """Return the points' x and y as two arrays."""
    return np.reshape(list(points), (-1, 2)).T


def validation_points(result: Result) -> list[tuple[int, float, float | None]]:
    """Return the epoch, the FGSM accuracy and the PGD10 accuracy of each validation pass that has them."""
    history = result.training.history if result.training else []
    return [(epoch.epoch, epoch.fgsm, epoch.robust) for epoch in history if epoch.fgsm is not None]


def draw_validation(axes: Axes, row: BoardRow) -> None:
    """Draw a row's FGSM and PGD10 accuracy. Every seed has its own lines, since a mean would hide a drop."""
    for result in row.results:
        epochs, fgsm, pgd = np.reshape(np.array(validation_points(result), float), (-1, 3)).T
        marker = "." if len(epochs) == 1 else ""  # one point makes no line
        axes.plot(epochs, fgsm, marker=marker, **FGSM)
        axes.plot(epochs, pgd, marker=marker, **PGD)
        overfit = epochs == result.overfitting_epoch
        axes.plot(epochs[overfit], pgd[overfit], zorder=4, clip_on=False, in_layout=False, **OVERFIT_MARKER)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_xlim(left=0)


def validation_legend(rows: Iterable[BoardRow]) -> list[Line2D]:
    """Return the legend's handles for the panels of these rows."""
    handles = [Line2D([], [], label="under FGSM", **FGSM), Line2D([], [], label="under PGD10", **PGD)]
    if any(row.overfitting_epochs for row in rows):
        handles.append(Line2D([], [], label="overfit", **OVERFIT_MARKER))
    return handles
