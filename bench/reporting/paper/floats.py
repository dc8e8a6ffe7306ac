"""A paper's tables and figures as LaTeX floats. They need the packages booktabs and graphicx."""

from bench.core.cli import say
from bench.reporting.render.formats import latex_notes, tabular
from bench.reporting.render.latex_text import latex_text
from bench.reporting.render.table import Table

# What fits across a column of a two-column paper: in a table at \small, and in a caption.
TABLE_LETTERS = 66
CAPTION_LETTERS = 54
CAPTION_LINES = 3
COLUMN_GAP_LETTERS = 2


def table_float(name: str, table: Table) -> str:
    """Return the table with its caption, its label tab:NAME and its notes. It spans both columns if it must."""
    is_wide = _width(table) > TABLE_LETTERS
    environment = "table*" if is_wide else "table"
    notes_width = r"\tablewidth" if is_wide else r"\linewidth"
    lines = [
        rf"\begin{{{environment}}}[t]",
        _caption(table.title, f"Table {name}", columns=2 if is_wide else 1),
        rf"\label{{tab:{name}}}",
        r"\smallskip\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\sbox0{{{tabular(table)}}}",
        r"\edef\tablewidth{\ifdim\wd0>\linewidth\the\linewidth\else\the\wd0\fi}",
        r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
        r"\par\smallskip",
        rf"\parbox{{{notes_width}}}{{\footnotesize {table_notes(table)}}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def table_notes(table: Table) -> str:
    """Return the text that belongs under a table: how to read its cells, and its footnotes."""
    return "\n".join([*map(latex_text, table.caption), *latex_notes(table)])


def figure_float(name: str, caption: str, file: str | None) -> str:
    """Return a figure at a column's width, with its caption and its label fig:NAME. `file` is its path for LaTeX."""
    lines = [
        r"\begin{figure}[t]",
        r"\centering",
        rf"\includegraphics[width=\linewidth]{{{file}}}" if file else r"\fbox{missing}",
        _caption(caption, f"Figure {name}", columns=1),
        rf"\label{{fig:{name}}}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"


def _caption(text: str, what: str, columns: int) -> str:
    room = CAPTION_LINES * CAPTION_LETTERS * columns - len("Figure 1: ")
    if len(text) > room:
        say(f"warning: {what}: its caption may take over {CAPTION_LINES} lines. Give it one of up to {room} letters.")
    return rf"\caption{{{latex_text(text)}}}"


def _width(table: Table) -> int:
    """Return roughly how many letters wide the table is."""
    lines = [table.header, *([f"{cell.text}(a)" if cell.notes else cell.text for cell in row] for row in table.rows)]
    return sum(max(map(len, column)) + COLUMN_GAP_LETTERS for column in zip(*lines, strict=True))
