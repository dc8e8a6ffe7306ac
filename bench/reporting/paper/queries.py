"""Queries for the results that a paper's tables and figures show, and the titles that go with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench.core.config import OWN_PREFIX, variant_title
from bench.core.errors import BadInput
from bench.core.migrate import method_baseline
from bench.core.references import is_file_reference, without_folder
from bench.data.catalog import CATALOG
from bench.planning.protocol import LoadedProtocol
from bench.records.columns import column_title
from bench.records.run_status import OVERFIT
from bench.records.specs import Row
from bench.records.tuning import Tuned
from bench.reporting.leaderboard.board import COST, FAIR_TIME, TIME, WORST, Board, BoardRow, Summary
from bench.reporting.leaderboard.captions import mixed_harnesses
from bench.reporting.leaderboard.footnotes import Note, row_warnings
from bench.reporting.paper.config import PaperConfig

MEMORY = "memory"
# After a column's name, this asks for the last checkpoint.
LAST = "_last"
OUTDATED = "Outdated: the method's code has changed since these runs."
# The columns that are about training, and so about no checkpoint.
RESOURCES = (TIME, COST, MEMORY)
# The columns that no attack fills.
DERIVED = (*RESOURCES, WORST, OVERFIT)
DATA = {name: dataset.title for name, dataset in CATALOG.items()} | {"./imagenet100": "ImageNet-100"}
MODELS = {"resnet18": "ResNet-18", "preact-resnet18": "PreActResNet-18", "vit-tiny": "ViT-Ti/4"}


@dataclass(frozen=True)
class Query:
    """Some rows of one experiment, in some columns. Both are as the author has typed them, less any LAST."""

    experiment: str
    rows: tuple[str, ...]
    columns: tuple[str, ...] = ()
    swept: tuple[str, str] | None = None  # a key, and its value at this point of a sweep
    last: bool = False  # whether its scores are of the last checkpoint, whatever the experiment scores

    def typed(self, column: str) -> str:
        """Return one of its columns as a paper's file names it."""
        return column + LAST if self.last and column not in RESOURCES else column


@dataclass(frozen=True)
class Launch:
    """The runs of one row that a query needs, in the terms of `bench.run`."""

    protocol: str  # a packaged one's name, or a path
    assignments: tuple[str, ...]
    swept: tuple[str, str] | None
    seeds: tuple[int, ...] = ()
    row: str = ""
    scores: frozenset[str] = frozenset()
    is_done: bool = False
    is_outdated: bool = False  # trained with other code than the method has now
    results_dirs: tuple[Path | None, ...] = ()  # the results folder of each seed's run, if it has one

    def by_folder(self, default: Path) -> list["Launch"]:
        """Return a launch for each results folder that has some of its seeds. New ones go in the `default` folder."""
        seeds: dict[Path, list[int]] = {}
        for seed, folder in zip(self.seeds, self.results_dirs, strict=True):
            seeds.setdefault(folder or default, []).append(seed)
        return [replace(self, seeds=tuple(own), results_dirs=(folder,)) for folder, own in seeds.items()]


