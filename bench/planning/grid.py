"""Turning `--grid` and `--sweep` into the rows that were asked for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from bench.core.config import TRAIN_PREFIX, Norm
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import split_list, split_outside_quotes, unquoted
from bench.core.limits import MAX_RUNS
from bench.planning.protocol import ROW_PREFIX, split_assignment
from bench.plugins.registry import refuse_unloadable
from bench.records.published import table1
from methods.core.method import setting_types
from methods.core.objectives import OBJECTIVES, PLAIN
from methods.core.registry import Entry

GROUPS = ("all", "table1", "single-step", "plain")
LEAVE_OUT = "!"
VARIANT = "variant"  # the setting that chooses among the versions of a method that has several


@dataclass(frozen=True)
class RowRequest:
    """A row as it was typed, before its settings are checked."""

    entry: Entry
    objective: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    variants: Mapping[str, Entry] = field(default_factory=dict)  # other versions of its method, by name

    @property
    def name(self) -> str:
        return self.entry.name if self.objective == PLAIN else f"{self.entry.name}+{self.objective}"


def registered_rows(registry: Mapping[str, Entry]) -> dict[str, RowRequest]:
    """Return every row by name: Table 1's in its order, then any others alphabetically."""
    variants: dict[str, dict[str, Entry]] = {entry.name: {} for entry in registry.values()}
    for entry in registry.values():
        if entry.name not in registry:
            raise BadInput(f"{entry.key} is a variant of no method: register {entry.name!r} without a variant too")
        if entry.variant:
            variants[entry.name][entry.variant] = entry
    names = dict.fromkeys([*(name for name in table1() if name in variants), *sorted(variants)])
    requests = [
        RowRequest(registry[name], objective, variants=variants[name])
        for name in names
        for objective in (OBJECTIVES if registry[name].qub else (PLAIN,))
    ]
    return {row.name: row for row in requests}


def find_row(name: str, rows: Mapping[str, RowRequest]) -> RowRequest:
    """Return the row with this name, or raise BadInput with the reason why there is none."""
    if name in rows:
        return rows[name]
    method, _, objective = name.partition("+")
    if method in rows and objective == PLAIN:
        return rows[method]
    if method in rows and objective in OBJECTIVES:
        raise BadInput(f"{name} does not exist: {method} has a loss of its own, and so no QUB rows. Use {method!r}.")
    refuse_unloadable(method)
    raise unknown_name_error("row", name, [*rows, *GROUPS])


def choose_rows(
    grid: str, sweeps: Sequence[str], rows: Mapping[str, RowRequest], seeds: int, norm: Norm = "linf"
) -> list[RowRequest]:
    """Return the rows that `grid` names, once for each combination of the values that `sweeps` gives them.

    Args:
        grid: The text of `--grid`.
        sweeps: The text of each `--sweep`, as KEY=A,B,C.
        rows: All rows that exist, by name.
        seeds: How many runs each row will have, to check the limit on runs.
        norm: The threat's norm. A row that does not support it is left out of a group, and refused if named.
    """
    chosen: list[RowRequest] = []
    for item in split_outside_quotes(grid, ","):
        if item.startswith(LEAVE_OUT):
            chosen = _without(item.removeprefix(LEAVE_OUT).strip(), chosen, rows)
        else:
            chosen += _expand(item, rows, norm)
    if not chosen:
        raise BadInput("the grid is empty: give all, table1, or row names such as n-fgsm")
    swept = parse_sweeps(sweeps)
    axes = [
        {setting: values for key, values in swept.items() if (setting := swept_setting(key, row))} for row in chosen
    ]
    for key in swept:
        if not any(swept_setting(key, row) for row in chosen):
            entries = [row.entry for row in chosen]
            known = {f"{ROW_PREFIX}{entry.name}.{name}" for entry in entries for name in setting_types(entry.method)}
            raise BadInput(f"--sweep names no method of the grid: {unknown_name_error('key', key, sorted(known))}")
    runs = seeds * sum(math.prod(map(len, axis.values())) for axis in axes)
    if runs > MAX_RUNS:
        raise BadInput(f"this grid has {runs:,} runs, over the limit of {MAX_RUNS:,}: use fewer rows, seeds or values")
    return [
        replace(row, settings={**row.settings, **dict(zip(axis, values, strict=True))})
        for row, axis in zip(chosen, axes, strict=True)
        for values in product(*axis.values())
    ]


