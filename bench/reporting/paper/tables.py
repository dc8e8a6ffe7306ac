"""A paper's tables: scores, times, ticks and paired differences, with experiments side by side."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_value, pluralize
from bench.core.parsing import flatten_dict
from bench.records.columns import CLEAN, DIAGNOSTICS, is_attack
from bench.reporting.leaderboard.board import WORST, BoardRow, Summary
from bench.reporting.leaderboard.captions import SPLITS, cost_notes, cost_unit, texts_on, time_notes, title_notes
from bench.reporting.leaderboard.intervals import Interval, paired_difference
from bench.reporting.leaderboard.table_builder import TableBuilder, cost_texts, time_unit
from bench.reporting.paper.config import TableConfig
from bench.reporting.paper.queries import COST, DERIVED, TIME, Query, QueryResult, check_distinct_titles, row_title
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.render.table import TICK, Cell, Table
from methods.core.objectives import PLAIN

# In `ticks`, this stands for the QUB loss, which is no setting.
QUB = "qub"


def table_queries(index: ResultIndex, table: TableConfig) -> list[Query]:
    """Return a table's query for each of its experiments."""
    for column in table.differences:
        if column in (*DERIVED, *DIAGNOSTICS):
            raise BadInput(f"differences are taken in accuracies, and {column} is none: use one such as sa or aa")
    if WORST in table.columns and not any(is_attack(name) for name in table.columns if name not in DERIVED):
        raise BadInput("the worst case is over the table's attacks, and it has none: add them to its columns")
    rows = index.rows([*table.rows, *filter(None, [table.baseline])])
    columns = tuple(dict.fromkeys([*table.columns, *table.differences]))
    return [Query(experiment, rows, columns) for experiment in index.config.experiments_of(table)]


def build_table(index: ResultIndex, config: TableConfig) -> tuple[Table, list[dict[str, Any]]]:
    """Return a table and its unrounded numbers. Its title is the LaTeX caption, and its caption goes under it."""
    table = _PaperTable(index, config)
    return table.build(), table.numbers


