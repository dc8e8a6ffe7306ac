"""Reading results folders into leaderboards, from specs and records alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bench.common.hashing import digest
from bench.common.notation import show_value
from bench.leaderboard.board import Board, Entry, Result
from bench.schema.bookkeeping import Failure
from bench.schema.columns import column_order, is_attack
from bench.schema.records import Measurement, Request, Row, Score, Spec, Timing, Training
from bench.schema.storage import Record, Unreadable
from bench.store.runs import RunFolder, find_runs, table_name, timing_file

R = TypeVar("R", bound=Record)
Warn = Callable[[str], None]


@dataclass
class _Run:
    """The records in one run's folder. A view is the stem of a leaderboard's files, as in `Board.view`."""

    folder: RunFolder
    spec: Spec
    training: Training | None
    failure: Failure | None
    requests: dict[str, Request]  # by view
    scores: dict[Measurement, Score]


def collect(folders: Sequence[Path], warn: Warn) -> list[Board]:
    """Return the leaderboards of all runs in the folders.

    Damaged files and conflicts between folders are passed to `warn`. The earlier folder wins a conflict.
    """
    tables: dict[tuple[str, str], dict[str, _Run]] = defaultdict(dict)
    for folder in folders:
        for found in find_runs(folder):
            run = _read_run(found, warn)
            if run is None:
                continue
            runs = tables[run.spec.protocol, run.spec.table_id]
            key = run.spec.id
            runs[key] = _merged(runs[key], run, warn) if key in runs else run

    boards = []
    taken: dict[str, Path] = {}
    for (_, identity), by_key in tables.items():
        group = list(by_key.values())
        place = group[0].folder.table.absolute()
        name = place.name
        if place.name in taken:
            name = f"{place.name}-{identity}"
            warn(f"conflict: {place} has runs under other settings than {taken[place.name]}; they are kept as {name}")
        taken[name] = place
        timing = _first_timing(group, warn)
        views = {view for run in group for view in run.requests}
        for view in sorted(views):
            in_view = [run for run in group if view in run.requests]
            boards.append(_board(name, view, in_view, timing))
    return boards


def _first_timing(runs: list[_Run], warn: Warn) -> Timing | None:
    """Return the fair times from the first of the runs' protocol folders that has them."""
    for table in dict.fromkeys(run.folder.table for run in runs):
        if timing := _read(Timing, timing_file(table), warn):
            return timing
    return None


def _read(kind: type[R], path: Path, warn: Warn) -> R | None:
    try:
        return kind.read(path)
    except Unreadable as error:
        warn(f"{error}: skipped")
        return None


def _read_run(folder: RunFolder, warn: Warn) -> _Run | None:
    if not (spec := _read(Spec, folder.spec_file, warn)):
        return None
    requests = filter(None, (_read(Request, file, warn) for file in folder.request_files()))
    scores = filter(None, (_read(Score, file, warn) for file in folder.score_files()))
    return _Run(
        folder,
        spec,
        _read(Training, folder.training_file, warn),
        _read(Failure, folder.failure_file, warn),
        {table_name(request.measurements[0], spec): request for request in requests},
        {score.measurement: score for score in scores},
    )


def _merged(first: _Run, second: _Run, warn: Warn) -> _Run:
    """Return one run for two copies of it. If their results conflict, warn and return the first."""
    if not (first.training or first.scores):
        return second if second.training or second.scores else first
    if not (second.training or second.scores):
        return first
    both = first.scores.keys() & second.scores.keys()
    scores_differ = any(first.scores[measurement].robust != second.scores[measurement].robust for measurement in both)
    if _losses(first) != _losses(second) or scores_differ:
        warn(
            f"conflict: {first.spec.label} has different results in {first.folder.path} and {second.folder.path}; "
            "the first is used"
        )
        return first
    first.scores = second.scores | first.scores
    for view, request in second.requests.items():
        if view not in first.requests or request.time > first.requests[view].time:
            first.requests[view] = request
    return first


def _losses(run: _Run) -> tuple[str, list[float]] | None:
    """Return the code's version and each epoch's loss, which are equal for copies of the same weights."""
    if not run.training:
        return None
    return run.training.code, [epoch.loss for epoch in run.training.history]


def _board(folder: str, view: str, runs: list[_Run], timing: Timing | None) -> Board:
    columns = _columns(view, runs)
    attacks = tuple(filter(is_attack, columns))
    rows: dict[str, list[Result]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.spec.seed):
        scores = {name: score for name, wanted in columns.items() if (score := _score_for(wanted, run.scores))}
        failure = run.failure if len(scores) < len(columns) else None
        result = Result(run.spec, run.training, failure, scores, attacks)
        rows[digest(run.spec.row_identity)].append(result)
    uses = Counter(results[0].spec.row.name for results in rows.values())
    entries = []
    for results in rows.values():
        spec = results[0].spec
        row = _spelt_out(spec) if uses[spec.row.name] > 1 else spec.row
        entries.append(Entry(row, results))
    entries.sort(key=lambda entry: _row_order(entry.row))
    return Board(folder, view, columns, entries, timing)


def _columns(view: str, runs: list[_Run]) -> dict[str, Measurement]:
    """Return each column's measurement, in the order in which they are shown.

    The latest request that names a column defines it. A column that is no longer requested stays.
    """
    recorded = dict.fromkeys(measurement for run in runs for measurement in run.scores)
    kept = [measurement for measurement in recorded if table_name(measurement, runs[0].spec) == view]
    kept.sort(key=lambda measurement: measurement.size)
    requests = sorted((run.requests[view] for run in runs), key=lambda request: request.time)
    requested = [measurement for request in requests for measurement in request.measurements]
    columns = {measurement.name: measurement for measurement in kept + requested}  # the last of a name wins
    return {name: columns[name] for name in sorted(columns, key=column_order)}


def _score_for(wanted: Measurement, scores: dict[Measurement, Score]) -> Score | None:
    """Return a score that answers `wanted`, or the first images of a larger one. A column has one set of images."""
    answers = wanted.answered_by
    for answer in answers:
        if answer in scores:
            return scores[answer]
    for measurement, score in scores.items():
        cut = measurement.model_copy(update={"size": wanted.size})
        if measurement.size > wanted.size and cut in answers:
            first = {field: getattr(score, field)[: wanted.size] for field in ("correct", "robust", "values")}
            return score.model_copy(update=first | {"measurement": cut})
    return None


def _spelt_out(spec: Spec) -> Row:
    """Return the row with what sets it apart added to its name and title.

    Rows of one name differ when the protocol's per-row settings were edited between launches.
    """
    row = spec.row
    shown = [f"{key}={show_value(value)}" for key, value in row.changes.items() if key not in row.own]
    if spec.external:
        shown = [spec.external[:6]]
    if row.built_in:
        shown.append("built-in")
    if not shown:
        return row
    name = "@".join([row.name, *shown])
    title = f"{row.title} ({', '.join(shown)})"
    return row.model_copy(update={"name": name, "title": title})


def _row_order(row: Row) -> tuple[Any, ...]:
    """Return a row's sort key. Among the values of a setting, numbers come first, by size, and the rest as text."""
    own = []
    for key, value in row.own.items():
        rank = (0, value) if isinstance(value, int | float) else (1, str(value))
        own.append((key, rank))
    return row.order[0], row.method, own, row.order[1], row.name
