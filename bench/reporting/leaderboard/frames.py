"""Runs and their histories as flat records, for data frames."""

from collections.abc import Sequence
from typing import Any

from bench.core.parsing import flattened
from bench.records.columns import column_key
from bench.records.differences import CONTENTS, differing_keys, shared_settings
from bench.records.history import Probe
from bench.records.run_folder import RunFolder
from bench.records.specs import Spec
from bench.reporting.leaderboard.board import Board, Entry, Result

HISTORY_COLUMNS = ("table", "row", "title", "seed", "run", "epoch", "loss", "lr", "train_seconds", *Probe._fields)


def run_lines(boards: Sequence[Board]) -> list[dict[str, Any]]:
    """Return a record for each run. A score in a leaderboard of its own has that one's ending, as in `aa_last`."""
    scores: dict[str, dict[str, float | None]] = {}
    for board in boards:
        ending = board.view.removeprefix("leaderboard").replace("-", "_")
        for entry in board.entries:
            for result in entry.results:
                own = scores.setdefault(str(result.folder.path), {})
                own |= {column_key(column) + ending: result.value(column) for column in board.columns}
    lines = []
    for board, entry, result in _each_run_once(boards):
        names = _names(board, entry, result)
        lines.append(names | scores[names["run"]] | _training(result) | _settings(result.spec))
    return lines


def history_lines(boards: Sequence[Board]) -> list[dict[str, Any]]:
    """Return a record for each run and epoch so far, with the settings in which the runs' tables differ."""
    keys = [key for key in differing_keys([shared_settings(board.spec) for board in boards]) if key not in CONTENTS]
    lines = []
    for board, entry, result in _each_run_once(boards):
        names = _names(board, entry, result)
        swept = {key: _hashable(board.settings[key]) for key in keys}
        history = result.training.history if result.training else result.folder.history()
        for epoch in history:
            values = {f"logged.{name}" if name in names else name: value for name, value in epoch.values.items()}
            lines.append(names | values | swept)
    return lines


def _each_run_once(boards: Sequence[Board]) -> list[tuple[Board, Entry, Result]]:
    """Return each run with the first leaderboard that has it, which is its table's main one if that does."""
    runs: dict[RunFolder, tuple[Board, Entry, Result]] = {}
    for board in boards:
        for entry in board.entries:
            for result in entry.results:
                runs.setdefault(result.folder, (board, entry, result))
    return list(runs.values())


def _names(board: Board, entry: Entry, result: Result) -> dict[str, Any]:
    return {
        "table": board.folder,
        "row": entry.row.name,
        "title": entry.row.title,
        "seed": None if result.spec.external else result.spec.seed,
        "run": str(result.folder.path),
    }


def _training(result: Result) -> dict[str, Any]:
    training = result.training
    return {
        "train_seconds": training and training.train_seconds,
        "timed_on": result.conditions,
        "cost": training and training.cost,
        "best_epoch": training and training.best_epoch,
        "collapse_epoch": result.collapse_epoch,
        "stopped_early": bool(training and training.stopped_early),
        "failure": result.failure and result.failure.cause,
    }


def _settings(spec: Spec) -> dict[str, Any]:
    """Return a run's settings by the keys that `--set` takes. Of an external checkpoint, few are known."""
    if spec.external:
        return {"data.name": spec.shared.data.name, "model.name": spec.row.source}
    row = spec.row
    settings = flattened(spec.recipe.model_dump(mode="json"))
    settings |= {f"methods.{row.method}.{key}": value for key, value in row.settings.items()}
    return {"method": row.method, "objective": row.objective} | {key: _hashable(each) for key, each in settings.items()}


def _hashable(value: Any) -> Any:
    """Return a list as a tuple, by which a frame can be grouped."""
    return tuple(value) if isinstance(value, list) else value