class _PaperTable:
    """Chooses the columns, caption and legend of one table."""

    def __init__(self, index: ResultIndex, config: TableConfig) -> None:
        self.paper = index.config
        self.config = config
        self.rows = index.rows(config.rows)
        self.query_results = [index.lookup(query) for query in table_queries(index, config)]
        self.numbers: list[dict[str, Any]] = []
        titles = [row_title(self.query_results, row) for row in self.rows]
        check_distinct_titles("rows", titles)
        check_distinct_titles("experiments", [result.experiment_title for result in self.query_results])
        self.builder = TableBuilder(config.caption or self._caption(), titles, decimals=self.paper.common.decimals)
        differences = product(self.query_results, self.rows, config.differences)
        self.comparisons = sum(self._difference(result, row, column) is not None for result, row, column in differences)

    def build(self) -> Table:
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
        return replace(table, caption=self._legend(), groups=table.groups if len(self.query_results) > 1 else [])

    def _title_notes(self, row: str) -> list[str]:
        """Return the footnotes that are about a whole row, and so stand on its title."""
        title = row_title(self.query_results, row)
        by_experiment = {}
        for result in self.query_results:
            if row in result.present:
                variant = [] if result.variant(row) in title else [f"{result.variant(row)}."]
                by_experiment[result.experiment_title] = variant + texts_on(result.warnings(row), None)
        return title_notes(by_experiment)

    def _baseline_notes(self) -> list[str]:
        """Return the footnotes of a baseline that has no line of its own."""
        baseline = self.config.baseline
        notes = self._title_notes(baseline) if baseline and baseline not in self.rows else []
        return [f"The baseline: {note}" for note in notes]

    def _add_experiment(self, result: QueryResult) -> None:
        for column in self.config.columns:
            if column == TIME:
                self._add_times(result)
            elif column != COST:
                self._add_scores(result, column)
            elif not self._shares_costs:
                self._add_costs(result)
        for column in self.config.differences:
            self._add_differences(result, column)

    def _add_differences(self, result: QueryResult, column: str) -> None:
        baseline = self.config.baseline
        assert baseline
        self.builder.add(
            f"Δ {result.heading(column)}", [self._difference_cell(result, row, column) for row in self.rows]
        )
        name = result.columns[column]
        of_baseline = texts_on(result.warnings(baseline), name)
        notes = []
        for row in self.rows:
            own = texts_on(result.warnings(row), name)
            inherited = [f"The baseline: {text}" for text in of_baseline if text not in own]
            notes.append(own + inherited if self._difference(result, row, column) else [])
        self.builder.add_notes(notes)

    def _add_scores(self, result: QueryResult, column: str) -> None:
        name = result.columns.get(column, column)
        cells = self.builder.score_cells(self._board_rows(result), name, bold=len(self.rows) > 1, digits=3)
        for number, row in enumerate(self.rows):
            self._record(result, row, column, result.summary(row, column))
            if row not in result.present and self.paper.grid_name(row, result.query.experiment):
                cells[number] = Cell("missing")
        self.builder.add(result.heading(column), cells)
        self.builder.add_notes([texts_on(result.warnings(row), name) for row in self.rows])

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
                notes.append(time_notes(result.present[row], conditions_differ=not result.times_are_comparable))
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
        self.numbers.append(_cell_key(result, row, f"difference in {column}") | numbers)
        note = "One side is a single checkpoint, so the interval has only the other side's spread over seeds."
        has_external = any(result.present[name].spec.external for name in (row, self.config.baseline or row))
        return self.builder.interval_cell(interval, [note] if has_external else [])

    def _record(self, result: QueryResult, row: str, column: str, summary: Summary | None) -> None:
        if summary:
            self.numbers.append(_cell_key(result, row, column) | vars(summary))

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

    def _legend(self) -> list[str]:
        """Return the sentences that say how to read the cells."""
        seeds = sorted({len(set(result.protocol.settings.seeds)) for result in self.query_results})
        over = " or ".join([*map(str, seeds[:-1]), pluralize(seeds[-1], "seed")])
        legend = []
        if any(column not in (TIME, COST, *DIAGNOSTICS) for column in self.config.columns):
            spread = f"mean ± standard deviation over {over}" if seeds[-1] > 1 else "one seed"
            legend.append(f"Accuracy in percent, {spread}, with the highest in bold.")
        legend += title_notes({result.experiment_title: _provenance(result) for result in self.query_results})
        legend += self._subset_notes()
        if WORST in self.config.columns:
            legend.append("Worst: the images that are robust to all of the table's attacks.")
        if COST in self.config.columns:
            unit = cost_unit(board_row for result in self.query_results for board_row in result.present.values())
            legend.append(f"Cost: forward-equivalent passes {unit}.")
        if self.config.baseline:
            interval = "95% t interval" if seeds[-1] > 1 else "95% interval"
            correction = "not corrected for the number of comparisons"
            if self.config.correction == "bonferroni":
                correction = f"Bonferroni-corrected for {pluralize(self.comparisons, 'comparison')}"
            baseline = row_title(self.query_results, self.config.baseline)
            legend.append(
                f"Δ: points above {baseline}, paired over {over}, with a {interval}, "
                f"{correction}; in bold if that excludes 0."
            )
        return legend

    def _subset_notes(self) -> list[str]:
        """Return a sentence on each column with fewer images than the clean one, which it may therefore exceed."""
        sentences = []
        for result in self.query_results:
            sizes = {typed: result.board.columns[name].size for typed, name in result.columns.items() if result.board}
            if result.board and WORST in self.config.columns:
                sizes[WORST] = min(size for typed, size in sizes.items() if is_attack(result.columns[typed]))
            where = f" for {result.experiment_title}" if len(self.query_results) > 1 else ""
            for column, size in sizes.items():
                if size < sizes[CLEAN]:
                    title = result.heading(column)
                    sentences.append(f"{title} is on the first {size:,} of the {sizes[CLEAN]:,} images{where}.")
        return sentences


def _provenance(result: QueryResult) -> list[str]:
    """Return sentences on scores that are not of the whole test set, or not of one version of the harness."""
    if not result.board:
        return []
    clean = result.board.columns[CLEAN]
    available = result.board.spec.data.test_images
    sentences = []
    if clean.split != "test":
        sentences.append(f"Scores are on {clean.size:,} {SPLITS[clean.split]} images.")
    elif clean.size < available:
        sentences.append(f"Scores are on {clean.size:,} of the {available:,} test images.")
    return [*sentences, *filter(None, [result.mixed_harnesses])]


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
