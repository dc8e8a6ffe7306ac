"""Reading results folders into leaderboards, from specs and records alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bench.core.config import OFFICIAL, TRAIN_PREFIX
from bench.core.formatting import format_value
from bench.core.hashing import short_hash
from bench.records.columns import column_order, is_attack
from bench.records.progress import Failure
from bench.records.run_folder import RunFolder, find_runs, leaderboard_name, timing_file
from bench.records.scores import Measurement, Request, Score
from bench.records.specs import Row, Spec, Timing, Training
from bench.records.storage import Record, Unreadable
from bench.reporting.leaderboard.board import Board, BoardRow, Result, first_images, settings_agree

R = TypeVar("R", bound=Record)
Warn = Callable[[str], None]


@dataclass
class Run:
    """The records in one run's folder. A view is the stem of a leaderboard's files, as in `Board.view`."""

    folder: RunFolder
    spec: Spec
    training: Training | None
    failure: Failure | None
    requests: dict[str, Request]  # by view
    scores: dict[Measurement, Score]

    @property
    def launched(self) -> float:
        """The time of the latest launch that named it."""
        return max((request.time for request in self.requests.values()), default=0)

    def result(self, columns: dict[str, Measurement], attacks: tuple[str, ...], view: str | None) -> Result:
        """Return the run with its scores in these columns. With a `view`, only what was asked of it there is due."""
        scores = {name: score for name, wanted in columns.items() if (score := _score_for(wanted, self.scores))}
        unasked = frozenset(columns.keys() - scores.keys() - self._asked(view) if view else ())
        failure = self.failure if len(scores) + len(unasked) < len(columns) else None
        return Result(self.folder, self.spec, self.training, failure, scores, attacks, unasked)

    def _asked(self, view: str) -> set[str]:
        """Return the names of what its latest launch asked for in a view, and of what earlier ones scored."""
        scored = [measurement for measurement in self.scores if leaderboard_name(measurement, self.spec) == view]
        return {measurement.name for measurement in [*self.requests[view].measurements, *scored]}


@dataclass(frozen=True)
class ExperimentRuns:
    """The runs in one experiment's folder."""

    name: str  # the protocol's, with a hash if its settings were changed
    runs: list[Run]
    timing: Timing | None

    def board(
        self,
        view: str,
        runs: list[Run],
        columns: dict[str, Measurement],
        worst_of: Iterable[str],
        *,
        as_requested: bool = False,
    ) -> Board:
        """Return the leaderboard of some of the runs. Its worst case is over the attacks among `worst_of`.

        With `as_requested`, a run does not lack a column that no launch has asked of it.
        """
        attacks = tuple(filter(is_attack, worst_of))
        name_owners: dict[str, Spec] = {}
        rows = []
        for own in _by_row(runs):
            spec = own[0].spec  # a row is called what its latest launch called it
            config = _disambiguated(spec, name_owners.setdefault(spec.row.name, spec))
            results = [run.result(columns, attacks, view if as_requested else None) for run in own]
            rows.append(BoardRow(config, sorted(results, key=lambda result: result.spec.seed)))
        rows.sort(key=lambda row: _row_order(row.config))
        return Board(self.name, view, columns, rows, self.timing)


def collect(folders: Sequence[Path], warn: Warn) -> list[Board]:
    """Return the leaderboards of all runs in the folders. The arguments are those of `read_experiments`."""
    boards = []
    for experiment in read_experiments(folders, warn):
        for view in sorted({view for run in experiment.runs for view in run.requests}):
            in_view = [run for run in experiment.runs if view in run.requests]
            columns = _columns(view, in_view)
            boards.append(experiment.board(view, in_view, columns, columns, as_requested=True))
    return boards


def read_experiments(folders: Sequence[Path], warn: Warn) -> list[ExperimentRuns]:
    """Return the runs in the folders, grouped by experiment.

    Damaged files and conflicts between folders are passed to `warn`. The earlier folder wins a conflict.
    """
    experiments: dict[tuple[str, str], dict[str, Run]] = defaultdict(dict)
    protocols: dict[tuple[str, str], str] = {}
    for folder in folders:
        for found in find_runs(folder):
            run = _read_run(found, warn)
            if run is None:
                continue
            # A folder's runs stay together, although their protocol may have been renamed between launches.
            identity = run.spec.table_id
            protocol = protocols.setdefault((found.experiment_dir.name, identity), run.spec.protocol)
            _add(experiments[protocol, identity], run, warn)

    read = []
    taken: dict[str, Path] = {}
    for (_, identity), by_key in experiments.items():
        group = list(by_key.values())
        experiment_dir = group[0].folder.experiment_dir.absolute()
        name = experiment_dir.name
        if experiment_dir.name in taken:
            name = f"{experiment_dir.name}-{identity}"
            other = taken[experiment_dir.name]
            warn(f"conflict: {experiment_dir} has runs under other settings than {other}; they are kept as {name}")
        taken[name] = experiment_dir
        read.append(ExperimentRuns(name, group, _first_timing(group, warn)))
    return read


