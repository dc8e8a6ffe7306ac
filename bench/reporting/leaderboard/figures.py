"""A leaderboard's figures. Colour and marker say which objective a point has; only base rows are named."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, ScalarFormatter
from matplotlib.typing import LineStyleType

from bench.records.columns import CLEAN
from bench.reporting.leaderboard.board import Board, BoardRow, Summary
from bench.reporting.leaderboard.overfitting_figure import COLLAPSE, draw_probes, probe_keys, probes_of
from bench.reporting.render.plotting import (
    BLUE,
    COLUMN_INCHES,
    GREEN,
    GREY,
    PAGE_INCHES,
    VERMILLION,
    XY,
    drawing,
    label_points,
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


@dataclass(frozen=True)
class Point:
    """A row's place in a scatter plot. `x` is its cost or its clean accuracy, and `y` its robust accuracy."""

    entry: BoardRow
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
    if not (points := _points(board, lambda entry: entry.cost)):
        return False
    with drawing(stem, *_size(board, points)) as figure:
        axes = figure.add_subplot(xscale="log", xlabel="Training cost (forward-equivalents per image and epoch)")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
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
    if not (points := _points(board, lambda entry: entry.summary(CLEAN))):
        return False
    with drawing(stem, *_size(board, points)) as figure:
        _scatter(figure.add_subplot(xlabel="Clean accuracy (%)"), board, points)
    return True


def _size(board: Board, points: list[Point]) -> tuple[float, float]:
    """Return the width and the height of a scatter plot, in inches."""
    named = sum(board.base_of(point.entry) is None for point in points)
    return (COLUMN_INCHES, 3.3) if named <= COLUMN_LABELS else (PAGE_INCHES, 5.5)


def _points(board: Board, across: Callable[[BoardRow], Summary | None]) -> list[Point]:
    """Return a point for each row that has both a robust accuracy and the figure that `across` gives as its x."""
    if not board.attacks:
        return []
    points = []
    for entry in board.entries:
        x = across(entry)
        y = entry.summary(board.strongest)
        if x and y:
            points.append(Point(entry, x.mean, y.mean))
    return points


def _in_scale(points: list[Point]) -> list[Point]:
    """Return the points to plot. A row near 0, such as No AT, would squeeze all others into a strip."""
    floor = statistics.median(point.y for point in points) / 2 if len(points) > 4 else 0
    return [point for point in points if point.y >= floor]


def _scatter(axes: Axes, board: Board, points: list[Point]) -> None:
    """Plot the points, with an arrow from each base row to its QUB variants, and name those too low to plot."""
    shown = _in_scale(points)
    for objective, (label, colour, marker, _) in OBJECTIVES.items():
        if group := [point.xy for point in shown if point.entry.row.objective == objective]:
            xs, ys = zip(*group, strict=True)
            axes.scatter(xs, ys, s=11, c=colour, marker=marker, label=label, zorder=3, linewidths=0)
    by_name = {point.entry.row.name: point for point in shown}
    pairs = []
    without_base = []
    for point in shown:
        base = board.base_of(point.entry)
        if base and base.row.name in by_name:
            pairs.append((by_name[base.row.name], point))
        else:
            without_base.append(point)
    pairs = pairs[:MAX_ARROWS]
    for start, end in pairs:
        colour = OBJECTIVES[end.entry.row.objective][1]
        arrow = {"arrowstyle": "->", "color": colour, "lw": 0.5, "alpha": 0.6, "shrinkA": 2, "shrinkB": 2}
        axes.annotate("", end.xy, start.xy, arrowprops=arrow)
    axes.set_ylabel(f"{board.title(board.strongest)} accuracy (%)")
    axes.margins(0.1)
    axes.figure.legend(loc="outside upper center", ncols=4, columnspacing=0.7, handletextpad=0.3, handlelength=1.1)
    if below := [f"{point.entry.row.title} ({point.y:.1f})" for point in points if point not in shown]:
        more = f" and {len(below) - 6} more" if len(below) > 6 else ""
        remark = f"Below the scale: {', '.join(below[:6])}{more}."
        axes.figure.supxlabel(textwrap.fill(remark, 75), size=6, color=GREY)
    named = sorted(without_base, key=lambda point: -point.y)[:MAX_LABELS]
    labels = [(textwrap.shorten(point.entry.row.title, 40, placeholder="..."), point.xy) for point in named]
    label_points(axes, labels, [point.xy for point in shown], [(start.xy, end.xy) for start, end in pairs])


