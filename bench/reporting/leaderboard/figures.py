"""A leaderboard's figures. Colour and marker say which objective a point has; only base rows are named."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import LineStyleType

from bench.core.config import variant_title
from bench.records.columns import CLEAN
from bench.reporting.leaderboard.board import Board, BoardRow, Result, Summary
from bench.reporting.leaderboard.captions import cost_unit
from bench.reporting.render.plotting import (
    BLUE,
    COLUMN_INCHES,
    GREEN,
    GREY,
    ORANGE,
    PAGE_INCHES,
    VERMILLION,
    XY,
    drawing,
    label_points,
    log_x_axis,
    panel_figure,
    wrapped,
)

# Each objective's label, colour, marker and line style.
OBJECTIVES: dict[str, tuple[str, str, str, LineStyleType]] = {
    "plain": ("without QUB", BLUE, "o", "-"),
    "qub-static": ("QUB-static", VERMILLION, "s", "--"),
    "qub-decreasing": ("QUB-decreasing", GREEN, "^", ":"),
}
# With more base rows than this, a scatter plot takes the page's width.
COLUMN_LABELS = 14
MAX_LABELS = 35
MAX_PANELS = 35
MAX_ARROWS = 60
MAX_MARKERS = 100
PANELS_ACROSS = 5
MAX_ROW_PANELS = 48
ROW_PANELS_ACROSS = 6
FGSM: dict[str, Any] = {"color": ORANGE, "linestyle": "--", "linewidth": 0.9}
PGD: dict[str, Any] = {"color": BLUE, "linestyle": "-", "linewidth": 0.9}
OVERFIT_MARKER: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 5, "linestyle": ""}


@dataclass(frozen=True)
class Point:
    """A row's position in a scatter plot. `x` is its cost or its clean accuracy, and `y` its robust accuracy."""

    row: BoardRow
    x: float
    y: float

    @property
    def xy(self) -> XY:
        return self.x, self.y


def draw_figures(board: Board, folder: Path) -> dict[str, Path]:
    """Write each figure that has something to show into `folder`, and return the PNG files by their captions."""
    drawn = {}
    prefix = board.view.removeprefix("leaderboard").lstrip("-")
    figures: list[tuple[str, str, Callable[[Board, Path], bool]]] = [
        ("cost", "Robust accuracy against training cost", _cost),
        ("accuracy", "Robust against clean accuracy", _accuracy),
        ("curves", "Learning curves", _curves),
        ("overfitting", "FGSM against PGD10 accuracy during training", _overfitting),
    ]
    for name, caption, draw in figures:
        stem = f"{prefix}-{name}".lstrip("-")
        if draw(board, folder / stem):
            drawn[caption] = folder / f"{stem}.png"
    return drawn


