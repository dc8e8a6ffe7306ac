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
    """Return the text on one line, with what Markdown or HTML would read as markup escaped."""
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown(table: Table, level: int = 2) -> str:
    """Return the title, caption, table and footnotes as Markdown. `level` is that of the title's heading."""
    header = [markdown_text(title) for title in table.flat_header]
    alignments = [":--"] + ["--:"] * (len(table.header) - 1)
    body = [[_styled(cell, markdown_text, "**{}**", " <sup>{}</sup>") for cell in row] for row in table.rows]
    blocks = [
        f"{'#' * level} {markdown_text(table.title)}",
        "\n".join(f"- {markdown_text(line)}" for line in table.caption),
        "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *body]),
        "\n".join(f"{number}. {markdown_text(text)}" for text, number in table.notes.items()),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(table: Table) -> str:
    """Return a LaTeX `table*` with its caption and footnotes. It needs the booktabs package."""
    caption = latex_text(" ".join([f"{table.title}.", *table.caption]))
    alignments = "l" + "r" * (len(table.header) - 1)
    body = [[_styled(cell, latex_text, r"\textbf{{{}}}", "$^{{{}}}$") for cell in row] for row in table.rows]
    lines = [
        r"\begin{table*}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3.5pt}",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        *_latex_groups(table),
        _latex_row([latex_text(title) for title in table.header]),
        r"\midrule",
        *map(_latex_row, body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\par\smallskip\raggedright",
        *(rf"$^{{{number}}}$ {latex_text(text)}\par" for text, number in table.notes.items()),
        r"\end{table*}",
    ]
    return "\n".join([LATEX_PACKAGES, *lines]) + "\n"


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_groups(table: Table) -> list[str]:
    """Return the line of headings that span columns and the line of rules under them, if there are any."""
    if not table.groups:
        return []
    spans = []
    rules = []
    column = 1
    for title, width in table.groups:
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(title)}}}")
        if title:
            rules.append(rf"\cmidrule(lr){{{column}-{column + width - 1}}}")
        column += width
    return [_latex_row(spans), " ".join(rules)]


def csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return the records as CSV, with an apostrophe before text that a spreadsheet would take for a formula."""

    def as_text(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    lines = [{as_text(key): as_text(value) for key, value in record.items()} for record in records]
    return pd.DataFrame(lines, dtype=object).to_csv(index=False, lineterminator="\n")


def show(table: Table) -> None:
    """Print the table on stdout, never cut to the terminal's width: a shortened number would be a wrong one."""
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(table.flat_header):
        grid.add_column(Text(title), justify="right" if index else "left")
    for row in table.rows:
        texts = []
        for cell in row:
            style = "bold" if cell.bold else ""
            texts.append(Text(_styled(cell, str, "{}", " [{}]"), style))
        grid.add_row(*texts)
    notes = [f"[{number}] {text}" for text, number in table.notes.items()]
    console = Console(width=UNLIMITED_WIDTH, highlight=False, markup=False, emoji=False)
    console.print(Text(table.title, "bold"), *table.caption, "", grid, "", *notes, sep="\n")


def _styled(cell: Cell, escape: Callable[[str], str], bold: str, mark: str) -> str:
    """Return a cell in one format. `bold` is a template for its text, and `mark` one for its footnotes' numbers."""
    text = escape(cell.text)
    if cell.bold:
        text = bold.format(text)
    if cell.notes:
        text += mark.format(",".join(map(str, cell.notes)))
    return text
