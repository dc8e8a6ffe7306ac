"""A paper's tables: scores, times, ticks and paired differences, with experiments side by side."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_value
from bench.core.parsing import flatten_dict
from bench.records.columns import CLEAN, DIAGNOSTICS, is_attack
from bench.records.run_status import OVERFIT
from bench.reporting.leaderboard.board import COST, TIME, WORST, BoardRow, Summary
from bench.reporting.leaderboard.footnotes import cost_notes, texts_on, time_notes, title_notes
from bench.reporting.leaderboard.intervals import Interval, paired_difference
from bench.reporting.leaderboard.table_builder import TableBuilder, cost_texts, time_unit
from bench.reporting.paper.citations import row_keys
from bench.reporting.paper.config import TableConfig
from bench.reporting.paper.queries import (
    DERIVED,
    MEMORY,
    Query,
    QueryResult,
    check_distinct_titles,
    row_title,
    split_last,
)
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.table_legend import legend
from bench.reporting.paper.tuning import TuningNotes
from bench.reporting.render.table import TICK, Cell, Table
from methods.core.objectives import PLAIN

# In `ticks`, this stands for the QUB loss, which is no setting.
QUB = "qub"
MB = 10**6
GB = 10**9


def table_queries(index: ResultIndex, table: TableConfig) -> list[Query]:
    """Return a table's query for each of its experiments, and a second if it has columns of the last checkpoint."""
    for column in table.differences:
        if split_last(column)[0] in (*DERIVED, *DIAGNOSTICS):
            raise BadInput(f"differences are taken in accuracies, and {column} is none: use one such as sa or aa")
    by_checkpoint: dict[bool, list[str]] = {False: []}
    for name, last in map(split_last, dict.fromkeys([*table.columns, *table.differences])):
        by_checkpoint.setdefault(last, []).append(name)
    for last, columns in by_checkpoint.items():
        if WORST in columns and not any(is_attack(name) for name in columns if name not in DERIVED):
            of = " of the last checkpoint" if last else ""
            raise BadInput(f"the worst case is over the table's attacks{of}, and it has none: add them to its columns")
    rows = index.rows([*table.rows, *filter(None, [table.baseline])])
    return [
        Query(experiment, rows, tuple(columns), last=last)
        for experiment in index.config.experiments_of(table)
        for last, columns in by_checkpoint.items()
    ]


