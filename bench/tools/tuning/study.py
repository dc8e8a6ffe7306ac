"""Planning the trials of a grid as ordinary runs, and choosing each row's winner from their records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from bench.core.config import default_held_out
from bench.core.errors import BadInput
from bench.core.formatting import format_value, split_outside_quotes
from bench.core.limits import MAX_RUNS
from bench.planning.grid import RowRequest, registered_rows
from bench.planning.planner import Plan
from bench.planning.rows import resolve_row, settings_for
from bench.planning.tuned import TuningTable, recipe_values
from bench.records.columns import CLEAN
from bench.records.progress import Failure
from bench.records.score_warnings import predicts_one_class
from bench.records.scores import MARGIN
from bench.records.specs import Spec
from bench.records.tuning import Range, RowSearch, Trial, TrialStatus, TuningBudget
from bench.tools.tuning.space import check_search_keys, quasi_random_settings, search_space, setting_of

SPARE_POINTS = 10  # drawn for each trial, since a point that equals an earlier one is skipped
FIRST_SEED = 9973  # one that nobody reports results on
# A trial is masked if Square leaves less than this share of what the gradient search left. AA is then lower still.
MASKED_BELOW = 0.5
TRIAL_SCORING = ("eval.attacks=margin", "eval.split=tune", "eval.eps=none", "eval.size=none", "eval.diagnostics=none")


@dataclass(frozen=True)
class RowTrials:
    """The trials of one row, the default first."""

    ranges: dict[str, Range]
    settings: list[dict[str, Any]]
    specs: list[Spec]


@dataclass(frozen=True)
class Study:
    defaults: Plan  # of the grid as it was typed, without any earlier tuning
    plan: Plan  # of all trials
    rows: dict[str, RowTrials]  # by the rows' plain names
    trials: int  # for each row, unless it has fewer combinations of settings

    def failure(self, spec: Spec) -> Failure | None:
        """Return why a trial has lost. A job that was cancelled or ran out of time says nothing of its settings."""
        failure = self.plan.folder(spec).failure()
        return None if failure and failure.is_lost_job else failure

    def without_failures(self) -> Plan:
        return replace(self.plan, specs=[spec for spec in self.plan.specs if not self.failure(spec)])

    def refuse_edited_methods(self) -> None:
        """Refuse to compare trials that other code has trained."""
        for name, row in self.rows.items():
            trainings = [self.plan.folder(spec).training() for spec in row.specs]
            if any(training and training.code != self.plan.code(row.specs[0]) for training in trainings):
                raise BadInput(f"the code of {name} has changed since its trials: add --redo to train them again")

    def unfinished(self) -> int:
        """Return how many trials have neither their scores nor a failure."""
        return sum(
            bool(self.plan.folder(spec).unscored(self.plan.measurements)) for spec in self.without_failures().specs
        )

    def search(self, name: str) -> RowSearch:
        """Return a row's finished trials with their winner. Of equal scores, the first wins."""
        row = self.rows[name]
        trials = [self._trial(spec, settings) for spec, settings in zip(row.specs, row.settings, strict=True)]
        default = trials[0].score or 0
        scores = {number: trial.score or 0 for number, trial in enumerate(trials, 1) if trial.can_win}
        winner = max((number for number in scores if scores[number] >= default), key=scores.__getitem__, default=None)
        return RowSearch(variant=row.specs[0].row.variant, ranges=row.ranges, trials=trials, winner=winner)

    def budget(self, command: str) -> TuningBudget:
        protocol = self.plan.protocol
        return TuningBudget(
            command=command,
            protocol=protocol.name,
            data=protocol.data_name,
            norm=protocol.settings.threat.norm,
            trials=self.trials,
            seed=self.plan.specs[0].seed,
            images=protocol.settings.select.tune_size,
            stop_share=protocol.settings.select.stop_hopeless,
        )

    def result(self, command: str) -> TuningTable:
        rows = {name: self.search(name) for name in self.rows}
        return TuningTable(
            **dict(self.budget(command)), recipe=recipe_values(self.defaults.protocol.settings), rows=rows
        )

    def _trial(self, spec: Spec, settings: dict[str, Any]) -> Trial:
        run = self.plan.folder(spec)
        training = run.training()
        scores = {measurement.name: run.score(measurement) for measurement in self.plan.measurements}
        clean = scores[CLEAN]
        score = scores[MARGIN]
        if not (training and clean and score):
            return Trial(settings=settings, status="failed", run=spec.id)
        status: TrialStatus = "stopped" if training.stopped_early else "scored"
        if predicts_one_class(clean):
            status = "one class"
        elif score.masking_test and score.robust.count("1") < MASKED_BELOW * score.masking_test.robust:
            status = "masked"
        return Trial(settings=settings, score=round(score.accuracy, 2), status=status, run=spec.id)


