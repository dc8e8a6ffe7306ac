"""Building a paper's tables, figures, settings paragraph and supplement."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.core.cli import print_stderr
from bench.core.errors import BadInput, unknown_name_error
from bench.core.files import write_text
from bench.core.formatting import pluralize
from bench.reporting.paper import appendices, floats, tuning_table
from bench.reporting.paper.citations import BIBLIOGRAPHY
from bench.reporting.paper.commands import CommandWriter, run_commands, speed_commands
from bench.reporting.paper.config import PaperConfig, read_config
from bench.reporting.paper.figures import build_figure, figure_queries
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.settings_paragraph import settings_paragraphs
from bench.reporting.paper.supplement import write_supplement
from bench.reporting.paper.tables import PaperTable, table_queries
from bench.reporting.paper.tuning import Search, distinct_searches
from bench.reporting.render import formats

TUNING_FILE = "tuning.tex"
NOT_FOR_LATEX = set('%#{}\\~$^&"')
TABLE_FILES = ("table-{}.tex", "tabular-{}.tex", "notes-{}.tex", "table-{}.csv")
FIGURE_FILES = ("figure-{}.tex", "figure-{}.pdf", "figure-{}.png", "figure-{}.csv")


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
    own_appendices = appendices.find_appendices(config, out)
    commands = _missing_commands(index, query_results, results[0], data)
    if commands:
        print_stderr(
            f"The paper still needs {pluralize(len(commands), 'command')}. None repeats work that is done or queued."
        )
        print("\n".join(commands), flush=True)
    missing_files = [message for appendix in own_appendices if (message := appendix.missing)]
    for message in missing_files:
        print_stderr(message)
    is_complete = not (commands or missing_files)
    if not (is_complete or draft):
        print_stderr("Nothing was written. --draft builds what there is.")
        return False

    searches = distinct_searches(query_results)
    _remove_earlier_files(config, out, is_tuned=bool(searches))
    for name in config.tables:
        _build_table(index, name, out)
    for name in config.figures:
        _build_figure(index, name, out, may_skip=bool(commands))
    formats.write_latex(out / "settings.tex", settings_paragraphs(config, by_label))
    pieces = [pluralize(len(config.tables), "table"), pluralize(len(config.figures), "figure"), "the settings"]
    if searches:
        _build_tuning_table(searches, out)
        pieces.append(TUNING_FILE)
    if config.common.cite:
        write_text(out / BIBLIOGRAPHY.name, BIBLIOGRAPHY.read_text("utf-8"), durable=False)
        pieces.append(BIBLIOGRAPHY.name)
    for appendix in own_appendices:
        appendix.copy_to(out)
        pieces.append(f"the appendix {appendix.name}")
    print_stderr(f"Written to {out}: {', '.join(pieces)}.")
    if is_complete:
        supplement = out / "supplement.zip"
        write_supplement(index, query_results, own_appendices, supplement)
        print_stderr(f"The supplement is {supplement}.")
    return is_complete


def _remove_earlier_files(config: PaperConfig, out: Path, *, is_tuned: bool) -> None:
    """Delete what earlier builds of this paper wrote, so that no old number is left, and list this build's files.

    Each paper's file has a list of its own, since several may share a folder.
    """
    names = ["settings.tex", "supplement.zip"]
    names += [pattern.format(name) for name in config.tables for pattern in TABLE_FILES]
    names += [pattern.format(name) for name in config.figures for pattern in FIGURE_FILES]
    names += [pattern.format(name) for name in config.common.appendices for pattern in appendices.FILES]
    names += [TUNING_FILE] if is_tuned else []
    names += [BIBLIOGRAPHY.name] if config.common.cite else []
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
    columns = dict.fromkeys(
        name for result in query_results for column in result.columns for name in (column, result.query.typed(column))
    )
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
            f"The code of {', '.join(outdated)} has changed since it was trained, so its results are outdated. "
            "If the edit changes no result, add --same-results to the command, which checks that and keeps the runs."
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


def _build_table(index: ResultIndex, name: str, out: Path) -> None:
    with _in_section(index.config, f"tables.{name}"):
        builder = PaperTable(index, index.config.tables[name])
        table = builder.build()
    formats.show(table)
    formats.write_latex(out / f"table-{name}.tex", floats.table_float(table, f"tab:{name}", builder.citations))
    write_text(out / f"tabular-{name}.tex", floats.tabular(table, builder.citations) + "%\n", durable=False)
    write_text(out / f"notes-{name}.tex", floats.table_notes(table) + "\n", durable=False)
    write_text(out / f"table-{name}.csv", formats.csv(builder.numbers), durable=False)


def _build_tuning_table(searches: Sequence[Search], out: Path) -> None:
    first, *others = tuning_table.tuning_tables(searches)
    parts = [
        floats.table_float(first, tuning_table.LABEL, {}),
        *(floats.table_float(each, None, {}) for each in others),
    ]
    formats.write_latex(out / TUNING_FILE, "".join(parts))


def _build_figure(index: ResultIndex, name: str, out: Path, *, may_skip: bool) -> None:
    stem = out / f"figure-{name}"
    try:
        with _in_section(index.config, f"figures.{name}"):
            caption, numbers = build_figure(index, index.config.figures[name], stem)
    except BadInput as error:
        if not may_skip:
            raise
        print_stderr(f"warning: {error}")
        formats.write_latex(out / f"{stem.name}.tex", floats.figure_float(name, "Its runs are missing.", None))
        return
    formats.write_latex(out / f"{stem.name}.tex", floats.figure_float(name, caption, f"{out.name}/{stem.name}.pdf"))
    write_text(out / f"{stem.name}.csv", formats.csv(numbers), durable=False)


@contextmanager
def _in_section(config: PaperConfig, section: str) -> Iterator[None]:
    """Say in any error which part of the file it comes from."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{config.file}: {section}: {error}") from None
