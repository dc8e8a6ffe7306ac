"""What a leaderboard's figures show, as plain values. Nothing here imports matplotlib."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bench.core.formatting import pluralize
from bench.records.columns import CLEAN
from bench.records.run_status import FAILED_TO_TRAIN
from bench.reporting.leaderboard.board import COST, WORST, Board, BoardRow, Result
from bench.reporting.leaderboard.captions import cost_unit, variant_legend
from bench.reporting.leaderboard.ranking import Entry, Ranking
from bench.reporting.leaderboard.summary import time_format

NAMES = ("time", "cost", "accuracy", "curves", "overfitting")


@dataclass(frozen=True)
class Point:
    """A row in a scatter plot. `y` is its robust accuracy."""

    label: str  # empty where its arrow, colour and marker say which row it is
    x: float
    y: float
    objective: str = "plain"
    is_trusted: bool = True
    base: tuple[float, float] | None = None  # where the arrow from its row without QUB starts

    @property
    def xy(self) -> tuple[float, float]:
        return self.x, self.y


@dataclass(frozen=True)
class Scatter:
    caption: str
    xlabel: str
    ylabel: str
    points: list[Point]  # the most important first
    levels: list[tuple[str, float]]  # the label and the accuracy of each row that has no x, such as an external one
    remarks: list[str]
    is_effort: bool  # x is a time or a cost, so it is logarithmic and has a Pareto front


@dataclass(frozen=True)
class Curve:
    """One run's validation accuracy."""

    kind: str  # an objective, "fgsm" or "pgd"
    points: list[tuple[int, float]]  # each epoch with its accuracy
    overfit_at: int | None = None


@dataclass(frozen=True)
class Panels:
    caption: str
    ylabel: str
    panels: list[tuple[str, list[Curve]]]  # each with its title
    remarks: list[str]


Chart = Scatter | Panels


def charts(ranking: Ranking) -> dict[str, Chart]:
    """Return those of NAMES that have something to show. The first of "time" and "cost" is for the first page."""
    board = ranking.board
    unit, seconds, _ = time_format(board)
    kind = ranking.effort_kind

    def time(entry: Entry) -> float | None:
        return (ranking.effort(entry) or 0) / seconds if kind != COST else None

    def cost(entry: Entry) -> float | None:
        return entry.row.cost.mean if entry.row.cost else None

    def clean(entry: Entry) -> float | None:
        return _mean(entry, CLEAN)

    found = {
        "time": _scatter(ranking, "training time", f"Training {kind} ({unit})", time, is_effort=True),
        "cost": _scatter(ranking, "training cost", f"Forward passes {cost_unit(board.rows)}", cost, is_effort=True),
        "accuracy": _scatter(ranking, "clean accuracy", "Clean accuracy (%)", clean, is_effort=False),
        "curves": _curves(board),
        "overfitting": _overfitting(board),
    }
    return {name: chart for name, chart in found.items() if chart}


def pareto_front(points: Iterable[Point]) -> list[Point]:
    """Return the points that no cheaper or equally cheap point beats, from the cheapest up."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front


def _scatter(
    ranking: Ranking, against: str, xlabel: str, x_of: Callable[[Entry], float | None], *, is_effort: bool
) -> Scatter | None:
    """Return a plot of every scored row, unless there is nothing to compare."""
    board = ranking.board
    winners = ranking.best, ranking.best_single_step
    entries = sorted(ranking.entries, key=lambda entry: entry not in winners)
    ys = {entry: y for entry in entries if (y := _mean(entry, ranking.column)) is not None}
    places = {entry: (x, y) for entry, y in ys.items() if (x := x_of(entry)) or (x == 0 and not is_effort)}
    if len(ys) < 2 or not (places and ranking.attacks):
        return None
    points = []
    for entry, (x, y) in places.items():
        base = ranking.base_of(entry)
        start = places.get(base) if base and base.rank and entry.rank else None
        is_implied = base and start and base.row.config.own == entry.row.config.own and entry not in winners
        label = "" if is_implied else _label(board, entry)
        points.append(Point(label, x, y, entry.row.config.objective, entry.row.is_trusted, start))
    levels = [(_label(board, entry), y) for entry, y in ys.items() if entry not in places]
    remarks = variant_legend(board)
    if levels and is_effort:
        remarks.append(f"A dotted line is a row with no {against} that compares.")
    if unscored := len(entries) - len(ys):
        remarks.append(f"Not scored: {pluralize(unscored, 'row')}.")
    ylabel = f"{'Worst-case' if ranking.column == WORST else board.title(ranking.column)} accuracy (%)"
    return Scatter(f"Robustness against {against}", xlabel, ylabel, points, levels, remarks, is_effort)


def _label(board: Board, entry: Entry) -> str:
    return board.short_title(entry.row) + ("" if entry.counted.results else f" ({FAILED_TO_TRAIN})")


def _mean(entry: Entry, column: str) -> float | None:
    """Return a row's figure in the ranking. If all its networks failed to train, it is plotted where they are."""
    summary = (entry.counted if entry.counted.results else entry.all_seeds).summary(column)
    return summary.mean if summary else None


def _curves(board: Board) -> Panels | None:
    """Return a panel for each base row, with a line for each run of it and of its QUB rows."""
    by_base = defaultdict(list)
    for row in board.rows:
        for curve in _validation(row, "robust", row.config.objective):
            by_base[board.short_title(board.base_of(row) or row)].append(curve)
    return (
        Panels("Learning curves", "Validation PGD10 (%)", list(by_base.items()), variant_legend(board))
        if by_base
        else None
    )


def _overfitting(board: Board) -> Panels | None:
    """Return a panel of FGSM against PGD accuracy for each row, if validation found that any run overfit."""
    rows = [row for row in board.rows if _validation(row, "fgsm", "fgsm")]
    if not any(row.overfitting_epochs for row in rows):
        return None
    panels = [
        (board.short_title(row), [*_validation(row, "fgsm", "fgsm"), *_validation(row, "robust", "pgd")])
        for row in rows
    ]
    return Panels("FGSM against PGD10 accuracy during training", "Accuracy (%)", panels, variant_legend(board))


def _validation(row: BoardRow, field: str, kind: str) -> list[Curve]:
    """Return a curve of one field of the history for each run. A mean over seeds would hide a drop."""

    def curve(result: Result) -> Curve:
        history = result.training.history if result.training else []
        points = [(epoch.epoch, value) for epoch in history if (value := getattr(epoch, field)) is not None]
        return Curve(kind, points, result.overfitting_epoch if field == "robust" else None)

    return [each for each in map(curve, row.results) if each.points]
