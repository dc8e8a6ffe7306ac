"""The step timer of `bench.speed` and of the doctor."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch

from bench.core.device import synchronize
from bench.core.precision import Precision, resolve_precision
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Dataset
from bench.planning.planner import Plan
from bench.records.specs import Spec
from bench.training.build import build_trainer, training_kernels, warm_up

# An eager batch, and a capture of each parity.
WARM_UP_BATCHES = 3


def mean_seconds(work: Callable[[], object], device: torch.device, at_least: float = 0) -> float:
    """Repeat `work` for `at_least` seconds, and return the mean seconds of a call, with the device's queue drained."""
    synchronize(device)
    start = perf_counter()
    calls = 0
    while not calls or perf_counter() - start < at_least:
        work()
        calls += 1
    synchronize(device)
    return (perf_counter() - start) / calls


class WarmTrainer:
    """A run's trainer, warmed up as in a launch and moved to typical batches, that can train without end."""

    def __init__(
        self, plan: Plan, spec: Spec, dataset: Dataset, worker: WorkerContext, precision: Precision | None = None
    ) -> None:
        precision = precision or resolve_precision(spec.recipe.train.precision, worker.device)
        self.trainer = build_trainer(spec, plan.network, partial(plan.method, spec), dataset, worker, precision)
        self.trainer.position = self.trainer.typical_position
        self.batches = 0  # trained so far
        self._execution = worker.execution
        start = perf_counter()
        with training_kernels(worker.execution):
            self.graphs_refusal = warm_up(self.trainer, plan.registry[spec.row.key], graphs=worker.execution.graphs)
        if worker.device.type == "cuda":
            self.advance(WARM_UP_BATCHES)
        synchronize(worker.device)
        self.warmup_seconds = perf_counter() - start

    def advance(self, batches: int = 1) -> None:
        with training_kernels(self._execution):
            for _ in range(batches):
                self.trainer.position %= self.trainer.length
                self.trainer.advance()
        self.batches += batches