def merge_experiments(experiments: Sequence[ExperimentRuns], warn: Warn) -> ExperimentRuns:
    """Return one experiment for several with the same settings. The first gives its name, and wins a conflict."""
    runs: dict[str, Run] = {}
    for experiment in experiments:
        for run in experiment.runs:
            _add(runs, run, warn)
    timing = next(filter(None, (experiment.timing for experiment in experiments)), None)
    return ExperimentRuns(experiments[0].name, list(runs.values()), timing)


def _by_row(runs: list[Run]) -> list[list[Run]]:
    """Return the runs of each row. The latest launch comes first, among the rows and within each.

    A plug-in's identity leaves out its defaults, so the settings are compared too.
    """
    rows: list[list[Run]] = []
    by_identity: dict[str, list[list[Run]]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: -run.launched):
        alike = by_identity[short_hash(run.spec.row_identity)]
        for row in alike:
            if all(settings_agree(other.spec.row, run.spec.row) for other in row):
                row.append(run)
                break
        else:
            alike.append([run])
            rows.append(alike[-1])
    return rows


def _add(runs: dict[str, Run], run: Run, warn: Warn) -> None:
    key = run.spec.id
    runs[key] = _merged(runs[key], run, warn) if key in runs else run


def _first_timing(runs: list[Run], warn: Warn) -> Timing | None:
    """Return the fair times from the first of the runs' protocol folders that has them."""
    for experiment_dir in dict.fromkeys(run.folder.experiment_dir for run in runs):
        if timing := _read(Timing, timing_file(experiment_dir), warn):
            return timing
    return None


def _read(kind: type[R], path: Path, warn: Warn) -> R | None:
    try:
        return kind.read(path)
    except Unreadable as error:
        warn(f"{error}: skipped")
        return None


def _read_run(folder: RunFolder, warn: Warn) -> Run | None:
    if not (spec := _read(Spec, folder.spec_file, warn)):
        return None
    requests = filter(None, (_read(Request, file, warn) for file in folder.request_files()))
    scores = filter(None, (_read(Score, file, warn) for file in folder.score_files()))
    return Run(
        folder,
        spec,
        _read(Training, folder.training_file, warn),
        _read(Failure, folder.failure_file, warn),
        {leaderboard_name(request.measurements[0], spec): request for request in requests},
        {score.measurement: score for score in scores},
    )


def _merged(first: Run, second: Run, warn: Warn) -> Run:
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


def _losses(run: Run) -> tuple[str, list[float]] | None:
    """Return the code's version and each epoch's loss, which are equal for copies of the same weights."""
    if not run.training:
        return None
    first_code = run.spec.same_results[0].old_code if run.spec.same_results else run.training.code
    return first_code, [epoch.loss for epoch in run.training.history]


def _columns(view: str, runs: list[Run]) -> dict[str, Measurement]:
    """Return each column's measurement, in the order in which they are shown.

    The latest request that names a column defines it. A column that is no longer requested stays.
    """
    recorded = dict.fromkeys(measurement for run in runs for measurement in run.scores)
    kept = [measurement for measurement in recorded if leaderboard_name(measurement, runs[0].spec) == view]
    kept.sort(key=lambda measurement: measurement.size)
    requests = sorted((run.requests[view] for run in runs), key=lambda request: request.time)
    requested = [measurement for request in requests for measurement in request.measurements]
    columns = {measurement.name: measurement for measurement in kept + requested}  # the last of a name wins
    return {name: columns[name] for name in sorted(columns, key=column_order)}


def _score_for(wanted: Measurement, scores: dict[Measurement, Score]) -> Score | None:
    """Return the score for `wanted`. One on more images is cut to its size, since a column has one set of images."""
    accepted = wanted.satisfied_by
    for measurement in accepted:
        if measurement in scores:
            return scores[measurement]
    for measurement, score in scores.items():
        cut = measurement.model_copy(update={"size": wanted.size})
        if measurement.size > wanted.size and cut in accepted:
            return first_images(score, wanted.size)
    return None


def _disambiguated(spec: Spec, owner: Spec) -> Row:
    """Return the spec's row. If another row, `owner`, has its name, add how they differ to its name and title.

    That happens when a default, or the protocol's settings for the row, change between launches.
    """
    row = spec.row
    if spec is owner:
        return row
    recipe = {TRAIN_PREFIX + key: value for key, value in spec.shared.train.model_dump(mode="json").items()}
    values = recipe | row.settings | row.changes
    keys = {key for key in values if row.changes.get(key) != owner.row.changes.get(key)}
    if (row.variant, row.built_in) == (owner.row.variant, owner.row.built_in):
        keys |= {key for key, value in row.settings.items() if value != owner.row.settings.get(key, value)}
    shown = [f"{key}={format_value(values[key])}" for key in sorted(keys)]
    if spec.external:
        shown = [spec.external[:6]]
    if row.variant != owner.row.variant:
        shown.insert(0, f"variant={row.variant or OFFICIAL}")
    if row.built_in != owner.row.built_in:
        shown.append("built-in" if row.built_in else "plug-in")
    shown = shown or ["earlier"]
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
