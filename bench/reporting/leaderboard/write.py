"""Writing leaderboards to disk."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bench.core.cli import say
from bench.core.errors import BadInput
from bench.core.files import write_text
from bench.records.locks import Lock
from bench.records.run_folder import leaderboard_name
from bench.records.scores import Measurement
from bench.reporting.leaderboard import export
from bench.reporting.leaderboard import tables as views
from bench.reporting.leaderboard.board import Board
from bench.reporting.leaderboard.collect import collect
from bench.reporting.leaderboard.index import write_index
from bench.reporting.leaderboard.side_by_side import paper_table
from bench.reporting.render import formats


def report(folders: Sequence[Path], out: Path | None, *, figures: bool) -> list[Board]:
    """Write, print and return the folders' leaderboards. They go under `out`, or else into the first results folder."""
    boards = read(folders)
    root = out or _root(folders[0])
    for board in boards:
        write_board(board, root / board.folder, figures=figures)
        _show(board, root / board.folder)
    write_index(root)
    return boards


def refresh(table: Path, *, figures: bool, show: Sequence[Measurement] = ()) -> list[Board]:
    """Rewrite and return the leaderboards in `table`, a protocol's folder. Print those that `show` belong to."""
    # One writer at a time, or the slower of two would leave its older table behind.
    with Lock.wait_for(table / "claims", "tables"):
        boards = read([table])
        for board in boards:
            write_board(board, table.parent / board.folder, figures=figures)
        write_index(table.parent)
    for board in boards:
        if any(board.view == leaderboard_name(measurement, board.spec) for measurement in show):
            _show(board, table)
    return boards


def board_of(table: Path, measurement: Measurement) -> Board:
    """Return the leaderboard that a measurement belongs to, among those in `table`, a protocol's folder."""
    return next(board for board in read([table]) if board.view == leaderboard_name(measurement, board.spec))


def paper(folders: Sequence[Path], out: Path | None, names: str, grid: str, columns: str | None) -> None:
    """Write and print a paper's main table. `names`, `grid` and `columns` are as in `paper_table`."""
    table, records = paper_table(read(folders), names, grid, columns)
    stem = (out or _root(folders[0])) / "paper"
    document = {"format": 1, "about": table.caption, "rows": records}
    _write_formats(stem, formats.markdown(table, 1), formats.latex(table), records, document)
    formats.show(table)
    say(f"Written to {stem}.md, .tex, .csv and .json")


def write_board(board: Board, folder: Path, *, figures: bool) -> None:
    """Write a leaderboard's tables into `folder` as Markdown, LaTeX, CSV and JSON, and its figures if asked."""
    main = views.main_table(board)
    makers = (views.published_table, views.qub_table, views.ranked_table, views.checkpoint_table)
    tables = [make(board) for make in makers]
    others = [table for table in tables if table.rows]
    sections = [formats.markdown(main, 1), *map(formats.markdown, others)]
    if figures:
        from bench.reporting.leaderboard.figures import draw_figures  # matplotlib is slow to import

        if drawn := draw_figures(board, folder / "figures"):
            links = [f"![{caption}](figures/{quote(file.name)})\n" for caption, file in drawn.items()]
            sections += ["## Figures\n", *links]
    tex = "\n".join(map(formats.latex, [main, *others]))
    lines = export.lines(board)
    _write_formats(folder / board.view, "\n".join(sections), tex, lines, export.document(board, lines))


def read(folders: Sequence[Path]) -> list[Board]:
    """Return the folders' leaderboards, printing any warnings. Raise BadInput for a missing folder or no runs."""
    for folder in folders:
        if not folder.is_dir():
            raise BadInput(f"there is no folder {folder}: check --results")
    if boards := collect(folders, lambda message: say(f"warning: {message}")):
        return boards
    raise BadInput(f"there are no runs in {folders[0]}: check --results, or start some with python -m bench.run")


def _root(folder: Path) -> Path:
    """Return the results folder, given itself or one protocol's folder in it."""
    return folder.absolute().parent if any(folder.glob("runs/*/spec.json")) else folder


def _show(board: Board, folder: Path) -> None:
    formats.show(views.main_table(board))
    say(f"Written to {folder / board.view}.md, .csv, .json and .tex")


def _write_formats(stem: Path, markdown: str, latex: str, lines: list[dict[str, Any]], document: object) -> None:
    texts = {"md": markdown, "csv": formats.csv(lines), "json": json.dumps(document, indent=1) + "\n"}
    for suffix, text in texts.items():
        write_text(stem.with_name(f"{stem.name}.{suffix}"), text, durable=False)
    formats.write_latex(stem.with_name(f"{stem.name}.tex"), latex)
