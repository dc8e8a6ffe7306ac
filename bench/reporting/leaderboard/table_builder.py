"""The builder behind the tables of leaderboards and of papers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from bench.records.columns import DIAGNOSTICS
from bench.reporting.leaderboard.board import BoardRow, Summary
from bench.reporting.leaderboard.footnotes import cost_notes
from bench.reporting.leaderboard.intervals import Interval
from bench.reporting.render.table import NOTHING, Cell, Table


class TableBuilder:
    """Builds `table` from left to right. Each argument that is a sequence has one item for each row."""

    def __init__(self, title: str, methods: Sequence[str], caption: Iterable[str] = (), decimals: int = 2) -> None:
        """Start with the column of `methods`, which are the rows' titles. `decimals` are those of accuracies."""
        self.table = Table(title, ["Method"], list(caption), [[Cell(method)] for method in methods], alignments="l")
        self._decimals = decimals
        self._style = f".{decimals}f"

    def add(self, title: str, cells: Sequence[Cell | str | None], alignment: str = "r") -> None:
        """Add a column. None is shown as a dash."""
        self.table.header.append(title)
        self.table.alignments += alignment
        for line, cell in zip(self.table.rows, cells, strict=True):
            line.append(Cell(cell) if isinstance(cell, str) else cell or NOTHING)

    def add_first(self, title: str, texts: Sequence[str]) -> None:
        """Add a column before all others."""
        self.table.header.insert(0, title)
        self.table.alignments = "r" + self.table.alignments
        for line, text in zip(self.table.rows, texts, strict=True):
            line.insert(0, Cell(text))

    def add_notes(self, notes: Sequence[Iterable[str]], column: int = -1) -> None:
        """Add footnotes to the cells of a column, by default the latest."""
        for line, texts in zip(self.table.rows, notes, strict=True):
            line[column] = replace(line[column], notes=line[column].notes + self.table.note(texts))

    def end_group(self, title: str = "") -> None:
        """Put one heading over the columns that were added since the last group."""
        grouped = sum(width for _, width in self.table.groups)
        self.table.groups.append((title, len(self.table.header) - grouped))

    def add_means(self, title: str, summaries: Sequence[Summary | None], style: str, unit: float = 1) -> None:
        """Add a column of means, in multiples of `unit`. `style` is a format such as ".2f"."""
        self.add(title, [f"{summary.mean / unit:{style}}" if summary else None for summary in summaries])

    def add_costs(self, rows: Sequence[BoardRow | None]) -> None:
        """Add the column of costs."""
        self.add("Cost", cost_texts(rows))
        self.add_notes([cost_notes(row) for row in rows])

    def score_cells(
        self,
        rows: Sequence[BoardRow | None],
        column: str,
        *,
        bold: bool = True,
        digits: int = 4,
        rivals: Sequence[BoardRow | None] | None = None,
    ) -> list[Cell]:
        """Return each row's mean ± sd, with the best accuracy in `bold`.

        A diagnostic has significant `digits`. `rivals` is as in `are_best`, and by default is `rows`.
        """
        is_accuracy = column not in DIAGNOSTICS
        style = self._style if is_accuracy else f".{digits}g"
        summaries = [row.summary(column) if row else None for row in rows]
        cells = []
        for row, summary, is_best in zip(rows, summaries, are_best(rivals or rows, summaries, style), strict=True):
            if not row or not row.was_asked(column):
                cells.append(NOTHING)
            elif not summary:
                has_failed = any(result.has_failed_in([column]) for result in row.results)
                cells.append(Cell("failed" if has_failed else "missing"))
            else:
                runs = len(row.results)
                notes = [f"From {summary.seeds} of {runs} seeds."] if summary.seeds < runs else []
                cells.append(Cell(summary.shown(style), bold and is_accuracy and is_best, self.table.note(notes)))
        return cells

    def interval_cell(self, interval: Interval, notes: Iterable[str]) -> Cell:
        """Return a difference with its interval, in bold if that excludes 0. `notes` are for an interval over seeds."""
        if interval.low is None or interval.is_wider_than_scale:
            return self.difference_cell(interval)
        if interval.over == "images":
            notes = [f"One pair of runs: the interval is over {interval.pairs:,} images, and ignores training noise."]
        return replace(self.difference_cell(interval), notes=self.table.note(notes))

    def difference_cell(self, interval: Interval) -> Cell:
        """Return a difference with its interval, or with a footnote on why it has none."""
        difference = f"{interval.difference:+z{self._style}}"
        if interval.low is None or interval.high is None:
            why = f"All {interval.pairs} seeds gave the same difference, which leaves no interval."
        elif interval.is_wider_than_scale:
            why = "The seeds disagree so much that the interval is wider than the whole scale."
        else:
            return Cell(f"{difference} ({self._end(interval.low)}, {self._end(interval.high)})", interval.excludes_zero)
        return Cell(difference, notes=self.table.note([why]))

    def _end(self, points: float) -> str:
        """Return an interval's end. One that would read as 0 shows its first digit, since its sign decides."""
        if round(points, self._decimals) == 0:
            return f"{points:+.1g}"
        return f"{points:+.{self._decimals}f}"


def are_best(rivals: Sequence[BoardRow | None], summaries: Sequence[Summary | None], style: str) -> list[bool]:
    """Return which cells of a column are bold: the highest as shown among the trusted rows, unless that is 0.

    `rivals` has each cell's row, or None for one that does not compete.
    """
    pairs = zip(rivals, summaries, strict=True)
    means = [float(f"{summary.mean:{style}}") if row and summary and row.is_trusted else 0 for row, summary in pairs]
    best = max(means, default=0)
    return [mean == best > 0 for mean in means]


def cost_texts(rows: Sequence[BoardRow | None]) -> list[str | None]:
    return [f"{row.cost.mean:.3g}" if row and row.cost else None for row in rows]


def time_unit(times: Iterable[Summary | None]) -> tuple[str, int]:
    """Return the name and the length in seconds of a unit that suits these times, which are in seconds."""
    longest = max((time.mean for time in times if time), default=0)
    if longest >= 3600:
        return "h", 3600
    if longest >= 180:
        return "min", 60
    return "s", 1
