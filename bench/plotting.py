"""The look of every figure: readable at a column's width, and safe for colour-blind readers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from bench.store.files import replacing

COLUMN_INCHES, PAGE_INCHES = 3.4, 7.0
# From Okabe and Ito's palette.
BLUE, VERMILLION, GREEN, ORANGE, SKY, GREY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#777777"
LABEL_POINTS = 6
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


@contextmanager
def drawing(stem: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure that is saved as PNG and PDF at the end of the block."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        # Without dates, so that the same records give the same files.
        for suffix, metadata in (("png", {"Software": None}), ("pdf", {"CreationDate": None})):
            with replacing(stem.with_name(f"{stem.name}.{suffix}"), durable=False) as file:
                figure.savefig(file, format=suffix, dpi=220, metadata=metadata)


def label_points(
    axes: Axes, labels: Sequence[tuple[str, float, float]], markers: Sequence[tuple[float, float]]
) -> list[Bbox]:
    """Put each label at the nearest place that covers no marker and no other label, with a line to its point."""
    figure = axes.get_figure(root=True)
    assert figure
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the places found must stay where they are
    unit, frame = figure.dpi / 72, axes.get_window_extent()
    centres = axes.transData.transform(markers)
    taken = np.hstack([centres - 3 * unit, centres + 3 * unit])
    angles = np.radians([0, 180, 90, 270, 30, 150, 330, 210, 60, 120, 300, 240, 15, 165, 345, 195, 45, 135, 315, 225])
    gaps = np.repeat(np.arange(4, 120, 3) * unit, len(angles))
    directions = np.tile(np.stack([np.cos(angles), np.sin(angles)], 1), (len(gaps) // len(angles), 1))
    placed = []
    for text, x, y in labels:
        anchor = axes.transData.transform((x, y))
        sample = axes.text(x, y, text, fontsize=LABEL_POINTS)
        half = np.divide(sample.get_window_extent().size, 2) + 0.8 * unit
        sample.remove()
        reach = (half / np.abs(directions).clip(1e-9)).min(1)  # from a label's centre to its edge
        middles = anchor + directions * (gaps + reach)[:, None]
        low, high = middles - half, middles + half
        overlaps = ((low[:, None] < taken[:, 2:]) & (high[:, None] > taken[:, :2])).all(2).sum(1)
        outside = ((low < frame.min) | (high > frame.max)).any(1)
        best = int(np.argmin(overlaps + 1000 * outside))
        ends = anchor + np.outer([2.5 * unit, gaps[best]], directions[best])
        if gaps[best] > 5 * unit:
            line = axes.transData.inverted().transform(ends)
            axes.plot(*line.T, color="black", linewidth=0.3, linestyle=":", scalex=False, scaley=False)
            along = np.linspace(ends[0], ends[1], 12)
            taken = np.vstack([taken, np.hstack([along - unit, along + unit])])
        place = axes.transData.inverted().transform(middles[best])
        axes.text(place[0], place[1], text, fontsize=LABEL_POINTS, ha="center", va="center")
        taken = np.vstack([taken, [*low[best], *high[best]]])
        placed.append(Bbox([low[best], high[best]]))
    return placed
