"""Finding the stored experiment that a protocol means: by its settings, never by name or by latest launch."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from bench.core.cli import print_stderr
from bench.core.config import OWN_PREFIX
from bench.core.errors import BadInput
from bench.core.migrate import former_names
from bench.core.references import is_file_reference
from bench.data.catalog import CATALOG
from bench.planning.grid import is_row_key
from bench.planning.planner import Plan, as_recorded
from bench.planning.protocol import LoadedProtocol
from bench.plugins.importer import UserFunction
from bench.records.differences import content_hashes
from bench.records.specs import FILE_KEYS, Spec
from bench.reporting.leaderboard.collect import ExperimentRuns, Run, merge_experiments, read_experiments
from bench.reporting.paper.queries import Query

# A supplement has no data or weights to identify its experiments by, so this file in it gives their IDs.
PINS = "paper-tables.json"


def pin_name(query: Query) -> str:
    """Return the key of a query's experiment in the `PINS` file."""
    if query.swept and not is_row_key(query.swept[0]):
        return f"{query.experiment}, {'='.join(query.swept)}"
    return query.experiment


class ExperimentFinder:
    """Finds the runs that were trained under an experiment's protocol."""

    def __init__(self, results: Sequence[Path]) -> None:
        self._warn = cache(lambda message: print_stderr(f"warning: {message}"))
        self._experiments = read_experiments(results, self._warn)
        self._pins: dict[str, str] = {}
        self._found: dict[str, ExperimentRuns | None] = {}
        with suppress(FileNotFoundError, ValueError):
            self._pins = json.loads((results[0] / PINS).read_bytes())

    def find(self, query: Query, protocol: LoadedProtocol, plan: Callable[[], Plan]) -> ExperimentRuns | None:
        """Return the runs that a query is about, if there are any. `plan` makes the plan of a launch for it."""
        name = pin_name(query)
        if name not in self._found:
            self._found[name] = self._search(name, protocol, plan)
        return self._found[name]

    def runs_with(self, ids: Collection[str]) -> list[Run]:
        """Return the runs with these IDs that any experiment has. Of several copies, the most complete is taken."""
        found = [run for each in self._experiments for run in each.runs if run.spec.id in ids]
        found.sort(key=lambda run: (run.training is not None, len(run.scores)))
        return list({run.spec.id: run for run in found}.values())

    def _search(self, name: str, protocol: LoadedProtocol, plan: Callable[[], Plan]) -> ExperimentRuns | None:
        experiments = [each for each in self._experiments if _has_settings(each.runs[0].spec, protocol)]
        experiments = self._one_for_each_id(experiments, protocol)
        if pinned := [each for each in experiments if each.runs[0].spec.table_id == self._pins.get(name)]:
            return pinned[0]
        named = [each for each in experiments if _has_names(each.runs[0].spec, protocol)]
        try:
            needs_content = len(named) > 1 or (experiments and _reads_files(protocol))
            experiments = _with_content(experiments, named, plan()) if needs_content else named
        except BadInput as error:
            self._warn(f"{name}: its files cannot be checked here ({error}), so their names stand for them")
            experiments = named
        experiments = [each for each in experiments if _is_named_after(each, protocol)] or experiments
        if len(experiments) > 1:
            raise BadInput(
                f"{' and '.join(each.name for each in experiments)} differ only in the content of their data or "
                "starting weights: make those files available (see --data), or give --results only the right folders"
            )
        return experiments[0] if experiments else None

    def _one_for_each_id(self, experiments: list[ExperimentRuns], protocol: LoadedProtocol) -> list[ExperimentRuns]:
        """Merge experiments that differ only in name. Of several in one results folder, take a launch's choice."""
        by_id: dict[str, dict[Path, ExperimentRuns]] = defaultdict(dict)
        for each in sorted(experiments, key=lambda each: not _is_named_after(each, protocol)):
            first = each.runs[0]
            by_id[first.spec.table_id].setdefault(first.folder.experiment_dir.parent, each)
        return [merge_experiments(list(same.values()), self._warn) for same in by_id.values()]


def _is_named_after(experiment: ExperimentRuns, protocol: LoadedProtocol) -> bool:
    return any(run.spec.protocol in (protocol.name, *former_names(protocol.name)) for run in experiment.runs)


def _reads_files(protocol: LoadedProtocol) -> bool:
    """Return whether the protocol depends on files of the user's, which can change under one name."""
    data = protocol.settings.data
    model = protocol.settings.model
    return data.name not in CATALOG or is_file_reference(model.name) or bool(data.extra or model.weights)


def _with_content(experiments: list[ExperimentRuns], named: list[ExperimentRuns], plan: Plan) -> list[ExperimentRuns]:
    """Return those whose data, model and weights are the plan's. If it downloads any, only `named` ones can match."""
    if plan.downloads:
        experiments = named
    wanted = content_hashes(plan.specs[0])
    if not plan.source.is_present:
        del wanted["the data's content"]
    if plan.weights_source and not plan.weights_source.fitted:
        del wanted["the starting weights"]
    return [each for each in experiments if wanted.items() <= content_hashes(each.runs[0].spec).items()]


def _has_names(spec: Spec, protocol: LoadedProtocol) -> bool:
    """Return whether a run's data and starting weights have the same names as the protocol's."""
    recipe = protocol.settings.recipe
    name = recipe.data.name
    own = [OWN_PREFIX + path.name for path in (Path(name), Path(name).resolve())]
    if name in CATALOG:
        own = [name, *own] if name == "svhn" else [name]  # a user's own folder may have that name
    return spec.shared.data.name in own and as_recorded(recipe, spec.shared.data.name, spec.data) == spec.shared


def _has_settings(spec: Spec, protocol: LoadedProtocol) -> bool:
    """Return whether a run has the protocol's recipe and model code, whatever its data and starting weights."""
    recipe = protocol.settings.recipe
    recorded = as_recorded(recipe, spec.shared.data.name, spec.data).model_dump(exclude=FILE_KEYS)
    if recorded != spec.shared.model_dump(exclude=FILE_KEYS):
        return False
    if not is_file_reference(recipe.model.name):
        return True
    return spec.model_files == UserFunction.read(recipe.model.name).code.hash
