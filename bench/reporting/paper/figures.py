"""A paper's figures: what each needs of the records, and which function draws it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.core.cli import say
from bench.core.errors import BadInput, unknown
from bench.core.formatting import show_value
from bench.planning.grid import is_row_key
from bench.reporting.paper.config import MAX_LINES, MAX_POINTS, FigureConfig, Sweep, Time
from bench.reporting.paper.figure_context import FigureContext
from bench.reporting.paper.history_figures import draw_curves, draw_overfitting
from bench.reporting.paper.line_styles import HIGHLIGHT, usual_looks
from bench.reporting.paper.queries import DERIVED, TIME, Query
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.score_figures import draw_sweep, draw_time
from bench.reporting.paper.titles import refuse_namesakes

DRAWERS: dict[str, Callable[[FigureContext, Any], str]] = {
    "overfitting": draw_overfitting,
    "curves": draw_curves,
    "sweep": draw_sweep,
    "time": draw_time,
}


@dataclass(frozen=True)
class BuiltFigure:
    caption: str
    numbers: list[dict[str, Any]]


def figure_questions(evidence: ResultIndex, figure: FigureConfig) -> list[Query]:
    """Return what a figure needs: one question, or one for each value of a sweep."""
    experiment = evidence.outline.experiment_of(figure)
    rows = evidence.rows(figure.rows)
    most = MAX_POINTS if isinstance(figure, Time) else MAX_LINES
    if len(rows) > most:
        raise BadInput(f"{len(rows)} rows cannot be told apart at a column's width: choose up to {most}")
    if figure.highlight and figure.highlight not in rows:
        raise BadInput(f"it highlights an {unknown('row', figure.highlight, rows)}")
    if not isinstance(figure, Sweep | Time):
        return [Query(experiment, rows)]
    if figure.column in DERIVED:
        raise BadInput(f"its column is a score, and {figure.column} is none: use one such as sa or aa")
    if isinstance(figure, Time):
        return [Query(experiment, rows, (figure.column, TIME))]
    questions = [Query(experiment, rows, (figure.column,), (figure.key, show_value(each))) for each in figure.values]
    grids = {tuple(launch.row for launch in evidence.answer(question).launches) for question in questions}
    if is_row_key(figure.key) and len(grids) == 1:
        raise BadInput(f"{figure.key} changes none of its rows: write methods.NAME.SETTING, with a method of theirs")
    return questions


def build_figure(evidence: ResultIndex, figure: FigureConfig, stem: Path) -> BuiltFigure:
    """Draw a figure as `stem`.pdf and `stem`.png, and say what a table would say of its rows in footnotes."""
    outline = evidence.outline
    answers = [evidence.answer(question) for question in figure_questions(evidence, figure)]
    if not any(answer.present for answer in answers):
        raise BadInput("it has no runs yet")
    everywhere = [row for each in outline.figures.values() for row in evidence.rows(each.rows)]
    looks = usual_looks(sorted(everywhere, key=lambda row: row == outline.common.highlight))
    looks[figure.highlight or outline.common.highlight or ""] = HIGHLIGHT
    sheet = FigureContext(outline, answers, {row: looks[row] for row in answers[0].question.rows}, stem)
    refuse_namesakes("rows", [sheet.title(row) for row in sheet.looks])
    caption = DRAWERS[figure.kind](sheet, figure)
    for answer in answers:
        point = " at {} = {}".format(*answer.question.swept) if answer.question.swept else ""
        for row in answer.question.rows:
            for warning in answer.warnings(row):
                say(f"{stem.name}: {answer.titles[row]}{point}: {warning}")
    return BuiltFigure(figure.caption or caption, sheet.numbers)
