"""A paper's main table: chosen rows, with several leaderboards side by side."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from bench.core.errors import BadInput, unknown
from bench.core.formatting import split_outside_quotes
from bench.records.columns import CLEAN, column_key
from bench.records.differences import differences_by_name, shared_settings, without_hash
from bench.reporting.leaderboard.board import WORST, Board, BoardRow
from bench.reporting.leaderboard.captions import heading, mixed_code, row_notes
from bench.reporting.leaderboard.tables import score_cells
from bench.reporting.render.table import Cell, Table


def paper_table(
    boards: Sequence[Board], names: str, grid: str, columns: str | None
) -> tuple[Table, list[dict[str, Any]]]:
    """Return the table, and its numbers as a flat record for each row.

    Args:
        boards: All leaderboards that there are to choose from.
        names: The leaderboards to put side by side, separated by commas.
        grid: Row names and globs, separated by commas, in the order wanted.
        columns: Column names, separated by commas, or None for clean accuracy and the strongest attack.
    """
    known = {board.name: board for board in boards}
    for name in _items(names):
        if name not in known:
            raise unknown("leaderboard", name, known)
    chosen = [known[name] for name in _items(names)]
    titles = {entry.row.name: entry.row.title for board in chosen for entry in board.entries}
    rows = _matching(grid, list(titles))

    table = Table("Main results", ["Method"], rows=[[Cell(titles[row])] for row in rows], groups=[("", 1)])
    records: list[dict[str, Any]] = [{"row": row, "title": titles[row]} for row in rows]
    apart = differences_by_name({board.folder: shared_settings(board.spec) for board in boards})
    for board in chosen:
        by_name = {entry.row.name: entry for entry in board.entries}
        entries = [by_name.get(row) for row in rows]
        mixed = mixed_code(board)
        shown = _columns(board, columns)
        name = (
            f"{without_hash(board.name)} ({apart[board.folder]})" if apart[board.folder] else without_hash(board.name)
        )
        table.groups.append((name, len(shown)))
        table.header += map(board.title, shown)
        lines = heading(board.with_columns(shown))
        table.caption.append(" ".join([f"{name}.", *lines.training, lines.scoring]))
        for column in shown:
            is_last = column == shown[-1]  # a board's last column carries its rows' footnotes
            cells = score_cells(entries, column, table)
            for line, record, entry, cell in zip(table.rows, records, entries, cells, strict=True):
                notes = row_notes(entry, board, mixed, shown) if entry and is_last else []
                line.append(Cell(cell.text, cell.bold, cell.notes + table.note(notes)))
                record |= _numbers(board, entry, column)
                if is_last:
                    record[f"{board.name}.notes"] = " ".join(dict.fromkeys(notes))
    return table, records


def _numbers(board: Board, entry: BoardRow | None, column: str) -> dict[str, Any]:
    summary = entry.summary(column) if entry else None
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
            raise unknown("row", pattern, rows)
        chosen += matches
    return list(dict.fromkeys(chosen))


def _columns(board: Board, asked: str | None) -> list[str]:
    if asked is None:
        return list(dict.fromkeys([CLEAN, board.strongest]))
    for column in _items(asked):
        if column not in (*board.columns, WORST):
            raise unknown(f"column of {board.name}", column, [*board.columns, WORST])
    return _items(asked)
