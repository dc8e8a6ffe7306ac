"""FGSM against PGD accuracy over training, the picture of catastrophic overfitting."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from bench.reporting.leaderboard.board import BoardRow, Result
from bench.reporting.render.plotting import BLUE, ORANGE

FGSM: dict[str, Any] = {"color": ORANGE, "linestyle": "--", "linewidth": 0.9}
PGD: dict[str, Any] = {"color": BLUE, "linestyle": "-", "linewidth": 0.9}
COLLAPSE: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 5, "linestyle": ""}


def probes_of(result: Result) -> list[tuple[int, float, float | None]]:
    """Return the epoch, the FGSM accuracy and the PGD10 accuracy of each probe that has them."""
    history = result.training.history if result.training else []
    return [(epoch.epoch, epoch.fgsm, epoch.robust) for epoch in history if epoch.fgsm is not None]


def draw_probes(axes: Axes, entry: BoardRow) -> None:
    """Draw one row's panel. Every seed has its own lines, since a mean hides a fall."""
    for result in entry.results:
        epochs, fgsm, pgd = np.reshape(np.array(probes_of(result), float), (-1, 3)).T
        marker = "." if len(epochs) == 1 else ""  # one point makes no line
        axes.plot(epochs, fgsm, marker=marker, **FGSM)
        axes.plot(epochs, pgd, marker=marker, **PGD)
        fell = epochs == result.collapse_epoch
        axes.plot(epochs[fell], pgd[fell], zorder=4, clip_on=False, in_layout=False, **COLLAPSE)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_xlim(left=0)


def probe_keys(entries: Iterable[BoardRow]) -> list[Line2D]:
    """Return the legend's keys for the panels of these rows."""
    keys = [Line2D([], [], label="under FGSM", **FGSM), Line2D([], [], label="under PGD10", **PGD)]
    if any(entry.collapse_epochs for entry in entries):
        keys.append(Line2D([], [], label="collapse", **COLLAPSE))
    return keys
