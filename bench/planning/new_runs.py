"""Refusing to start runs that the user can hardly want. Runs that have already begun are never refused."""

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.core.config import OFFICIAL, PRETRAINED, Recipe
from bench.core.errors import BadInput
from bench.core.formatting import format_for_set_flag
from bench.core.hashing import short_hash
from bench.core.migrate import (
    FORMAT,
    FORMER_ROW_SETTINGS,
    FORMER_SETTINGS,
    RECIPE_BASELINE,
    RENAMED_PROTOCOLS,
    method_baseline,
)
from bench.core.parsing import flatten_dict, unflatten_dict, validate
from bench.data.dataset import training_size
from bench.planning.experiment_dir import find_experiment_dir
from bench.planning.grid import VARIANT
from bench.planning.planner import Plan, as_recorded
from bench.planning.protocol import ROW_PREFIX, LoadedProtocol, is_packaged
from bench.planning.rows import settings_for
from bench.records.run_folder import find_runs
from bench.records.specs import Row, Spec
from bench.records.storage import Unreadable

# The most that the initial weights may count for in a moving average at the end of a run.
MAX_INITIAL_SHARE = 0.01


class DefaultsChanged(BadInput):
    """A launch would part from the stored runs, only because a default has changed since their release.

    Attributes:
        protocol: The packaged protocol that goes on with the stored runs, if it is not the launch's own.
        settings: The further `--set` values that do.
    """

    def __init__(self, message: str, protocol: str | None, settings: dict[str, str]) -> None:
        super().__init__(message)
        self.protocol = protocol
        self.settings = settings


def check_new_runs(plans: Sequence[Plan], *, new_defaults: bool) -> None:
    """Raise BadInput if a run that the plans would start is refused. `new_defaults` permits training anew."""
    for plan in plans:
        new = [spec for spec in plan.specs if not plan.folder(spec).spec_file.exists()]
        if new and not new_defaults:
            _refuse_changed_defaults(plan, new)
        if new and plan.leak:
            raise BadInput(plan.leak)
        for spec in new:
            _refuse_short_average(spec)


def check_command(plans: Sequence[Plan], command: str, *, new_defaults: bool) -> None:
    """Do the same for the running `command`. Where a default has changed, the error gives both ways to repeat it."""
    try:
        check_new_runs(plans, new_defaults=new_defaults)
    except DefaultsChanged as change:
        typed = sys.argv[1:]
        old = [*typed, *(word for key, value in change.settings.items() for word in ("--set", f"{key}={value}"))]
        if change.protocol:
            protocol_flag = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            protocol_flag.add_argument("--protocol")
            old = [*protocol_flag.parse_known_args(old)[1], "--protocol", change.protocol]
        raise BadInput(
            f"{change}\nTo go on with the stored runs:\n  {command} {shlex.join(old)}\n"
            f"To train new ones beside them:\n  {command} {shlex.join(typed)} --new-defaults"
        ) from None


def _refuse_short_average(spec: Spec) -> None:
    train = spec.recipe.train
    updates = train.epochs * math.ceil(training_size(spec.data, spec.recipe) / train.batch_size)
    initial_share = train.weight_averaging**updates
    if initial_share > MAX_INITIAL_SHARE:
        largest = math.floor(1e4 * MAX_INITIAL_SHARE ** (1 / updates)) / 1e4
        raise BadInput(
            f"after the {updates:,} updates of {spec.row.name}, its initial weights would still make up "
            f"{initial_share:.0%} of the moving average that is scored: set train.weight_averaging={largest:g} or less"
        )


