"""Building a run's trainer, warming it up, and applying its performance options."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from bench.core.config import Execution
from bench.core.device import cudnn_kernels
from bench.core.errors import error_summary
from bench.core.precision import Precision, tf32
from bench.core.seeding import seed_globals
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.records.specs import Spec
from bench.training.loader import training_batches
from bench.training.randomness import NoiseSource, stream_seed
from bench.training.trainer import Trainer
from bench.training.trainer_copy import TrainerCopy
from methods import Method
from methods.core.registry import Entry


def build_trainer(
    spec: Spec,
    make_model: Callable[[], nn.Module],
    make_method: Callable[[], Method],
    dataset: Dataset,
    worker: WorkerContext,
    precision: Precision,
) -> Trainer:
    """Return a run's trainer at its first step. The model and the method are made here, under the run's seed."""
    device = worker.device
    recipe = spec.recipe
    seed_globals(stream_seed("weights", spec.seed))
    trainer = Trainer(
        make_model().to(device),
        make_method(),
        training_batches(dataset, recipe, spec.seed, device, worker.cores),
        NoiseSource.seeded(spec.seed, device),
        objective=spec.row.objective,
        train=recipe.train,
        eps=recipe.threat.eps,
        norm=recipe.threat.norm,
        classes=dataset.classes,
        precision=precision,
        execution=worker.execution,
        process_group=worker.process_group,
        extra_samples=len(dataset.extra) if dataset.extra else 0,
    )
    # Seed again, since initialising a method's own modules may have used the generators.
    seed_globals(stream_seed("dropout", spec.seed))
    return trainer


def warm_up(trainer: Trainer, entry: Entry, *, graphs: bool) -> str | None:
    """Compile and select kernels before the timed steps, without changing the trainer's state.

    With `graphs`, also enable CUDA graphs on a GPU, or return why training stays eager there.
    """
    # A CPU has no kernels to select, and its steps are slow.
    if trainer.train.compile or trainer.example.is_cuda:
        run_every_batch_shape(trainer)
    if not (graphs and trainer.example.is_cuda):
        return None
    try:  # imported here, since the checks use names that are private to torch
        from bench.training.graphs.verification import try_graphs
    except (ImportError, AttributeError) as error:
        return f"this torch lacks a name that they need ({error_summary(error)})"
    return try_graphs(trainer, allowed=entry.graphs)


def run_every_batch_shape(trainer: Trainer) -> None:
    """Train on an epoch's first two batches and its last one, then restore the trainer."""
    saved = TrainerCopy(trainer)
    for index in (0, 1, -1):
        trainer.position = index % len(trainer.batches)
        trainer.advance()
    saved.restore()


@contextmanager
def training_kernels(execution: Execution, *, warn_only: bool = False) -> Iterator[None]:
    """Set the kernels for training: TF32 off, and cuDNN in benchmark mode unless results must be repeatable.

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
    """Describe the trainer's current performance options, leaving out the defaults."""
    options = [f"{trainer.process_group.size} processes"] if trainer.process_group else []
    if trainer.replayer and not trainer.replayer.refusal:
        options.append("CUDA graphs")
    if execution.layout != "auto":
        options.append(f"{execution.layout} layout")
    if execution.deterministic:
        options.append("deterministic kernels")
    if not execution.closed_forms:
        options.append("no closed forms")
    return options
