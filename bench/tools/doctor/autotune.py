"""Finding the fastest way to run. Each way is timed and checked in a process of its own, on one row of the grid."""

import math
from collections.abc import Callable
from functools import partial

import torch

from bench.core.config import Layout
from bench.core.formatting import show_value
from bench.core.precision import resolve_precision, resolve_search
from bench.models.execution import resolve_layout
from bench.planning.planner import Plan
from bench.tools.doctor.check_process import CheckFailed, CheckProcess, PlanArgs
from bench.tools.doctor.context import CheckContext
from bench.tools.doctor.gradients import Comparison, compare_search, compare_training
from bench.tools.doctor.report import Finding
from bench.tools.doctor.timing import Timed, time_row, time_search

TRIAL_SECONDS = 3.0
# A way must save this share of the time to be recommended. Less is within the noise of so short a trial.
MIN_SAVING = 0.1
# Another way's first loss may be this far from the protocol's way's. Compiled dropout draws other masks.
LOSS_TOLERANCE = 0.1
FULL_SIZE_CURE = (
    "If memory ran out, lower train.batch_size or eval.shard, or ask for a larger device. Otherwise turn off "
    "train.compile and execution.graphs, or find the cause with bench.run --debug."
)
WRONG_CURE = (
    "Do not trust results from here. Turn off train.compile, or try another execution.layout or "
    "execution.search_layout, or another build of torch."
)

Note = Callable[[Finding], None]
Trial = Callable[[CheckContext], tuple[Timed, Comparison]]


def fastest_training(referral: PlanArgs, plan: Plan, note: Note) -> list[str]:
    """Return the `--set` assignments that make training fastest, as tried on a row of middling cost."""
    # Graphs are judged on a row that allows them, if there is one.
    rows = [spec for spec in plan.rows if plan.registry[spec.row.method].graphs] or plan.rows
    spec = sorted(rows, key=lambda spec: spec.row.steps)[len(rows) // 2]
    settings = plan.protocol.settings
    precision = resolve_precision(spec.recipe.train.precision, torch.device(referral.device))
    layout = resolve_layout(settings.execution.layout, referral.device, reduced=precision != "fp32")
    ways = [f"execution.layout={_other(layout)}", f"train.compile={show_value(not settings.train.compile)}"]
    if referral.device == "cuda":
        ways.append(f"execution.graphs={show_value(not settings.execution.graphs)}")
    trial = partial(_try_row, name=spec.row.name, seconds=TRIAL_SECONDS)
    return _fastest(referral, spec.row.name, trial, ways, note)


def fastest_search(referral: PlanArgs, plan: Plan, note: Note) -> list[str]:
    """Return the `--set` assignments that make attacks fastest without changing their precision."""
    settings = plan.protocol.settings
    search = resolve_search(settings.eval.search, torch.device(referral.device))
    layout = resolve_layout(settings.execution.search_layout, referral.device, reduced=search != "fp32")
    trial = partial(_try_search, seconds=TRIAL_SECONDS)
    return _fastest(referral, "attacks", trial, [f"execution.search_layout={_other(layout)}"], note)


def _other(layout: Layout) -> Layout:
    return "contiguous" if layout == "channels-last" else "channels-last"


def _try_row(patient: CheckContext, name: str, seconds: float) -> tuple[Timed, Comparison]:
    """Time and check a row. It is given by name, since the patient's own spec has the settings of the way.

    Graphs check themselves before they are timed: they are refused unless a few updates end where eager ones do.
    """
    spec = next(spec for spec in patient.plan.rows if spec.row.name == name)
    return time_row(patient, spec, seconds), compare_training(patient, spec)


def _try_search(patient: CheckContext, seconds: float) -> tuple[Timed, Comparison]:
    return time_search(patient, seconds), compare_search(patient)


def _fastest(referral: PlanArgs, work: str, trial: Trial, ways: list[str], note: Note) -> list[str]:
    """Each way is tried on top of those that have won so far, so the answer has been timed as a whole."""
    usual = _tried(referral, [], work, trial, None, note)
    if usual is None:
        return []
    chosen: list[str] = []
    best = usual
    for way in ways:
        candidate = [*chosen, way]
        timed = _tried(referral, candidate, work, trial, usual, note)
        if timed and timed.seconds < (1 - MIN_SAVING) * best.seconds:
            chosen = candidate
            best = timed
    return chosen


def _tried(
    referral: PlanArgs, way: list[str], work: str, trial: Trial, usual: Timed | None, note: Note
) -> Timed | None:
    found = partial(Finding, check="way", subject=f"{work}, {' '.join(way) or 'as the protocol sets it'}")
    try:
        with CheckProcess(referral.with_settings(way)) as ward:
            timed, comparison = ward.run(trial)
    except CheckFailed as mishap:
        if way:
            note(found(outcome="warning", detail=str(mishap), cure="Do not use this way here."))
        else:
            note(found(outcome="failed", detail=str(mishap), cure=FULL_SIZE_CURE))
        return None
    if comparison.is_wrong:
        if way:
            note(found(outcome="warning", detail=f"its {comparison}", cure="Do not use this way here."))
        else:
            note(found(outcome="failed", detail=f"its {comparison}", cure=WRONG_CURE))
        return None
    if not comparison.is_conclusive:
        detail = f"the network's {comparison.kind} vary too much between eager runs for this way to be checked"
        note(found(outcome="warning", detail=detail))
        return None
    if usual and timed.refusal:
        note(found(outcome="warning", detail=f"it would train without graphs, since {timed.refusal}"))
        return None
    if usual and usual.loss and timed.loss and not math.isclose(timed.loss, usual.loss, rel_tol=LOSS_TOLERANCE):
        detail = f"its first loss is {timed.loss:.4g}, not {usual.loss:.4g}"
        note(found(outcome="warning", detail=detail, cure="Do not use this way here."))
        return None
    detail = f"{1000 * timed.seconds:,.4g} ms {'a pass of an image' if timed.loss is None else 'a batch'}"
    if usual:
        detail += f", {usual.seconds / timed.seconds:.2f}x as fast"
    note(found(outcome="ok", detail=f"{detail}; its {comparison}"))
    return timed