def pareto_front(points: list[Point]) -> list[Point]:
    """Return the points that no cheaper or equally cheap point beats, from the cheapest up."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front


def _cost(board: Board, stem: Path) -> bool:
    """Draw robust accuracy against cost, and return whether there was anything to draw."""
    if not (points := _points(board, lambda row: row.cost)):
        return False
    with drawing(stem, *_size(board, points)) as figure:
        label = f"Training cost (forward-equivalents {cost_unit(point.row for point in points)})"
        axes = figure.add_subplot(xlabel=textwrap.fill(label, 56))
        log_x_axis(axes, ticks=(1, 2, 3, 5, 7))
        shown = _in_scale(points)
        front = [point for point in pareto_front(points) if point in shown]
        xs = [point.x for point in front]
        ys = [point.y for point in front]
        right = max(point.x for point in shown)
        axes.step(
            [*xs, right], [*ys, ys[-1]], where="post", color="0.85", linewidth=2.5, zorder=0, label="Pareto front"
        )
        _scatter(axes, board, points)
    return True


def _accuracy(board: Board, stem: Path) -> bool:
    """Draw robust against clean accuracy, and return whether there was anything to draw."""
    if not (points := _points(board, lambda row: row.summary(CLEAN))):
        return False
    with drawing(stem, *_size(board, points)) as figure:
        _scatter(figure.add_subplot(xlabel="Clean accuracy (%)"), board, points)
    return True


def _size(board: Board, points: list[Point]) -> tuple[float, float]:
    """Return the width and the height of a scatter plot, in inches."""
    named = sum(board.base_of(point.row) is None for point in points)
    return (COLUMN_INCHES, 3.3) if named <= COLUMN_LABELS else (PAGE_INCHES, 5.5)


def _points(board: Board, x_of: Callable[[BoardRow], Summary | None]) -> list[Point]:
    """Return a point for each row that has both a robust accuracy and the value that `x_of` gives."""
    if not board.attacks:
        return []
    points = []
    for row in board.rows:
        x = x_of(row)
        y = row.summary(board.strongest)
        if x and y:
            points.append(Point(row, x.mean, y.mean))
    return points


def _in_scale(points: list[Point]) -> list[Point]:
    """Return the points to plot. A row near 0, such as No AT, would squeeze all others into a strip."""
    floor = statistics.median(point.y for point in points) / 2 if len(points) > 4 else 0
    return [point for point in points if point.y >= floor]


def _scatter(axes: Axes, board: Board, points: list[Point]) -> None:
    """Plot the points, with an arrow from each base row to its QUB variants, and name those too low to plot."""
    shown = _in_scale(points)
    for objective, (label, colour, marker, _) in OBJECTIVES.items():
        if group := [point.xy for point in shown if point.row.config.objective == objective]:
            xs, ys = zip(*group, strict=True)
            axes.scatter(xs, ys, s=11, c=colour, marker=marker, label=label, zorder=3, linewidths=0)
    by_name = {point.row.name: point for point in shown}
    pairs = []
    without_base = []
    for point in shown:
        base = board.base_of(point.row)
        if base and base.name in by_name:
            pairs.append((by_name[base.name], point))
        else:
            without_base.append(point)
    pairs = pairs[:MAX_ARROWS]
    for start, end in pairs:
        colour = OBJECTIVES[end.row.config.objective][1]
        arrow = {"arrowstyle": "->", "color": colour, "lw": 0.5, "alpha": 0.6, "shrinkA": 2, "shrinkB": 2}
        axes.annotate("", end.xy, start.xy, arrowprops=arrow)
    axes.set_ylabel(f"{board.title(board.strongest)} accuracy (%)")
    axes.margins(0.1)
    axes.figure.legend(loc="outside upper center", ncols=4, columnspacing=0.7, handletextpad=0.3, handlelength=1.1)
    variants = dict.fromkeys(point.row.config.variant for point in points if point.row.config.variant)
    marks = {variant: "†" * number for number, variant in enumerate(variants, 1)}
    remarks = [f"{mark} {variant_title(variant)}." for variant, mark in marks.items()]
    if below := [f"{_label(point.row, marks)} ({point.y:.1f})" for point in points if point not in shown]:
        more = f" and {len(below) - 6} more" if len(below) > 6 else ""
        remarks.append(f"Below the scale: {', '.join(below[:6])}{more}.")
    if remarks:
        axes.figure.supxlabel(textwrap.fill(" ".join(remarks), 75), size=6, color=GREY)
    named = sorted(without_base, key=lambda point: -point.y)[:MAX_LABELS]
    labels = [(_label(point.row, marks), point.xy) for point in named]
    label_points(axes, labels, [point.xy for point in shown], [(start.xy, end.xy) for start, end in pairs])


def _label(row: BoardRow, marks: dict[str, str]) -> str:
    """Return a row's title, shortened if it is long, with a variant's mark in place of its name."""
    title, mark = row.title, ""
    if variant := row.config.variant:
        words = variant_title(variant)
        title = title.replace(f" ({words})", "").replace(f"{words}, ", "")
        mark = marks[variant]
    return textwrap.shorten(title, 40, placeholder="...") + mark


def _curves(board: Board, stem: Path) -> bool:
    """Draw a panel for each base row and a line for each run, and return whether there was anything to draw."""
    by_base: dict[str, list[BoardRow]] = defaultdict(list)
    for row in board.rows:
        if row.trainings:
            base = board.base_of(row) or row
            by_base[base.title].append(row)
    if not (panels := list(by_base.items())[:MAX_PANELS]):
        return False
    left_out = f" (the first {MAX_PANELS} of {len(by_base)} base rows)" if len(by_base) > MAX_PANELS else ""
    with _panels(stem, len(panels), PANELS_ACROSS, f"Epoch{left_out}", "Validation PGD10 (%)") as (figure, grid):
        for axes, (title, rows) in zip(grid, panels, strict=True):
            axes.set_title(wrapped(title, 24))
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            for row in rows:
                _draw_runs(axes, row)
            axes.set_xlim(left=0)
        drawn = [row for _, rows in panels for row in rows]
        handles = [
            Line2D([], [], color=colour, linestyle=line, label=name)
            for objective, (name, colour, _, line) in OBJECTIVES.items()
            if any(row.config.objective == objective for row in drawn)
        ]
        if any(row.overfitting_epochs for row in drawn):
            handles.append(Line2D([], [], label="overfit", **OVERFIT_MARKER))
        figure.legend(handles=handles, loc="outside upper center", ncols=4, columnspacing=0.8)
    return True


def _draw_runs(axes: Axes, row: BoardRow) -> None:
    _, colour, marker, line = OBJECTIVES[row.config.objective]
    points: list[XY] = []
    for result in row.results:
        history = result.training.history if result.training else []
        robust = {epoch.epoch: epoch.robust for epoch in history if epoch.robust is not None}
        points += [*robust.items(), (math.nan, math.nan)]  # one line with gaps draws much faster than many
        if epoch := result.overfitting_epoch:
            axes.plot(epoch, robust[epoch], zorder=4, **OVERFIT_MARKER)
    point_count = len(points) - len(row.results)  # each run added one gap
    marks = marker if point_count <= MAX_MARKERS else ""
    axes.plot(*zip(*points, strict=True), ls=line, color=colour, marker=marks, ms=1.5, lw=0.7)


def _overfitting(board: Board, stem: Path) -> bool:
    """Draw a panel of FGSM against PGD accuracy for each row if any has overfit, and return whether one has."""
    validated = [row for row in board.rows if any(map(validation_points, row.results))]
    if not any(row.overfitting_epochs for row in validated):
        return False
    rows = validated[:MAX_ROW_PANELS]
    left_out = f" (the first {len(rows)} of {len(validated)} rows)" if len(rows) < len(validated) else ""
    with _panels(stem, len(rows), ROW_PANELS_ACROSS, f"Epoch{left_out}", "Accuracy (%)") as (figure, grid):
        for axes, row in zip(grid, rows, strict=True):
            axes.set_title(wrapped(row.title, 21), size=6)
            draw_validation(axes, row)
        grid[0].set_ylim(0, 100)
        figure.legend(handles=validation_legend(rows), loc="outside upper center", ncols=3)
    return True


def _panels(
    stem: Path, count: int, most_across: int, xlabel: str, ylabel: str
) -> AbstractContextManager[tuple[Figure, list[Axes]]]:
    """Return a `panel_figure` in which a full line of panels is a page wide."""
    across = min(most_across, count)
    size = max(COLUMN_INCHES, PAGE_INCHES * across / most_across), 0.7 + 1.15 * math.ceil(count / across)
    return panel_figure(stem, count, across, size, xlabel, ylabel)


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
