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
    folder: RunFolder
    spec: Spec
    training: Training | None
    failure: Failure | None
    requests: dict[str, Request]  # by view
    scores: dict[Measurement, Score]


def collect(folders: Sequence[Path], warn: Warn) -> list[Board]:
    """Damaged files and conflicts between folders are passed to `warn`. The earlier folder wins a conflict."""
    tables: dict[tuple[str, str], dict[str, _Run]] = defaultdict(dict)
    for folder in folders:
        for run in filter(None, (_read_run(found, warn) for found in find_runs(folder))):
            runs, key = tables[run.spec.protocol, run.spec.table_id], run.spec.id
            runs[key] = _merged(runs[key], run, warn) if key in runs else run

    boards = []
    taken: dict[str, Path] = {}
    for (_, identity), by_key in tables.items():
        group = list(by_key.values())
        place = group[0].folder.table.absolute()
        name = place.name if place.name not in taken else f"{place.name}-{identity}"
        if place.name in taken:
            warn(f"conflict: {place} has runs under other settings than {taken[place.name]}; they are kept as {name}")
        taken[name] = place
        timings = (_read(Timing, timing_file(table), warn) for table in dict.fromkeys(r.folder.table for r in group))
        timing = next(filter(None, timings), None)
        views = sorted({view for run in group for view in run.requests})
        boards += [_board(name, view, [run for run in group if view in run.requests], timing) for view in views]
    return boards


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
    """One run that was found twice."""
    if not (first.training or first.scores):
        return second if second.training or second.scores else first
    if not (second.training or second.scores):
        return first
    both = first.scores.keys() & second.scores.keys()
    if _losses(first) != _losses(second) or any(first.scores[m].robust != second.scores[m].robust for m in both):
        warn(
            f"conflict: {first.spec.label} has different results in {first.folder.path} and {second.folder.path}; "
            "the first is used"
        )
        return first
    first.scores = second.scores | first.scores
    for view, request in second.requests.items():
        first.requests[view] = max(first.requests.get(view, request), request, key=lambda made: made.time)
    return first


def _losses(run: _Run) -> tuple[str, list[float]] | None:
    """Equal for copies of the same weights."""
    return (run.training.code, [epoch.loss for epoch in run.training.history]) if run.training else None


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
    entries = [
        Entry(_spelt_out(group[0].spec) if uses[group[0].spec.row.name] > 1 else group[0].spec.row, group)
        for group in rows.values()
    ]
    return Board(folder, view, columns, sorted(entries, key=lambda entry: _row_order(entry.row)), timing)


def _columns(view: str, runs: list[_Run]) -> dict[str, Measurement]:
    """The latest request that names a column defines it. A column that is no longer requested stays."""
    recorded = dict.fromkeys(measurement for run in runs for measurement in run.scores)
    kept = sorted((m for m in recorded if table_name(m, runs[0].spec) == view), key=lambda m: m.size)
    requests = sorted((run.requests[view] for run in runs), key=lambda request: request.time)
    columns = {m.name: m for m in (*kept, *(m for request in requests for m in request.measurements))}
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
    """For rows of one name that differ, because the protocol's per-row settings were edited between launches."""
    row = spec.row
    shown = [f"{key}={show_value(value)}" for key, value in row.changes.items() if key not in row.own]
    if spec.external:
        shown = [spec.external[:6]]
    if row.built_in:
        shown.append("built-in")
    if not shown:
        return row
    return row.model_copy(update={"name": "@".join([row.name, *shown]), "title": f"{row.title} ({', '.join(shown)})"})


def _row_order(row: Row) -> tuple[Any, ...]:
    own = [(key, (0, value) if isinstance(value, int | float) else (1, str(value))) for key, value in row.own.items()]
    return row.order[0], row.method, own, row.order[1], row.name
