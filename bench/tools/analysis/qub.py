"""What QUB changes in an experiment, beside what it changes in Table 1 of You & Lee, ICML 2025."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.records.columns import CLEAN
from bench.records.published import table1
from bench.records.run_folder import RunFolder
from bench.reporting.leaderboard.board import Board, BoardRow
from bench.reporting.leaderboard.captions import heading, variant_legend
from bench.reporting.leaderboard.footnotes import row_warnings
from bench.reporting.leaderboard.intervals import Interval, over_seeds_and_images
from bench.reporting.leaderboard.table_builder import TableBuilder
from bench.reporting.leaderboard.tables import NO_DIFFERENCE, pair_differences
from bench.reporting.render.plotting import BLUE, PAGE_INCHES, VERMILLION, drawing
from bench.reporting.render.table import Table
from bench.tools.analysis.output import publish
from bench.tools.analysis.stored import find_board, stored_column

AGREES = "agrees"
DISAGREES = "disagrees"
UNCLEAR = "cannot be told"
ROW_INCHES = 0.19


@dataclass(frozen=True)
class Change:
    """An accuracy with QUB minus that without, in points."""

    ours: Interval | None  # None if a network of either side failed to train
    published: float

    @property
    def sign(self) -> str:
        """How the sign of our change compares with that of the paper's."""
        if not (self.ours and self.ours.excludes_zero):
            return UNCLEAR
        return AGREES if (self.ours.difference > 0) == (self.published > 0) else DISAGREES


@dataclass(frozen=True)
class Pair:
    """A QUB row of Table 1, and the same method without QUB."""

    base: BoardRow
    row: BoardRow
    robust: Change
    clean: Change


def qub(folder: Path, leaderboard: str | None, attack: str | None, out: Path) -> None:
    """Write the changes into `out`, from stored scores. `attack` is a column, by default the strongest."""
    if RunFolder(folder).spec_file.is_file():
        raise BadInput(f"{folder} is one run, and a change needs two: give its experiment's folder")
    board, _ = find_board([folder], leaderboard)
    column = stored_column(board, attack or board.strongest)
    pairs = _pairs(board, column)
    if not pairs:
        raise BadInput(
            f"{board.name} has no pair of Table 1 with a {board.title(column)} score on both sides: "
            "launch one, as with --grid 'n-fgsm*'"
        )
    _draw(board, column, pairs, out / "qub")
    publish(out / "qub", _table(board, column, pairs), [_numbers(pair) for pair in pairs])


def _pairs(board: Board, column: str) -> list[Pair]:
    """Return Table 1's pairs that have scores on a common seed. A row with settings of its own is none of them."""
    pairs = []
    for row in board.rows:
        base = board.base_of(row)
        is_published = _published_name(row) in table1() and row.config.own.keys() <= {"variant"}
        if base and is_published and _common_seeds(base, row, column):
            pairs.append(Pair(base, row, _change(base, row, column, "aa"), _change(base, row, CLEAN, CLEAN)))
    return pairs


def _published_name(row: BoardRow) -> str:
    return f"{row.config.method}+{row.config.objective}"


def _common_seeds(base: BoardRow, row: BoardRow, column: str) -> set[int]:
    return base.outcomes(column).keys() & row.outcomes(column).keys()


def _change(base: BoardRow, row: BoardRow, column: str, published_column: str) -> Change:
    published = table1()[_published_name(row)][published_column] - table1()[row.config.method][published_column]
    seeds = _common_seeds(base, row, column)
    if base.has_failed_to_train or row.has_failed_to_train or not seeds:
        return Change(None, published)
    before, after = ({seed: side.outcomes(column)[seed] for seed in seeds} for side in (base, row))
    return Change(over_seeds_and_images(before, after), published)


