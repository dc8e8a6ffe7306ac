"""A paper's figures of final scores. Each function draws one, and returns its usual caption."""

import math
from contextlib import suppress
from fractions import Fraction
from itertools import combinations
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter

from bench.core.cli import say
from bench.core.errors import BadInput
from bench.core.formatting import show_value
from bench.records.columns import DIAGNOSTICS
from bench.reporting.leaderboard.tables import time_unit
from bench.reporting.paper.config import MAX_LINES, Sweep, Time
from bench.reporting.paper.figure_context import HEIGHT_INCHES, WIDTH_INCHES, FigureContext
from bench.reporting.paper.line_styles import add_legend
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.titles import data_title, heading, model_title
from bench.reporting.render.plotting import XY, drawing, label_points, wrapped

# Values that span more than this factor get a logarithmic axis.
LOGARITHMIC_SPAN = 12
AXIS_LETTERS = 42  # that fit along it
SHORT_LABEL = 8
LABELS = {
    "threat.eps": "Training and test radius ε",
    "eval.eps": "Test radius ε",
    "train.lr": "Learning rate",
    "train.epochs": "Epochs",
    "data.train_size": "Training images",
    "data.name": "Data set",
    "model.name": "Model",
}
COLLAPSED: dict[str, Any] = {
    "color": "black",
    "marker": "o",
    "markersize": 9,
    "fillstyle": "none",
    "mew": 0.6,
    "linestyle": "",
}


def draw_sweep(sheet: FigureContext, asked: Sweep) -> str:
    """Draw a score against the swept setting, with a line for each row."""
    texts = [show_value(value) for value in asked.values]
    numbers = _as_numbers(texts)
    places = numbers or list(map(float, range(len(texts))))
    label = asked.label or _label(asked.key, sheet.answers[0])
    score = _score_title(sheet, asked.column)
    with drawing(sheet.stem, WIDTH_INCHES, HEIGHT_INCHES) as figure:
        axes = figure.add_subplot(xlabel=label, ylabel=_with_unit(score, asked.column))
        keys: list[Line2D] = []
        for row, look in sheet.looks.items():
            points = []
            for place, text, answer in sorted(zip(places, texts, sheet.answers, strict=True), key=lambda each: each[0]):
                if summary := answer.summary(row, asked.column):
                    points.append((place, summary.mean, summary.sd or 0))
                    sheet.record(row, text, summary)
                    keys = _ring_if_collapsed(axes, answer, row, place, summary.mean) or keys
            if points:
                xs, means, spreads = zip(*points, strict=True)
                axes.plot(xs, means, label=sheet.title(row), **(look.line if numbers else look.point))
                axes.errorbar(
                    xs, means, spreads, fmt="none", color=look.colour, elinewidth=0.6, capsize=1.5, capthick=0.6
                )
        if numbers:
            _scale(axes, numbers)
        _mark_values(axes, asked.key, texts, places)
        axes.margins(x=0.06 if numbers else 0.2)
        add_legend(axes, keys)
    return f"{score} against {label[0].lower()}{label[1:]} ({sheet.where}). {sheet.spread('Bars')}"


