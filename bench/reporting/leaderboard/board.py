"""A leaderboard in memory: rows, their runs, and each run's scores."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from bench.core.config import variant_title
from bench.core.hashing import short_hash
from bench.records.columns import CLEAN, DIAGNOSTICS, is_attack, strongest, title_for_scores
from bench.records.differences import shared_settings
from bench.records.progress import Failure
from bench.records.run_folder import RunFolder
from bench.records.run_status import FAILED_TO_TRAIN, FAULTS, OVERFIT, OVERFIT_LATER, STATUSES, run_status
from bench.records.score_warnings import worst_accuracy, worst_case
from bench.records.scores import Measurement, Score
from bench.records.specs import Row, Spec, Timing, Training

WORST = "worst"
TIME = "time"
FAIR_TIME = "fair time"
COST = "cost"


@dataclass(frozen=True)
class Summary:
    """The mean and the standard deviation of one value over seeds."""

    mean: float
    sd: float | None  # the sample standard deviation; None for one seed
    seeds: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Summary | None":
        """Return the summary of the values that are not None, or None if there are none."""
        known = [value for value in values if value is not None]
        if not known:
            return None
        sd = statistics.stdev(known) if len(known) > 1 else None
        return cls(statistics.fmean(known), sd, len(known))

    def shown(self, style: str) -> str:
        """Return "mean ± sd", or the mean alone for one seed. `style` is a format such as ".2f"."""
        if self.sd is None:
            return f"{self.mean:{style}}"
        return f"{self.mean:{style}} ± {self.sd:{style}}"


def first_images(score: Score, size: int) -> Score:
    """Return a score on no more than its first `size` images."""
    if score.measurement.size <= size:
        return score
    first = {field: getattr(score, field)[:size] for field in ("correct", "robust", "values", "after_fgsm")}
    return score.model_copy(update=first | {"measurement": score.measurement.model_copy(update={"size": size})})


@dataclass(frozen=True)
class Result:
    """One run, which is one seed of a row, with its scores."""

    folder: RunFolder
    spec: Spec
    training: Training | None
    failure: Failure | None
    scores: dict[str, Score]  # by column
    attacks: tuple[str, ...]  # the attacks that the worst case is taken over
    unasked: frozenset[str] = frozenset()  # the columns that only other runs were launched with

    def value(self, column: str) -> float | None:
        """Return the accuracy in percent, or a diagnostic's mean, or None if the column is not scored."""
        if column not in self._values:
            self._values[column] = self._value(column)
        return self._values[column]

    @cached_property
    def _values(self) -> dict[str, float | None]:
        """The results of `value` so far. Every table asks again, and each takes a count over all images."""
        return {}

    def _value(self, column: str) -> float | None:
        if column == WORST:
            is_complete = all(attack in self.scores for attack in self.attacks)
            return worst_accuracy(self.scores[attack] for attack in self.attacks) if is_complete else None
        if column not in self.scores:
            return None
        return self.scores[column].mean_value if column in DIAGNOSTICS else self.scores[column].accuracy

    def outcomes(self, column: str) -> str:
        """Return a 1 for each image that is correct in a column and a 0 for the others, or "" if it is not scored."""
        if self.value(column) is None:
            return ""
        return worst_case(map(self.scores.__getitem__, self.attacks)) if column == WORST else self.scores[column].robust

    def has_failed_in(self, columns: Collection[str]) -> bool:
        """Return whether a failure is why one of these columns has no score. One that never ran has not failed."""
        lacking = [column for column in columns if column not in self.unasked and self.value(column) is None]
        if not (self.failure and lacking):
            return False
        return self.failure.measurement is None or WORST in lacking or self.failure.measurement.name in lacking

    @cached_property
    def conditions(self) -> str | None:
        """The device, precision and options that it was timed with. Only times with equal conditions compare."""
        if not self.training:
            return None
        compiled = ", compiled" if self.spec.recipe.train.compile else ""
        devices = dict.fromkeys(part.conditions for part in self.training.slices)
        return f"{' then '.join(devices)}, {self.training.precision}{compiled}"

    @cached_property
    def overfitting_epoch(self) -> int | None:
        """The epoch of catastrophic overfitting, or None if there was none, it recovered or it is still training."""
        return self.spec.row.overfitting_epoch(self.training.history) if self.training else None

    @cached_property
    def status(self) -> set[str]:
        """What went wrong with its network, in the words of `run_status`."""
        return run_status(self.spec.row, self.training, self.failure, self.scores, self.spec.shared.threat.eps)

    @property
    def has_overfit(self) -> bool:
        """Whether it overfit catastrophically, be that before or after the scored checkpoint."""
        return bool(self.status & {OVERFIT, OVERFIT_LATER})


