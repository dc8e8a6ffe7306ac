"""Finding the leaderboard and the column that an analysis of stored scores was asked for."""

from collections.abc import Sequence
from pathlib import Path

from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import first_few
from bench.records.columns import CLEAN
from bench.records.run_folder import RunFolder
from bench.reporting.leaderboard import write
from bench.reporting.leaderboard.board import WORST, Board


def find_board(folders: Sequence[Path], leaderboard: str | None) -> tuple[Board, set[Path]]:
    """Return the leaderboard of the folders' one experiment, and those of its runs that they name."""
    runs = {folder.resolve() for folder in folders if RunFolder(folder).spec_file.is_file()}
    whole = {folder.resolve() for folder in folders} - runs
    boards = write.read(sorted(whole | {RunFolder(run).experiment_dir for run in runs}))
    if len(experiments := list(dict.fromkeys(board.folder for board in boards))) > 1:
        raise BadInput(f"these are several experiments ({first_few(experiments)}): give one's folder, or runs of one")
    by_view = {board.view: board for board in boards}
    view = leaderboard or max(sorted(by_view), key=lambda view: len(by_view[view].scores(CLEAN)))
    if view not in by_view:
        raise unknown_name_error("leaderboard", view, by_view)
    board = by_view[view]
    on_board = {result.folder.path for row in board.rows for result in row.results}
    if not whole and (absent := runs - on_board):
        raise BadInput(f"{min(absent).name} is not in {view}: leave it out, or choose another --leaderboard")
    return board, on_board if whole else runs


def stored_column(board: Board, attack: str) -> str:
    """Return the column that `--attack` names, in any case of letters."""
    stored = {name.lower(): name for name in (*board.attacks, WORST)}
    if attack.lower() not in stored:
        raise BadInput(f"{board.name} has no stored score {attack!r}: choose from {', '.join(stored.values())}")
    return stored[attack.lower()]
