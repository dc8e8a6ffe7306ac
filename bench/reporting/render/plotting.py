"""The style of every figure: readable at a column's width, and safe for colour-blind readers."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter
from matplotlib.transforms import Bbox
from matplotlib.typing import LineStyleType

from bench.core.files import atomic_write

COLUMN_INCHES = 3.4
PAGE_INCHES = 7.0
DPI = 220
# From Okabe and Ito's palette.
BLUE = "#0072B2"
VERMILLION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
SKY = "#56B4E9"
GREY = "#777777"
LABEL_POINTS = 6
MIN_COMPRESSED_POINTS = 15
XY = tuple[float, float]
STYLE: Any = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1,
    "legend.frameon": False,
    "legend.fontsize": 6.5,
    "pdf.fonttype": 42,  # venues refuse Type 3 fonts
    "text.parse_math": False,  # a title's $ is a $
}
COLOURS = (BLUE, GREEN, "#000000", ORANGE, "#CC79A7", SKY, GREY)
MARKERS = "s^vDPX<>"
DASHES: tuple[LineStyleType, ...] = ((0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (2, 2)), (0, (8, 2)))
# Letters of a legend that fit in one line across a column, and those that a handle takes.
LEGEND_LETTERS = 70
HANDLE_LETTERS = 9


@contextmanager
def drawing(
    stem: Path,
    width: float,
    height: float,
    *,
    layout: Literal["constrained"] | None = "constrained",
    key: str | None = None,
    dpi: float = DPI,
) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and save it as `stem`.png and `stem`.pdf at the end of the block.

    A `key` goes into the metadata of both files, as plain text.
    """
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), layout=layout)
        yield figure
        # Without dates, so that the same records give the same files.
        for suffix, metadata in (("png", {"Software": None}), ("pdf", {"CreationDate": None})):
            with atomic_write(stem.with_name(f"{stem.name}.{suffix}"), durable=False) as file:
                figure.savefig(file, format=suffix, dpi=dpi, metadata=metadata | ({"Keywords": key} if key else {}))
            figure.set_layout_engine(None)  # laying it out takes longer than drawing it