@dataclass(frozen=True)
class BoardRow:
    """One row of a leaderboard, with its runs."""

    config: Row
    results: list[Result]

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def title(self) -> str:
        return self.config.title

    @property
    def spec(self) -> Spec:
        """The spec of its first run."""
        return self.results[0].spec

    @property
    def planned_name(self) -> str:
        """The row's name without any suffix that distinguishes it from another row."""
        return self.spec.row.name

    @property
    def seeds(self) -> list[int]:
        return [result.spec.seed for result in self.results if not result.spec.external]

    @property
    def trainings(self) -> list[Training]:
        return [result.training for result in self.results if result.training]

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(result.conditions for result in self.results if result.conditions))

    @cached_property
    def train_seconds(self) -> Summary | None:
        return Summary.of(training.train_seconds for training in self.trainings)

    @property
    def overfitting_epochs(self) -> list[int]:
        """The epoch of catastrophic overfitting, for each seed that has one."""
        return [result.overfitting_epoch for result in self.results if result.overfitting_epoch]

    @cached_property
    def status(self) -> dict[str, int]:
        """How many of its runs have each word of `run_status`, the gravest first."""
        counts = Counter(word for result in self.results for word in result.status)
        return {word: counts[word] for word in STATUSES if word in counts}

    @property
    def main_fault(self) -> str | None:
        """What is wrong with most of its scored networks, if anything is with any. Of equals, it is the gravest."""
        return max((word for word in FAULTS if word in self.status), key=self.status.__getitem__, default=None)

    @property
    def is_trusted(self) -> bool:
        """Whether none of its scored networks has a fault. No other row's score is ever in bold."""
        return self.main_fault is None

    @property
    def has_failed_to_train(self) -> bool:
        """Whether any of its runs has. Such a row has no rank, and no difference from another."""
        return FAILED_TO_TRAIN in self.status

    @property
    def stopped_early(self) -> list[Training]:
        """The trainings that were stopped before their last epoch. Their times say nothing of the method's speed."""
        return [training for training in self.trainings if training.stopped_early]

    @property
    def under_outside_load(self) -> bool:
        """Whether other programs slowed any of its runs. Two such times do not compare, since loads differ."""
        return any(part.outside_load for training in self.trainings for part in training.slices)

    @cached_property
    def relative_length(self) -> float:
        """Its epochs, as a multiple of the protocol's. One with a budget has none, and counts as having one."""
        shared = self.spec.shared.train
        return self.spec.recipe.train.epochs / (1 if shared.budget else shared.epochs)

    @cached_property
    def cost(self) -> Summary | None:
        """The forward-equivalents per image and epoch.

        The epochs are the protocol's, so that a row with a longer schedule of its own costs more. Under a protocol
        with a budget, this is the whole run's cost per image.
        """
        return Summary.of(training.cost * self.relative_length for training in self.trainings)

    def summary(self, column: str) -> Summary | None:
        """Return a column's summary over the row's runs, or None if no run has a value in it."""
        return Summary.of(result.value(column) for result in self.results)

    def outcomes(self, column: str) -> dict[int, str]:
        """Return `Result.outcomes` by seed, for the runs that have them."""
        return {result.spec.seed: bits for result in self.results if (bits := result.outcomes(column))}

    def was_asked(self, column: str) -> bool:
        """Return whether a column was asked of any of its runs. The worst case needs every attack."""
        return any(
            result.unasked.isdisjoint(result.attacks if column == WORST else [column]) for result in self.results
        )

    def share(self, word: str, runs: int) -> str:
        """Return a word with how many of the row's runs it holds for, as in "overfit 2/3"."""
        return f"{word} {runs}/{len(self.results)}" if len(self.results) > 1 else word


def settings_agree(first: Row, second: Row) -> bool:
    """Return whether two rows have equal values for the settings that both have. A method may gain some later."""
    return all(first.settings[key] == second.settings[key] for key in first.settings.keys() & second.settings.keys())


def timed_alike(rows: Collection[BoardRow]) -> bool:
    """Return whether all the rows were timed under the same conditions, and without outside load."""
    conditions = {each for row in rows for each in row.conditions}
    return len(conditions) <= 1 and not any(row.under_outside_load for row in rows)


def times_compare(rows: Collection[BoardRow]) -> bool:
    """Return whether the rows' own training times may be set side by side."""
    return timed_alike(rows) and not any(row.stopped_early for row in rows)


def usually_timed(rows: Iterable[BoardRow]) -> list[BoardRow]:
    """Return the most rows whose own training times may be set side by side."""
    by_conditions = defaultdict(list)
    for row in rows:
        if row.trainings and times_compare([row]):
            by_conditions[row.conditions[0]].append(row)
    return max(by_conditions.values(), key=len, default=[])


