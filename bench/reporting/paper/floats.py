"""The LaTeX floats around a paper's tables and figures."""

import re
from collections.abc import Mapping, Sequence

from bench.core.cli import print_stderr
from bench.reporting.paper.citations import cite
from bench.reporting.render import formats
from bench.reporting.render.latex_text import latex_text
from bench.reporting.render.table import Table

# The keys to cite after a row's title, by that title.
Citations = Mapping[str, Sequence[str]]

# What fits across a column of a two-column paper: in a table at \small, and in a caption.
TABLE_LETTERS = 66
CAPTION_LETTERS = 54
CAPTION_LINES = 3
COLUMN_GAP_LETTERS = 2
CITATION_LETTERS = 4  # of a numbered one


def tabular(table: Table, citations: Citations) -> str:
    """Return the bare table. A citation stands between its row's title and any footnote marks."""
    source = formats.tabular(table)
    for title, keys in citations.items():
        if found := re.search(rf"(?m)^{re.escape(latex_text(title))}(?= & |\\,)", source):
            source = source[: found.end()] + cite(keys) + source[found.end() :]
    return source


def table_float(table: Table, label: str | None, citations: Citations) -> str:
    """Return the table with its caption, its label and its notes. It spans both columns if it must."""
    is_wide = _width(table) + CITATION_LETTERS * max(map(len, citations.values()), default=0) > TABLE_LETTERS
    notes_width = r"\tablewidth" if is_wide else r"\linewidth"
    lines = [
        _caption(table.title, f"Table {(label or '').removeprefix('tab:')}", columns=2 if is_wide else 1),
        *([rf"\label{{{label}}}"] if label else []),
        r"\smallskip\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\sbox0{{{tabular(table, citations)}}}",
        r"\edef\tablewidth{\ifdim\wd0>\linewidth\the\linewidth\else\the\wd0\fi}",
        r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
        r"\par\smallskip",
        rf"\parbox{{{notes_width}}}{{\footnotesize {table_notes(table)}}}",
    ]
    return formats.latex_float("table*" if is_wide else "table", lines, "[t]")


def table_notes(table: Table) -> str:
    """Return the text that belongs under a table: how to read its cells, and its footnotes."""
    return "\n".join([*map(latex_text, table.caption), *formats.latex_notes(table)])


def figure_float(name: str, caption: str, file: str | None) -> str:
    """Return a figure at a column's width, with its caption and its label fig:NAME. `file` is its path for LaTeX."""
    lines = [
        r"\centering",
        rf"\includegraphics[width=\linewidth]{{{file}}}" if file else r"\fbox{missing}",
        _caption(caption, f"Figure {name}", columns=1),
        rf"\label{{fig:{name}}}",
    ]
    return formats.latex_float("figure", lines, "[t]")


def _caption(text: str, what: str, columns: int) -> str:
    room = CAPTION_LINES * CAPTION_LETTERS * columns - len("Figure 1: ")
    if len(text) > room:
        print_stderr(
            f"warning: {what}: its caption may take over {CAPTION_LINES} lines. Give it one of up to {room} letters."
        )
    return formats.latex_caption(text)


def _width(table: Table) -> int:
    """Return roughly how many letters wide the table is."""
    lines = [table.header, *([f"{cell.text}(a)" if cell.notes else cell.text for cell in row] for row in table.rows)]
    return sum(max(map(len, column)) + COLUMN_GAP_LETTERS for column in zip(*lines, strict=True))