@dataclass(frozen=True)
class QueryResult:
    """The records for a query. Its board has the query's rows and seeds alone, and is None if it has no runs."""

    config: PaperConfig
    query: Query
    protocol: LoadedProtocol
    board: Board | None
    board_rows: dict[str, BoardRow | None]  # by the author's name for the row; None if there are no runs of it
    titles: dict[str, str]  # of the rows, by the same names
    bare_titles: dict[str, str]  # the same, without the names of variants
    rows: dict[str, Row]  # as they are defined now; a run lacks the settings that its method gained later
    columns: dict[str, str]  # the board's name for each column of scores, by the author's
    launches: list[Launch]
    files: list[Path]  # the user's own protocol, model and attack files

    @property
    def present(self) -> dict[str, BoardRow]:
        """The rows that have runs."""
        return {name: board_row for name, board_row in self.board_rows.items() if board_row}

    @property
    def tuned(self) -> dict[str, Tuned]:
        """The search behind each row that has one.

        It comes from the protocol. A run's own record depends on which launch came first, since a tuned row whose
        defaults won has the same runs as the untuned one.
        """
        return {name: row.tuned for name, row in self.rows.items() if row.tuned}

    def tuned_keys(self, row: str) -> set[str]:
        """Return the settings in which a row has the values that its search chose."""
        tuned = self.tuned.get(row)
        return tuned.chosen.keys() - tuned.changed_since if tuned else set()

    def swept_setting(self, row: str) -> str:
        """Return the swept key as a row's own settings name it, or nothing if this is no point of a sweep."""
        key = self.query.swept[0] if self.query.swept else ""
        return key.split(".", 2)[2] if key.startswith(f"methods.{self.rows[row].method}.") else key

    @property
    def experiment_title(self) -> str:
        """The author's title for the experiment, or else its data and model."""
        settings = self.protocol.settings
        parts = {"data.name": data_title(settings.data.name), "model.name": model_title(settings.model.name)}
        if self.query.swept:
            parts.pop(self.query.swept[0], None)  # its value is that of one point only
        return self.config.experiments[self.query.experiment].title or ", ".join(parts.values())

    @property
    def swept_value(self) -> str:
        """The value of the swept key that the runs had. A number of images is cut to what the data has."""
        key, value = self.query.swept or ("", "")
        if not self.board:
            return value
        recipe, data = self.board.spec.shared, self.board.spec.data
        if key == "data.train_size":
            return str(recipe.data.train_size or data.train_images - recipe.select.not_trained_on)
        if key == "select.size":
            return str(recipe.select.validation_size(data.test_images))
        return value

    @property
    def mixed_harnesses(self) -> str:
        """Sentences on any mixture of the harness's versions among the runs and the scores that are shown."""
        return mixed_harnesses(self.board.with_columns(self.columns.values())) if self.board else ""

    def variant(self, row: str) -> str:
        """Return what a row's version of its method is called, or nothing if it is the authors' own."""
        variant = self.rows[row].variant if row in self.rows else None
        return variant_title(variant) if variant else ""

    def is_outdated(self, row: str) -> bool:
        """Return whether a row was trained with other code than its method has now."""
        return row in self.rows and any(each.is_outdated for each in self.launches if each.row == self.rows[row].name)

    def heading(self, column: str) -> str:
        """Return the heading of one of the query's columns. It says if that is of the last checkpoint."""
        if not self.query.last:
            return self.score_title(column)
        if column + LAST in self.config.common.headings:
            return self._title(column, column + LAST)
        return f"{self.score_title(column)} (last)"

    def score_title(self, column: str) -> str:
        """Return what the paper calls the score in one of the query's columns, of whichever checkpoint."""
        return self._title(column, column)

    def _title(self, column: str, key_in_headings: str) -> str:
        name = self.columns.get(column, column)
        default = self.board.title(name) if self.board else column_title(name)
        if name in DERIVED:
            default = name.capitalize()
        own = self.config.common.headings.get(key_in_headings, default)
        if own.lower() in ("aa", "autoattack") and default != column_title("aa"):
            raise BadInput(f"{default} is not all of AutoAttack, so it cannot be headed {own}: change it in [headings]")
        return own

    def summary(self, row: str, column: str) -> Summary | None:
        """Return a score over a row's seeds, or None if there is none."""
        board_row = self.board_rows[row]
        return board_row.summary(self.columns.get(column, column)) if board_row else None

    def memory_devices(self, rows: Sequence[str]) -> list[str]:
        """Return the devices on which these rows' memory was measured."""
        trainings = [training for name, each in self.present.items() if name in rows for training in each.trainings]
        return sorted({part.device for training in trainings if training.peak_bytes for part in training.slices})

    def warnings(self, row: str) -> list[Note]:
        """Return the footnotes that bear on how far a row's scores can be trusted."""
        board_row = self.board_rows[row]
        if not (board_row and self.board):
            return []
        notes = row_warnings(board_row, self.board, list(self.columns.values()))
        shown = {self.columns.get(typed) for typed in self.query.columns}
        notes = [note if note.column in shown else Note(note.text) for note in notes]
        wanted = len(set(self.protocol.settings.seeds))
        if 0 < len(board_row.seeds) < wanted:
            notes.insert(0, Note(f"Only {len(board_row.seeds)} of {wanted} seeds."))
        if self.is_outdated(row):
            notes.insert(0, Note(OUTDATED))
        # AutoAttack follows each warning with lines of advice.
        short = [Note(re.sub(r"(AutoAttack warns: .*?)[.!] .*", r"\1.", text), column) for text, column in notes]
        return list(dict.fromkeys(short))

    @property
    def time_kind(self) -> str | None:
        """Which of its rows' times compare, as `Board.time_kind` says."""
        return self.board.time_kind(self.present.values()) if self.board else TIME

    @property
    def uses_fair_times(self) -> bool:
        return self.time_kind == FAIR_TIME

    @property
    def shows_times(self) -> bool:
        return TIME in self.query.columns

    @property
    def lacks_times(self) -> bool:
        return self.shows_times and not self.time_kind

    def seconds(self, row: str) -> Summary | None:
        """Return a row's training time: its own if those of all rows compare, and otherwise its fair one."""
        board_row = self.board_rows[row]
        if not (board_row and self.board and board_row.trainings):
            return None
        return self.board.seconds(board_row, self.time_kind)


# Each result, with the LaTeX label of the table or figure that shows it.
Shown = Sequence[tuple[str, QueryResult]]


def split_last(column: str) -> tuple[str, bool]:
    """Return a column without LAST, and whether it had that. A function of the user's may have such a name itself."""
    if not column.endswith(LAST) or is_file_reference(column):
        return column, False
    name = column.removesuffix(LAST)
    if name in RESOURCES:
        raise BadInput(f"{name} is the same for every checkpoint: write it without {LAST}")
    return name, True


def is_plugin(row: Row) -> bool:
    """Return whether a row's method is not a packaged one, and so is the work of this paper's author."""
    return method_baseline(row.method, row.built_in) is None


def row_title(query_results: Sequence[QueryResult], row: str) -> str:
    """Return one title for a row in several results. It names a variant if the row is that in all of them."""
    having = [result for result in query_results if row in result.rows or result.board_rows[row]] or query_results
    is_mixed = len({result.variant(row) for result in having}) > 1
    return having[0].bare_titles[row] if is_mixed else having[0].titles[row]


def data_title(name: str) -> str:
    """Return the usual spelling of a data set's name, or the name of the user's own file."""
    return DATA.get(name) or name.removeprefix(OWN_PREFIX).rpartition("/")[2]


def model_title(name: str) -> str:
    """Return the usual spelling of a model's name."""
    return name.upper() if name.startswith("wrn-") else MODELS.get(name, without_folder(name))


def check_distinct_titles(kind: str, titles: list[str]) -> None:
    """Refuse rows or experiments that a reader could not tell apart."""
    for title in titles:
        if titles.count(title) > 1:
            raise BadInput(f"two of its {kind} would both be called {title!r}: give each a title of its own")
