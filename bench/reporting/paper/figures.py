"""A paper's figures. The function that draws each kind returns its default caption."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_value, pluralize
from bench.planning.grid import is_row_key
from bench.records.columns import DIAGNOSTICS
from bench.reporting.leaderboard.board import COST, BoardRow, Summary, timed_alike
from bench.reporting.leaderboard.captions import cost_unit
from bench.reporting.leaderboard.figures import draw_validation, validation_legend, validation_points
from bench.reporting.leaderboard.table_builder import time_unit
from bench.reporting.paper.config import MAX_LINES, MAX_POINTS, Curves, FigureConfig, Scatter, Sweep
from bench.reporting.paper.queries import (
    DERIVED,
    Query,
    QueryResult,
    check_distinct_titles,
    data_title,
    model_title,
    row_title,
    split_last,
)
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.tuning import TuningNotes
from bench.reporting.render.plotting import (
    HIGHLIGHT,
    XY,
    LineStyle,
    add_legend,
    drawing,
    label_points,
    line_styles,
    log_x_axis,
    panel_figure,
    wrapped,
)

# The narrowest column among the usual conference styles, so that text is never scaled down.
WIDTH_INCHES = 3.25
HEIGHT_INCHES = 2.2
MARKERS_ON_A_LINE = 8
PANEL_INCHES = 1.25
VALUE_LABELS = {
    "robust": "PGD10 accuracy (%)",
    "fgsm": "FGSM accuracy (%)",
    "clean": "Clean accuracy (%)",
    "loss": "Training loss",
    "lr": "Learning rate",
    "gradient_norm": "Input gradient norm",
    "gradient_alignment": "Gradient alignment",
}
# Values that span more than this factor get a logarithmic axis.
LOGARITHMIC_SPAN = 12
AXIS_LETTERS = 42  # that fit along it
LABEL_LETTERS = 52  # that fit in a line of its label
SHORT_LABEL = 8
KEY_LABELS = {
    "threat.eps": "Training and test radius ε",
    "eval.eps": "Test radius ε",
    "train.lr": "Learning rate",
    "train.epochs": "Epochs",
    "train.budget": "Budget (passes per image)",
    "data.train_size": "Training images",
    "data.name": "Data set",
    "model.name": "Model",
}
OVERFIT_RING: dict[str, Any] = {"color": "black", "marker": "o", "ms": 9, "fillstyle": "none", "mew": 0.6, "ls": ""}


@dataclass
class FigureContext:
    """The results that one figure draws, and the file that it goes to."""

    query_results: list[QueryResult]  # one for each value of a sweep, and otherwise just one
    styles: dict[str, LineStyle]  # by row, in the order of the legend
    stem: Path
    numbers: list[dict[str, Any]] = field(default_factory=list)  # the lines of its CSV

    @property
    def column(self) -> str:
        """The column of the score that it draws, if it is of a kind that draws one."""
        return self.query_results[0].query.columns[0]

    def title(self, row: str) -> str:
        return row_title(self.query_results, row)

    def record(self, row: str, x: object, y: Summary) -> None:
        """Add a plotted point to the figure's CSV."""
        self.numbers.append({"row": row, "title": self.title(row), "x": x} | vars(y))

    def caption(self, text: str, marks: str) -> str:
        """Return the default caption. `marks` names what shows the standard deviation, such as "Bars"."""
        result = self.query_results[0]
        seeds = len(set(result.protocol.settings.seeds))
        spread = f"{marks}: ± 1 s.d. over {pluralize(seeds, 'seed')}." if seeds > 1 else "One seed."
        return f"{text} ({result.experiment_title}). {spread}"


