"""A leaderboard in memory: rows, their runs, and each run's scores."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from bench.common.hashing import digest
from bench.schema.alarms import worst_accuracy
from bench.schema.bookkeeping import Failure
from bench.schema.columns import DIAGNOSTICS, earned_title, is_attack, strongest
from bench.schema.records import Measurement, Row, Score, Spec, Timing, Training

WORST = "worst"
# A run has collapsed when its probe ends below this share of its peak, and at least this many points below it.
COLLAPSED_SHARE, COLLAPSED_POINTS = 1 / 3, 10


@dataclass(frozen=True)
class Summary:
    """Over seeds."""

    mean: float
    sd: float | None  # the sample standard deviation; None for one seed
    seeds: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Summary | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        return cls(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None, len(known))

    def shown(self, style: str) -> str:
        return f"{self.mean:{style}}" + ("" if self.sd is None else f" ± {self.sd:{style}}")


@dataclass(frozen=True)
class Result:
    """One run."""

    spec: Spec
    training: Training | None
    failure: Failure | None
    scores: dict[str, Score]  # by column
    attacks: tuple[str, ...]  # the table's, all of which the worst case needs

    def value(self, column: str) -> float | None:
        if column == WORST:
            whole = all(attack in self.scores for attack in self.attacks)
            return worst_accuracy(self.scores.values()) if whole else None
        if column not in self.scores:
            return None
        return self.scores[column].mean_value if column in DIAGNOSTICS else self.scores[column].accuracy

    @cached_property
    def conditions(self) -> str | None:
        """What its time depends on. Times are comparable only where this is equal."""
        if not self.training:
            return None
        compiled = ", compiled" if self.spec.recipe.train.compile else ""
        places = dict.fromkeys(part.conditions for part in self.training.slices)
        return f"{' then '.join(places)}, {self.training.precision}{compiled}"

    @cached_property
    def collapse_epoch(self) -> int | None:
        """Where the probe's robust accuracy fell for good, if it did."""
        if not self.training or not self.spec.row.steps:
            return None
        peak, fell_at = 0.0, None
        for epoch in self.training.history:
            if epoch.robust is not None:
                peak = max(peak, epoch.robust)
                is_low = epoch.robust < COLLAPSED_SHARE * peak and peak - epoch.robust >= COLLAPSED_POINTS
                fell_at = (fell_at or epoch.epoch) if is_low else None
        return fell_at


@dataclass(frozen=True)
class Entry:
    """One row."""

    row: Row
    results: list[Result]

    @property
    def planned_name(self) -> str:
        """The row's name before any settings were added to tell it from another."""
        return self.results[0].spec.row.name

    @property
    def seeds(self) -> list[int]:
        return [result.spec.seed for result in self.results if not result.spec.external]

    @property
    def trainings(self) -> list[Training]:
        return [result.training for result in self.results if result.training]

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(result.conditions for result in self.results if result.conditions))

    @property
    def train_seconds(self) -> Summary | None:
        return Summary.of(training.train_seconds for training in self.trainings)

    @property
    def cost(self) -> Summary | None:
        """For each of the protocol's epochs, so that a row with a longer schedule of its own costs more."""
        spec = self.results[0].spec
        length = spec.recipe.train.epochs / spec.shared.train.epochs
        return Summary.of(training.cost * length for training in self.trainings)

    def summary(self, column: str) -> Summary | None:
        return Summary.of(result.value(column) for result in self.results)


@dataclass(frozen=True)
class Board:
    folder: str  # the protocol's name, with a hash if its settings were changed
    view: str  # the stem of its files: leaderboard, leaderboard-last and so on
    columns: dict[str, Measurement]
    entries: list[Entry]
    timing: Timing | None

    @property
    def name(self) -> str:
        return self.folder + self.view.removeprefix("leaderboard")

    @property
    def spec(self) -> Spec:
        """Of any run, for what all share."""
        return self.entries[0].results[0].spec

    @property
    def attacks(self) -> list[str]:
        return list(filter(is_attack, self.columns))

    @property
    def worst_images(self) -> int:
        return min((self.columns[attack].size for attack in self.attacks), default=0)

    @property
    def strongest(self) -> str:
        """The column that stands for robustness."""
        return strongest(self.attacks)

    @cached_property
    def seeds(self) -> list[int]:
        """Of any row."""
        return sorted({seed for entry in self.entries for seed in entry.seeds})

    def scores(self, column: str) -> list[Score]:
        """Return every run's score in a column."""
        return [result.scores[column] for entry in self.entries for result in entry.results if column in result.scores]

    def title(self, column: str) -> str:
        """Return what a column is headed."""
        return "Worst" if column == WORST else earned_title(column, self.scores(column), self.columns)

    def fair_seconds(self, entry: Entry) -> float | None:
        """Return the row's fair time, if it was timed with the settings and the code that it was trained with."""
        timing = self.timing
        if not timing:
            return None
        identity = digest(entry.results[0].spec.row_identity)
        names = [name for name, timed in timing.identities.items() if timed == identity]
        # The first release kept only the name.
        name = names[0] if names else entry.row.name
        if timing.identities.get(name, identity) != identity:
            return None
        if any(training.code != timing.code.get(name) for training in entry.trainings):
            return None
        return timing.train_seconds.get(name)

    def base_of(self, entry: Entry) -> Entry | None:
        """The same row without QUB, or failing that the method's usual plain row."""
        if entry.row.base is None:
            return None
        plain = self._plain_rows.get(entry.row.method, [])
        by_closeness = [
            *(base for base in plain if base.row.changes == entry.row.changes),
            *(base for name in (entry.row.base, entry.row.method) for base in plain if base.planned_name == name),
        ]
        return next(iter(by_closeness), None)

    @cached_property
    def _plain_rows(self) -> dict[str, list[Entry]]:
        rows: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if entry.row.base is None:
                rows.setdefault(entry.row.method, []).append(entry)
        return rows
