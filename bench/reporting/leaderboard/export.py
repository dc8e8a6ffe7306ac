"""Leaderboards, runs and histories as flat records, for CSV, JSON and data frames."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from bench.core.config import OFFICIAL
from bench.core.parsing import flatten_dict
from bench.records.columns import CLEAN, PAPER_COLUMNS, column_key
from bench.records.differences import CONTENTS, content_hashes, differing_keys, shared_settings
from bench.records.history import Validation
from bench.records.run_folder import RunFolder
from bench.records.run_status import FAILED_TO_TRAIN, MASKED
from bench.records.scores import AUDITED, Score
from bench.records.specs import Spec
from bench.reporting.leaderboard.board import WORST, Board, BoardRow, Result, Summary
from bench.reporting.leaderboard.captions import heading
from bench.reporting.leaderboard.footnotes import row_notes
from bench.reporting.leaderboard.intervals import paired_difference
from bench.reporting.leaderboard.ranking import Ranking
from bench.reporting.leaderboard.tables import published_figures

DIGITS = 4
HISTORY_COLUMNS = ("table", "row", "title", "seed", "run", "epoch", "loss", "lr", "train_seconds", *Validation._fields)


def lines(board: Board) -> list[dict[str, Any]]:
    """Return a flat record for each row. What was not measured is None."""
    return ranked_lines(Ranking.of(board))


def ranked_lines(ranking: Ranking) -> list[dict[str, Any]]:
    """Return the `lines` of a board that is ranked already."""
    board = ranking.board
    columns = list(dict.fromkeys([*PAPER_COLUMNS, *board.columns, WORST]))
    return [_line(row, board, columns) | _standing(row, ranking) for row in board.rows]


def _standing(row: BoardRow, ranking: Ranking) -> dict[str, Any]:
    """Return what the first page says of a row."""
    entry = ranking.entry_of(row)
    return {
        "rank": entry.rank,
        "ranked_score": _mean(entry.accuracy),
        "ranked_attacks": " ".join(map(column_key, ranking.attacks)),
        "ranked_images": ranking.images,
        "tied_with_best": entry is ranking.best or entry in ranking.tied,
        **{column_key(word): row.status.get(word, 0) for word in (FAILED_TO_TRAIN, MASKED)},
        "overfit": sum(result.has_overfit for result in row.results),
        "tuning_trials": len(row.config.tuned.trials) if row.config.tuned else 0,
    }


def _line(row: BoardRow, board: Board, columns: list[str]) -> dict[str, Any]:
    """Return one row's record, with its keys in the order of the CSV's columns."""
    summaries = {column_key(column): row.summary(column) for column in columns}
    audits = [result.scores[AUDITED] for result in row.results if AUDITED in result.scores]
    if audits and "aa" not in board.columns and all(score.is_full_aa for score in audits):
        summaries["aa"] = row.summary(AUDITED)
    clean = summaries[CLEAN]

    record: dict[str, Any] = {"row": row.name, "title": row.title, "seeds": clean.seeds if clean else 0}
    for key, summary in summaries.items():
        record[key] = _mean(summary)
    record["train_seconds"] = _mean(row.train_seconds)
    if board.timing:
        record["fair_train_seconds"] = fair.mean if (fair := board.fair_time(row)) else None
    record["cost"] = _mean(row.cost)
    for key, summary in summaries.items():
        record[f"{key}_sd"] = _rounded(summary.sd) if summary else None
    for name, measurement in board.columns.items():
        record[f"{column_key(name)}_images"] = measurement.size
    record |= _audit_bound(board, audits)
    return record | {
        "worst_images": board.worst_images,
        "steps": row.config.steps,
        "status": _status(row, board),
        "collapsed": len(row.overfitting_epochs),
        "timed_on": "; ".join(row.conditions),
        "notes": " ".join(dict.fromkeys(note.text for note in row_notes(row, board))),
        **{key: board.settings[key] for key in ("data.name", "model.name", "threat.norm", "threat.eps", "eval.eps")},
    }


def document(ranking: Ranking, flat: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the content of the board's JSON file. `flat` is what `lines` returns for the board."""
    board = ranking.board
    rows = [line | _details(row, board) for line, row in zip(flat, board.rows, strict=True)]
    return {
        "format": 1,
        "name": board.name,
        "about": heading(board)._asdict(),
        "settings": board.spec.shared.model_dump(mode="json"),
        "contents": content_hashes(board.spec),
        "columns": {column_key(name): measurement.model_dump() for name, measurement in board.columns.items()},
        "ranking": {
            "attacks": list(map(column_key, ranking.attacks)),
            "images": ranking.images,
            "best": ranking.best and ranking.best.row.name,
            "best_single_step": ranking.best_single_step and ranking.best_single_step.row.name,
        },
        "rows": rows,
    }


