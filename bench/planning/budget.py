"""Giving each row that has a `train.budget` the most epochs that it pays for.

A run's ID holds the budget and not the epochs, so it cannot depend on the machine that counts.
"""

import math
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING

from bench.core.errors import BadInput
from bench.core.limits import MAX_EPOCHS
from bench.core.progress import show_progress
from bench.core.seeding import fork_all_rngs
from bench.planning.pass_counts import NetworkSize, PassCounter
from bench.planning.rows import with_length
from bench.plugins.importer import with_location
from bench.records.method_code import MethodCode
from bench.records.specs import Spec
from bench.records.storage import Unreadable
from methods import Method

if TYPE_CHECKING:
    from bench.planning.planner import Plan

ROUNDING = 1 + 1e-9
OWN_LENGTH = "give it a length of its own, as in {}@train.budget=none@train.epochs=30"


def specs_with_lengths(plan: "Plan") -> list[Spec]:
    """Return the plan's specs, with `Row.budget_epochs` in those that have a budget."""
    size = cache(lambda: NetworkSize.of(plan.network(), plan.specs[0].data.shape))
    rows = {}
    with show_progress("Fitting each row to train.budget") as set_step, fork_all_rngs():
        for number, spec in enumerate(plan.rows, 1):
            if spec.recipe.train.budget:
                set_step(f"Fitting row {number}/{len(plan.rows)} to train.budget, {spec.row.name}")
                epochs = _stored_epochs(plan, spec) or _counted_epochs(plan, spec, size())
                rows[spec.row.name] = with_length(spec, plan.method(spec), epochs)
    return [spec.model_copy(update={"row": rows.get(spec.row.name, spec.row)}) for spec in plan.specs]


def _stored_epochs(plan: "Plan", spec: Spec) -> int | None:
    """Return the length that an earlier launch gave the row, if its method's code was today's."""
    for run in (plan.folder(each) for each in plan.specs if each.row.name == spec.row.name):
        with suppress(Unreadable):
            if run.spec_file.exists() and MethodCode.stored(run.method_file, plan.code(spec)):
                return run.spec.row.budget_epochs
    return None


def _counted_epochs(plan: "Plan", spec: Spec, size: NetworkSize) -> int:
    name = spec.row.name
    budget = spec.recipe.train.budget
    assert budget
    method = plan.method(spec)
    counter = PassCounter(spec, partial(plan.method, spec), size)
    try:
        least = counter.total(method.replays)
        epochs = _most_epochs(counter, method, budget, least) if least <= budget * ROUNDING else None
        varies = counter.depends_on_answers(epochs or method.replays)
    except Exception as error:
        raise BadInput(
            f"the passes of {name} cannot be counted for train.budget ({with_location(error)}). It is tried on the "
            f"CPU, with a stand-in for the network: mend that, or {OWN_LENGTH.format(name)}"
        ) from error
    if varies:
        raise BadInput(
            f"the passes of {name} depend on the network's answers, so train.budget cannot set its length in advance: "
            + OWN_LENGTH.format(name)
        )
    if epochs is None:
        raise BadInput(
            f"train.budget = {budget} does not take {name} once through the data, which costs {least:.4g}: "
            f"raise it to {math.ceil(least / ROUNDING)} or more, or leave that row out"
        )
    return epochs


def _most_epochs(counter: PassCounter, method: Method, budget: int, least: float) -> int:
    """Return the longest run within the budget. `least` is the cost of one pass over the data, which is within it.

    Each length is counted anew, since a method's schedule may stretch with the run.
    """
    unit = 1 if method.ends_with_partial_pass else method.replays  # the epochs that a run can grow by
    fits = epochs = method.replays
    too_long = MAX_EPOCHS + 1
    total = least
    while fits + unit < too_long:
        guess = math.floor(epochs * budget * ROUNDING / max(1, total) / unit) * unit
        if guess == fits == epochs and counter.is_uniform(epochs):
            break  # a further epoch would cost what the others do
        epochs = min(max(guess, fits + unit), too_long - unit)
        total = counter.total(epochs)
        if total <= budget * ROUNDING:
            fits = epochs
        else:
            too_long = epochs
    return fits
