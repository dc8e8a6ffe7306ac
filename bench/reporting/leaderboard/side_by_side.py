"""The table of `bench.report --paper`: several leaderboards side by side."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import split_outside_quotes
from bench.records.columns import CLEAN, column_key
from bench.records.differences import differences_by_name, shared_settings, without_hash
from bench.reporting.leaderboard.board import WORST, Board, BoardRow
from bench.reporting.leaderboard.captions import heading
from bench.reporting.leaderboard.footnotes import row_notes, texts_on, title_notes
from bench.reporting.leaderboard.table_builder import TableBuilder
from bench.reporting.leaderboard.tables import about_worst
from bench.reporting.render.table import Table


def side_by_side_table(
    boards: Sequence[Board], names: str, grid: str, columns: str | None
) -> tuple[Table, list[dict[str, Any]]]:
    """Return the table of `report --paper`, and its numbers as a flat record for each row.

    Args:
        boards: All leaderboards that there are to choose from.
        names: The leaderboards to put side by side, separated by commas.
        grid: Row names and globs, separated by commas, in the order wanted.
        columns: Column names, separated by commas, or None for clean accuracy and the strongest attack.
    """
    known = {board.name: board for board in boards}
    for name in _items(names):
        if name not in known:
            raise unknown_name_error("leaderboard", name, known)
    chosen = [known[name] for name in _items(names)]
    # One name is two lines if it stands for different versions of a method.
    titles = {(row.name, row.config.variant): row.title for board in chosen for row in board.rows}
    keys = [key for name in _matching(grid, [name for name, _ in titles]) for key in titles if key[0] == name]
    records: list[dict[str, Any]] = [{"row": key[0], "title": titles[key]} for key in keys]
    on_titles: list[dict[str, list[str]]] = [{} for _ in keys]
    builder = TableBuilder("Main results", [titles[key] for key in keys])
    builder.end_group()
    differences = differences_by_name({board.folder: shared_settings(board.spec) for board in boards})
    for board in chosen:
        by_key = {(row.name, row.config.variant): row for row in board.rows}
        rows = [by_key.get(key) for key in keys]
        shown = _columns(board, columns)
        notes = [row_notes(row, board, shown) if row else [] for row in rows]
        for column in shown:
            builder.add(board.title(column), builder.score_cells(rows, column))
            builder.add_notes([texts_on(own, column) for own in notes])
        title = without_hash(board.name) + (f" ({differences[board.folder]})" if differences[board.folder] else "")
        builder.end_group(title)
        lines = heading(board.with_columns(shown))
        worst = [about_worst(board, board.attacks, board.worst_images)] if WORST in shown else []
        builder.table.caption.append(" ".join([f"{title}.", *lines.training, lines.scoring, *worst]))
        for record, on_title, row, own in zip(records, on_titles, rows, notes, strict=True):
            for column in shown:
                record |= _numbers(board, row, column)
            record[f"{board.name}.notes"] = " ".join(dict.fromkeys(note.text for note in own))
            if row:
                on_title[title] = texts_on(own, None)
    builder.add_notes([title_notes(on_title) for on_title in on_titles], column=0)
    return builder.table, records


def _numbers(board: Board, row: BoardRow | None, column: str) -> dict[str, Any]:
    summary = row.summary(column) if row else None
    key = f"{board.name}.{column_key(column)}"
    return {
        key: summary.mean if summary else None,
        f"{key}_sd": summary.sd if summary else None,
        f"{key}_seeds": summary.seeds if summary else 0,
        f"{key}_images": board.worst_images if column == WORST else board.columns[column].size,
    }


def _items(text: str) -> list[str]:
    if items := split_outside_quotes(text, ","):
        return list(dict.fromkeys(items))
    raise BadInput(f"{text!r} names nothing: give names, separated by commas")


def _matching(grid: str, rows: list[str]) -> list[str]:
    chosen = []
    for pattern in _items(grid):
        matches = [row for row in rows if pattern in ("all", row) or fnmatchcase(row, pattern)]
        if not matches:
            raise unknown_name_error("row", pattern, rows)
        chosen += matches
    return list(dict.fromkeys(chosen))


def _columns(board: Board, asked: str | None) -> list[str]:
    if asked is None:
        return list(dict.fromkeys([CLEAN, board.strongest]))
    for column in _items(asked):
        if column not in (*board.columns, WORST):
            raise unknown_name_error(f"column of {board.name}", column, [*board.columns, WORST])
    return _items(asked)
