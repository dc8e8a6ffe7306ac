"""Checking a row's settings, giving it its canonical name, and marking it if it has published figures."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bench.core.config import (
    EXECUTION_KEYS,
    MIN_BATCH_PER_RANK,
    OFFICIAL,
    TRAIN_PREFIX,
    Norm,
    Recipe,
    Train,
    variant_title,
)
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_value
from bench.core.limits import MAX_STEPS
from bench.core.parsing import validate
from bench.planning.grid import VARIANT, RowRequest, find_row
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol, RowSettings, load_protocol
from bench.planning.tuned import tuned_values, with_later_changes
from bench.plugins.registry import is_later_built_in, shadows_built_in
from bench.records.published import PUBLICATIONS, table1
from bench.records.specs import Row, Spec
from bench.records.tuning import Tuned
from bench.training.method_settings import validated_settings
from methods import Method
from methods.core.method import setting_types
from methods.core.objectives import OBJECTIVES, PLAIN, QUB_DECREASING
from methods.core.registry import Entry

# A whole-number setting whose name ends like this is the length of a warm-up, in passes over the data.
WARMUP_ENDINGS = ("warmup", "warmup_epochs")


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
    objective = request.objective
    shared = protocol.settings.train
    threat = protocol.settings.threat
    # What a packaged protocol says under a name is meant for the packaged method.
    files = protocol.from_user_files if shadows_built_in(request.entry) else protocol.from_files
    from_files = settings_for(request.entry.name, objective, files.settings)
    typed = settings_for(request.entry.name, objective, protocol.row_overrides) | dict(request.settings)
    entry = request.entry
    own = {}
    if request.variants:
        usual = from_files.pop(VARIANT, OFFICIAL)
        variant = typed.pop(VARIANT, usual)
        entry = _find_variant(request, variant, threat.norm)
        own = {VARIANT: variant} if variant != usual else {}

    # Each layer goes over the one before it.
    resolved = entry.defaults_for(protocol.data_name, threat.norm, threat.eps)
    defaults = _validated(entry, shared, {})
    for_data = _validated(entry, shared, resolved)
    tuned = _find_tuned(request, entry, protocol)
    from_files |= tuned_values(tuned, settings_for(entry.name, objective, protocol.from_user_files.settings))
    in_protocol = _validated(entry, shared, resolved | from_files)
    values = _validated(entry, shared, resolved | from_files | typed)
    own |= {key: values[key] for key in sorted(values) if values[key] != in_protocol[key]}
    changes = {key: value for key, value in values.items() if value != defaults[key]}
    settings = {key: value for key, value in values.items() if not key.startswith(TRAIN_PREFIX)}
    method = entry.method(**dict(validated_settings(entry.method, settings)))
    _check_step_limits(entry, method, settings)
    train = Train(**{key.removeprefix(TRAIN_PREFIX): value for key, value in values.items() if key not in settings})
    train.refuse_unused_keys(own)
    _check_processes(entry, train)
    if train.budget:  # it wins over the epochs that a protocol file gives the row
        changes.pop("train.epochs", None)
    of_schedule = () if train.budget else _schedule_warnings(method, objective, train)
    warnings = method.caveat(threat.eps), *of_schedule

    notes = [note.text for note in files.notes if {entry.name, f"{entry.name}+{objective}"} & set(note.methods)]
    shown = {key: f"{key}={format_value(value)}" for key, value in own.items()}
    label = {VARIANT: variant_title(entry.variant)} if entry.variant else {}
    in_title = label | shown | label
    title = entry.title if objective == PLAIN else f"{entry.title} + {objective.replace('qub', 'QUB')}"
    method_order = list(table1()).index(entry.name) if entry.name in table1() else 1000
    return Row(
        name="@".join([request.name, *shown.values()]),
        title=f"{title} ({', '.join(in_title.values())})" if in_title else title,
        method=entry.name,
        variant=entry.variant,
        objective=objective,
        base=None if objective == PLAIN else resolve_row(replace(request, objective=PLAIN), protocol).name,
        order=(method_order, OBJECTIVES.index(objective)),
        source=entry.source,
        steps=method.steps,
        caveat=" ".join(filter(None, warnings)) or None,
        note=" ".join(notes) or None,
        settings=settings,
        changes=changes,
        resolved={key: value for key, value in changes.items() if value == for_data[key]},
        own=own,
        tuned=with_later_changes(tuned, values, own.keys() - {VARIANT}),
        is_extension=objective != PLAIN and (entry.qub_is_extension or threat.norm != "linf"),
        built_in=is_later_built_in(entry),
    )


def with_length(spec: Spec, method: Method, epochs: int) -> Row:
    """Return a run's row with the epochs that its budget pays for, and with any warning about them."""
    row = spec.row
    train = spec.recipe.train.model_copy(update={"epochs": epochs})
    warnings = row.caveat, *_schedule_warnings(method, row.objective, train)
    return row.model_copy(update={"budget_epochs": epochs, "caveat": " ".join(filter(None, warnings)) or None})


