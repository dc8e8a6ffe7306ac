"""The table of the ranges that were searched and the values that won, and the lines of the trials' CSV files."""

from collections.abc import Sequence
from typing import Any

from bench.records.tuning import is_interval
from bench.reporting.paper.tuning import Search, budget_text, range_text
from bench.reporting.paper.wording import setting_name, value_text
from bench.reporting.render.formats import PAGE_ROWS
from bench.reporting.render.table import NOTHING, Cell, Table

# No table of the author's can have this label, since their names have no colon.
LABEL = "tab:tuning:chosen"


def tuning_tables(searches: Sequence[Search]) -> list[Table]:
    """Return the table, in as many parts as it takes pages. Each experiment and budget is a group of columns."""
    groups: dict[str, dict[str, Search]] = {}
    for search in searches:
        by_title = groups.setdefault(_heading(search, searches), {})
        title = f"{search.title} ({search.tuned.trials[0].run})" if search.title in by_title else search.title
        by_title[title] = search

    pages: list[list[list[Cell]]] = [[]]
    for title in dict.fromkeys(title for by_title in groups.values() for title in by_title):
        lines = _lines(title, [by_title.get(title) for by_title in groups.values()])
        if len(pages[-1]) + len(lines) > PAGE_ROWS:
            pages.append([])
        pages[-1] += lines
    has_choices = not all(is_interval(values) for search in searches for values in search.tuned.ranges.values())
    where = f" ({min(groups)})" if len(groups) == 1 else ""
    headings = [] if where else [("", 2), *((heading, 2) for heading in groups)]
    return [
        Table(
            f"The searched ranges and the chosen values{where}{', continued' if number else ''}.",
            ["Method", "Setting", *["Range", "Chosen"] * len(groups)],
            ["Braces list choices."] if has_choices else [],
            lines,
            groups=headings,
            alignments="ll" + "cc" * len(groups),
        )
        for number, lines in enumerate(pages)
    ]


def _heading(search: Search, searches: Sequence[Search]) -> str:
    """Return the title of a search's experiment, with its budget if others there had another."""
    budgets = [each.tuned.budget for each in searches if each.experiment == search.experiment]
    if len({budget_text(budget, budgets) for budget in budgets}) == 1:
        return search.experiment
    return f"{search.experiment}: {budget_text(search.tuned.budget, budgets)}"


def _lines(title: str, searches: Sequence[Search | None]) -> list[list[Cell]]:
    """Return a line for each searched setting of one method. `searches` has its search in each group, if any."""
    lines: list[list[Cell]] = []
    for key in dict.fromkeys(key for search in searches if search for key in search.tuned.ranges):
        line = [Cell("" if lines else title), Cell(setting_name(key).removeprefix("the "))]
        for search in searches:
            if search and key in search.tuned.ranges:
                line += [Cell(range_text(search.tuned.ranges[key])), Cell(value_text(search.tuned.chosen[key]))]
            else:
                line += [NOTHING, NOTHING]
        lines.append(line)
    return lines


def range_records(searches: Sequence[Search]) -> list[dict[str, Any]]:
    """Return a line for each searched setting, with its chosen value unrounded."""
    return [
        {"experiment": search.experiment, "title": search.title, "setting": key}
        | {"range": range_text(values), "chosen": search.tuned.chosen[key]}
        for search in searches
        for key, values in search.tuned.ranges.items()
    ]


def trial_records(searches: Sequence[Search]) -> list[dict[str, Any]]:
    """Return a line for each trial."""
    return [
        {"experiment": search.experiment, "title": search.title} | line
        for search in searches
        for line in search.tuned.csv_lines()
    ]
