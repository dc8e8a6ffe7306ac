"""Choosing the fastest performance options. Each is timed and checked in its own process, on one row of the grid."""

import math
from collections.abc import Callable
from functools import partial

import torch

from bench.core.config import Layout
from bench.core.formatting import format_value
from bench.core.precision import resolve_precision, resolve_search
from bench.core.progress import show_progress
from bench.models.execution import resolve_layout
from bench.planning.planner import Plan
from bench.tools.doctor.check_process import CheckFailed, CheckProcess, PlanArgs
from bench.tools.doctor.context import CheckContext
from bench.tools.doctor.gradients import Comparison, compare_search, compare_training
from bench.tools.doctor.report import Finding
from bench.tools.doctor.timing import Timed, time_row, time_search

TRIAL_SECONDS = 3.0
# An option must save this share of the time to be recommended. Less is within the noise of so short a trial.
MIN_SAVING = 0.1
# An option may change the first loss by this share, since compiled dropout draws other masks.
LOSS_TOLERANCE = 0.1
FULL_SIZE_CURE = (
    "If memory ran out, lower train.batch_size or eval.shard, or ask for a larger device. Otherwise turn off "
    "train.compile and execution.graphs, or find the cause with bench.run --debug."
)
AVOID_CURE = "Do not use these options here."
WRONG_CURE = (
    "Do not trust results from here. Turn off train.compile, or try another execution.layout or "
    "execution.search_layout, or another build of torch."
)

Note = Callable[[Finding], None]
Trial = Callable[[CheckContext], tuple[Timed, Comparison]]


def fastest_training(plan_args: PlanArgs, plan: Plan, note: Note) -> list[str]:
    """Return the `--set` assignments that make training fastest, as tried on a row of median cost."""
    # Graphs are judged on a row that allows them, if there is one.
    rows = [spec for spec in plan.rows if plan.registry[spec.row.key].graphs] or plan.rows
    spec = sorted(rows, key=lambda spec: spec.row.steps)[len(rows) // 2]
    settings = plan.protocol.settings
    precision = resolve_precision(spec.recipe.train.precision, torch.device(plan_args.device))
    layout = resolve_layout(settings.execution.layout, plan_args.device, reduced=precision != "fp32")
    options = [f"execution.layout={_other_layout(layout)}", f"train.compile={format_value(not settings.train.compile)}"]
    if plan_args.device == "cuda":
        options.append(f"execution.graphs={format_value(not settings.execution.graphs)}")
    trial = partial(_try_row, name=spec.row.name, seconds=TRIAL_SECONDS)
    return _fastest(plan_args, spec.row.name, trial, options, note)


def fastest_search(plan_args: PlanArgs, plan: Plan, note: Note) -> list[str]:
    """Return the `--set` assignments that make attacks fastest without changing their precision."""
    settings = plan.protocol.settings
    search = resolve_search(settings.eval.search, torch.device(plan_args.device))
    layout = resolve_layout(settings.execution.search_layout, plan_args.device, reduced=search != "fp32")
    trial = partial(_try_search, seconds=TRIAL_SECONDS)
    return _fastest(plan_args, "attacks", trial, [f"execution.search_layout={_other_layout(layout)}"], note)


def _other_layout(layout: Layout) -> Layout:
    return "contiguous" if layout == "channels-last" else "channels-last"


def _try_row(context: CheckContext, name: str, seconds: float) -> tuple[Timed, Comparison]:
    """Time and check a row. It is given by name, since only the context's own spec has the options under trial.

    Graphs check themselves before they are timed: they are refused unless a few updates end where eager ones do.
    """
    spec = next(spec for spec in context.plan.rows if spec.row.name == name)
    return time_row(context, spec, seconds), compare_training(context, spec)


def _try_search(context: CheckContext, seconds: float) -> tuple[Timed, Comparison]:
    return time_search(context, seconds), compare_search(context)


def _fastest(plan_args: PlanArgs, work: str, trial: Trial, options: list[str], note: Note) -> list[str]:
    """Try each option on top of those that have been chosen so far, so that the answer has been timed as a whole."""
    finding, baseline = _benchmark(plan_args, [], work, trial, None)
    note(finding)
    if baseline is None:
        return []
    chosen: list[str] = []
    best = baseline
    for option in options:
        finding, timed = _benchmark(plan_args, [*chosen, option], work, trial, baseline)
        note(finding)
        if timed and timed.seconds < (1 - MIN_SAVING) * best.seconds:
            chosen.append(option)
            best = timed
    return chosen


def _benchmark(
    plan_args: PlanArgs, options: list[str], work: str, trial: Trial, baseline: Timed | None
) -> tuple[Finding, Timed | None]:
    """Run the trial under `options`. Return the finding, and the timing if the options may be used."""
    subject = f"{work}, {' '.join(options) or 'as the protocol sets it'}"
    found = partial(Finding, check="way", subject=subject)

    def broken(detail: str, cure: str = AVOID_CURE) -> Finding:
        """Only the protocol's own options fail the doctor."""
        return found(outcome="warning" if options else "failed", detail=detail, cure=AVOID_CURE if options else cure)

    try:
        with CheckProcess(plan_args.with_settings(options)) as process, show_progress(f"Timing {subject}"):
            timed, comparison = process.run(trial)
    except CheckFailed as error:
        return broken(str(error), FULL_SIZE_CURE), None
    if comparison.is_wrong:
        return broken(f"its {comparison}", WRONG_CURE), None
    if not comparison.is_conclusive:
        detail = f"the network's {comparison.kind} vary too much between eager runs for these options to be checked"
        return found(outcome="warning", detail=detail), None
    detail = f"{1000 * timed.seconds:,.4g} ms {'a pass of an image' if timed.loss is None else 'a batch'}"
    if baseline:
        if timed.refusal and not baseline.refusal:
            return found(outcome="warning", detail=f"it would train without graphs, since {timed.refusal}"), None
        if baseline.loss and timed.loss and not math.isclose(timed.loss, baseline.loss, rel_tol=LOSS_TOLERANCE):
            return broken(f"its first loss is {timed.loss:.4g}, not {baseline.loss:.4g}"), None
        detail += f", {baseline.seconds / timed.seconds:.2f}x as fast"
    elif timed.refusal:
        return found(outcome="warning", detail=f"{detail}, without CUDA graphs, since {timed.refusal}"), timed
    return found(outcome="ok", detail=f"{detail}; its {comparison}"), timed
