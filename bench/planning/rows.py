"""Checking a row's settings, giving it its canonical name, and marking it if it has published figures."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from bench.core.config import MIN_SHARE, TRAIN_PREFIX, Recipe, Train
from bench.core.errors import BadInput
from bench.core.formatting import show_value
from bench.core.limits import MAX_STEPS
from bench.core.parsing import validate
from bench.planning.grid import RowRequest, find_row
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol, RowSettings, load_protocol
from bench.plugins.registry import is_later_built_in, shadows_built_in
from bench.records.published import PUBLICATIONS, table1
from bench.records.specs import Row, Spec
from bench.training.method_settings import validated_settings
from methods import Method
from methods.core.objectives import OBJECTIVES, PLAIN, QUB_DECREASING
from methods.core.registry import Entry

# How a run is computed, not what it computes.
EXECUTION_KEYS = {"train": {"precision", "compile", "threads"}}


def check_row_settings(protocol: LoadedProtocol, rows: Mapping[str, RowRequest]) -> None:
    """Check the settings of every row that the user's files and `--set` name.

    That includes rows outside the grid: a misspelt name must never pass for a setting that took effect.
    """
    by_user = protocol.from_user_files
    noted = [name for note in by_user.notes for name in note.methods]
    for name in (*by_user.settings, *noted, *protocol.row_overrides):
        resolve_row(find_row(name, rows), protocol)


def resolve_row(request: RowRequest, protocol: LoadedProtocol) -> Row:
    """Return a row as a record holds it, with its settings checked. Those from the command line go into its name."""
    entry = request.entry
    objective = request.objective
    shared = protocol.settings.train
    # What a packaged protocol says under a name is meant for the packaged method.
    files = protocol.from_user_files if shadows_built_in(entry) else protocol.from_files
    from_files = _settings_for(request, files.settings)
    typed = {**_settings_for(request, protocol.row_overrides), **request.settings}
    defaults = _validated(request, shared, {})
    in_protocol = _validated(request, shared, from_files)
    values = _validated(request, shared, from_files | typed)
    own = {key: values[key] for key in sorted(values) if values[key] != in_protocol[key]}
    settings = {key: value for key, value in values.items() if not key.startswith(TRAIN_PREFIX)}
    method = entry.method(**dict(validated_settings(entry.method, settings)))
    _check_step_limits(entry, method, settings)
    train = Train(**{key.removeprefix(TRAIN_PREFIX): value for key, value in values.items() if key not in settings})
    train.refuse_unused_keys(own)
    _check_processes(entry, train)
    warnings = method.caveat(protocol.settings.threat.eps), *_schedule_warnings(method, objective, train)

    notes = [note.text for note in files.notes if {entry.name, f"{entry.name}+{objective}"} & set(note.methods)]
    shown = [f"{key}={show_value(value)}" for key, value in own.items()]
    title = entry.title if objective == PLAIN else f"{entry.title} + {objective.replace('qub', 'QUB')}"
    method_order = list(table1()).index(entry.name) if entry.name in table1() else 1000
    return Row(
        name="@".join([request.name, *shown]),
        title=f"{title} ({', '.join(shown)})" if shown else title,
        method=entry.name,
        objective=objective,
        base=None if objective == PLAIN else resolve_row(replace(request, objective=PLAIN), protocol).name,
        order=(method_order, OBJECTIVES.index(objective)),
        source=entry.source,
        steps=method.steps,
        caveat=" ".join(filter(None, warnings)) or None,
        note=" ".join(notes) or None,
        settings=settings,
        changes={key: value for key, value in values.items() if value != defaults[key]},
        own=own,
        is_extension=objective != PLAIN and (entry.qub_is_extension or protocol.settings.threat.norm != "linf"),
        built_in=is_later_built_in(entry),
    )


def marked_as_published(specs: Iterable[Spec], recipe: Recipe, known: Mapping[str, RowRequest]) -> list[Spec]:
    """Return the specs, which share `recipe`, with a mark on each that has published figures."""
    protocol = _published_protocol(recipe)
    if protocol is None:
        return list(specs)
    names = PUBLICATIONS[protocol.name].figures()
    mark = {"published_in": protocol.name}

    def is_published(row: Row) -> bool:
        if row.name not in names or shadows_built_in(known[row.name].entry):
            return False
        return row.changes == resolve_row(known[row.name], protocol).changes

    return [spec.model_copy(update=mark) if is_published(spec.row) else spec for spec in specs]


def _published_protocol(recipe: Recipe) -> LoadedProtocol | None:
    """Return the protocol of the publication that has this recipe, if any has."""
    for protocol in map(load_protocol, PUBLICATIONS):
        if recipe.model_dump(exclude=EXECUTION_KEYS) == protocol.settings.recipe.model_dump(exclude=EXECUTION_KEYS):
            return protocol
    return None


def _check_step_limits(entry: Entry, method: Method, settings: Mapping[str, Any]) -> None:
    """Refuse a count that is over the limit.

    All whole numbers of a packaged method are counts. Of a plug-in's, only steps and replays are known to be.
    """
    counts = {"steps": method.steps, "replays": method.replays}
    if entry.method.__module__.startswith("methods."):
        counts |= {key: value for key, value in settings.items() if isinstance(value, int)}
    for key, value in counts.items():
        if value > MAX_STEPS:
            raise BadInput(f"{ROW_PREFIX}{entry.name}.{key} = {value:,} is over the limit of {MAX_STEPS:,}: lower it")


def _check_processes(entry: Entry, train: Train) -> None:
    if train.processes == 1:
        return
    if not entry.splits:
        raise BadInput(
            f"{entry.name} cannot be split among processes: leave it out of the grid, or set "
            f"{ROW_PREFIX}{entry.name}.train.processes=1"
        )
    if train.batch_size < MIN_SHARE * train.processes:
        raise BadInput(
            f"a batch of {train.batch_size} leaves fewer than {MIN_SHARE} images for each of {train.processes} "
            "processes: lower train.processes, or raise train.batch_size"
        )


def _schedule_warnings(method: Method, objective: str, train: Train) -> Iterator[str]:
    passes = train.passes(method.replays)
    if not math.isclose(passes * method.replays, train.epochs, rel_tol=0.05):
        yield (
            f"With {method.replays} replays of each batch, a row makes the updates of {passes * method.replays} "
            f"epochs, not {train.epochs}."
        )
    if objective == QUB_DECREASING and passes == 1:
        yield "In a single pass over the data, QUB-decreasing keeps its first weight."


def _settings_for(request: RowRequest, settings: RowSettings) -> dict[str, Any]:
    exact = f"{request.entry.name}+{request.objective}"
    return settings.get(request.entry.name, {}) | settings.get(exact, {})


def _validated(request: RowRequest, shared: Train, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting of the method, and every training key, as JSON values."""
    train = {key.removeprefix(TRAIN_PREFIX): value for key, value in given.items() if key.startswith(TRAIN_PREFIX)}
    own = {key: value for key, value in given.items() if not key.startswith(TRAIN_PREFIX)}
    settings = validated_settings(request.entry.method, own, f"{ROW_PREFIX}{request.entry.name}.")
    recipe = validate(Train, shared.model_dump() | train, TRAIN_PREFIX).model_dump(mode="json")
    return settings.model_dump(mode="json") | {TRAIN_PREFIX + key: value for key, value in recipe.items()}
