"""A paper's tables: scores, times, ticks and paired differences, with experiments side by side."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bench.core.errors import BadInput, unknown
from bench.core.formatting import count, show_value
from bench.core.parsing import flattened
from bench.records.columns import CLEAN, DIAGNOSTICS, is_attack
from bench.reporting.leaderboard.board import WORST, Summary
from bench.reporting.leaderboard.captions import time_notes
from bench.reporting.leaderboard.intervals import Interval, paired_difference
from bench.reporting.leaderboard.tables import time_unit
from bench.reporting.paper.config import PaperConfig, TableConfig
from bench.reporting.paper.queries import COST, DERIVED, TIME, Query, QueryResult
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.titles import experiment_title, heading, refuse_namesakes
from bench.reporting.render.table import NOTHING, TICK, Cell, Table
from methods.core.objectives import PLAIN

# In `ticks`, this stands for the QUB loss, which is no setting.
QUB = "qub"


@dataclass(frozen=True)
class BuiltTable:
    table: Table  # its title is the caption, and its caption says how to read the cells
    numbers: list[dict[str, Any]]


def table_questions(evidence: ResultIndex, table: TableConfig) -> list[Query]:
    """Return what a table needs of each of its experiments."""
    for column in table.differences:
        if column in (*DERIVED, *DIAGNOSTICS):
            raise BadInput(f"differences are taken in accuracies, and {column} is none: use one such as sa or aa")
    if WORST in table.columns and not any(is_attack(name) for name in table.columns if name not in DERIVED):
        raise BadInput("the worst case is over the table's attacks, and it has none: add them to its columns")
    rows = evidence.rows([*table.rows, *filter(None, [table.baseline])])
    columns = tuple(dict.fromkeys([*table.columns, *table.differences]))
    return [Query(experiment, rows, columns) for experiment in evidence.outline.experiments_of(table)]


def build_table(evidence: ResultIndex, asked: TableConfig) -> BuiltTable:
    """Return a table, and its numbers with all their digits."""
    answers = [evidence.answer(question) for question in table_questions(evidence, asked)]
    return _Builder(evidence.outline, asked, evidence.rows(asked.rows), answers).build()


class _Builder:
    """A table in the making, a column at a time."""

    def __init__(
        self, outline: PaperConfig, asked: TableConfig, rows: tuple[str, ...], answers: list[QueryResult]
    ) -> None:
        self.outline = outline
        self.asked = asked
        self.rows = rows
        self.answers = answers
        self.style = f".{outline.common.decimals}f"
        self.table = Table(asked.caption or self._caption(), [], rows=[[] for _ in rows])
        self.numbers: list[dict[str, Any]] = []
        pairs = [
            self._difference(answer, row, column, 1)
            for answer in answers
            for row in rows
            for column in asked.differences
        ]
        self.intervals = [interval for interval in pairs if interval]

    def build(self) -> BuiltTable:
        refuse_namesakes("rows", [self._title(row) for row in self.rows])
        refuse_namesakes("experiments", [experiment_title(self.outline, answer) for answer in self.answers])
        self._add("Method", [Cell(self._title(row)) for row in self.rows], "l")
        for title, condition in self.asked.ticks.items():
            self._add(title, [TICK if self._has(row, condition) else Cell("") for row in self.rows], "c")
        groups = [("", len(self.table.header))]
        for answer in self.answers:
            before = len(self.table.header)
            self._add_experiment(answer)
            groups.append((experiment_title(self.outline, answer), len(self.table.header) - before))
        if self._shares_costs:
            self._add_costs(self.answers[0])
            groups.append(("", 1))
        if len(self.answers) > 1:
            self.table.groups = groups
        self.table.caption = self._legend()
        return BuiltTable(self.table, self.numbers)

    def _add(self, title: str, cells: list[Cell], alignment: str = "r") -> None:
        self.table.header.append(title)
        self.table.alignments += alignment
        for row, cell in zip(self.table.rows, cells, strict=True):
            row.append(cell)

    def _add_experiment(self, answer: QueryResult) -> None:
        # A row's warnings stand on its last score, or failing that in its first column.
        marked = len(self.table.header)
        for column in self.asked.columns:
            if column == TIME:
                self._add_times(answer)
            elif column != COST:
                marked = len(self.table.header)
                self._add_scores(answer, column)
            elif not self._shares_costs:
                self._add_costs(answer)
        for column in self.asked.differences:
            cells = [self._difference_cell(answer, row, column) for row in self.rows]
            self._add(f"Δ {heading(self.outline, answer, column)}", cells)
        for row, cells in zip(self.rows, self.table.rows, strict=True):
            notes = answer.warnings(row)
            if self.asked.baseline and self.asked.baseline not in self.rows:
                notes += [f"The baseline: {note}" for note in answer.warnings(self.asked.baseline)]
            cell = cells[marked]
            cells[marked] = Cell(cell.text, cell.bold, cell.notes + self.table.note(notes))

    def _add_scores(self, answer: QueryResult, column: str) -> None:
        summaries = {row: answer.summary(row, column) for row in self.rows}
        is_accuracy = column not in DIAGNOSTICS
        best = max((summary.mean for summary in summaries.values() if summary), default=0)
        cells = []
        for row, summary in summaries.items():
            self._record(answer, row, column, summary)
            if summary:
                is_best = (
                    is_accuracy and len(self.rows) > 1 and f"{summary.mean:{self.style}}" == f"{best:{self.style}}"
                )
                cells.append(Cell(summary.shown(self.style if is_accuracy else ".3g"), is_best))
            else:
                cells.append(self._gap(answer, row))
        self._add(heading(self.outline, answer, column), cells)

    def _add_times(self, answer: QueryResult) -> None:
        times = {row: answer.seconds(row) for row in self.rows}
        unit, length = time_unit(max((time.mean for time in times.values() if time), default=0))
        cells = []
        for row, time in times.items():
            self._record(answer, row, TIME, time)
            entry = answer.entries[row]
            if not (time and entry):
                cells.append(NOTHING)
                continue
            notes = time_notes(entry, conditions_differ=not answer.times_compare)
            if answer.uses_fair_times:
                notes = ["Extrapolated from a few steps of every row on one device."]
            cells.append(Cell(f"{time.mean / length:.{2 if unit == 'h' else 1}f}", notes=self.table.note(notes)))
        self._add(f"Time ({unit})", cells)

    def _add_costs(self, answer: QueryResult) -> None:
        for row, entry in answer.present.items():
            self._record(answer, row, COST, entry.cost)
        self._add("Cost", self._costs(answer))

    def _costs(self, answer: QueryResult) -> list[Cell]:
        costs = {row: entry.cost for row, entry in answer.present.items()}
        return [Cell(f"{cost.mean:.3g}") if (cost := costs.get(row)) else NOTHING for row in self.rows]

    @property
    def _shares_costs(self) -> bool:
        """Whether one column of costs, after all the experiments, serves for each of them."""
        is_beside_others = COST in self.asked.columns and len(self.asked.columns) > 1 and len(self.answers) > 1
        return is_beside_others and all(self._costs(answer) == self._costs(self.answers[0]) for answer in self.answers)

    def _gap(self, answer: QueryResult, row: str) -> Cell:
        return Cell("missing") if self.outline.grid_name(row, answer.question.experiment) else NOTHING

    def _difference(self, answer: QueryResult, row: str, column: str, comparisons: int) -> Interval | None:
        base = answer.entries[self.asked.baseline or row]
        entry = answer.entries[row]
        if not (base and entry) or base is entry:
            return None
        return paired_difference(base, entry, answer.columns[column], comparisons)

    def _difference_cell(self, answer: QueryResult, row: str, column: str) -> Cell:
        comparisons = len(self.intervals) if self.asked.correction == "bonferroni" else 1
        interval = self._difference(answer, row, column, comparisons)
        if interval is None:
            return NOTHING
        numbers = {"mean": interval.difference, "low": interval.low, "high": interval.high}
        self.numbers.append(self._place(answer, row, f"difference in {column}") | numbers)
        style = f"+z{self.style}"
        if interval.low is None:
            tie = "All seeds gave the same difference, which leaves no interval."
            return Cell(f"{interval.difference:{style}}", notes=self.table.note([tie]))
        notes = []
        if interval.over == "images":
            notes.append("One pair of runs: the interval is over images, and ignores training noise.")
        elif any(answer.present[name].results[0].spec.external for name in (row, self.asked.baseline or row)):
            notes.append(
                "One side is a single checkpoint, so the interval has only the other side's spread over seeds."
            )
        text = f"{interval.difference:{style}} ({interval.low:{style}}, {interval.high:{style}})"
        return Cell(text, interval.excludes_zero, self.table.note(notes))

    def _record(self, answer: QueryResult, row: str, column: str, summary: Summary | None) -> None:
        if summary:
            self.numbers.append(self._place(answer, row, column) | vars(summary))

    def _place(self, answer: QueryResult, row: str, column: str) -> dict[str, Any]:
        return {"experiment": answer.question.experiment, "row": row, "column": column}

    def _title(self, row: str) -> str:
        """Return a row's title, from an experiment that has the row if there is one."""
        having = [answer for answer in self.answers if answer.entries[row]]
        return (having or self.answers)[0].titles[row]

    def _has(self, row: str, condition: str) -> bool:
        """Return whether a row has a component. That is read from its records, so a tick cannot be misplaced."""
        everyone = [_settings(answer, name) for answer in self.answers for name in answer.present]
        known = dict.fromkeys(key for settings in everyone for key in settings)
        key, equals, value = (part.strip() for part in condition.partition("="))
        if everyone and key not in known:
            raise BadInput(f"a tick has an {unknown('setting', key, known)}")
        found = set()
        for answer in self.answers:
            if row in answer.present:
                own = _settings(answer, row).get(key)
                found.add(_is_written(own, value) if equals else bool(own))
        if len(found) > 1:
            raise BadInput(f"{row} has {condition} in only some experiments: give each its own ablation table")
        return True in found

    def _caption(self) -> str:
        where = f" ({experiment_title(self.outline, self.answers[0])})" if len(self.answers) == 1 else ""
        if self.asked.ticks:
            return f"Ablation{where}."
        if not self.asked.columns:
            return f"Paired differences in accuracy{where}."
        return f"Accuracy{' and training time' if TIME in self.asked.columns else ''}{where}."

    def _legend(self) -> list[str]:
        """Return the sentences that say how to read the cells."""
        seeds = sorted({len(set(answer.protocol.settings.seeds)) for answer in self.answers})
        over = " or ".join([*map(str, seeds[:-1]), count(seeds[-1], "seed")])
        legend = []
        if any(column not in (TIME, COST, *DIAGNOSTICS) for column in self.asked.columns):
            spread = f"mean ± standard deviation over {over}" if seeds[-1] > 1 else "one seed"
            legend.append(f"Accuracy in percent, {spread}, with the highest in bold.")
        legend += self._smaller_sets()
        if WORST in self.asked.columns:
            legend.append("Worst: the images that survive all of the table's attacks.")
        if COST in self.asked.columns:
            legend.append("Cost: forward-equivalent passes per image and epoch.")
        if self.asked.baseline:
            interval = "95% t interval" if seeds[-1] > 1 else "95% interval"
            correction = "not corrected for the number of comparisons"
            if self.asked.correction == "bonferroni":
                correction = f"Bonferroni-corrected for {count(len(self.intervals), 'comparison')}"
            legend.append(
                f"Δ: points above {self._title(self.asked.baseline)}, paired over {over}, with a {interval}, "
                f"{correction}; in bold if that excludes 0."
            )
        return legend

    def _smaller_sets(self) -> list[str]:
        """Return a sentence on each column with fewer images than the clean one, which it may therefore exceed."""
        sentences = []
        for answer in self.answers:
            sizes = {typed: answer.board.columns[name].size for typed, name in answer.columns.items() if answer.board}
            where = f" for {experiment_title(self.outline, answer)}" if len(self.answers) > 1 else ""
            for column, size in sizes.items():
                if size < sizes[CLEAN]:
                    title = heading(self.outline, answer, column)
                    sentences.append(f"{title} is on the first {size:,} of the {sizes[CLEAN]:,} images{where}.")
        return sentences


def _settings(answer: QueryResult, row: str) -> dict[str, Any]:
    spec = answer.present[row].results[0].spec
    if spec.external:
        return {}
    train = flattened(spec.recipe.model_dump(mode="json", include={"train"}))
    return answer.settings[row] | spec.row.settings | train | {QUB: spec.row.objective != PLAIN}


def _is_written(value: object, text: str) -> bool:
    """Return whether the text is that value, however a number is spelt."""
    with suppress(ValueError):
        return value == float(text)
    return show_value(value).lower() == text.lower()