def plan_study(
    make: Callable[..., Plan],
    grid: str,
    assignments: Sequence[str],
    trials: int,
    images: int | None = None,
    stop_share: float | None = None,
) -> Study:
    """Return the trials of every row of a grid. Nothing is written.

    Args:
        make: `make_plan`, with all its arguments but the grid and the assignments.
        grid: The text of `--grid`.
        assignments: The text of each `--set`.
        trials: How many each row gets.
        images: How many training images are held out to judge them. The default is as for `select.size`.
        stop_share: The share of the epochs after which a trial stops if it is no better than chance.
    """
    if any(len(split_outside_quotes(item, "@")) > 1 for item in split_outside_quotes(grid, ",")):
        raise BadInput("winners run under their plain names, so --grid takes no @: use --set methods.NAME.KEY=VALUE")
    assignments = [*assignments, "tuned=false"]
    defaults = make(grid=grid, assignments=assignments)
    if len(defaults.rows) * trials > MAX_RUNS:
        raise BadInput(f"these are {len(defaults.rows) * trials:,} trials, over the limit of {MAX_RUNS:,}: use fewer")
    known = registered_rows(defaults.registry)
    check_search_keys(defaults.protocol, known)
    drawn = {_plain_name(spec): _draw(known[_plain_name(spec)], spec, defaults, trials) for spec in defaults.rows}

    # The first trial is named as the row, since it sets nothing.
    changes = {name: [{}, *settings[1:]] for name, (_, settings) in drawn.items()}
    items = [_grid_item(name, settings) for name in changes for settings in changes[name]]
    plan = make(grid=",".join(items), assignments=[*assignments, *_trial_settings(defaults, images, stop_share)])
    by_name = {spec.row.name: spec for spec in plan.specs}
    rows = {}
    for name, (ranges, settings) in drawn.items():
        names = [resolve_row(replace(known[name], settings=each), plan.protocol).name for each in changes[name]]
        rows[name] = RowTrials(ranges, settings, [by_name[each] for each in names])
    return Study(defaults, plan, rows, trials)


def _plain_name(spec: Spec) -> str:
    return spec.row.name.partition("@")[0]


def _draw(request: RowRequest, spec: Spec, plan: Plan, trials: int) -> tuple[dict[str, Range], list[dict[str, Any]]]:
    """Return a row's ranges and the settings of its trials. What the user has set for the row is not searched."""
    protocol = plan.protocol
    layers = protocol.from_user_files.settings, protocol.row_overrides
    fixed = {key for layer in layers for key in settings_for(spec.row.method, spec.row.objective, layer)}
    space = search_space(request, spec, protocol)
    ranges = {key: values for key, values in space.items() if key not in fixed}
    if not ranges:
        raise BadInput(f"{request.name} has no setting left to search: give it a range, or leave it out of --grid")
    points = [{key: setting_of(spec, key) for key in space}, *quasi_random_settings(space, SPARE_POINTS * trials)]
    distinct = dict.fromkeys(tuple(point[key] for key in ranges) for point in points)
    return ranges, [dict(zip(ranges, values, strict=True)) for values in distinct][:trials]


def _grid_item(name: str, settings: dict[str, Any]) -> str:
    return "@".join([name, *(f"{key}={format_value(value)}" for key, value in settings.items())])


def _trial_settings(defaults: Plan, images: int | None, stop_share: float | None) -> list[str]:
    """Return the `--set` values that make runs into trials: a seed of their own, and no use of a test image."""
    protocol = defaults.protocol.settings
    seed = next(seed for seed in count(FIRST_SEED) if seed not in protocol.seeds)
    images = images or default_held_out(defaults.specs[0].data.train_images)
    settings = [f"seeds={seed}", "select.split=val", f"select.tune_size={images}", *TRIAL_SCORING]
    if protocol.select.split == "test":  # its size counted test images
        settings.append("select.size=none")
    if stop_share:
        settings.append(f"select.stop_hopeless={stop_share}")
    return settings
