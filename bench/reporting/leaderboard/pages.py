"""A leaderboard's two Markdown pages, its LaTeX file, and what the terminal shows of it."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote

from bench.reporting.leaderboard import details, tables
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.first_page import qub_changes_table, ranked_table
from bench.reporting.leaderboard.ranking import Ranking
from bench.reporting.leaderboard.summary import Finding, comparison, findings
from bench.reporting.render import formats
from bench.reporting.render.formats import markdown_list, markdown_table, markdown_text


def details_file(board: Board) -> str:
    """Return the name of the second page's file."""
    return f"{board.view}-details.md"


def first_page(ranking: Ranking, figures: Mapping[str, str]) -> str:
    """Return the page that answers who wins. `figures` has the paths of its images, by their captions."""
    board = ranking.board
    table = ranked_table(ranking)
    is_published = any(tables.published_figures(row, board) for row in board.rows)
    contents = f"the settings, {'the published figures, ' if is_published else ''}each seed and every warning"
    blocks = [
        f"# {markdown_text(board.name)}",
        f"{markdown_text(comparison(ranking))} [The details]({quote(details_file(board))}) have {contents}.",
        "\n".join(map(_finding, findings(ranking))),
        markdown_text(" ".join(table.caption)),
        markdown_table(table, unbroken=True),
        *_figures(figures),
    ]
    if (changes := qub_changes_table(ranking)).rows:
        blocks += [
            f"## {changes.title}",
            markdown_text(" ".join(changes.caption)),
            markdown_table(changes, unbroken=True),
        ]
    return _page(blocks)


def second_page(ranking: Ranking, figures: Mapping[str, str]) -> str:
    """Return the page with all that the first leaves out."""
    board = ranking.board
    main = tables.main_table(ranking, footnotes=False)
    warnings = details.warnings(board)
    sections = [
        replace(main, title="All scores", caption=[]),
        tables.published_table(board, footnotes=False),
        tables.qub_table(board, footnotes=False),
        details.seeds_table(board),
        tables.checkpoint_table(board),
        details.tuning_table(board),
    ]
    blocks = [
        f"# {markdown_text(board.name)}: details",
        f"[The first page]({quote(board.view)}.md) has the ranking.",
        "## Settings",
        markdown_list(main.caption),
        *(formats.markdown(table).rstrip() for table in sections if table.rows),
        *(["## Warnings and notes", markdown_list(warnings)] if warnings else []),
        "## How the rows are ranked",
        markdown_list(details.RULES),
        *_figures(figures),
    ]
    return _page(blocks)


def latex_page(ranking: Ranking) -> str:
    """Return the tables as LaTeX. Each has its own footnotes, since each may be printed alone."""
    board = ranking.board
    ranked = ranked_table(ranking)
    sections = [
        tables.main_table(ranking),
        tables.published_table(board),
        tables.qub_table(board),
        replace(ranked, caption=[comparison(ranking), *ranked.caption]),
        tables.checkpoint_table(board),
    ]
    return "\n".join(formats.latex(table) for table in sections if table.rows)


def show(ranking: Ranking) -> None:
    """Print the ranked table, and then the findings, which a long table would otherwise push off the screen."""
    table = ranked_table(ranking)
    formats.show(replace(table, title=ranking.board.name, caption=[comparison(ranking), " ".join(table.caption)]))
    if table.notes:
        print()
    for finding in findings(ranking):
        print(f"{finding.headline} {finding.text}", *finding.items, sep="\n  ")


def _finding(finding: Finding) -> str:
    line = f"- **{markdown_text(finding.headline)}** {markdown_text(finding.text)}".rstrip()
    return "\n    - ".join([line, *map(markdown_text, finding.items)])


def _figures(figures: Mapping[str, str]) -> list[str]:
    return [f"## {caption}\n\n![{caption}]({quote(path)})" for caption, path in figures.items()]


def _page(blocks: list[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"