@contextmanager
def panel_figure(
    stem: Path, count: int, columns: int, size: XY, xlabel: str, ylabel: str
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Like `drawing`, but also yield a grid of `count` panels that share their y axis."""
    with drawing(stem, *size) as figure:
        grid = list(figure.subplots(math.ceil(count / columns), columns, sharey=True, squeeze=False).flat)
        for axes in grid[count:]:
            axes.remove()
        yield figure, grid[:count]
        figure.supxlabel(xlabel, size="medium")
        figure.supylabel(ylabel, size="medium")


def log_x_axis(axes: Axes, ticks: Sequence[int]) -> None:
    """Make the x axis logarithmic, with plain numbers at these multiples of each power of 10.

    Without `ticks` they are evenly spaced, which suits a short range.
    """
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=ticks) if ticks else AutoLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def compress_outliers(axes: Axes, side: Literal["x", "y"], percentages: Iterable[float]) -> bool:
    """Compress and shade the low end of an axis, if a few low values would squeeze all others into a strip.

    Return whether it did.
    """
    values = sorted(percentages)
    lowest, highest = values[0], values[-1]
    edges = [
        above
        for below, above in pairwise(values[: len(values) // 5 + 1])
        if above - below > (highest - above) / 2 and above - lowest > max(MIN_COMPRESSED_POINTS, highest - above)
    ]
    if not edges:
        return False
    span = max(highest - edges[-1], 2)
    margin = 0.07 * span
    edge = edges[-1] - margin
    share = 0.2 * span / (edge - lowest)  # of its length that the low end keeps

    def forward(value: np.ndarray) -> np.ndarray:
        return np.where(value < edge, edge + (value - edge) * share, value)

    def inverse(place: np.ndarray) -> np.ndarray:
        return np.where(place < edge, edge + (place - edge) / share, place)

    getattr(axes, f"set_{side}scale")("function", functions=(forward, inverse))
    start, end = lowest - margin / share / 2, highest + margin
    low = [tick for tick in MaxNLocator(2, steps=[1, 2, 5]).tick_values(lowest, edge) if tick < edge - margin / share]
    high = [tick for tick in MaxNLocator(6, steps=[1, 2, 5]).tick_values(edge, end) if tick >= edge]
    axes.set(**{f"{side}ticks": [tick for tick in low + high if 0 <= tick <= 100]})
    axes.set(**{f"{side}lim": (start, end)})
    shade = axes.axvspan if side == "x" else axes.axhspan
    shade(start, edge, color="0.94", linewidth=0, zorder=0)
    return True


def wrapped(title: str, width: int) -> str:
    """Return the title in lines of at most `width` characters. A file's name breaks at its underscores."""
    return textwrap.fill(title.replace("_", "_ "), width, break_on_hyphens=False).replace("_ ", "_")


def label_points(
    axes: Axes,
    labels: Sequence[tuple[str, XY]],
    markers: Sequence[XY],
    arrows: Sequence[tuple[XY, XY]],
) -> list[Bbox]:
    """Put each label near its point, on no marker and no other label, and off the arrows where that is cheap.

    Return the labels' boxes, in pixels. A label far from its point is joined to it by a thin leader line.

    Args:
        axes: The plot, with all else drawn. Its layout is fixed from here on.
        labels: Each text and its point, in data coordinates. Earlier ones are placed first.
        markers: The points that are plotted, in data coordinates.
        arrows: The start and the end of each arrow, in data coordinates.
    """
    figure = axes.get_figure(root=True)
    assert figure
    if figure.get_layout_engine():
        figure.draw_without_rendering()
        figure.set_layout_engine(None)  # a new layout would move the points away from their labels
    unit = figure.dpi / 72  # pixels in a typographic point
    frame = axes.get_window_extent()
    to_data = axes.transData.inverted().transform
    taken = _boxes(axes.transData.transform(markers), 3 * unit)
    ends = axes.transData.transform(np.reshape(arrows, (-1, 2)))
    crossed = _boxes(np.linspace(ends[::2], ends[1::2], 25), unit / 2)

    # The candidate positions: every direction at every gap, in points, between a label and its point.
    angles = np.radians([0, 180, 90, 270, 30, 150, 330, 210, 60, 120, 300, 240, 15, 165, 345, 195, 45, 135, 315, 225])
    gaps = np.repeat(np.arange(4, 120, 3), len(angles))
    compass = np.stack([np.cos(angles), np.sin(angles)], 1)
    directions = np.tile(compass, (len(gaps) // len(angles), 1))
    placed = []
    for text, point in labels:
        anchor = axes.transData.transform(point)
        label = axes.text(*point, text, fontsize=LABEL_POINTS, ha="center", va="center")
        half = np.divide(label.get_window_extent().size, 2) + 0.8 * unit
        reach = (half / np.abs(directions).clip(1e-9)).min(1)  # from a label's centre to its edge
        middles = anchor + directions * (gaps * unit + reach)[:, None]
        boxes = _boxes(middles, half)
        leaders = anchor + directions * np.linspace(4.5, gaps, 8)[..., None] * unit
        outside = ((boxes[:, :2] < frame.min) | (boxes[:, 2:] > frame.max)).any(1)
        blocked = _overlaps(_boxes(leaders, 0), taken).reshape(len(leaders), -1).any(0)
        costs = gaps.copy()  # in points of distance
        costs[_overlaps(boxes, crossed)] += 15
        costs[blocked] += 25
        costs[_overlaps(boxes, taken)] += 1000
        costs[outside] += 2000
        best = int(costs.argmin())
        if gaps[best] > 5:
            line = to_data([anchor + 2.5 * unit * directions[best], leaders[-1, best]])
            axes.plot(*line.T, color="black", linewidth=0.3, scalex=False, scaley=False)
            taken = np.vstack([taken, _boxes(leaders[:, best], unit)])
        label.set_position(tuple(to_data(middles[best])))
        taken = np.vstack([taken, boxes[best]])
        placed.append(Bbox(boxes[best].reshape(2, 2)))
    return placed


def _boxes(centres: np.ndarray, half: np.ndarray | float) -> np.ndarray:
    """Return a row of left, bottom, right and top for each centre. `half` is half a box's width and height."""
    return np.concatenate([centres - half, centres + half], -1).reshape(-1, 4)


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for each of `boxes`, whether it overlaps any of `others`."""
    left, bottom, right, top = boxes.T[..., None]
    overlap_in_x = (left < others[:, 2]) & (right > others[:, 0])
    overlap_in_y = (bottom < others[:, 3]) & (top > others[:, 1])
    return (overlap_in_x & overlap_in_y).any(1)


@dataclass(frozen=True)
class LineStyle:
    colour: str
    marker: str
    dashes: LineStyleType
    is_highlighted: bool = False

    @property
    def line(self) -> dict[str, Any]:
        """The keyword arguments of `Axes.plot`."""
        return {
            "color": self.colour,
            "marker": self.marker,
            "linestyle": self.dashes,
            "linewidth": 1.8 if self.is_highlighted else 1,
            "markersize": 4.5 if self.is_highlighted else 3.2,
            "zorder": 4 if self.is_highlighted else 3,
        }

    @property
    def point(self) -> dict[str, Any]:
        """The same for points that are not joined. The larger marker goes behind, to hide no other."""
        return self.line | {"linestyle": "", "zorder": 3 if self.is_highlighted else 4}


HIGHLIGHT = LineStyle(VERMILLION, "o", "-", is_highlighted=True)


def line_styles(rows: Iterable[str]) -> dict[str, LineStyle]:
    """Return a style for each row. No two of the first 40 have the same marker and dashes, so grey print works."""
    return {
        row: LineStyle(COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)], DASHES[index % len(DASHES)])
        for index, row in enumerate(dict.fromkeys(rows))
    }


def add_legend(axes: Axes, more: Iterable[Any] = ()) -> None:
    """Put a legend of the plot's lines and any `more` handles above the figure, where it hides nothing."""
    handles = [*axes.get_legend_handles_labels()[0], *more]
    labels = [wrapped(str(handle.get_label()), LEGEND_LETTERS - 2 * HANDLE_LETTERS) for handle in handles]
    across = next((columns for columns in range(len(handles), 1, -1) if _width(labels, columns) <= LEGEND_LETTERS), 1)
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=across, columnspacing=1, handlelength=2.6)


def _width(labels: list[str], columns: int) -> int:
    """Return roughly how many letters wide a legend is. Matplotlib fills one column after another."""
    return sum(HANDLE_LETTERS + max(map(len, column)) for column in np.array_split(labels, columns))