@dataclass(frozen=True)
class Board:
    """One leaderboard: rows that were trained under one protocol and are scored in the same columns."""

    folder: str  # the protocol's name, with a hash if its settings were changed
    view: str  # the stem of its files: leaderboard, leaderboard-last and so on
    columns: dict[str, Measurement]
    rows: list[BoardRow]
    timing: Timing | None

    @property
    def name(self) -> str:
        return self.folder + self.view.removeprefix("leaderboard")

    @property
    def spec(self) -> Spec:
        """The spec of one of the runs, from which to read the settings that all share."""
        return self.rows[0].spec

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The training and scoring settings that all its rows share, by dotted key."""
        clean = self.columns[CLEAN]
        scoring = {"eval.eps": clean.eps, "eval.checkpoint": clean.checkpoint, "eval.split": clean.split}
        return shared_settings(self.spec) | scoring

    @property
    def attacks(self) -> list[str]:
        return list(filter(is_attack, self.columns))

    @property
    def worst_images(self) -> int:
        """The number of images that the worst case covers, which is that of the smallest attack."""
        return min((self.columns[attack].size for attack in self.attacks), default=0)

    @property
    def strongest(self) -> str:
        """The column of the strongest attack."""
        return strongest(self.attacks)

    @cached_property
    def seeds(self) -> list[int]:
        """The seeds that at least one row has."""
        return sorted({seed for row in self.rows for seed in row.seeds})

    def with_columns(self, names: Collection[str]) -> "Board":
        """Return a copy with only the clean column and these. If the worst case is among them, all are kept."""
        kept = {name: each for name, each in self.columns.items() if name in (CLEAN, *names) or WORST in names}
        return replace(self, columns=kept)

    @cached_property
    def methods_with_mixed_code(self) -> set[str]:
        """The methods whose runs were not all trained with the same code. A variant is a method of its own."""
        versions = {(row.config.key, training.code) for row in self.rows for training in row.trainings}
        return {method for method, number in Counter(method for method, _ in versions).items() if number > 1}

    @property
    def conditions(self) -> list[str]:
        """The distinct conditions under which its runs were timed."""
        return list(dict.fromkeys(conditions for row in self.rows for conditions in row.conditions))

    def scores(self, column: str) -> list[Score]:
        """Return every run's score in a column."""
        return [result.scores[column] for row in self.rows for result in row.results if column in result.scores]

    def title(self, column: str) -> str:
        """Return a column's heading."""
        return "Worst" if column == WORST else title_for_scores(column, self.scores(column), self.columns)

    @cached_property
    def variant_marks(self) -> dict[str, str]:
        """The daggers that stand for each variant among its rows."""
        variants = dict.fromkeys(row.config.variant for row in self.rows if row.config.variant)
        return {variant: "†" * number for number, variant in enumerate(variants, 1)}

    def short_title(self, row: BoardRow) -> str:
        """Return a row's title, with its variant's mark in place of the variant's name."""
        if not (variant := row.config.variant):
            return row.title
        words = variant_title(variant)
        return row.title.replace(f" ({words})", "").replace(f"{words}, ", "") + self.variant_marks[variant]

    def fair_time(self, row: BoardRow) -> Summary | None:
        """Return the row's seconds by `bench.speed`, if that timed the settings and code that it was trained with."""
        timing = self.timing
        if not timing:
            return None
        identity = short_hash(row.spec.row_identity)
        names = [name for name, timed in timing.identities.items() if timed == identity]
        # A record without identities is matched by name.
        name = names[0] if names else row.name
        if timing.identities.get(name, identity) != identity:
            return None
        if any(training.code != timing.code.get(name) for training in row.trainings):
            return None
        return Summary.of([timing.train_seconds.get(name)])

    def time_kind(self, rows: Collection[BoardRow]) -> str | None:
        """Return which of these rows' times compare: TIME for their own, else FAIR_TIME, else None."""
        if times_compare(rows):
            return TIME
        return FAIR_TIME if all(self.fair_time(row) for row in rows if row.trainings) else None

    def seconds(self, row: BoardRow, kind: str | None) -> Summary | None:
        """Return a row's fair time if `kind` is FAIR_TIME, and otherwise its own."""
        return self.fair_time(row) if kind == FAIR_TIME else row.train_seconds

    def base_of(self, row: BoardRow) -> BoardRow | None:
        """Return the same row without QUB, or failing that the method's usual plain row.

        The result is None if the row is itself a plain row, or if the board has neither.
        """
        if row.config.base is None:
            return None
        plain = self._plain_rows.get(row.config.key, [])
        for base in plain:
            if base.config.changes == row.config.changes and settings_agree(base.config, row.config):
                return base
        for name in (row.config.base, row.config.method, row.config.key):
            for base in plain:
                if base.planned_name == name:
                    return base
        return None

    @cached_property
    def _plain_rows(self) -> dict[str, list[BoardRow]]:
        """The rows without QUB, by method."""
        rows: dict[str, list[BoardRow]] = {}
        for row in self.rows:
            if row.config.base is None:
                rows.setdefault(row.config.key, []).append(row)
        return rows
