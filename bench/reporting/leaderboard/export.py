"""A leaderboard as data, for CSV and JSON."""

from dataclasses import asdict
from typing import Any

from bench.records.columns import CLEAN, PAPER_COLUMNS, column_key
from bench.records.differences import content_hashes
from bench.records.scores import AUDITED, Score
from bench.reporting.leaderboard.board import WORST, Board, Entry, Summary
from bench.reporting.leaderboard.captions import heading, mixed_code, row_notes
from bench.reporting.leaderboard.intervals import paired_difference
from bench.reporting.leaderboard.tables import published_figures

DIGITS = 4


def lines(board: Board) -> list[dict[str, Any]]:
    """Return a flat record for each row. What was not measured is None."""
    columns = list(dict.fromkeys([*PAPER_COLUMNS, *board.columns, WORST]))
    mixed = mixed_code(board)
    return [_line(entry, board, columns, mixed) for entry in board.entries]


def _line(entry: Entry, board: Board, columns: list[str], mixed: set[str]) -> dict[str, Any]:
    """Return one row's record, with its keys in the order of the CSV's columns."""
    summaries = {column_key(column): entry.summary(column) for column in columns}
    audits = [result.scores[AUDITED] for result in entry.results if AUDITED in result.scores]
    if audits and "aa" not in board.columns and all(score.is_full_aa for score in audits):
        summaries["aa"] = entry.summary(AUDITED)
    clean = summaries[CLEAN]

    record: dict[str, Any] = {"row": entry.row.name, "title": entry.row.title, "seeds": clean.seeds if clean else 0}
    for key, summary in summaries.items():
        record[key] = _mean(summary)
    record["train_seconds"] = _mean(entry.train_seconds)
    if board.timing:
        record["fair_train_seconds"] = board.fair_seconds(entry)
    record["cost"] = _mean(entry.cost)
    for key, summary in summaries.items():
        record[f"{key}_sd"] = _rounded(summary.sd) if summary else None
    for name, measurement in board.columns.items():
        record[f"{column_key(name)}_images"] = measurement.size
    record |= _audit_bound(board, audits)
    return record | {
        "worst_images": board.worst_images,
        "steps": entry.row.steps,
        "status": _status(entry, board),
        "collapsed": len(entry.collapse_epochs),
        "timed_on": "; ".join(entry.conditions),
        "notes": " ".join(dict.fromkeys(row_notes(entry, board, mixed))),
        **{key: board.settings[key] for key in ("data.name", "model.name", "threat.norm", "threat.eps", "eval.eps")},
    }


def document(board: Board, flat: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the content of the board's JSON file. `flat` is what `lines` returns for the board."""
    rows = [line | _details(entry, board) for line, entry in zip(flat, board.entries, strict=True)]
    return {
        "format": 1,
        "name": board.name,
        "about": heading(board)._asdict(),
        "settings": board.spec.shared.model_dump(mode="json"),
        "contents": content_hashes(board.spec),
        "columns": {column_key(name): measurement.model_dump() for name, measurement in board.columns.items()},
        "rows": rows,
    }


def _details(entry: Entry, board: Board) -> dict[str, Any]:
    """Return what the JSON has of a row and the CSV lacks: each run, QUB's effect and the published figures."""
    base = board.base_of(entry)
    intervals = {column: paired_difference(base, entry, column) for column in (CLEAN, *board.attacks) if base}
    return {
        "runs": [
            {"seed": result.spec.seed, "collapse_epoch": result.collapse_epoch}
            | {column_key(column): _rounded(result.value(column)) for column in board.columns}
            | {"passes": {column_key(column): score.passes for column, score in result.scores.items()}}
            for result in entry.results
        ],
        "qub_change": {
            column_key(column): {key: _rounded(value) for key, value in asdict(interval).items()}
            for column, interval in intervals.items()
            if interval
        },
        "published": {column_key(column): value for column, value in published_figures(entry, board).items()},
    }


def _audit_bound(board: Board, audits: list[Score]) -> dict[str, float | None]:
    if AUDITED not in board.columns:
        return {}
    widest = max((score.audit_bound for score in audits), default=None)
    return {f"{column_key(AUDITED)}_bound": _rounded(widest)}


def _status(entry: Entry, board: Board) -> str:
    if any(result.failure for result in entry.results):
        return "failed"
    return "done" if all(len(result.scores) == len(board.columns) for result in entry.results) else "missing"


def _mean(summary: Summary | None) -> float | None:
    return _rounded(summary.mean) if summary else None


def _rounded(value: Any) -> Any:
    return round(value, DIGITS) if isinstance(value, float) else value
