"""Leaderboards as the data frames that `bench.api` returns."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from bench.core.config import OFFICIAL
from bench.core.parsing import flatten_dict
from bench.planning.grid import VARIANT
from bench.planning.planner import Plan
from bench.planning.protocol import ROW_PREFIX
from bench.records.run_folder import leaderboard_name
from bench.reporting.leaderboard import export, write
from bench.reporting.leaderboard.board import Board, BoardRow


def board_frame(board: Board) -> pd.DataFrame:
    """Return a leaderboard with the columns of its CSV file, indexed by the name of the row."""
    return pd.DataFrame(export.lines(board)).set_index("row")


def launched_frame(plans: Sequence[Plan], swept: Sequence[str]) -> pd.DataFrame:
    """Return the leaderboards that the plans have filled, one after another, with a column for each swept key."""
    boards = []
    for plan in plans:
        by_view = {board.view: board for board in write.read([plan.experiment_dir])}
        views = dict.fromkeys(leaderboard_name(measurement, plan.specs[0]) for measurement in plan.measurements)
        boards += [by_view[view] for view in views]
    lines = []
    for board in boards:
        table = {"table": board.name} if len(boards) > 1 else {}
        values = {row.name: {key: _value(key, row, board) for key in swept} for row in board.rows}
        lines += [line | table | values[line["row"]] for line in export.lines(board)]
    return pd.DataFrame(lines).set_index("row")


def _value(key: str, row: BoardRow, board: Board) -> Any:
    """Return the value that a key of `--sweep` has for a row, or None if it is a setting of another method."""
    config = row.spec.row
    values = board.settings | flatten_dict(row.spec.recipe.model_dump(mode="json"))
    if key.startswith(ROW_PREFIX):
        name, _, key = key.removeprefix(ROW_PREFIX).partition(".")
        if name not in (config.method, f"{config.method}+{config.objective}"):
            return None
        values |= {VARIANT: config.variant or OFFICIAL} | config.settings
    return tuple(values[key]) if isinstance(values[key], list) else values[key]  # a frame can be grouped by tuples
