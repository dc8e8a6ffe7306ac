"""A table as Markdown, as LaTeX and on the terminal. Each format escapes users' text."""

import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from csv import DictWriter
from dataclasses import replace
from pathlib import Path
from typing import Any

import rich.box
import rich.table
from rich.console import Console, JustifyMethod
from rich.text import Text

from bench.core.cli import print_stderr
from bench.core.files import write_text
from bench.reporting.render.latex_text import latex_text, unsupported_symbols
from bench.reporting.render.table import Cell, Table, mark

LATEX_PACKAGES = r"% Needs \usepackage{booktabs}."
PAGE_ROWS = 45  # that fit in one float, with a long caption and notes
MARKDOWN_SIDES = {"l": ":--", "c": ":-:", "r": "--:"}
CONTINUED = ", continued"
UNLIMITED_WIDTH = 10_000
JUSTIFIED: dict[str, JustifyMethod] = {"l": "left", "c": "center", "r": "right"}


def markdown_text(text: str) -> str:
    """Return the text on one line, with what Markdown or HTML would read as markup escaped."""
    escaped = re.sub(r"([\\`*_\[\]|~$])", r"\\\1", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown(table: Table, level: int = 2) -> str:
    """Return the title, caption, table and footnotes as Markdown. `level` is that of the title's heading."""
    blocks = [f"{'#' * level} {markdown_text(table.title)}", markdown_list(table.caption), markdown_table(table)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def markdown_table(table: Table, *, unbroken: bool = False) -> str:
    """Return the table and its footnotes as Markdown, without its title and caption.

    With `unbroken`, the numbers in a cell are joined by no-break spaces, so that a wide table wraps its words instead.
    """
    header, rows = table.with_shared_notes_in_header()
    titles, *body = (
        [_format_cell(cell, markdown_text, "**{}**") for cell in row] for row in [table.flat_header(header), *rows]
    )
    if unbroken:
        spaces = ["\N{NO-BREAK SPACE}" if side == "r" else " " for side in table.sides]
        body = [[text.replace(" ", space) for text, space in zip(row, spaces, strict=True)] for row in body]
    alignments = [MARKDOWN_SIDES[side] for side in table.sides]
    blocks = [
        "\n".join(f"| {' | '.join(row)} |" for row in [titles, alignments, *body]),
        markdown_list(f"({mark(number)}) {text}" for text, number in table.notes.items()),
    ]
    return "\n\n".join(filter(None, blocks))


def latex(table: Table) -> str:
    """Return a LaTeX `table*` with its caption and footnotes, or several if it is long. It needs booktabs."""
    if len(table.rows) > PAGE_ROWS:
        first = replace(table, rows=table.rows[:PAGE_ROWS])
        rest = replace(table, title=f"{table.title.removesuffix(CONTINUED)}{CONTINUED}", caption=[])
        return latex(first) + latex(replace(rest, rows=table.rows[PAGE_ROWS:]))
    body = [
        r"\centering\scriptsize\setlength{\tabcolsep}{3.5pt}",
        latex_caption(" ".join([f"{table.title}.", *table.caption])),
        tabular(table),
        r"\par\smallskip\raggedright",
        *(rf"{note}\par" for note in latex_notes(table)),
    ]
    return f"{LATEX_PACKAGES}\n{latex_float('table*', body)}"


def latex_float(environment: str, body: Sequence[str], placement: str = "") -> str:
    """Return the lines of `body` in a float such as `table*`. `placement` is its option, such as "[t]"."""
    return "\n".join([rf"\begin{{{environment}}}{placement}", *body, rf"\end{{{environment}}}"]) + "\n"


def latex_caption(text: str) -> str:
    return rf"\caption{{{latex_text(text)}}}"


def write_latex(file: Path, source: str) -> None:
    """Write LaTeX source, and warn of any symbol in it that pdflatex cannot typeset."""
    if symbols := unsupported_symbols(source):
        print_stderr(
            f"warning: pdflatex cannot set {symbols!r} in {file.name}: change the text, or compile with XeLaTeX"
        )
    write_text(file, source, durable=False)


def tabular(table: Table) -> str:
    """Return the table as a bare LaTeX `tabular`, with no newline after it. It needs the booktabs package."""
    header, rows = table.with_shared_notes_in_header()
    lines = [
        rf"\begin{{tabular}}{{{table.sides}}}",
        r"\toprule",
        *_latex_groups(table),
        _latex_cells(header),
        r"\midrule",
        *map(_latex_cells, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def latex_notes(table: Table) -> list[str]:
    """Return each footnote in LaTeX, after its mark."""
    return [f"({mark(number)})~{latex_text(text)}" for text, number in table.notes.items()]


def _latex_cells(cells: Sequence[Cell]) -> str:
    return _latex_row([_format_cell(cell, latex_text, r"\textbf{{{}}}", r"\,{{\scriptsize({})}}") for cell in cells])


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
        if isinstance(value, float) and math.isnan(value):
            return None
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    lines = [{as_text(key): as_text(value) for key, value in record.items()} for record in records]
    text = io.StringIO()
    writer = DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def show(table: Table) -> None:
    """Print the table on stdout, never cut to the terminal's width: a shortened number would be a wrong one."""
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    header, rows = table.with_shared_notes_in_header()
    for cell, side in zip(table.flat_header(header), table.sides, strict=True):
        grid.add_column(Text(_format_cell(cell, str, "{}")), justify=JUSTIFIED[side])
    for row in rows:
        grid.add_row(*(Text(_format_cell(cell, str, "{}"), "bold" if cell.bold else "") for cell in row))
    notes = [f"({mark(number)}) {text}" for text, number in table.notes.items()]
    console = Console(width=UNLIMITED_WIDTH, highlight=False, markup=False, emoji=False)
    console.print(Text(table.title, "bold"), *table.caption, "", grid, "", *notes, sep="\n")


def _format_cell(cell: Cell, escape: Callable[[str], str], bold: str, marks: str = " ({})") -> str:
    """Return a cell in one format. `bold` is a template for its text, and `marks` one for its footnotes' letters."""
    text = escape(cell.text)
    if cell.bold:
        text = bold.format(text)
    if cell.notes:
        text += marks.format(",".join(map(mark, cell.notes)))
    return text