def figure_queries(index: ResultIndex, figure: FigureConfig) -> list[Query]:
    """Return a figure's query, or one for each value of a sweep."""
    experiment = index.config.experiment_of(figure)
    rows = index.rows(figure.rows)
    most = MAX_POINTS if isinstance(figure, Scatter) else MAX_LINES
    if len(rows) > most:
        raise BadInput(f"{len(rows)} rows cannot be told apart at a column's width: choose up to {most}")
    if figure.highlight and figure.highlight not in rows:
        raise BadInput(f"it highlights an {unknown_name_error('row', figure.highlight, rows)}")
    if not isinstance(figure, Sweep | Scatter):
        return [Query(experiment, rows)]
    column, last = split_last(figure.column)
    if column in DERIVED:
        raise BadInput(f"its column is a score, and {figure.column} is none: use one such as sa or aa")
    if isinstance(figure, Scatter):
        return [Query(experiment, rows, (column, figure.kind), last=last)]
    queries = [Query(experiment, rows, (column,), (figure.key, format_value(each)), last) for each in figure.values]
    grids = {tuple(launch.row for launch in index.lookup(query).launches) for query in queries}
    if is_row_key(figure.key) and len(grids) == 1:
        raise BadInput(f"{figure.key} changes none of its rows: write methods.NAME.SETTING, with a method of theirs")
    return queries


def build_figure(index: ResultIndex, figure: FigureConfig, stem: Path) -> tuple[str, list[dict[str, Any]]]:
    """Draw `stem`.pdf and `stem`.png, print the rows' warnings, and return the caption and the plotted numbers."""
    config = index.config
    query_results = [index.lookup(query) for query in figure_queries(index, figure)]
    if not any(result.present for result in query_results):
        raise BadInput("it has no runs yet")
    if isinstance(figure, Sweep):
        query_results = _distinct_points(query_results, stem.name)
    all_rows = [row for each in config.figures.values() for row in index.rows(each.rows)]
    styles = line_styles(sorted(all_rows, key=lambda row: row == config.common.highlight))
    styles[figure.highlight or config.common.highlight or ""] = HIGHLIGHT
    context = FigureContext(query_results, {row: styles[row] for row in query_results[0].query.rows}, stem)
    check_distinct_titles("rows", [context.title(row) for row in context.styles])
    if isinstance(figure, Curves):
        caption = _draw_curves(context, figure)
    elif isinstance(figure, Sweep):
        caption = _draw_sweep(context, figure)
    elif isinstance(figure, Scatter):
        caption = _draw_cost(context) if figure.kind == COST else _draw_time(context)
    else:
        caption = _draw_overfitting(context)
    for warning in _warnings(query_results):
        print_stderr(f"{stem.name}: {warning}")
    caption = (figure.caption or caption) + TuningNotes(query_results[0]).for_caption
    if outdated := [row for row in context.styles if any(result.is_outdated(row) for result in query_results)]:
        caption += f" Outdated: the code of {', '.join(map(context.title, outdated))} has changed since these runs."
    return caption, context.numbers


def _warnings(query_results: list[QueryResult]) -> list[str]:
    warnings = []
    for result in query_results:
        point = f" at {result.query.swept[0]} = {result.swept_value}" if result.query.swept else ""
        for row in result.query.rows:
            warnings += [f"{result.titles[row]}{point}: {note.text}" for note in result.warnings(row)]
        warnings += filter(None, [result.mixed_harnesses])
    return list(dict.fromkeys(warnings))


def _distinct_points(query_results: list[QueryResult], name: str) -> list[QueryResult]:
    """Return one result for each value that a sweep's runs had, and warn of any that is not the one asked for."""
    for result in query_results:
        assert result.query.swept
        key, asked = result.query.swept
        if asked != result.swept_value:
            print_stderr(f"warning: {name}: {key} = {asked} is drawn at {result.swept_value}, which its runs had.")
    return list({result.swept_value: result for result in query_results}.values())


