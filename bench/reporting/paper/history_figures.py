"""A paper's figures of what happens during training. Each function draws one, and returns its usual caption."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bench.core.errors import BadInput, unknown
from bench.reporting.leaderboard.board import BoardRow, Summary
from bench.reporting.leaderboard.overfitting_figure import draw_probes, probe_keys, probes_of
from bench.reporting.leaderboard.tables import time_unit
from bench.reporting.paper.config import Curves, Overfitting
from bench.reporting.paper.figure_context import HEIGHT_INCHES, WIDTH_INCHES, FigureContext
from bench.reporting.paper.line_styles import add_legend
from bench.reporting.render.plotting import drawing, wrapped

MARKERS_ON_A_LINE = 8
PANEL_INCHES = 1.25
VALUES = {
    "robust": "PGD10 accuracy (%)",
    "fgsm": "FGSM accuracy (%)",
    "clean": "Clean accuracy (%)",
    "loss": "Training loss",
    "lr": "Learning rate",
    "gradient_norm": "Input gradient norm",
    "gradient_alignment": "Gradient alignment",
}


def draw_overfitting(sheet: FigureContext, _: Overfitting) -> str:
    """Draw FGSM against PGD accuracy, in a panel for each row."""
    entries = _trained(sheet, "fgsm")
    across = 3 if len(entries) in (3, 5, 6) else min(2, len(entries))
    down = math.ceil(len(entries) / across)
    with drawing(sheet.stem, WIDTH_INCHES, 0.6 + PANEL_INCHES * down) as figure:
        grid = figure.subplots(down, across, sharey=True, squeeze=False).flatten()
        for axes, (row, entry) in zip(grid, entries.items(), strict=False):
            weight = "bold" if sheet.looks[row].stands_out else "normal"
            axes.set_title(wrapped(sheet.title(row), 54 // across), weight=weight)
            draw_probes(axes, entry)
            _record_probes(sheet, row, entry)
        grid[0].set_ylim(bottom=0)
        for axes in grid[len(entries) :]:
            axes.remove()
        add_legend(grid[0], probe_keys(entries.values()))
        figure.supxlabel("Epoch", size="medium")
        figure.supylabel("Accuracy (%)", size="medium")
    return f"FGSM and PGD10 accuracy during training ({sheet.where}). Each seed has its own lines."


def draw_curves(sheet: FigureContext, asked: Curves) -> str:
    """Draw one value of the history for each row, as the mean over seeds with a band."""
    entries = _trained(sheet, asked.value)
    by_time = asked.against == "time"
    if by_time and len({each for entry in entries.values() for each in entry.conditions}) > 1:
        raise BadInput('its rows were timed under different conditions: use against = "epoch", or kind = "time"')
    longest = max(training.train_seconds for entry in entries.values() for training in entry.trainings)
    unit, length = time_unit(longest)
    label = VALUES.get(asked.value, asked.value)
    with drawing(sheet.stem, WIDTH_INCHES, HEIGHT_INCHES) as figure:
        axes = figure.add_subplot(xlabel=f"Training time ({unit})" if by_time else "Epoch", ylabel=label)
        for row, entry in entries.items():
            values = _over_seeds(entry, asked.value)
            times = _over_seeds(entry, "train_seconds")
            curve = {times[epoch].mean / length if by_time else epoch: value for epoch, value in values.items()}
            _draw_band(axes, sheet, row, curve)
        if not by_time:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlim(left=0)
        add_legend(axes)
    return f"{label.removesuffix(' (%)')} during training ({sheet.where}). {sheet.spread('Bands')}"


def _record_probes(sheet: FigureContext, row: str, entry: BoardRow) -> None:
    for result in entry.results:
        for epoch, fgsm, pgd in probes_of(result):
            sheet.numbers.append({"row": row, "seed": result.spec.seed, "epoch": epoch, "fgsm": fgsm, "pgd10": pgd})


def _draw_band(axes: Axes, sheet: FigureContext, row: str, curve: dict[float, Summary]) -> None:
    look = sheet.looks[row]
    means = np.array([summary.mean for summary in curve.values()])
    spreads = np.array([summary.sd or 0 for summary in curve.values()])
    every = math.ceil(len(curve) / MARKERS_ON_A_LINE)
    axes.plot(list(curve), means, label=sheet.title(row), markevery=every or 1, **look.line)
    axes.fill_between(list(curve), means - spreads, means + spreads, color=look.colour, alpha=0.15, linewidth=0)
    for x, summary in curve.items():
        sheet.record(row, x, summary)


def _over_seeds(entry: BoardRow, value: str) -> dict[int, Summary]:
    """Return a value's summary at each epoch that all seeds have. Without its collapsed seeds, a mean would rise."""
    seeds = [{epoch.epoch: epoch.values.get(value) for epoch in training.history} for training in entry.trainings]
    summaries = {epoch: Summary.of(seed.get(epoch) for seed in seeds) for epoch in seeds[0]}
    return {epoch: summary for epoch, summary in summaries.items() if summary and summary.seeds == len(seeds)}


def _trained(sheet: FigureContext, value: str) -> dict[str, BoardRow]:
    """Return the rows that have a history, and refuse one whose history lacks the value."""
    entries = {row: entry for row, entry in sheet.answers[0].present.items() if entry.trainings}
    if not entries:
        raise BadInput("none of its rows was trained here, so there is no history to draw: choose others")
    for row, entry in entries.items():
        known = entry.trainings[0].history[-1].values
        if value not in known:
            raise BadInput(f"{row} has an {unknown('value', value, known)}")
        if not _over_seeds(entry, value):
            raise BadInput(f"{row} was trained before {value} was recorded: train it again, with another --results")
    return entries
