"""Sweeps over keys that all rows share, which give a plan for each of several experiments."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from bench.core.config import Protocol, Recipe
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import format_for_set_flag
from bench.core.limits import MAX_RUNS, MAX_TABLES
from bench.core.parsing import dotted_keys
from bench.planning.grid import is_row_key, parse_sweeps
from bench.planning.planner import Plan
from bench.plugins.importer import refuse_clashes
from bench.records.columns import column_order
from bench.records.differences import differences, shared_settings

# Each value of one of these scores the same runs into a leaderboard of its own.
SCORING_KEYS = ("eval.eps", "eval.checkpoint", "eval.split")


def make_plans(make: Callable[..., Plan], assignments: Sequence[str], sweeps: Sequence[str]) -> list[Plan]:
    """Return a plan for each experiment that the sweeps lead to.

    Args:
        make: `make_plan`, with all its arguments but these two.
        assignments: The text of each `--set`.
        sweeps: The text of each `--sweep`.
    """
    swept = parse_sweeps(sweeps)
    of_rows = [f"{key}={format_for_set_flag(values)}" for key, values in swept.items() if is_row_key(key)]
    shared = {key: values for key, values in swept.items() if not is_row_key(key)}
    check_sweeps(shared)
    plans: dict[Path, Plan] = {}
    for values in product(*shared.values()):
        chosen = [f"{key}={value}" for key, value in zip(shared, values, strict=True)]
        plan = make(assignments=[*assignments, *chosen], sweeps=of_rows)
        plans[plan.experiment_dir] = (
            _merge_measurements(plans[plan.experiment_dir], plan) if plan.experiment_dir in plans else plan
        )
        runs = len(plan.specs) * math.prod(len(shared[key]) for key in shared if key not in SCORING_KEYS)
        if runs > MAX_RUNS:
            raise BadInput(f"this sweep has {runs:,} runs, over the limit of {MAX_RUNS:,}: use fewer values")
    # One worker may train them all.
    refuse_clashes(plan.model_source.code for plan in plans.values() if plan.model_source)
    return list(plans.values())


def swept_values(plans: Sequence[Plan]) -> dict[Path, str]:
    """Return a suffix such as " (threat.eps = 0.1)" for each plan's folder. It is empty for a single plan."""
    described = differences([shared_settings(plan.specs[0]) for plan in plans])
    return {plan.experiment_dir: f" ({words})" if words else "" for plan, words in zip(plans, described, strict=True)}


def check_sweeps(shared: Mapping[str, list[str]]) -> None:
    """Refuse a shared key that cannot be swept, and too many values."""
    for key in shared:
        if key == "seeds":
            raise BadInput("--sweep does not take seeds: give them to --seeds")
        if key not in dotted_keys(Protocol):
            error = unknown_name_error("key", key, [*dotted_keys(Recipe), *SCORING_KEYS])
            raise BadInput(f"--sweep takes methods.NAME.SETTING and the protocol's keys; {error}")
        if key not in (*dotted_keys(Recipe), *SCORING_KEYS):
            raise BadInput(
                f"every value of {key} would go into the same cells, so it cannot be swept: choose one with --set"
            )
    tables = math.prod(map(len, shared.values()))
    if tables > MAX_TABLES:
        raise BadInput(f"this sweep has {tables:,} leaderboards, over the limit of {MAX_TABLES:,}: use fewer values")


def _merge_measurements(first: Plan, second: Plan) -> Plan:
    """Return one plan for two that train the same runs."""
    measurements = dict.fromkeys([*first.measurements, *second.measurements])
    return replace(first, measurements=sorted(measurements, key=lambda measurement: column_order(measurement.name)))
