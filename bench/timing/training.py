"""The rivals at training, and the fair Time column of a grid. Ours are built as `bench.run` builds them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from bench.data.dataset import Dataset, Images, training_size
from bench.models.execution import forward_flops
from bench.models.zoo import build_model
from bench.plan.planner import Plan
from bench.schema.records import Spec, Timing
from bench.schema.settings import Select
from bench.system.hardware import device_name
from bench.system.precision import Precision, resolve_precision, tf32
from bench.system.versions import versions
from bench.system.workplace import Workplace
from bench.timing.contest import Rival, hold_contest
from bench.timing.plain_loops import plain_step
from bench.timing.toolbox import TRAINERS, toolbox_steps
from bench.training.assembly import build_trainer
from methods.core.objectives import PLAIN

# Whole batches only, and few enough that 31 rows' state fits in memory together.
BATCHES = 16
ROWS_AT_ONCE = 16


def training_rivals(plan: Plan, dataset: Dataset, device: torch.device, *, compiled: bool) -> list[Rival]:
    rivals = []
    for spec in plan.specs:
        work, train = spec.row.title, spec.recipe.train
        images, precision = _some_batches(dataset, train.batch_size), resolve_precision(train.precision, device)
        if spec.row.objective == PLAIN:
            rivals.append(Rival(work, "plain loop", plain_step(_model(plan), images, spec, device)))
            if name := TRAINERS.get(spec.row.method):
                steps = BATCHES if device.type == "cuda" else 1
                fit = toolbox_steps(_model(plan), images[: steps * train.batch_size], spec, device)
                rivals.append(Rival(work, name, fit, steps))
        if (spec.row.method, spec.row.objective) == ("n-fgsm", PLAIN) and precision != "fp32":
            rivals.append(_ours(plan, spec, dataset, device, "fp32"))
        rivals.append(_ours(plan, spec, dataset, device, precision))
        if compiled:
            compiling = spec.model_copy(update={"shared": spec.shared.with_train({"compile": True})})
            rivals.append(_ours(plan, compiling, dataset, device, precision))
    return rivals


def time_grid(plan: Plan, dataset: Dataset, device: torch.device, rounds: int) -> tuple[Timing, list[Rival]]:
    specs, seconds, timed = list({spec.row.name: spec for spec in plan.specs}.values()), {}, []
    torch.set_num_threads(plan.protocol.settings.train.threads or torch.get_num_threads())
    for first in range(0, len(specs), ROWS_AT_ONCE):
        some: Sequence[Spec] = specs[first : first + ROWS_AT_ONCE]
        rivals = [_ours(plan, s, dataset, device, resolve_precision(s.recipe.train.precision, device), 2) for s in some]
        hold_contest(rivals, rounds, device)
        for spec, rival in zip(some, rivals, strict=True):
            train = spec.recipe.train
            batches = math.ceil(training_size(spec.data, spec.recipe) / train.batch_size)
            seconds[spec.row.name] = rival.median * batches * train.passes(plan.method(spec).replays)
            timed.append(replace(rival, turn=lambda: None, flops=None))  # lets go of its trainer
    precisions = " and ".join(dict.fromkeys(rival.precision for rival in timed))
    threads = torch.get_num_threads() if device.type == "cpu" else None
    code = {spec.row.name: plan.code(spec) for spec in specs}
    timing = Timing(
        device=device_name(device),
        precision=precisions,
        threads=threads,
        versions=versions("train", "torch"),
        train_seconds=seconds,
        code=code,
    )
    return timing, timed


def _model(plan: Plan) -> nn.Module:
    facts = plan.specs[0].data
    return build_model(plan.protocol.settings.model, facts.shape, facts.classes)


def _some_batches(dataset: Dataset, batch_size: int) -> Images:
    return dataset.train[torch.arange(BATCHES * batch_size) % len(dataset.train)]


def _ours(
    plan: Plan, spec: Spec, dataset: Dataset, device: torch.device, precision: Precision, steps: int = 1
) -> Rival:
    """Two steps a turn cover methods whose odd and even batches differ."""
    train = spec.recipe.train
    whole = {"data": spec.shared.data.model_copy(update={"train_size": None}), "select": Select()}
    spec = spec.model_copy(update={"shared": spec.shared.model_copy(update=whole)})
    dataset = replace(dataset, train=_some_batches(dataset, train.batch_size))
    trainer = build_trainer(
        spec, partial(_model, plan), partial(plan.method, spec), dataset, Workplace(device, 1), precision
    )
    flops, taken = forward_flops(_model(plan), spec.data.shape), 0

    def turn() -> None:
        nonlocal taken
        with tf32(False):
            for _ in range(steps):
                trainer.position %= trainer.length
                trainer.advance()
        taken += steps

    name = f"fatbench {precision}" + ", compiled" * train.compile
    return Rival(spec.row.title, name, turn, steps, precision, lambda: flops * trainer.learner.accounts.passes / taken)
