"""A table as Markdown, as LaTeX and on the terminal. Users' text stays text in each."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from bench.render.latex_text import latex_text
from bench.render.table import Cell, Table

LATEX_PACKAGES = r"% Needs \usepackage{booktabs}."
UNLIMITED_WIDTH = 10_000


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown(table: Table, level: int = 2) -> str:
    cells = [[markdown_text(title) for title in table.flat_header]]
    cells += [[_styled(cell, markdown_text, "**{}**", " <sup>{}</sup>") for cell in row] for row in table.rows]
    cells.insert(1, [":--", *["--:"] * (len(table.header) - 1)])
    blocks = [
        f"{'#' * level} {markdown_text(table.title)}",
        "\n".join(f"- {markdown_text(line)}" for line in table.caption),
        "\n".join(f"| {' | '.join(row)} |" for row in cells),
        "\n".join(f"{number}. {markdown_text(text)}" for text, number in table.notes.items()),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    spans, rules, column = [], [], 1
    for title, width in table.groups:
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(title)}}}")
        rules += [rf"\cmidrule(lr){{{column}-{column + width - 1}}}"] if title else []
        column += width
    lines = [
        r"\begin{table*}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3.5pt}",
        rf"\caption{{{latex_text(' '.join([f'{table.title}.', *table.caption]))}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        *([line(spans), " ".join(rules)] if spans else []),
        line([latex_text(title) for title in table.header]),
        r"\midrule",
        *(line([_styled(cell, latex_text, r"\textbf{{{}}}", "$^{{{}}}$") for cell in row]) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\par\smallskip\raggedright",
        *(rf"$^{{{number}}}$ {latex_text(text)}\par" for text, number in table.notes.items()),
        r"\end{table*}",
    ]
    return "\n".join([LATEX_PACKAGES, *lines]) + "\n"


def csv(records: Sequence[Mapping[str, Any]]) -> str:
    def as_text(value: Any) -> Any:
        # A spreadsheet would take it for a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    lines = [{as_text(key): as_text(value) for key, value in record.items()} for record in records]
    return pd.DataFrame(lines, dtype=object).to_csv(index=False, lineterminator="\n")


def show(table: Table) -> None:
    """On stdout, never cut to the terminal's width: a shortened number would be a wrong one."""
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(table.flat_header):
        grid.add_column(Text(title), justify="right" if index else "left")
    for row in table.rows:
        grid.add_row(*(Text(_styled(cell, str, "{}", " [{}]"), "bold" if cell.bold else "") for cell in row))
    notes = [f"[{number}] {text}" for text, number in table.notes.items()]
    console = Console(width=UNLIMITED_WIDTH, highlight=False, markup=False, emoji=False)
    console.print(Text(table.title, "bold"), *table.caption, "", grid, "", *notes, sep="\n")


def _styled(cell: Cell, escape: Callable[[str], str], bold: str, mark: str) -> str:
    text = bold.format(escape(cell.text)) if cell.bold else escape(cell.text)
    return text + (mark.format(",".join(map(str, cell.notes))) if cell.notes else "")
