"""Finding the table whose runs were trained under an experiment's protocol."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from bench.core.cli import say
from bench.core.config import OWN_PREFIX
from bench.core.errors import BadInput
from bench.core.references import is_file_reference
from bench.data.catalog import CATALOG
from bench.planning.grid import is_row_key
from bench.planning.planner import Plan, as_recorded
from bench.planning.protocol import LoadedProtocol
from bench.plugins.importer import UserFunction
from bench.records.differences import content_hashes
from bench.records.specs import FILE_KEYS, Spec
from bench.reporting.leaderboard.collect import Runs, read_tables
from bench.reporting.paper.queries import Query

# In a supplement, which has no data and no weights to go by, this file gives the ID of each experiment's table.
PINS = "paper-tables.json"


def pin_name(question: Query) -> str:
    """Return what the table of a question is called in the file of pins."""
    if question.swept and not is_row_key(question.swept[0]):
        return f"{question.experiment}, {'='.join(question.swept)}"
    return question.experiment


class Finder:
    """The tables in some results folders."""

    def __init__(self, results: Sequence[Path]) -> None:
        self._warn = cache(lambda message: say(f"warning: {message}"))
        self._tables = read_tables(results, self._warn)
        self._pins: dict[str, str] = {}
        self._found: dict[str, Runs | None] = {}
        with suppress(FileNotFoundError, ValueError):
            self._pins = json.loads((results[0] / PINS).read_bytes())

    def table(self, question: Query, protocol: LoadedProtocol, plan: Callable[[], Plan]) -> Runs | None:
        """Return the runs that a question is about, if there are any. `plan` makes the plan of a launch for it."""
        name = pin_name(question)
        if name not in self._found:
            self._found[name] = self._search(name, protocol, plan)
        return self._found[name]

    def _search(self, name: str, protocol: LoadedProtocol, plan: Callable[[], Plan]) -> Runs | None:
        tables = [table for table in self._tables if _has_settings(table.runs[0].spec, protocol)]
        if pinned := [table for table in tables if table.runs[0].spec.table_id == self._pins.get(name)]:
            return pinned[0]
        named = [table for table in tables if _has_names(table.runs[0].spec, protocol)]
        try:
            needs_content = len(named) > 1 or (tables and _reads_files(protocol))
            tables = _with_content(tables, named, plan()) if needs_content else named
        except BadInput as error:
            self._warn(f"{name}: its files cannot be checked here ({error}), so their names stand for them")
            tables = named
        if len(tables) > 1:
            raise BadInput(
                f"{' and '.join(table.name for table in tables)} differ only in the content of their data or starting "
                "weights: make those files available (see --data), or give --results only the folders that you mean"
            )
        return tables[0] if tables else None


def _reads_files(protocol: LoadedProtocol) -> bool:
    """Return whether the protocol depends on files of the user's, which can change under one name."""
    data = protocol.settings.data
    model = protocol.settings.model
    return data.name not in CATALOG or is_file_reference(model.name) or bool(data.extra or model.weights)


def _with_content(tables: list[Runs], named: list[Runs], plan: Plan) -> list[Runs]:
    """Return the tables whose data, model and weights are the plan's. For a download, only the `named` ones can be."""
    if plan.downloads:
        tables = named
    wanted = content_hashes(plan.specs[0])
    if not plan.source.is_present:
        del wanted["the data's content"]
    if plan.origin and not plan.origin.fitted:
        del wanted["the starting weights"]
    return [table for table in tables if wanted.items() <= content_hashes(table.runs[0].spec).items()]


def _has_names(spec: Spec, protocol: LoadedProtocol) -> bool:
    """Return whether a run's data and starting weights are called what the protocol's are."""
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
    if spec.protocol != protocol.name or recorded != spec.shared.model_dump(exclude=FILE_KEYS):
        return False
    if not is_file_reference(recipe.model.name):
        return True
    return spec.model_files == UserFunction.read(recipe.model.name).code.hash
