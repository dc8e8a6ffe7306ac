"""A leaderboard's rows in the order of their worst case, all on the same images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from bench.records.columns import CLEAN, CORRUPTIONS, STRONG_ATTACKS, strongest
from bench.records.run_status import FAILED_TO_TRAIN
from bench.records.scores import AUDITED
from bench.reporting.leaderboard.board import (
    COST,
    TIME,
    WORST,
    Board,
    BoardRow,
    Result,
    Summary,
    first_images,
    usually_timed,
)
from bench.reporting.leaderboard.intervals import Interval, over_seeds_and_images

# With fewer images, a tenth of a point is less than one image.
IMAGES_FOR_A_DECIMAL = 1000
MAX_TIED_POINTS = 5
# A row needs only one of these for a rank.
AUTOATTACKS = ("aa", AUDITED)


@dataclass(frozen=True, eq=False)
class Entry:
    """A row's place in the ranking."""

    row: BoardRow  # with all its runs and images
    all_seeds: BoardRow  # cut to the ranking's images, with its worst case over the ranking's attacks
    counted: BoardRow  # the same, with only the runs that its figures come from
    accuracy: Summary | None  # in the column that ranks
    rank: int | None  # None if a network failed to train, or if there is no accuracy

    @property
    def points(self) -> float:
        """Its mean accuracy without the error of floating point, or -1 if it has none."""
        return round(self.accuracy.mean, 6) if self.accuracy else -1