def is_group(pattern: str, rows: Mapping[str, RowRequest]) -> bool:
    """Return whether the text is a glob, or names a group of rows. A user's method wins over a group of its name."""
    return pattern not in rows and (pattern in GROUPS or bool(set(pattern) & set("*?[")))


def _expand(item: str, rows: Mapping[str, RowRequest], norm: Norm) -> list[RowRequest]:
    pattern, _, changes = item.partition("@")
    defined = [row for row in _matching(pattern, rows) if norm in row.entry.norms]
    if not defined:
        others = [row.name for row in rows.values() if norm in row.entry.norms and row.objective == PLAIN]
        raise BadInput(
            f"{pattern} is not defined for threat.norm={norm}: choose from {', '.join(others)}, or if it is yours, "
            f'register it with norms=["{norm}"]'
        )
    settings = dict(split_assignment(change, unquoted) for change in split_outside_quotes(changes, "@"))
    if not is_group(pattern, rows):
        return [replace(row, settings=settings) for row in defined]
    # In a group, a variant is for the methods that have one.
    no_variant = {key: value for key, value in settings.items() if key != VARIANT}
    has_variant = [bool(row.variants) or VARIANT in setting_types(row.entry.method) for row in defined]
    return [
        replace(row, settings=settings if has else no_variant) for row, has in zip(defined, has_variant, strict=True)
    ]


def _without(pattern: str, chosen: Sequence[RowRequest], rows: Mapping[str, RowRequest]) -> list[RowRequest]:
    """Return the chosen rows that the pattern does not name, whatever their settings."""
    if "@" in pattern:
        raise BadInput(f"{LEAVE_OUT}{pattern} has settings, but rows are left out by name: remove all from the @ on")
    unwanted = {row.name for row in _matching(pattern, rows)}
    kept = [row for row in chosen if row.name not in unwanted]
    if len(kept) == len(chosen):
        raise BadInput(
            f"{LEAVE_OUT}{pattern} leaves nothing out: put it after its rows, as in all,{LEAVE_OUT}{pattern}"
        )
    return kept


def _matching(pattern: str, rows: Mapping[str, RowRequest]) -> list[RowRequest]:
    members = _members(pattern, rows) if is_group(pattern, rows) else []
    return members or [find_row(pattern, rows)]


def _members(pattern: str, rows: Mapping[str, RowRequest]) -> list[RowRequest]:
    if pattern == "table1":
        return [find_row(name, rows) for name in table1()]
    if pattern == "single-step":
        return [row for row in rows.values() if row.entry.method.steps == 1]
    if pattern == "plain":
        return [row for row in rows.values() if row.objective == PLAIN]
    return [row for name, row in rows.items() if pattern == "all" or fnmatchcase(name, pattern)]


def parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[str]]:
    """Return the values of each key, from the text of each `--sweep`."""
    swept: dict[str, list[str]] = {}
    for key, values in map(split_assignment, sweeps):
        swept.setdefault(key, []).extend(split_list(values))
        if not swept[key]:
            raise BadInput(f"--sweep {key} has no values: write {key}=A,B,C")
    return swept


def is_row_key(key: str) -> bool:
    """Return whether sweeping a key adds rows to one experiment. Other keys give an experiment for each value."""
    return key.startswith((TRAIN_PREFIX, ROW_PREFIX))


def swept_setting(key: str, row: RowRequest) -> str | None:
    """Return the setting that a swept key changes in a row, if any."""
    if key.startswith(TRAIN_PREFIX):
        return key
    name, _, setting = key.removeprefix(ROW_PREFIX).partition(".")
    return setting if key.startswith(ROW_PREFIX) and name in (row.entry.name, row.name) else None