def _find_tuned(request: RowRequest, entry: Entry, protocol: LoadedProtocol) -> Tuned | None:
    """Return the search that chose a row's settings. It holds only for the data and the norm that it ran on."""
    for tuning in protocol.tunings:
        is_same_task = (tuning.table.data, tuning.table.norm) == (protocol.data_name, protocol.settings.threat.norm)
        is_same_method = not (tuning.is_packaged and shadows_built_in(request.entry))
        if is_same_task and is_same_method and (tuned := tuning.of_row(request.name, entry.variant, protocol.settings)):
            return tuned
    return None


def refuse_tuning_seed(rows: Iterable[Row], seeds: Collection[int]) -> None:
    """Refuse the seed that a row was tuned on. Its winner is the best of several there, which flatters it."""
    for row in rows:
        if row.tuned and row.tuned.budget.seed in seeds:
            raise BadInput(f"{row.name} was tuned on seed {row.tuned.budget.seed}, which flatters it: use other seeds")


def marked_as_published(specs: Sequence[Spec], recipe: Recipe, known: Mapping[str, RowRequest]) -> list[Spec]:
    """Return the specs, which share `recipe`, with a mark on each that has published figures.

    Several publications may share a recipe, each with rows of its own.
    """
    planned = {spec.row.name: spec.row for spec in specs}
    published_in: dict[str, str] = {}
    for name, publication in PUBLICATIONS.items():
        rows = [planned[row] for row in publication.figures() if row in planned]
        if not rows:  # which saves loading the protocol
            continue
        protocol = load_protocol(name)
        theirs = protocol.settings.recipe.for_data(specs[0].data.train_images)
        if recipe.model_dump(exclude=EXECUTION_KEYS) == theirs.model_dump(exclude=EXECUTION_KEYS):
            published_in |= {row.name: name for row in rows if _is_unchanged(row, known[row.name], protocol)}
    return [spec.model_copy(update={"published_in": published_in.get(spec.row.name)}) for spec in specs]


def _is_unchanged(row: Row, request: RowRequest, protocol: LoadedProtocol) -> bool:
    """Return whether a row is the packaged method, with the settings that `protocol` gives it."""
    if shadows_built_in(request.entry):
        return False
    theirs = resolve_row(request, protocol)
    return (row.variant, row.changes) == (theirs.variant, theirs.changes)


def _find_variant(request: RowRequest, variant: object, norm: Norm) -> Entry:
    versions = {OFFICIAL: request.entry, **request.variants}
    entry = versions.get(str(variant))
    if entry is None:
        raise unknown_name_error(f"variant of {request.entry.name}", str(variant), versions)
    if entry.variant and norm not in entry.norms:
        raise BadInput(
            f"{entry.key} is not defined for threat.norm={norm}: set {ROW_PREFIX}{entry.name}.variant={OFFICIAL}"
        )
    return entry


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
    if train.batch_size < MIN_BATCH_PER_RANK * train.processes:
        raise BadInput(
            f"a batch of {train.batch_size} leaves fewer than {MIN_BATCH_PER_RANK} images for each of "
            f"{train.processes} processes: lower train.processes, or raise train.batch_size"
        )


def _schedule_warnings(method: Method, objective: str, train: Train) -> Iterator[str]:
    passes = train.passes(method.replays, method.ends_with_partial_pass)
    if not math.isclose(passes * method.replays, train.epochs, rel_tol=0.05):
        yield (
            f"With {method.replays} replays of each batch, a row makes the updates of {passes * method.replays} "
            f"epochs, not {train.epochs}."
        )
    if objective == QUB_DECREASING and passes <= 1:
        yield "In a single pass over the data, QUB-decreasing keeps its first weight."
    for name in setting_types(type(method)):
        if name.endswith(WARMUP_ENDINGS) and isinstance(length := getattr(method, name), int) and length >= passes:
            yield f"With {name} = {length}, this run never gets past its warm-up: lower that, or train for longer."


def settings_for(method: str, objective: str, settings: RowSettings) -> dict[str, Any]:
    """Return those of a protocol's per-row settings that apply to one row."""
    return settings.get(method, {}) | settings.get(f"{method}+{objective}", {})


def _validated(entry: Entry, shared: Train, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting of the method, and every training key, as JSON values."""
    train = {key.removeprefix(TRAIN_PREFIX): value for key, value in given.items() if key.startswith(TRAIN_PREFIX)}
    own = {key: value for key, value in given.items() if not key.startswith(TRAIN_PREFIX)}
    settings = validated_settings(entry.method, own, f"{ROW_PREFIX}{entry.name}.")
    recipe = validate(Train, shared.model_dump() | train, TRAIN_PREFIX).model_dump(mode="json")
    return settings.model_dump(mode="json") | {TRAIN_PREFIX + key: value for key, value in recipe.items()}