@dataclass(frozen=True)
class Ranking:
    board: Board
    attacks: tuple[str, ...]  # those that the worst case is over
    column: str  # the one that ranks: the worst case, the only attack, or else clean accuracy
    images: int
    entries: list[Entry]  # the ranked ones, then those with a failed network, then those without an accuracy

    @classmethod
    def of(cls, board: Board) -> "Ranking":
        attacks = _ranking_attacks(board)
        column = WORST if len(attacks) > 1 else strongest(attacks)
        images = min(board.columns[name].size for name in (CLEAN, *attacks))
        entries = []
        for row in board.rows:
            all_seeds = replace(row, results=[_cut(result, attacks, images) for result in row.results])
            counted = replace(row, results=_counted(row, all_seeds, column))
            entries.append(Entry(row, all_seeds, counted, counted.summary(column), rank=None))
        entries.sort(key=_order)
        return cls(board, attacks, column, images, _with_ranks(entries))

    @property
    def decimals(self) -> int:
        """The decimals of an accuracy that its images can bear."""
        return int(self.images >= IMAGES_FOR_A_DECIMAL)

    @property
    def has_strong_attack(self) -> bool:
        """Whether the rank comes from an attack that masked gradients do not mislead."""
        return any(attack in STRONG_ATTACKS for attack in self.attacks)

    @cached_property
    def competing(self) -> list[Entry]:
        """The ranked rows. External checkpoints have recipes of their own, and are left out if any row was trained."""
        are_external = all(row.spec.external for row in self.board.rows)
        return [entry for entry in self.entries if entry.rank and (are_external or not entry.row.spec.external)]

    @cached_property
    def contenders(self) -> list[Entry]:
        """The rows that can be named the best, from the highest down."""
        robust = filter(self._is_robust, self.competing) if self.attacks else self.competing
        return [entry for entry in robust if self.has_strong_attack or entry.row.is_trusted]

    @property
    def best(self) -> Entry | None:
        return next(iter(self.contenders), None)

    @cached_property
    def tied(self) -> list[Entry]:
        """The contenders right after the best that are close to it, and cannot be told from it."""
        return self._leading_group(self.contenders)[1:]

    @cached_property
    def too_noisy(self) -> list[Entry]:
        """The other contenders that cannot be told from the best, unless a fault explains their spread."""
        others = self.contenders[len(self.tied) + 1 :]
        return [entry for entry in others if entry.row.is_trusted and not self._differ(entry, self.contenders[0])]

    @cached_property
    def best_single_step(self) -> Entry | None:
        """The fastest among the most robust single-step row and those that are tied with it."""
        single_step = [entry for entry in self.competing if entry.row.config.steps == 1 and self._is_robust(entry)]
        leading = self._leading_group([entry for entry in single_step if entry in self.contenders] or single_step)
        return min(leading, key=lambda entry: self.effort(entry) or math.inf, default=None)

    @cached_property
    def effort_kind(self) -> str:
        """What the rows' training is compared by: a kind of time that all have, else one that most have, else cost."""
        if kind := self.board.time_kind(self.board.rows):
            return kind
        whole = [row for row in self.board.rows if row.trainings and not row.stopped_early]
        return TIME if len(self._usually_timed) > max(1, len(whole) / 2) else COST

    def effort(self, entry: Entry) -> float | None:
        """Return a row's seconds or cost, as `effort_kind` says, or None if it has none that compares."""
        row = entry.row
        if self.effort_kind == TIME and id(row) not in self._usually_timed:
            return None
        summary = row.cost if self.effort_kind == COST else self.board.seconds(row, self.effort_kind)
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

    @cached_property
    def _usually_timed(self) -> set[int]:
        return set(map(id, usually_timed(self.board.rows)))

    def _is_robust(self, entry: Entry) -> bool:
        """Return whether a row may have been trained with an attack, and shows more than 0% under attack."""
        return bool(entry.row.config.steps or entry.row.spec.external) and round(entry.points, self.decimals) > 0

    def _leading_group(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the first entry and those after it, as long as they are tied with it."""
        return list(takewhile(lambda entry: self._is_tied(entry, entries[0]), entries))

    def _is_tied(self, lower: Entry, higher: Entry) -> bool:
        return round(higher.points - lower.points, 4) <= MAX_TIED_POINTS and not self._differ(lower, higher)

    def _differ(self, first: Entry, second: Entry) -> bool:
        interval = self.difference(first, second, self.column)
        return bool(interval and interval.excludes_zero)


def _ranking_attacks(board: Board) -> tuple[str, ...]:
    """Return the strongest attack that was asked of any row, and those that were asked of most rows that have it."""
    required = AUTOATTACKS if board.strongest in AUTOATTACKS else (board.strongest,)
    rows = [row for row in board.rows if any(row.was_asked(name) for name in required if name in board.columns)]

    def is_usual(attack: str) -> bool:
        return 2 * sum(row.was_asked(attack) for row in rows) > len(rows)

    return tuple(attack for attack in board.attacks if attack in required or is_usual(attack))


def _cut(result: Result, attacks: tuple[str, ...], images: int) -> Result:
    """Return a run with its scores on the first images only, and with its worst case over these attacks."""
    scores = {
        name: score if name in CORRUPTIONS else first_images(score, images) for name, score in result.scores.items()
    }
    forms = [name for name in AUTOATTACKS if name in attacks]
    asked = [name for name in forms if name not in result.unasked]
    own = [name for name in forms if name in scores] or (asked or forms)[:1]
    return replace(result, scores=scores, attacks=tuple(name for name in attacks if name in own or name not in forms))


def _counted(row: BoardRow, cut: BoardRow, column: str) -> list[Result]:
    """Return the cut runs, less any that failed to train. Once any run can be ranked, only such runs count."""
    pairs = zip(row.results, cut.results, strict=True)
    trained = [result for whole, result in pairs if FAILED_TO_TRAIN not in whole.status]
    return [result for result in trained if result.value(column) is not None] or trained


def _order(entry: Entry) -> tuple[int, float]:
    group = 1 if entry.row.has_failed_to_train else 0 if entry.accuracy else 2
    return group, -entry.points


def _with_ranks(entries: Iterable[Entry]) -> list[Entry]:
    """Return the sorted entries with their ranks. Equal accuracies share one."""
    ranks: dict[tuple[int, float], int] = {}
    ranked = []
    for place, entry in enumerate(entries, 1):
        order = _order(entry)
        ranked.append(replace(entry, rank=ranks.setdefault(order, place)) if order[0] == 0 else entry)
    return ranked
