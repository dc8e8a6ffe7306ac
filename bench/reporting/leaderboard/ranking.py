"""A leaderboard's rows in the order of their worst case, all on the same images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from bench.records.columns import CLEAN, CORRUPTIONS, strongest
from bench.records.run_status import FAILED_TO_TRAIN
from bench.reporting.leaderboard.board import WORST, Board, BoardRow, Result, Summary, first_images, times_compare
from bench.reporting.leaderboard.intervals import Interval, over_seeds_and_images

# With fewer images, a tenth of a point is less than one image.
IMAGES_FOR_A_DECIMAL = 1000


@dataclass(frozen=True, eq=False)
class Entry:
    """A row's place in the ranking."""

    row: BoardRow  # with all its runs and images
    counted: BoardRow  # with the runs that its figures come from, cut to the ranking's images
    accuracy: Summary | None  # in the column that ranks
    rank: int | None  # None if a network failed to train, or if there is no accuracy

    @property
    def is_trusted(self) -> bool:
        """Whether it is ranked, and no run of it has a status."""
        return self.rank is not None and not self.row.status


@dataclass(frozen=True)
class Ranking:
    board: Board
    attacks: tuple[str, ...]  # those that the worst case is over
    column: str  # the one that ranks: the worst case, the only attack, or else clean accuracy
    images: int
    entries: list[Entry]  # the ranked ones, then those with a failed network, then those without an accuracy

    @classmethod
    def of(cls, board: Board) -> "Ranking":
        attacks = _usual_attacks(board)
        column = WORST if len(attacks) > 1 else strongest(attacks)
        images = min(board.columns[name].size for name in (CLEAN, *attacks))
        entries = []
        for row in board.rows:
            counted = _counted(row, attacks, column, images)
            entries.append(Entry(row, counted, counted.summary(column), rank=None))
        entries.sort(key=_order)
        return cls(board, attacks, column, images, _with_ranks(entries))

    @property
    def decimals(self) -> int:
        """The decimals of an accuracy that its images can bear."""
        return int(self.images >= IMAGES_FOR_A_DECIMAL)

    @cached_property
    def trusted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_trusted]

    @property
    def best(self) -> Entry | None:
        return next(iter(self.trusted), None)

    @cached_property
    def tied(self) -> list[Entry]:
        """The trusted rows right after the best that cannot be told from it."""
        return self._leading_group(self.trusted)[1:]

    @cached_property
    def too_noisy(self) -> list[Entry]:
        """The trusted rows that cannot be told from the best either, although a row above them can."""
        return [entry for entry in self.trusted[len(self.tied) + 1 :] if not self._differ(entry, self.trusted[0])]

    @cached_property
    def best_single_step(self) -> Entry | None:
        """The fastest trusted single-step row among the most robust one and those that are tied with it."""
        single_step = [entry for entry in self.trusted if entry.row.config.steps == 1 and self.effort(entry)]
        return min(self._leading_group(single_step), key=lambda entry: self.effort(entry) or 0, default=None)

    @cached_property
    def effort_kind(self) -> str:
        """What the rows' training is compared by: "time" if their times compare, else "fair time", else "cost"."""
        trained = [row for row in self.board.rows if row.trainings]
        if times_compare(trained):
            return "time"
        return "fair time" if all(map(self.board.fair_time, trained)) else "cost"

    def effort(self, entry: Entry) -> float | None:
        """Return a row's seconds or cost, as `effort_kind` says, or None if it was not trained here."""
        row = entry.row
        if self.effort_kind == "fair time":
            summary = self.board.fair_time(row)
        else:
            summary = row.train_seconds if self.effort_kind == "time" else row.cost
        return summary.mean if summary else None

    def difference(self, before: Entry, after: Entry, column: str) -> Interval | None:
        """Return how much higher `after` is in a column, or None unless both are ranked and have it."""
        outcomes = before.counted.outcomes(column), after.counted.outcomes(column)
        return over_seeds_and_images(*outcomes) if before.rank and after.rank and all(outcomes) else None

    def base_of(self, entry: Entry) -> Entry | None:
        """Return the entry of a QUB row's base."""
        base = self.board.base_of(entry.row)
        return self.entry_of(base) if base else None

    def entry_of(self, row: BoardRow) -> Entry:
        return self._entries[id(row)]

    @cached_property
    def _entries(self) -> dict[int, Entry]:
        return {id(entry.row): entry for entry in self.entries}

    def _leading_group(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the first entry and those after it, down to the first that is clearly worse."""
        return list(takewhile(lambda entry: not self._differ(entry, entries[0]), entries))

    def _differ(self, first: Entry, second: Entry) -> bool:
        interval = self.difference(first, second, self.column)
        return bool(interval and interval.excludes_zero)


def _usual_attacks(board: Board) -> tuple[str, ...]:
    """Return the attacks that were asked of most rows, or failing that the strongest."""
    asked = Counter(attack for row in board.rows for attack in board.attacks if row.was_asked(attack))
    usual = tuple(attack for attack in board.attacks if 2 * asked[attack] > len(board.rows))
    return usual or tuple(attack for attack in board.attacks if attack == board.strongest)


def _counted(row: BoardRow, attacks: tuple[str, ...], column: str, images: int) -> BoardRow:
    """Return the row without networks that failed to train. Once any run can be ranked, only such runs count."""
    trained = [cut(result, attacks, images) for result in row.results if FAILED_TO_TRAIN not in result.status]
    complete = [result for result in trained if result.value(column) is not None]
    return replace(row, results=complete or trained)


def cut(result: Result, attacks: tuple[str, ...], images: int) -> Result:
    """Return a run with its scores on the first images only, and with its worst case over these attacks."""
    scores = {
        name: score if name in CORRUPTIONS else first_images(score, images) for name, score in result.scores.items()
    }
    return replace(result, scores=scores, attacks=attacks)


def _order(entry: Entry) -> tuple[int, float]:
    has_failed = FAILED_TO_TRAIN in entry.row.status
    group = 1 if has_failed else 0 if entry.accuracy else 2
    return group, -round(entry.accuracy.mean, 6) if entry.accuracy else 1


def _with_ranks(entries: Iterable[Entry]) -> list[Entry]:
    """Return the sorted entries with their ranks. Equal accuracies share one."""
    ranks: dict[tuple[int, float], int] = {}
    ranked = []
    for place, entry in enumerate(entries, 1):
        order = _order(entry)
        ranked.append(replace(entry, rank=ranks.setdefault(order, place)) if order[0] == 0 else entry)
    return ranked