def _draw_overfitting(context: FigureContext) -> str:
    """Draw FGSM against PGD accuracy, in a panel for each row."""
    board_rows = _trained(context, "fgsm")
    across = 3 if len(board_rows) in (3, 5, 6) else min(2, len(board_rows))
    size = WIDTH_INCHES, 0.6 + PANEL_INCHES * math.ceil(len(board_rows) / across)
    with panel_figure(context.stem, len(board_rows), across, size, "Epoch", "Accuracy (%)") as (_, grid):
        for axes, (row, board_row) in zip(grid, board_rows.items(), strict=True):
            weight = "bold" if context.styles[row].is_highlighted else "normal"
            axes.set_title(wrapped(context.title(row), 54 // across), weight=weight)
            draw_validation(axes, board_row)
            context.numbers += [
                {"row": row, "title": context.title(row)}
                | {"seed": run.spec.seed, "epoch": epoch, "fgsm": fgsm, "pgd10": pgd}
                for run in board_row.results
                for epoch, fgsm, pgd in validation_points(run)
            ]
        grid[0].set_ylim(bottom=0)
        add_legend(grid[0], validation_legend(board_rows.values()))
    experiment = context.query_results[0].experiment_title
    return f"FGSM and PGD10 accuracy during training ({experiment}). Each seed has its own lines."


def _draw_curves(context: FigureContext, config: Curves) -> str:
    """Draw one value of the history for each row, as the mean over seeds with a band."""
    board_rows = _trained(context, config.value)
    if config.against == "time" and not timed_alike(board_rows.values()):
        raise BadInput(
            'its rows were timed under different conditions or outside load: use against = "cost", or kind = "time"'
        )
    trainings = [training for board_row in board_rows.values() for training in board_row.trainings]
    unit, unit_seconds = time_unit(Summary.of([training.train_seconds]) for training in trainings)
    label = VALUE_LABELS.get(config.value, config.value)
    x_labels = {"epoch": "Epoch", "time": f"Training time ({unit})", "cost": "Forward-equivalent passes per image"}
    with drawing(context.stem, WIDTH_INCHES, HEIGHT_INCHES) as figure:
        axes = figure.add_subplot(xlabel=x_labels[config.against], ylabel=label)
        for row, board_row in board_rows.items():
            values = _over_seeds(board_row, config.value)
            positions = _positions(board_row, config.against, unit_seconds)
            _draw_band(axes, context, row, {positions[epoch]: value for epoch, value in values.items()})
        if config.against == "epoch":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlim(left=0)
        add_legend(axes)
    return context.caption(f"{label.removesuffix(' (%)')} during training", "Bands")


def _positions(board_row: BoardRow, against: str, unit_seconds: int) -> dict[int, float]:
    """Return where each epoch lies on the x axis. A run records only its whole cost, so all epochs count alike."""
    times = _over_seeds(board_row, "train_seconds")
    if against == "time":
        return {epoch: time.mean / unit_seconds for epoch, time in times.items()}
    per_epoch = fmean(training.cost for training in board_row.trainings) if against == COST else 1
    return {epoch: epoch * per_epoch for epoch in times}


def _draw_band(axes: Axes, context: FigureContext, row: str, curve: dict[float, Summary]) -> None:
    style = context.styles[row]
    means = np.array([summary.mean for summary in curve.values()])
    spreads = np.array([summary.sd or 0 for summary in curve.values()])
    every = math.ceil(len(curve) / MARKERS_ON_A_LINE)
    axes.plot(list(curve), means, label=context.title(row), markevery=every or 1, **style.line)
    axes.fill_between(list(curve), means - spreads, means + spreads, color=style.colour, alpha=0.15, linewidth=0)
    for x, summary in curve.items():
        context.record(row, x, summary)


def _over_seeds(board_row: BoardRow, value: str) -> dict[int, Summary]:
    """Return a value's summary at each epoch that all seeds have. Dropping a stopped seed would bias the mean."""
    seeds = [{epoch.epoch: epoch.values.get(value) for epoch in training.history} for training in board_row.trainings]
    summaries = {epoch: Summary.of(seed.get(epoch) for seed in seeds) for epoch in seeds[0]}
    return {epoch: summary for epoch, summary in summaries.items() if summary and summary.seeds == len(seeds)}


def _trained(context: FigureContext, value: str) -> dict[str, BoardRow]:
    """Return the rows that have a history, and refuse one whose history lacks the value."""
    board_rows = {row: board_row for row, board_row in context.query_results[0].present.items() if board_row.trainings}
    if not board_rows:
        raise BadInput("none of its rows was trained here, so there is no history to draw: choose others")
    for row, board_row in board_rows.items():
        known = board_row.trainings[0].history[-1].values
        if value not in known:
            raise BadInput(f"{row} has an {unknown_name_error('value', value, known)}")
        if not _over_seeds(board_row, value):
            raise BadInput(f"{row} was trained before {value} was recorded: train it again, with another --results")
    return board_rows


def _draw_sweep(context: FigureContext, config: Sweep) -> str:
    """Draw a score against the swept setting, with a line for each row."""
    texts = [result.swept_value for result in context.query_results]
    numbers = _as_numbers(texts)
    positions = numbers or list(map(float, range(len(texts))))
    label = config.label or _label(config.key, context.query_results[0])
    score = _score_title(context)
    with drawing(context.stem, WIDTH_INCHES, HEIGHT_INCHES) as figure:
        axes = figure.add_subplot(xlabel=label, ylabel=_with_unit(score, context.column))
        handles: list[Line2D] = []
        for row, style in context.styles.items():
            points = []
            for position, text, result in sorted(
                zip(positions, texts, context.query_results, strict=True), key=lambda each: each[0]
            ):
                if summary := result.summary(row, context.column):
                    points.append((position, summary.mean, summary.sd or 0))
                    context.record(row, text, summary)
                    handles = _ring_if_overfit(axes, result, row, position, summary.mean) or handles
            if points:
                xs, means, spreads = zip(*points, strict=True)
                axes.plot(xs, means, label=context.title(row), **(style.line if numbers else style.point))
                axes.errorbar(
                    xs, means, spreads, fmt="none", color=style.colour, elinewidth=0.6, capsize=1.5, capthick=0.6
                )
        if numbers:
            _log_scale_if_wide(axes, numbers)
        _mark_values(axes, config.key, texts, positions)
        axes.margins(x=0.06 if numbers else 0.2)
        add_legend(axes, handles)
    return context.caption(f"{score} against {label[0].lower()}{label[1:]}", "Bars")


def _draw_time(context: FigureContext) -> str:
    result = context.query_results[0]
    if result.lacks_times:
        raise BadInput("its rows' times do not compare: run the command that times them side by side")
    times = {row: result.seconds(row) for row in context.styles}
    unit, unit_seconds = time_unit(times.values())
    kind = "Extrapolated training" if result.uses_fair_times else "Training"
    _draw_points(context, times, f"{kind} time ({unit})", unit_seconds)
    return context.caption(f"{_score_title(context)} against training time", "Bars")


def _draw_cost(context: FigureContext) -> str:
    board_rows = context.query_results[0].present
    label = wrapped(f"Forward-equivalent passes {cost_unit(board_rows.values())}", LABEL_LETTERS)
    _draw_points(context, {row: board_row.cost for row, board_row in board_rows.items()}, label, 1)
    return context.caption(f"{_score_title(context)} against training cost", "Bars")


def _draw_points(context: FigureContext, spent: dict[str, Summary | None], x_label: str, unit: int) -> None:
    """Draw a score against what each row has `spent`, in multiples of `unit`. A few get a legend, and more labels."""
    result = context.query_results[0]
    pairs = {row: (amount, result.summary(row, context.column)) for row, amount in spent.items()}
    points = {row: (amount, summary) for row, (amount, summary) in pairs.items() if amount and summary}
    if not points:
        raise BadInput("none of its rows was both trained here and scored: choose others")
    with drawing(context.stem, WIDTH_INCHES, HEIGHT_INCHES) as figure:
        axes = figure.add_subplot(xlabel=x_label, ylabel=_with_unit(_score_title(context), context.column))
        handles: list[Line2D] = []
        labels = []
        bars = []
        for row, (amount, summary) in points.items():
            x, y = amount.mean / unit, summary.mean
            across, up = (amount.sd or 0) / unit, summary.sd or 0
            axes.errorbar(x, y, up, across, elinewidth=0.6, label=context.title(row), **context.styles[row].point)
            handles = _ring_if_overfit(axes, result, row, x, y) or handles
            labels.append((wrapped(context.title(row), AXIS_LETTERS * 3 // 4), (x, y)))
            bars += [((x, y - up), (x, y + up)), ((x - across, y), (x + across, y))]
            context.record(row, amount.mean, summary)
        _log_scale_if_wide(axes, [x for _, (x, _) in labels])
        axes.margins(0.15)
        if axes.get_xscale() == "linear":
            axes.set_xlim(left=0)
        if len(points) <= MAX_LINES:
            add_legend(axes, handles)
        else:
            if handles:
                axes.figure.legend(handles=handles, loc="outside upper center")
            _name_points(axes, context, dict(zip(points, labels, strict=True)), bars)


def _name_points(
    axes: Axes, context: FigureContext, labels: dict[str, tuple[str, XY]], bars: list[tuple[XY, XY]]
) -> None:
    """Put each row's title beside its point, and off the error bars where there is room."""
    boxes = label_points(axes, list(labels.values()), [point for _, point in labels.values()], bars)
    if any(first.overlaps(second) for first, second in combinations(boxes, 2)):
        print_stderr(f"warning: some labels of {context.stem.name} overlap: choose fewer rows, or shorter titles")
    for text, row in zip(axes.texts, labels, strict=True):
        if context.styles[row].is_highlighted:
            text.set_color(context.styles[row].colour)


def _ring_if_overfit(axes: Axes, result: QueryResult, row: str, x: float, y: float) -> list[Line2D]:
    """Ring a point if one of its seeds overfit catastrophically. Return the legend's handle for that, if any."""
    if not any(run.has_overfit for run in result.present[row].results):
        return []
    axes.plot(x, y, zorder=5, **OVERFIT_RING)
    return [Line2D([], [], label="a seed overfit", **OVERFIT_RING)]


def _mark_values(axes: Axes, key: str, texts: list[str], positions: list[float]) -> None:
    """Put a tick at each swept value, as it was typed. A label that would touch the one before it is left out."""
    named = {"data.name": data_title, "model.name": model_title}.get(key, str)
    ticks = sorted(zip(positions, texts, strict=True))
    along = axes.xaxis.get_transform().transform([position for position, _ in ticks])
    letters = AXIS_LETTERS * (along - along[0]) / ((along[-1] - along[0]) or 1)
    labels = []
    taken = -math.inf
    for (_, text), middle in zip(ticks, letters, strict=True):
        label = wrapped(named(text), max(AXIS_LETTERS // len(ticks), SHORT_LABEL))
        half = max(map(len, label.splitlines())) / 2
        labels.append(label if middle - half > taken else "")
        if labels[-1]:
            taken = middle + half + 1
    axes.set_xticks([position for position, _ in ticks], labels)
    axes.xaxis.set_minor_locator(NullLocator())


def _log_scale_if_wide(axes: Axes, values: list[float]) -> None:
    if min(values) > 0 and max(values) > LOGARITHMIC_SPAN * min(values):
        log_x_axis(axes, ticks=(1, 3))


def _as_numbers(texts: list[str]) -> list[float] | None:
    """Return the values of decimals and fractions, or None if any text is neither."""
    with suppress(ValueError, ZeroDivisionError):
        parts = [text.partition("/") for text in texts]
        return [float(Fraction(top) / Fraction(bottom or 1)) for top, _, bottom in parts]
    return None


def _label(key: str, result: QueryResult) -> str:
    if key == "threat.eps" and result.protocol.settings.eval.eps:
        return "Training radius ε"
    return KEY_LABELS.get(key, key.rpartition(".")[2])


def _score_title(context: FigureContext) -> str:
    """Return the score's name. If its heading differs between points, take the longer, such as APGD-audited."""
    titles = {result.score_title(context.column) for result in context.query_results}
    title = max(sorted(titles), key=len) + ("" if context.column in DIAGNOSTICS else " accuracy")
    return f"Final {title}" if context.query_results[0].query.last else title


def _with_unit(title: str, column: str) -> str:
    return title if column in DIAGNOSTICS else f"{title} (%)"
