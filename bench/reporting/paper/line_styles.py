"""How a paper's figures draw each row: the same way in all of them, and distinct in grey and to the colour-blind."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.typing import LineStyleType

from bench.reporting.render.plotting import BLUE, GREEN, GREY, ORANGE, SKY, VERMILLION, wrapped

COLOURS = (BLUE, GREEN, "#000000", ORANGE, "#CC79A7", SKY, GREY)
MARKERS = "s^vDPX<>"
DASHES: tuple[LineStyleType, ...] = ((0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (2, 2)), (0, (8, 2)))
# Letters of a legend that fit in one line across a column, and those that a key takes.
LEGEND_LETTERS = 70
KEY_LETTERS = 9


@dataclass(frozen=True)
class LineStyle:
    colour: str
    marker: str
    dashes: LineStyleType
    stands_out: bool = False

    @property
    def line(self) -> dict[str, Any]:
        """The arguments of a plot."""
        return {
            "color": self.colour,
            "marker": self.marker,
            "linestyle": self.dashes,
            "linewidth": 1.8 if self.stands_out else 1,
            "markersize": 4.5 if self.stands_out else 3.2,
            "zorder": 4 if self.stands_out else 3,
        }

    @property
    def point(self) -> dict[str, Any]:
        """The arguments of a plot whose points are not joined. The larger marker goes behind, to hide no other."""
        return self.line | {"linestyle": "", "zorder": 3 if self.stands_out else 4}


HIGHLIGHT = LineStyle(VERMILLION, "o", "-", stands_out=True)


def usual_looks(rows: Iterable[str]) -> dict[str, LineStyle]:
    """Return a look for each row. No two of the first 40 share both their marker and their dashes."""
    return {
        row: LineStyle(COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)], DASHES[index % len(DASHES)])
        for index, row in enumerate(dict.fromkeys(rows))
    }


def add_legend(axes: Axes, more: Iterable[Any] = ()) -> None:
    """Put the keys of the plot's lines, and any `more`, above the figure, where they hide nothing."""
    keys = [*axes.get_legend_handles_labels()[0], *more]
    labels = [wrapped(str(key.get_label()), LEGEND_LETTERS - 2 * KEY_LETTERS) for key in keys]
    across = next((columns for columns in range(len(keys), 1, -1) if _width(labels, columns) <= LEGEND_LETTERS), 1)
    axes.figure.legend(keys, labels, loc="outside upper center", ncols=across, columnspacing=1, handlelength=2.6)


def _width(labels: list[str], columns: int) -> int:
    """Return roughly how many letters wide a legend is. Matplotlib fills one column after another."""
    return sum(KEY_LETTERS + max(map(len, column)) for column in np.array_split(labels, columns))