def _details(row: BoardRow, board: Board) -> dict[str, Any]:
    """Return what the JSON has of a row and the CSV lacks: each run, QUB's effect and the published figures."""
    base = board.base_of(row)
    intervals = {column: paired_difference(base, row, column) for column in (CLEAN, *board.attacks) if base}
    return {
        "runs": [
            {"seed": result.spec.seed, "collapse_epoch": result.overfitting_epoch, "status": sorted(result.status)}
            | {column_key(column): _rounded(result.value(column)) for column in board.columns}
            | {"passes": {column_key(column): score.passes for column, score in result.scores.items()}}
            for result in row.results
        ],
        "qub_change": {
            column_key(column): {key: _rounded(value) for key, value in asdict(interval).items()}
            for column, interval in intervals.items()
            if interval
        },
        "published": {column_key(column): value for column, value in published_figures(row, board).items()},
    }


def _audit_bound(board: Board, audits: list[Score]) -> dict[str, float | None]:
    if AUDITED not in board.columns:
        return {}
    widest = max((score.audit_bound for score in audits), default=None)
    return {f"{column_key(AUDITED)}_bound": _rounded(widest)}


def _status(row: BoardRow, board: Board) -> str:
    if any(result.failure for result in row.results):
        return "failed"
    is_done = all(len(result.scores) + len(result.unasked) == len(board.columns) for result in row.results)
    return "done" if is_done else "missing"


def _mean(summary: Summary | None) -> float | None:
    return _rounded(summary.mean) if summary else None


def _rounded(value: Any) -> Any:
    return round(value, DIGITS) if isinstance(value, float) else value


def run_lines(boards: Sequence[Board]) -> list[dict[str, Any]]:
    """Return a record for each run. A score from a further leaderboard has its suffix, as in `aa_last`."""
    scores: dict[str, dict[str, float | None]] = {}
    for board in boards:
        suffix = board.view.removeprefix("leaderboard").replace("-", "_")
        for row in board.rows:
            for result in row.results:
                own = scores.setdefault(str(result.folder.path), {})
                own |= {column_key(column) + suffix: result.value(column) for column in board.columns}
    lines = []
    for board, row, result in _each_run_once(boards):
        names = _identifiers(board, row, result)
        lines.append(names | scores[names["run"]] | _training(result) | _settings(result.spec))
    return lines


def history_lines(boards: Sequence[Board]) -> list[dict[str, Any]]:
    """Return a record for each run and epoch so far, with the settings in which the runs' experiments differ."""
    keys = [key for key in differing_keys([shared_settings(board.spec) for board in boards]) if key not in CONTENTS]
    lines = []
    for board, row, result in _each_run_once(boards):
        names = _identifiers(board, row, result)
        swept = {key: _hashable(board.settings[key]) for key in keys}
        history = result.training.history if result.training else result.folder.history()
        for epoch in history:
            values = {f"logged.{name}" if name in names else name: value for name, value in epoch.values.items()}
            lines.append(names | values | swept)
    return lines


def _each_run_once(boards: Sequence[Board]) -> list[tuple[Board, BoardRow, Result]]:
    """Return each run with the first leaderboard that has it, which is the main one if possible."""
    runs: dict[RunFolder, tuple[Board, BoardRow, Result]] = {}
    for board in boards:
        for row in board.rows:
            for result in row.results:
                runs.setdefault(result.folder, (board, row, result))
    return list(runs.values())


def _identifiers(board: Board, row: BoardRow, result: Result) -> dict[str, Any]:
    return {
        "table": board.folder,
        "row": row.name,
        "title": row.title,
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
        "collapse_epoch": result.overfitting_epoch,
        "stopped_early": bool(training and training.stopped_early),
        "failure": result.failure and result.failure.cause,
    }


def _settings(spec: Spec) -> dict[str, Any]:
    """Return a run's settings by the keys that `--set` takes. Of an external checkpoint, few are known."""
    if spec.external:
        return {"data.name": spec.shared.data.name, "model.name": spec.row.source}
    row = spec.row
    settings = flatten_dict(spec.recipe.model_dump(mode="json"))
    settings |= {f"methods.{row.method}.{key}": value for key, value in row.settings.items()}
    names = {"method": row.method, "variant": row.variant or OFFICIAL, "objective": row.objective}
    return names | {key: _hashable(each) for key, each in settings.items()}


def _hashable(value: Any) -> Any:
    """Return a list as a tuple, by which a frame can be grouped."""
    return tuple(value) if isinstance(value, list) else value