def _curves(board: Board, stem: Path) -> bool:
    """Draw a panel for each base row and a line for each run, and return whether there was anything to draw."""
    families: dict[str, list[BoardRow]] = defaultdict(list)
    for entry in board.entries:
        if entry.trainings:
            base = board.base_of(entry) or entry
            families[base.row.title].append(entry)
    if not (panels := list(families.items())[:MAX_PANELS]):
        return False
    with _panels(stem, len(panels), PANELS_ACROSS) as (figure, grid):
        for axes, (title, entries) in zip(grid, panels, strict=True):
            axes.set_title(wrapped(title, 24))
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            for entry in entries:
                _draw_runs(axes, entry)
            axes.set_xlim(left=0)
        keys = [
            Line2D([], [], color=colour, linestyle=line, label=name) for name, colour, _, line in OBJECTIVES.values()
        ]
        keys.append(Line2D([], [], label="collapse", **COLLAPSE))
        figure.legend(handles=keys, loc="outside upper center", ncols=4, columnspacing=0.8)
        left_out = f" (the first {MAX_PANELS} of {len(families)} base rows)" if len(families) > MAX_PANELS else ""
        figure.supxlabel(f"Epoch{left_out}", size=7)
        figure.supylabel("PGD10 probe (%)", size=7)
    return True


def _draw_runs(axes: Axes, entry: BoardRow) -> None:
    _, colour, marker, line = OBJECTIVES[entry.row.objective]
    points: list[XY] = []
    for result in entry.results:
        history = result.training.history if result.training else []
        probes = {epoch.epoch: epoch.robust for epoch in history if epoch.robust is not None}
        points += [*probes.items(), (math.nan, math.nan)]  # one line with gaps draws much faster than many
        if epoch := result.collapse_epoch:
            axes.plot(epoch, probes[epoch], zorder=4, **COLLAPSE)
    probe_count = len(points) - len(entry.results)  # each run added one gap
    marks = marker if probe_count <= MAX_MARKERS else ""
    axes.plot(*zip(*points, strict=True), ls=line, color=colour, marker=marks, ms=1.5, lw=0.7)


def _overfitting(board: Board, stem: Path) -> bool:
    """Draw a panel of FGSM against PGD accuracy for each row if any has collapsed, and return whether one has."""
    probed = [entry for entry in board.entries if any(map(probes_of, entry.results))]
    if not any(entry.collapse_epochs for entry in probed):
        return False
    entries = probed[:MAX_ROW_PANELS]
    with _panels(stem, len(entries), ROW_PANELS_ACROSS) as (figure, grid):
        for axes, entry in zip(grid, entries, strict=True):
            axes.set_title(wrapped(entry.row.title, 21), size=6)
            draw_probes(axes, entry)
        grid[0].set_ylim(0, 100)
        figure.legend(handles=probe_keys(entries), loc="outside upper center", ncols=3)
        left_out = f" (the first {len(entries)} of {len(probed)} rows)" if len(entries) < len(probed) else ""
        figure.supxlabel(f"Epoch{left_out}", size=7)
        figure.supylabel("Accuracy (%)", size=7)
    return True


@contextmanager
def _panels(stem: Path, count: int, most_across: int) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a figure and its `count` panels, which share their y axis. A full line of them is a page wide."""
    across = min(most_across, count)
    down = math.ceil(count / across)
    width = max(COLUMN_INCHES, PAGE_INCHES * across / most_across)
    with drawing(stem, width, 0.7 + 1.15 * down) as figure:
        grid = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
        for axes in grid[count:]:
            axes.remove()
        yield figure, grid[:count]