def draw_time(sheet: FigureContext, asked: Time) -> str:
    """Draw a score against training time, with a point for each row. A few rows get a legend, and more labels."""
    answer = sheet.answers[0]
    if answer.lacks_times:
        raise BadInput("its rows' times do not compare: run the command that times them side by side")
    pairs = {row: (answer.seconds(row), answer.summary(row, asked.column)) for row in sheet.looks}
    points = {row: (time, summary) for row, (time, summary) in pairs.items() if time and summary}
    if not points:
        raise BadInput("none of its rows has both a time and a score: choose others")
    unit, length = time_unit(max(time.mean for time, _ in points.values()))
    score = _score_title(sheet, asked.column)
    with drawing(sheet.stem, WIDTH_INCHES, HEIGHT_INCHES) as figure:
        kind = "Extrapolated training" if answer.uses_fair_times else "Training"
        axes = figure.add_subplot(xlabel=f"{kind} time ({unit})", ylabel=_with_unit(score, asked.column))
        keys: list[Line2D] = []
        labels = []
        bars = []
        for row, (time, summary) in points.items():
            x, y = time.mean / length, summary.mean
            across, up = (time.sd or 0) / length, summary.sd or 0
            axes.errorbar(x, y, up, across, elinewidth=0.6, label=sheet.title(row), **sheet.looks[row].point)
            keys = _ring_if_collapsed(axes, answer, row, x, y) or keys
            labels.append((wrapped(sheet.title(row), AXIS_LETTERS * 3 // 4), (x, y)))
            bars += [((x, y - up), (x, y + up)), ((x - across, y), (x + across, y))]
            sheet.record(row, time.mean, summary)
        _scale(axes, [x for _, (x, _) in labels])
        axes.margins(0.15)
        if axes.get_xscale() == "linear":
            axes.set_xlim(left=0)
        if len(points) <= MAX_LINES:
            add_legend(axes, keys)
        else:
            if keys:
                axes.figure.legend(handles=keys, loc="outside upper center")
            _name_points(axes, sheet, dict(zip(points, labels, strict=True)), bars)
    return f"{score} against training time ({sheet.where}). {sheet.spread('Bars')}"


def _name_points(
    axes: Axes, sheet: FigureContext, labels: dict[str, tuple[str, XY]], bars: list[tuple[XY, XY]]
) -> None:
    """Put each row's title beside its point, and off the error bars where there is room."""
    boxes = label_points(axes, list(labels.values()), [point for _, point in labels.values()], bars)
    if any(first.overlaps(second) for first, second in combinations(boxes, 2)):
        say(f"warning: some labels of {sheet.stem.name} overlap: choose fewer rows, or shorter titles")
    for text, row in zip(axes.texts, labels, strict=True):
        if sheet.looks[row].stands_out:
            text.set_color(sheet.looks[row].colour)


def _ring_if_collapsed(axes: Axes, answer: QueryResult, row: str, x: float, y: float) -> list[Line2D]:
    """Ring a point that has a collapsed seed. Return the legend's key for that, or nothing."""
    if not answer.present[row].collapse_epochs:
        return []
    axes.plot(x, y, zorder=5, **COLLAPSED)
    return [Line2D([], [], label="a seed collapsed", **COLLAPSED)]


def _mark_values(axes: Axes, key: str, texts: list[str], places: list[float]) -> None:
    """Put a tick at each swept value, as it was typed. A label that would touch the one before it is left out."""
    named = {"data.name": data_title, "model.name": model_title}.get(key, str)
    ticks = sorted(zip(places, texts, strict=True))
    along = axes.xaxis.get_transform().transform([place for place, _ in ticks])
    letters = AXIS_LETTERS * (along - along[0]) / ((along[-1] - along[0]) or 1)
    labels = []
    taken = -math.inf
    for (_, text), middle in zip(ticks, letters, strict=True):
        label = wrapped(named(text), max(AXIS_LETTERS // len(ticks), SHORT_LABEL))
        half = max(map(len, label.splitlines())) / 2
        labels.append(label if middle - half > taken else "")
        if labels[-1]:
            taken = middle + half + 1
    axes.set_xticks([place for place, _ in ticks], labels)
    axes.xaxis.set_minor_locator(NullLocator())


def _scale(axes: Axes, values: list[float]) -> None:
    if min(values) > 0 and max(values) > LOGARITHMIC_SPAN * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _as_numbers(texts: list[str]) -> list[float] | None:
    """Return the values of decimals and fractions, or None if any text is neither."""
    with suppress(ValueError, ZeroDivisionError):
        parts = [text.partition("/") for text in texts]
        return [float(Fraction(top) / Fraction(bottom or 1)) for top, _, bottom in parts]
    return None


def _label(key: str, answer: QueryResult) -> str:
    if key == "threat.eps" and answer.protocol.settings.eval.eps:
        return "Training radius ε"
    return LABELS.get(key, key.rpartition(".")[2])


def _score_title(sheet: FigureContext, column: str) -> str:
    """Return what the score is called. If its heading differs between points, it is the more modest one."""
    titles = {heading(sheet.outline, answer, column) for answer in sheet.answers}
    title = max(sorted(titles), key=len)
    return title if column in DIAGNOSTICS else f"{title} accuracy"


def _with_unit(title: str, column: str) -> str:
    return title if column in DIAGNOSTICS else f"{title} (%)"