def _refuse_changed_defaults(plan: Plan, new: list[Spec]) -> None:
    today = plan.specs[0]
    former = today.model_copy(update={"shared": _former_recipe(plan.protocol, today)})
    folder = find_experiment_dir(plan.experiment_dir.parent, plan.protocol, former.table_id)
    stored = [spec for spec in _stored_specs(folder, begun=True) if spec.first_format < FORMAT]
    if not stored:
        return
    # Once a row has a run under today's defaults, the user has chosen them.
    chosen = {short_hash(spec.row_identity) for spec in _stored_specs(plan.experiment_dir)}
    pairs = [
        (old.row, spec.row)
        for spec in new
        for old in stored
        if short_hash(spec.row_identity) not in chosen and _differs_by_defaults(plan, old.row, spec.row)
    ]
    shared = _differences(flatten_dict(former.shared.model_dump()), flatten_dict(today.shared.model_dump()))
    starts_another_table = bool(shared) and not chosen
    if not (pairs or starts_another_table):
        return
    changed = list(shared)
    paper_protocol = _paper_protocol(plan.protocol) if shared else None
    settings = {key: value for key, value in shared.items() if not (paper_protocol and key.startswith("select."))}
    for old, row in pairs:
        if row.tuned:
            changed.append("the tuned values")
            settings["tuned"] = "false"
        for key, value in _row_settings(plan, old, row).items():
            changed.append(f"{old.method}'s {key}")
            target = old.method if key == VARIANT else f"{old.method}+{old.objective}"
            if not (paper_protocol and old.variant):  # it has the settings of Table 1's rows
                settings[f"{ROW_PREFIX}{target}.{key}"] = value
    raise DefaultsChanged(
        f"this launch would train runs that cannot join those in {folder}, only because these defaults have changed: "
        f"{', '.join(dict.fromkeys(changed))}. Nothing was started.",
        paper_protocol,
        {key: format_for_set_flag(value) for key, value in settings.items()},
    )


def _former_recipe(protocol: LoadedProtocol, spec: Spec) -> Recipe:
    """Return the recipe that the same files and flags gave up to format 2."""
    values = flatten_dict(RECIPE_BASELINE)
    for file, layer in protocol.layers.items():
        values |= layer | (FORMER_SETTINGS.get(file.stem, {}) if is_packaged(file) else {})
    if protocol.settings.model.weights == PRETRAINED:  # they brought their own standardisation then too
        values |= {"model.mean": protocol.settings.model.mean, "model.std": protocol.settings.model.std}
    values |= protocol.typed
    recipe = {section: keys for section, keys in unflatten_dict(values).items() if section in Recipe.model_fields}
    with suppress(BadInput):  # no release could have run it
        return as_recorded(validate(Recipe, recipe), spec.shared.data.name, spec.data)
    return spec.shared


def _paper_protocol(protocol: LoadedProtocol) -> str | None:
    """Return today's name for what a packaged protocol was, if it was one of the QUB paper's."""
    is_renamed = is_packaged(protocol.files[0]) and protocol.settings.threat.norm == "linf"
    return RENAMED_PROTOCOLS.get(protocol.name) if is_renamed else None


def _stored_specs(folder: Path, *, begun: bool = False) -> list[Spec]:
    specs = []
    for run in find_runs(folder):
        with suppress(Unreadable):
            if not begun or run.training_file.exists() or run.resume_file.exists():
                specs.append(run.spec)
    return specs


def _differs_by_defaults(plan: Plan, old: Row, new: Row) -> bool:
    """Return whether two rows are one but for values that were defaults then, and that the user has not set now."""
    if (old.method, old.objective, old.built_in) != (new.method, new.objective, new.built_in):
        return False
    baseline = (method_baseline(old.method, old.built_in) or {}) | {VARIANT: old.variant or OFFICIAL}
    chosen = new.own | settings_for(new.method, new.objective, plan.protocol.from_user_files.settings)
    return all(
        key not in chosen and (value == baseline.get(key) or value == FORMER_ROW_SETTINGS.get((old.method, key)))
        for key, value in _differences(_values(old), _values(new)).items()
    ) and _values(new).keys() <= {*_values(old), *(new.tuned.chosen if new.tuned else ())}


def _row_settings(plan: Plan, old: Row, new: Row) -> dict[str, Any]:
    """Return the settings that turn the `new` row into the `old` one."""
    untuned = new.tuned.trials[0].settings if new.tuned else {}
    differences = _differences(_values(old), _values(new) | untuned)
    if VARIANT not in differences:
        return differences
    # The variant brings the defaults of that time, and the protocol's settings still go over them.
    in_protocol = settings_for(new.method, new.objective, plan.protocol.from_files.settings)
    undone = {key: value for key, value in differences.items() if key in in_protocol}
    changes = {key: value for key, value in old.changes.items() if key not in old.own | in_protocol}
    return {VARIANT: differences[VARIANT]} | undone | changes


def _values(row: Row) -> dict[str, Any]:
    return row.settings | row.changes | {VARIANT: row.variant or OFFICIAL}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in old.items() if key not in new or new[key] != value}
