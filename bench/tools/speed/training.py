"""The training benchmark, and the Fair time column of a grid."""

import math
from dataclasses import replace
from functools import partial

import torch

from bench.core.cli import print_stderr
from bench.core.config import LAYOUTS, Execution
from bench.core.device import device_name
from bench.core.errors import BadInput
from bench.core.hashing import short_hash
from bench.core.precision import Precision, resolve_precision
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset, training_size
from bench.models.execution import forward_flops
from bench.planning.planner import Plan
from bench.records.specs import Spec, Timing
from bench.records.versions import versions
from bench.tools.speed.baselines import TRAINERS, plain_step, toolbox_steps
from bench.tools.speed.benchmark import Case, run_benchmark
from bench.tools.speed.samples import on_few_images, repeated
from bench.tools.speed.timer import WarmTrainer
from bench.training.build import performance_options
from bench.training.outside_load import LoadMeter
from methods.core.objectives import PLAIN

# Whole batches only, and few enough that 31 rows' state fits in memory together.
BATCHES = 16
# Graphs are captured once an epoch, so their epoch has about as many batches as CIFAR-10's.
GRAPHED_BATCHES = 384
ROWS_AT_ONCE = 16


def training_cases(plan: Plan, dataset: Dataset, device: torch.device, *, compiled: bool) -> list[Case]:
    """Return each row's baselines, and then fatbench's trainer under each performance option."""
    cases = []
    execution = plan.protocol.settings.execution.model_copy(update={"graphs": False})
    for spec in plan.specs:
        cases += _baselines(plan, spec, dataset, device)
        precision = resolve_precision(spec.recipe.train.precision, device)
        ours = partial(_ours, plan, dataset, device)
        if (spec.row.method, spec.row.objective) == ("n-fgsm", PLAIN):
            cases += [
                ours(spec, each, execution.model_copy(update={"layout": layout}))
                for each in dict.fromkeys(("fp32", precision))
                for layout in LAYOUTS
            ]
        executions = [execution]
        if device.type == "cuda":
            executions.append(execution.model_copy(update={"graphs": True}))
        specs = [spec]
        if compiled:
            specs.append(spec.model_copy(update={"shared": spec.shared.with_train({"compile": True})}))
        cases += [ours(each, precision, variant) for each in specs for variant in executions]
    # A row that cannot use graphs has two cases of the same name. Keep one.
    return list({(case.work, case.name): case for case in cases}.values())


def _baselines(plan: Plan, spec: Spec, dataset: Dataset, device: torch.device) -> list[Case]:
    if spec.row.objective != PLAIN:
        return []
    batch_size = spec.recipe.train.batch_size
    images = repeated(dataset.train, BATCHES * batch_size)
    # Torch's default lets cuDNN round to TF32, and the baselines leave it so.
    precision = resolve_precision("tf32", device)
    step = plain_step(plan.network(), images, spec, device)
    cases = [Case(spec.row.title, "plain loop", step, 1, precision)]
    if name := TRAINERS.get(spec.row.method):
        steps = BATCHES if device.type == "cuda" else 1
        fit = toolbox_steps(plan.network(), images[: steps * batch_size], spec, device)
        cases.append(Case(spec.row.title, name, fit, steps, precision))
    return cases


def time_grid(plan: Plan, dataset: Dataset, device: torch.device, rounds: int) -> tuple[Timing, list[Case]]:
    """Return every row's training time, extrapolated from a few steps, and the cases that gave it."""
    specs = plan.rows
    seconds = {}
    timed = []
    # Not every row can have graphs, and a fair time is taken with the same options for all.
    execution = plan.protocol.settings.execution.model_copy(update={"graphs": False})
    torch.set_num_threads(plan.protocol.settings.train.threads or torch.get_num_threads())

    def case_for(spec: Spec) -> Case:
        precision = resolve_precision(spec.recipe.train.precision, device)
        return _ours(plan, dataset, device, spec, precision, execution, steps=2)

    for first in range(0, len(specs), ROWS_AT_ONCE):
        some = specs[first : first + ROWS_AT_ONCE]
        cases = [case_for(spec) for spec in some]
        load = LoadMeter(device)
        with load.measuring():
            run_benchmark(cases, rounds, device)
        if load.outside_load:
            raise BadInput(
                "other programs took CPU time while the rows were timed, so the times are not fair and are not kept: "
                "try again on an idle machine, or in a job with cores of its own"
            )
        for spec, case in zip(some, cases, strict=True):
            train = spec.recipe.train
            batches = math.ceil(training_size(spec.data, spec.recipe) / train.batch_size)
            seconds[spec.row.name] = case.median * batches * plan.passes(spec)
            timed.append(replace(case, turn=lambda: None, flops=None))  # frees its trainer
    precisions = " and ".join(dict.fromkeys(case.precision for case in timed))
    threads = torch.get_num_threads() if device.type == "cpu" else None
    code = {spec.row.name: plan.code(spec) for spec in specs}
    timing = Timing(
        device=device_name(device),
        precision=precisions,
        threads=threads,
        versions=versions("train", "torch"),
        train_seconds=seconds,
        code=code,
        identities={spec.row.name: short_hash(spec.row_identity) for spec in specs},
    )
    return timing, timed


def _ours(
    plan: Plan,
    dataset: Dataset,
    device: torch.device,
    spec: Spec,
    precision: Precision,
    execution: Execution,
    steps: int = 1,
) -> Case:
    """Return the case that trains a row with fatbench's trainer.

    `steps` is the number in a turn. Two cover methods whose odd and even batches differ.
    """
    train = spec.recipe.train
    batches = GRAPHED_BATCHES if execution.graphs else BATCHES
    spec, dataset = on_few_images(spec, dataset, batches * train.batch_size)
    warm = WarmTrainer(plan, spec, dataset, WorkerContext(device, 1, execution=execution), precision)
    if warm.graphs_refusal:
        print_stderr(f"{spec.row.name} trains without CUDA graphs: {warm.graphs_refusal}.")
    flops = forward_flops(plan.network(), spec.data.shape)

    def step_flops() -> float:
        return flops * warm.trainer.learner.counters.passes / warm.batches

    compiled = ["compiled"] if train.compile else []
    name = ", ".join([f"fatbench {precision}", *compiled, *performance_options(warm.trainer, execution)])
    turn = partial(warm.advance, steps)
    return Case(spec.row.title, name, turn, steps, precision, step_flops, warmup_seconds=warm.warmup_seconds)