def _table(board: Board, column: str, pairs: Sequence[Pair]) -> Table:
    lines = heading(board)
    signs = Counter(pair.robust.sign for pair in pairs)
    caption = [
        f"Of {pluralize(len(pairs), 'change')} under {board.title(column)}, the sign agrees with the paper's in "
        f"{signs[AGREES]}, disagrees in {signs[DISAGREES]}, and cannot be told in {signs[UNCLEAR]}.",
        "A change is the accuracy with QUB minus that without, in points. Ours has a 95% interval over seeds and "
        "images, and its sign counts only if that excludes 0. With one seed, the interval ignores training noise.",
        "The paper's changes are from Table 1 of You & Lee, ICML 2025: ResNet-18 on CIFAR-10 after 100 epochs, under "
        "AutoAttack, as the mean of three seeds. They have no interval, so the sign of a small one means little.",
        f"Ours. {lines.setting} {lines.recipe} {lines.checkpoint}",
        f"Ours. {_scored(board, column)}, and {_scored(board, CLEAN)}.",
        *variant_legend(board),
    ]
    builder = TableBuilder("What QUB changes, here and in the paper", _titles(board, pairs), caption)
    builder.add_notes([pair_differences(pair.base, pair.row) for pair in pairs])
    builder.add_notes([[] if pair.robust.ours else [NO_DIFFERENCE] for pair in pairs])
    builder.add_notes([_warnings(board, column, pair) for pair in pairs])
    builder.add("Seeds", [str(len(_common_seeds(pair.base, pair.row, column))) for pair in pairs])
    _add_changes(builder, board.title(column), "Paper's AA", [pair.robust for pair in pairs])
    builder.add("Sign", [pair.robust.sign for pair in pairs], "l")
    _add_changes(builder, "Clean", "Paper's clean", [pair.clean for pair in pairs])
    return builder.table


def _warnings(board: Board, column: str, pair: Pair) -> list[str]:
    """Return the leaderboard's warnings on both sides of a pair."""
    shown = [CLEAN, column]
    of_base = [f"Without QUB: {note.text}" for note in row_warnings(pair.base, board, shown)]
    return [*(note.text for note in row_warnings(pair.row, board, shown)), *of_base]


def _add_changes(builder: TableBuilder, our_title: str, their_title: str, changes: Sequence[Change]) -> None:
    builder.add(our_title, [builder.difference_cell(change.ours) if change.ours else None for change in changes])
    builder.add(their_title, [f"{change.published:+.2f}" for change in changes])


def _numbers(pair: Pair) -> dict[str, Any]:
    numbers: dict[str, Any] = {"row": pair.row.name, "sign": pair.robust.sign}
    for name, change in (("robust", pair.robust), ("clean", pair.clean)):
        ours = change.ours
        values = {"change": ours and ours.difference, "low": ours and ours.low, "high": ours and ours.high}
        values["published"] = change.published
        numbers |= {f"{name}_{key}": value and round(value, 4) for key, value in values.items()}
    return numbers


def _draw(board: Board, column: str, pairs: Sequence[Pair], stem: Path) -> None:
    with drawing(stem, PAGE_INCHES, 0.9 + ROW_INCHES * len(pairs)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        handles = _draw_changes(left, [pair.robust for pair in pairs])
        _draw_changes(right, [pair.clean for pair in pairs])
        left.set_xlabel("Change in robust accuracy with QUB (points)")
        right.set_xlabel("Change in clean accuracy with QUB (points)")
        left.set_yticks(range(len(pairs)), _titles(board, pairs))
        left.set_ylim(len(pairs) - 0.5, -0.5)
        ours = f"Ours, with a 95% interval: {board.spec.shared.model.name}, {board.title(column)}"
        figure.legend(handles, [ours, "Published: ResNet-18, AutoAttack"], loc="outside upper center", ncols=2)


def _draw_changes(axes: Axes, changes: Sequence[Change]) -> list[Line2D]:
    """Draw each change on a line of its own, and return the legend's handles: our points, then the paper's."""
    axes.axvline(0, color="black", linewidth=0.6)
    axes.grid(axis="y", color="0.92", linewidth=0.5)
    ours = {place: change.ours for place, change in enumerate(changes) if change.ours}
    for place, interval in ours.items():
        if interval.low is not None and interval.high is not None:
            axes.hlines(place, interval.low, interval.high, color=BLUE)
    differences = [interval.difference for interval in ours.values()]
    published = [change.published for change in changes]
    return [
        *axes.plot(differences, list(ours), "o", color=BLUE, markersize=3.4),
        *axes.plot(published, range(len(changes)), "D", color=VERMILLION, markerfacecolor="none", markersize=4),
    ]


def _titles(board: Board, pairs: Sequence[Pair]) -> list[str]:
    return [board.short_title(pair.row) for pair in pairs]


def _scored(board: Board, column: str) -> str:
    images = len(next(bits for row in board.rows for bits in row.outcomes(column).values()))
    return f"{board.title(column)} is on {pluralize(images, 'image')}"