class PaperTable:
    """Chooses the columns, caption and legend of one table."""

    def __init__(self, index: ResultIndex, config: TableConfig) -> None:
        self.paper = index.config
        self.config = config
        self.rows = index.rows(config.rows)
        self.all_results = [index.lookup(query) for query in table_queries(index, config)]
        self.query_results = [result for result in self.all_results if not result.query.last]  # one an experiment
        self.numbers: list[dict[str, Any]] = []  # unrounded, for its CSV
        titles = [row_title(self.query_results, row) for row in self.rows]
        check_distinct_titles("rows", titles)
        check_distinct_titles("experiments", [result.experiment_title for result in self.query_results])
        self.builder = TableBuilder(config.caption or self._caption(), titles, decimals=self.paper.common.decimals)
        self.citations = {
            title: row_keys(self.query_results, row) for title, row in zip(titles, self.rows, strict=True)
        }
        compared = [self._of_checkpoint(*each) for each in product(self.query_results, config.differences)]
        self.comparisons = sum(
            self._difference(result, row, column) is not None for result, column in compared for row in self.rows
        )

    def build(self) -> Table:
        """Return the table. Its title is the LaTeX caption, and its caption goes under it."""
        self.builder.add_notes([self._title_notes(row) + self._baseline_notes() for row in self.rows])
        for title, condition in self.config.ticks.items():
            self.builder.add(title, [TICK if self._has_component(row, condition) else "" for row in self.rows], "c")
        self.builder.end_group()
        for result in self.query_results:
            self._add_experiment(result)
            self.builder.end_group(result.experiment_title)
        if self._shares_costs:
            self._add_costs(self.query_results[0])
            self.builder.end_group()
        table = self.builder.table
        caption = legend(self.config, self.rows, self.all_results, self.comparisons)
        return replace(table, caption=caption, groups=table.groups if len(self.query_results) > 1 else [])

    def _of_checkpoint(self, result: QueryResult, typed: str) -> tuple[QueryResult, str]:
        """Return the result of the same experiment that has a column, and the column's name there."""
        column, last = split_last(typed)
        wanted = result.query.experiment, last
        return next(each for each in self.all_results if (each.query.experiment, each.query.last) == wanted), column

    def _title_notes(self, row: str) -> list[str]:
        """Return the footnotes that are about a whole row, and so stand on its title."""
        title = row_title(self.query_results, row)
        by_experiment = {}
        for result in self.query_results:
            if row in result.present:
                variant = [] if result.variant(row) in title else [f"{result.variant(row)}."]
                notes = [*variant, *TuningNotes(result).footnotes(row), *texts_on(result.warnings(row), None)]
                by_experiment[result.experiment_title] = notes
        return title_notes(by_experiment)

    def _baseline_notes(self) -> list[str]:
        """Return the footnotes of a baseline that has no line of its own."""
        baseline = self.config.baseline
        notes = self._title_notes(baseline) if baseline and baseline not in self.rows else []
        return [f"The baseline: {note}" for note in notes]

    def _cell_notes(self, result: QueryResult, row: str, name: str) -> list[str]:
        """Return the footnotes to a score. One about all of the last checkpoint stands on each of its scores."""
        warnings = result.warnings(row)
        on_title = texts_on(self._of_checkpoint(result, CLEAN)[0].warnings(row), None)
        return texts_on(warnings, name) + [text for text in texts_on(warnings, None) if text not in on_title]

    def _add_experiment(self, selected: QueryResult) -> None:
        for typed in self.config.columns:
            result, column = self._of_checkpoint(selected, typed)
            if column == TIME:
                self._add_times(result)
            elif column == MEMORY:
                self._add_memory(result)
            elif column == OVERFIT:
                self._add_overfit(result)
            elif column != COST:
                self._add_scores(result, column)
            elif not self._shares_costs:
                self._add_costs(result)
        for typed in self.config.differences:
            self._add_differences(*self._of_checkpoint(selected, typed))

    def _add_differences(self, result: QueryResult, column: str) -> None:
        baseline = self.config.baseline
        assert baseline
        self.builder.add(
            f"Δ {result.heading(column)}", [self._difference_cell(result, row, column) for row in self.rows]
        )
        name = result.columns[column]
        of_baseline = self._cell_notes(result, baseline, name)
        notes = []
        for row in self.rows:
            own = self._cell_notes(result, row, name)
            inherited = [f"The baseline: {text}" for text in of_baseline if text not in own]
            notes.append(own + inherited if self._difference(result, row, column) else [])
        self.builder.add_notes(notes)

    def _add_scores(self, result: QueryResult, column: str) -> None:
        name = result.columns.get(column, column)
        cells = self.builder.score_cells(self._board_rows(result), name, bold=len(self.rows) > 1, digits=3)
        for number, row in enumerate(self.rows):
            self._record(result, row, column, result.summary(row, column))
            if row in result.rows and not result.board_rows[row]:
                cells[number] = Cell("missing")
        self.builder.add(result.heading(column), cells)
        self.builder.add_notes([self._cell_notes(result, row, name) for row in self.rows])

    def _add_overfit(self, result: QueryResult) -> None:
        cells = []
        for row, board_row in zip(self.rows, self._board_rows(result), strict=True):
            outcomes = [run.has_overfit for run in board_row.results if run.training] if board_row else []
            self._record(result, row, OVERFIT, Summary.of(outcomes))
            cells.append(f"{sum(outcomes)}/{len(outcomes)}" if outcomes else None)
        self.builder.add(result.heading(OVERFIT), cells)

    def _add_memory(self, result: QueryResult) -> None:
        if len(devices := result.memory_devices(self.rows)) > 1:
            raise BadInput(
                f"the runs of {result.query.experiment} were trained on {' and '.join(devices)}, and memory does not "
                f"compare across devices: train them on one, or leave out the column {MEMORY}"
            )
        board_rows = self._board_rows(result)
        peaks = [
            Summary.of(training.peak_bytes for training in each.trainings) if each else None for each in board_rows
        ]
        for row, peak in zip(self.rows, peaks, strict=True):
            self._record(result, row, MEMORY, peak)
        if any(peak and peak.mean >= GB for peak in peaks):
            self.builder.add_means("Memory (GB)", peaks, ".2f", GB)
        else:
            self.builder.add_means("Memory (MB)", peaks, ".0f", MB)
        self.builder.add_notes([_memory_notes(each) if each else [] for each in board_rows])

    def _add_times(self, result: QueryResult) -> None:
        times = [result.seconds(row) for row in self.rows]
        notes: list[list[str]] = []
        for row, time in zip(self.rows, times, strict=True):
            self._record(result, row, TIME, time)
            if not time:
                notes.append([])
            elif result.uses_fair_times:
                notes.append(["Extrapolated from a few steps of every method on one device."])
            else:
                notes.append(time_notes(result.present[row], conditions_differ=not result.time_kind))
        unit, unit_seconds = time_unit(times)
        self.builder.add_means(f"Time ({unit})", times, ".2f" if unit == "h" else ".1f", unit_seconds)
        self.builder.add_notes(notes)

    def _add_costs(self, result: QueryResult) -> None:
        for row, board_row in result.present.items():
            self._record(result, row, COST, board_row.cost)
        self.builder.add_costs(self._board_rows(result))

    def _board_rows(self, result: QueryResult) -> list[BoardRow | None]:
        return [result.board_rows[row] for row in self.rows]

    @property
    def _shares_costs(self) -> bool:
        """Whether all experiments have the same costs, so that one column after them is enough."""
        columns = self.config.columns
        by_experiment = map(self._board_rows, self.query_results)
        first, *others = ((cost_texts(rows), [*map(cost_notes, rows)]) for rows in by_experiment)
        return COST in columns and len(columns) > 1 and bool(others) and all(costs == first for costs in others)

    def _difference(self, result: QueryResult, row: str, column: str, comparisons: int = 1) -> Interval | None:
        base = result.board_rows[self.config.baseline or row]
        variant = result.board_rows[row]
        if not (base and variant) or base is variant:
            return None
        return paired_difference(base, variant, result.columns[column], comparisons)

    def _difference_cell(self, result: QueryResult, row: str, column: str) -> Cell | None:
        comparisons = self.comparisons if self.config.correction == "bonferroni" else 1
        if not (interval := self._difference(result, row, column, comparisons)):
            return None
        numbers = {"mean": interval.difference, "low": interval.low, "high": interval.high}
        self.numbers.append(_cell_key(result, row, f"difference in {result.query.typed(column)}") | numbers)
        note = "One side is a single checkpoint, so the interval has only the other side's spread over seeds."
        sides = [result.present[name] for name in (row, self.config.baseline or row)]
        cell = self.builder.interval_cell(interval, [note] if any(side.spec.external for side in sides) else [])
        higher = sides[0] if interval.difference > 0 else sides[1]
        return replace(cell, bold=cell.bold and higher.is_trusted)

    def _record(self, result: QueryResult, row: str, column: str, summary: Summary | None) -> None:
        if summary:
            self.numbers.append(_cell_key(result, row, result.query.typed(column)) | vars(summary))

    def _has_component(self, row: str, condition: str) -> bool:
        """Return whether a row has a component. That is read from its records, so a tick cannot be misplaced."""
        all_settings = [_settings(result, name) for result in self.query_results for name in result.present]
        known = dict.fromkeys(key for settings in all_settings for key in settings)
        key, equals, value = (part.strip() for part in condition.partition("="))
        if all_settings and key not in known:
            raise BadInput(f"a tick has an {unknown_name_error('setting', key, known)}")
        found = set()
        for result in self.query_results:
            if row in result.present:
                own = _settings(result, row).get(key)
                found.add(_equals_text(own, value) if equals else bool(own))
        if len(found) > 1:
            raise BadInput(f"{row} has {condition} in only some experiments: give each its own ablation table")
        return True in found

    def _caption(self) -> str:
        where = f" ({self.query_results[0].experiment_title})" if len(self.query_results) == 1 else ""
        if self.config.ticks:
            return f"Ablation{where}."
        if not self.config.columns:
            return f"Paired differences in accuracy{where}."
        return f"Accuracy{' and training time' if TIME in self.config.columns else ''}{where}."


def _memory_notes(board_row: BoardRow) -> list[str]:
    known = sum(training.peak_bytes is not None for training in board_row.trainings)
    processes = board_row.spec.recipe.train.processes
    notes = [f"From {known} of {len(board_row.trainings)} seeds."] if 0 < known < len(board_row.trainings) else []
    return [*notes, f"Of one of its {processes} processes."] if known and processes > 1 else notes


def _settings(result: QueryResult, row: str) -> dict[str, Any]:
    spec = result.present[row].spec
    if spec.external:
        return {}
    train = flatten_dict(spec.recipe.model_dump(mode="json", include={"train"}))
    return result.rows[row].settings | spec.row.settings | train | {QUB: spec.row.objective != PLAIN}


def _equals_text(value: object, text: str) -> bool:
    """Return whether the text is that value, however a number is spelt."""
    with suppress(ValueError):
        return value == float(text)
    return format_value(value).lower() == text.lower()


def _cell_key(result: QueryResult, row: str, column: str) -> dict[str, Any]:
    return {"experiment": result.query.experiment, "row": row, "title": result.titles[row], "column": column}
