"""Building all that a paper's file names, once the records have all of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.core.cli import say
from bench.core.errors import BadInput, unknown
from bench.core.files import write_text
from bench.core.formatting import count
from bench.reporting.paper.commands import Shell, run_commands, speed_commands
from bench.reporting.paper.config import PaperConfig, read_outline
from bench.reporting.paper.figures import build_figure, figure_questions
from bench.reporting.paper.floats import figure_float, table_float, table_notes
from bench.reporting.paper.queries import QueryResult
from bench.reporting.paper.result_index import ResultIndex
from bench.reporting.paper.settings_paragraph import settings_paragraph
from bench.reporting.paper.supplement import write_supplement
from bench.reporting.paper.tables import build_table, table_questions
from bench.reporting.render import formats

NOT_FOR_LATEX = set('%#{}\\~$^&"')


def build(file: Path, results: Sequence[Path], data: Path, out: Path, *, draft: bool) -> bool:
    """Write the paper's pieces into `out`, or print the commands that are missing. Return whether none is.

    A `draft` is built anyway, with its gaps marked, but has no supplement while it has gaps.
    """
    outline = read_outline(file)
    if NOT_FOR_LATEX & set(out.name):
        raise BadInput(f"LaTeX cannot read figures from a folder called {out.name}: choose another --out")
    evidence = ResultIndex(outline, results, data)
    answers = _answers(evidence)
    commands = _missing_commands(evidence, answers, results[0], data)
    if commands:
        say(f"The paper still needs {count(len(commands), 'command')}. None repeats work that is done or queued.")
        print("\n".join(commands), flush=True)
        if not draft:
            say("Nothing was written. --draft builds what there is.")
            return False

    supplement = out / "supplement.zip"
    supplement.unlink(missing_ok=True)  # it would be that of other tables
    for name, asked in outline.tables.items():
        with _naming(outline, f"tables.{name}"):
            built = build_table(evidence, asked)
        formats.show(built.table)
        formats.write_latex(out / f"table-{name}.tex", table_float(name, built.table))
        write_text(out / f"tabular-{name}.tex", formats.tabular(built.table) + "%\n", durable=False)
        write_text(out / f"notes-{name}.tex", table_notes(built.table) + "\n", durable=False)
        write_text(out / f"table-{name}.csv", formats.csv(built.numbers), durable=False)
    for name in outline.figures:
        _build_figure(evidence, name, out, may_skip=bool(commands))
    formats.write_latex(out / "settings.tex", settings_paragraph(outline, answers))
    pieces = count(len(outline.tables), "table"), count(len(outline.figures), "figure"), "the settings"
    say(f"Written to {out}: {', '.join(pieces)}.")
    if not commands:
        write_supplement(evidence, answers, supplement)
        say(f"The supplement is {supplement}.")
    return not commands


def _answers(evidence: ResultIndex) -> list[QueryResult]:
    outline = evidence.outline
    answers: list[QueryResult] = []
    for name, table in outline.tables.items():
        with _naming(outline, f"tables.{name}"):
            answers += map(evidence.answer, table_questions(evidence, table))
    for name, figure in outline.figures.items():
        with _naming(outline, f"figures.{name}"):
            answers += map(evidence.answer, figure_questions(evidence, figure))
    rows = dict.fromkeys(row for answer in answers for row in answer.question.rows)
    columns = dict.fromkeys(column for answer in answers for column in answer.columns)
    with _naming(outline, "highlight"):
        if outline.common.highlight not in (None, *rows):
            raise unknown("row", str(outline.common.highlight), rows)
    with _naming(outline, "headings"):
        for column in outline.common.headings.keys() - columns.keys():
            raise unknown("column", column, columns)
    return answers


def _missing_commands(evidence: ResultIndex, answers: Sequence[QueryResult], results: Path, data: Path) -> list[str]:
    shell = Shell(Path.cwd(), evidence.outline.folder, evidence.plugin_files, results, data)
    launches = [launch for answer in answers for launch in answer.launches if launch.is_outdated or not launch.is_done]
    if outdated := dict.fromkeys(launch.row for launch in launches if launch.is_outdated):
        say(f"The code of {', '.join(outdated)} has changed since it was trained, so its numbers are not that code's.")
    failures = [
        f"{result.spec.label} failed: {result.failure.cause}"
        for answer in answers
        for entry in answer.present.values()
        for result in entry.results
        if result.failure and result.has_failed_in(answer.columns.values())
    ]
    for failure in dict.fromkeys(failures):
        say(failure)
    untimed = [answer for answer in answers if answer.lacks_times]
    if untimed:
        say("Some rows were timed under different conditions, or stopped early, so they must be timed side by side.")
    in_place = [each for launch in launches for each in launch.by_folder(results)]
    return run_commands(in_place, shell) + speed_commands(untimed, shell)


def _build_figure(evidence: ResultIndex, name: str, out: Path, *, may_skip: bool) -> None:
    stem = out / f"figure-{name}"
    try:
        with _naming(evidence.outline, f"figures.{name}"):
            built = build_figure(evidence, evidence.outline.figures[name], stem)
    except BadInput as error:
        if not may_skip:
            raise
        say(f"warning: {error}")
        formats.write_latex(out / f"{stem.name}.tex", figure_float(name, "Its runs are missing.", None))
        return
    formats.write_latex(out / f"{stem.name}.tex", figure_float(name, built.caption, f"{out.name}/{stem.name}.pdf"))
    write_text(out / f"{stem.name}.csv", formats.csv(built.numbers), durable=False)


@contextmanager
def _naming(outline: PaperConfig, section: str) -> Iterator[None]:
    """Say in any error which part of the file it comes from."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{outline.file}: {section}: {error}") from None
