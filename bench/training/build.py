"""A run's trainer, from its spec, and the way in which it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from bench.core.config import Execution
from bench.core.device import cudnn_kernels
from bench.core.precision import Precision, tf32
from bench.core.seeding import seed_globals
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.records.specs import Spec
from bench.training.randomness import NoiseSource, stream_seed
from bench.training.streaming import training_batches
from bench.training.trainer import Trainer
from methods import Method


def build_trainer(
    spec: Spec,
    make_model: Callable[[], nn.Module],
    make_method: Callable[[], Method],
    dataset: Dataset,
    place: WorkerContext,
    precision: Precision,
) -> Trainer:
    """Return a run's trainer at its first step. The model and the method are made here, under the run's seed."""
    device = place.device
    recipe = spec.recipe
    seed_globals(stream_seed("weights", spec.seed))
    trainer = Trainer(
        make_model().to(device),
        make_method(),
        training_batches(dataset, recipe, spec.seed, device, place.cores),
        NoiseSource.seeded(spec.seed, device),
        objective=spec.row.objective,
        train=recipe.train,
        eps=recipe.threat.eps,
        norm=recipe.threat.norm,
        classes=dataset.classes,
        precision=precision,
        execution=place.execution,
        team=place.team,
        extra_samples=len(dataset.extra) if dataset.extra else 0,
    )
    # Again, since a method's own modules may have drawn their weights.
    seed_globals(stream_seed("dropout", spec.seed))
    return trainer


@contextmanager
def training_kernels(execution: Execution, *, warn_only: bool = False) -> Iterator[None]:
    """Train within this. TF32 is off by default, and cuDNN takes its fastest kernels unless they must be repeatable.

    Under `execution.deterministic`, an operation with no repeatable kernel is an error. With `warn_only` it runs, but
    torch then also keeps the faster kernels of attention, which are not repeatable.
    """
    repeatable = execution.deterministic
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with tf32(False), cudnn_kernels(timed=not repeatable, repeatable=repeatable):
        if repeatable:
            torch.use_deterministic_algorithms(True, warn_only=warn_only)
        try:
            yield
        finally:
            if repeatable:
                torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def performance_options(trainer: Trainer, execution: Execution) -> list[str]:
    """Return, in words, how the trainer runs now, where that is not the usual way."""
    ways = [f"{trainer.team.size} processes"] if trainer.team else []
    if trainer.replayer and not trainer.replayer.refusal:
        ways.append("CUDA graphs")
    if execution.layout != "auto":
        ways.append(f"{execution.layout} layout")
    if execution.deterministic:
        ways.append("deterministic kernels")
    if not execution.closed_forms:
        ways.append("no closed forms")
    return ways
