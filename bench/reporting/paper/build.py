"""Building a paper's tables, figures, settings paragraph and supplement."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, unknown_name_error
from bench.core.files import write_text
from bench.core.formatting import pluralize
from bench.reporting.paper.commands import CommandWriter, run_commands, speed_commands
from bench.reporting.paper.config import PaperConfig, read_config
from bench.reporting.paper.figures import build_figure, figure_queries
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.settings_paragraph import settings_paragraph
from bench.reporting.paper.supplement import write_supplement
from bench.reporting.paper.tables import build_table, table_queries
from bench.reporting.render import formats
from bench.reporting.render.latex_text import latex_text
from bench.reporting.render.table import Table

NOT_FOR_LATEX = set('%#{}\\~$^&"')
TABLE_FILES = ("table-{}.tex", "tabular-{}.tex", "notes-{}.tex", "table-{}.csv")
FIGURE_FILES = ("figure-{}.tex", "figure-{}.pdf", "figure-{}.png", "figure-{}.csv")
# What fits across a column of a two-column paper: in a table at \small, and in a caption.
TABLE_LETTERS = 66
CAPTION_LETTERS = 54
CAPTION_LINES = 3
COLUMN_GAP_LETTERS = 2


def build(file: Path, results: Sequence[Path], data: Path, out: Path, *, draft: bool) -> bool:
    """Write the paper's files into `out`, or print the commands that are missing. Return whether none is.

    A `draft` is built anyway, with its gaps marked, but has no supplement while it has gaps.
    """
    config = read_config(file)
    if NOT_FOR_LATEX & set(out.name):
        raise BadInput(f"LaTeX cannot read figures from a folder called {out.name}: choose another --out")
    index = ResultIndex(config, results, data)
    by_label = _query_results(index)
    query_results = [result for results_of_one in by_label.values() for result in results_of_one]
    commands = _missing_commands(index, query_results, results[0], data)
    if commands:
        print_stderr(
            f"The paper still needs {pluralize(len(commands), 'command')}. None repeats work that is done or queued."
        )
        print("\n".join(commands), flush=True)
        if not draft:
            print_stderr("Nothing was written. --draft builds what there is.")
            return False

    supplement = out / "supplement.zip"
    _remove_earlier_files(config, out)
    for name, table_config in config.tables.items():
        with _in_section(config, f"tables.{name}"):
            table, numbers = build_table(index, table_config)
        formats.show(table)
        formats.write_latex(out / f"table-{name}.tex", _table_float(name, table))
        write_text(out / f"tabular-{name}.tex", formats.tabular(table) + "%\n", durable=False)
        write_text(out / f"notes-{name}.tex", _table_notes(table) + "\n", durable=False)
        write_text(out / f"table-{name}.csv", formats.csv(numbers), durable=False)
    for name in config.figures:
        _build_figure(index, name, out, may_skip=bool(commands))
    formats.write_latex(out / "settings.tex", settings_paragraph(config, by_label))
    pieces = pluralize(len(config.tables), "table"), pluralize(len(config.figures), "figure"), "the settings"
    print_stderr(f"Written to {out}: {', '.join(pieces)}.")
    if not commands:
        write_supplement(index, query_results, supplement)
        print_stderr(f"The supplement is {supplement}.")
    return not commands


def _remove_earlier_files(config: PaperConfig, out: Path) -> None:
    """Delete what earlier builds of this paper wrote, so that no old number is left, and list this build's files.

    Each paper's file has a list of its own, since several may share a folder.
    """
    names = ["settings.tex", "supplement.zip"]
    names += [pattern.format(name) for name in config.tables for pattern in TABLE_FILES]
    names += [pattern.format(name) for name in config.figures for pattern in FIGURE_FILES]
    own_list = out / f".{config.file.name}.files"
    lists = {file: file.read_text("utf-8").split() for file in out.glob(".*.files")}
    ours = {*names, *lists.get(own_list, [])}
    known = ours.union(*lists.values())
    for file in out.glob("*"):
        if file.name in ours:
            file.unlink()
        elif file.name not in known and (file.match("table-*.tex") or file.match("figure-*.tex")):
            print_stderr(f"warning: {file} is not part of this build: if it is left from an old one, delete it")
    write_text(own_list, "\n".join(names) + "\n")


def _query_results(index: ResultIndex) -> dict[str, list[QueryResult]]:
    """Return the results that each table and figure shows, by its LaTeX label."""
    config = index.config
    by_label = {}
    for name, table in config.tables.items():
        with _in_section(config, f"tables.{name}"):
            by_label[f"tab:{name}"] = [*map(index.lookup, table_queries(index, table))]
    for name, figure in config.figures.items():
        with _in_section(config, f"figures.{name}"):
            by_label[f"fig:{name}"] = [*map(index.lookup, figure_queries(index, figure))]
    query_results = [result for results in by_label.values() for result in results]
    rows = dict.fromkeys(row for result in query_results for row in result.query.rows)
    columns = dict.fromkeys(column for result in query_results for column in result.columns)
    with _in_section(config, "highlight"):
        if config.common.highlight not in (None, *rows):
            raise unknown_name_error("row", str(config.common.highlight), rows)
    with _in_section(config, "headings"):
        for column in config.common.headings.keys() - columns.keys():
            raise unknown_name_error("column", column, columns)
    return by_label


def _missing_commands(index: ResultIndex, query_results: Sequence[QueryResult], results: Path, data: Path) -> list[str]:
    writer = CommandWriter(Path.cwd(), index.config.folder, index.plugin_files, results, data)
    launches = [each for result in query_results for each in result.launches if each.is_outdated or not each.is_done]
    if outdated := dict.fromkeys(launch.row for launch in launches if launch.is_outdated):
        print_stderr(
            f"The code of {', '.join(outdated)} has changed since it was trained, so its results are outdated."
        )
    failures = [
        f"{run.spec.label} failed: {run.failure.cause}"
        for result in query_results
        for board_row in result.present.values()
        for run in board_row.results
        if run.failure and run.has_failed_in(result.columns.values())
    ]
    for failure in dict.fromkeys(failures):
        print_stderr(failure)
    untimed = [result for result in query_results if result.lacks_times]
    if untimed:
        print_stderr(
            "Some rows were timed under different conditions or outside load, or stopped early, so they must be timed "
            "side by side."
        )
    per_folder = [each for launch in launches for each in launch.by_folder(results)]
    return run_commands(per_folder, writer) + speed_commands(untimed, writer)


def _build_figure(index: ResultIndex, name: str, out: Path, *, may_skip: bool) -> None:
    stem = out / f"figure-{name}"
    try:
        with _in_section(index.config, f"figures.{name}"):
            caption, numbers = build_figure(index, index.config.figures[name], stem)
    except BadInput as error:
        if not may_skip:
            raise
        print_stderr(f"warning: {error}")
        formats.write_latex(out / f"{stem.name}.tex", _figure_float(name, "Its runs are missing.", None))
        return
    formats.write_latex(out / f"{stem.name}.tex", _figure_float(name, caption, f"{out.name}/{stem.name}.pdf"))
    write_text(out / f"{stem.name}.csv", formats.csv(numbers), durable=False)


@contextmanager
def _in_section(config: PaperConfig, section: str) -> Iterator[None]:
    """Say in any error which part of the file it comes from."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{config.file}: {section}: {error}") from None


def _table_float(name: str, table: Table) -> str:
    """Return the table with its caption, its label tab:NAME and its notes. It spans both columns if it must."""
    is_wide = _width(table) > TABLE_LETTERS
    notes_width = r"\tablewidth" if is_wide else r"\linewidth"
    lines = [
        _caption(table.title, f"Table {name}", columns=2 if is_wide else 1),
        rf"\label{{tab:{name}}}",
        r"\smallskip\centering\small\setlength{\tabcolsep}{4pt}",
        rf"\sbox0{{{formats.tabular(table)}}}",
        r"\edef\tablewidth{\ifdim\wd0>\linewidth\the\linewidth\else\the\wd0\fi}",
        r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
        r"\par\smallskip",
        rf"\parbox{{{notes_width}}}{{\footnotesize {_table_notes(table)}}}",
    ]
    return formats.latex_float("table*" if is_wide else "table", lines, "[t]")


def _table_notes(table: Table) -> str:
    """Return the text that belongs under a table: how to read its cells, and its footnotes."""
    return "\n".join([*map(latex_text, table.caption), *formats.latex_notes(table)])


def _figure_float(name: str, caption: str, file: str | None) -> str:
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
