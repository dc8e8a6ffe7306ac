"""What a table or a figure needs of the records, and what they have for it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.planning.protocol import LoadedProtocol
from bench.reporting.leaderboard.board import WORST, Board, BoardRow, Summary
from bench.reporting.leaderboard.captions import mixed_code, warnings_about

TIME = "time"
COST = "cost"
# The columns that no attack fills.
DERIVED = (TIME, COST, WORST)


@dataclass(frozen=True)
class Query:
    """Some rows of one experiment, in some columns. Both are as the author has typed them."""

    experiment: str
    rows: tuple[str, ...]
    columns: tuple[str, ...] = ()
    swept: tuple[str, str] | None = None  # a key, and its value at this point of a sweep


@dataclass(frozen=True)
class Launch:
    """The runs of one row that a question needs, in the terms of `bench.run`."""

    protocol: str  # a packaged one's name, or a path
    assignments: tuple[str, ...]
    swept: tuple[str, str] | None
    seeds: tuple[int, ...]
    row: str
    scores: frozenset[str]
    is_done: bool
    is_outdated: bool  # trained with other code than the method has now
    homes: tuple[Path | None, ...] = ()  # the results folder of each seed's run, if it has one

    def by_folder(self, usual: Path) -> list["Launch"]:
        """Return a launch for each results folder that has some of its seeds. New ones go in the `usual` folder."""
        seeds: dict[Path, list[int]] = {}
        for seed, home in zip(self.seeds, self.homes, strict=True):
            seeds.setdefault(home or usual, []).append(seed)
        return [replace(self, seeds=tuple(own), homes=(home,)) for home, own in seeds.items()]


@dataclass(frozen=True)
class QueryResult:
    """The records for a question. Its board has the question's rows and seeds alone, and is None if it has no runs."""

    question: Query
    protocol: LoadedProtocol
    board: Board | None
    entries: dict[str, BoardRow | None]  # by the author's name for the row; None if there are no runs of it
    titles: dict[str, str]  # of the rows, by the same names
    settings: dict[str, dict[str, Any]]  # of the trained rows today; a run lacks those that its method gained later
    columns: dict[str, str]  # the board's name for each column of scores, by the author's
    launches: list[Launch]
    files: list[Path]  # the user's own, which the protocol and the attacks consist of

    @property
    def present(self) -> dict[str, BoardRow]:
        """The rows that have runs."""
        return {name: entry for name, entry in self.entries.items() if entry}

    def summary(self, row: str, column: str) -> Summary | None:
        """Return a score over a row's seeds, or None if there is none."""
        entry = self.entries[row]
        return entry.summary(self.columns.get(column, column)) if entry else None

    def warnings(self, row: str) -> list[str]:
        """Return what a reader must know of a row in order not to mistake its scores."""
        entry = self.entries[row]
        if not (entry and self.board):
            return []
        notes = warnings_about(entry, self.board, mixed_code(self.board), list(self.columns.values()))
        wanted = len(set(self.protocol.settings.seeds))
        if 0 < len(entry.seeds) < wanted:
            notes.insert(0, f"Only {len(entry.seeds)} of {wanted} seeds.")
        # AutoAttack follows each warning with lines of advice.
        return list(dict.fromkeys(re.sub(r"(AutoAttack warns: .*?)[.!] .*", r"\1.", note) for note in notes))

    @property
    def times_compare(self) -> bool:
        """Whether all rows ran their whole schedule under the same conditions, so that their own times compare."""
        entries = self.present.values()
        conditions = {each for entry in entries for each in entry.conditions}
        return len(conditions) <= 1 and not any(entry.stopped_early for entry in entries)

    @property
    def has_fair_times(self) -> bool:
        """Whether `bench.speed` has timed all the trained rows side by side."""
        trained = [entry for entry in self.present.values() if entry.trainings]
        return self.board is not None and all(map(self.board.fair_seconds, trained))

    @property
    def uses_fair_times(self) -> bool:
        return not self.times_compare and self.has_fair_times

    @property
    def shows_times(self) -> bool:
        return TIME in self.question.columns

    @property
    def lacks_times(self) -> bool:
        return self.shows_times and not (self.times_compare or self.has_fair_times)

    def seconds(self, row: str) -> Summary | None:
        """Return a row's training time: its own if those of all rows compare, and otherwise its fair one."""
        entry = self.entries[row]
        if not (entry and self.board and entry.trainings):
            return None
        return Summary.of([self.board.fair_seconds(entry)]) if self.uses_fair_times else entry.train_seconds
