"""Timing a row's batches and an attack's passes at their full size, with the memory that they take."""

import gc
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import psutil
import torch

from bench.core.device import deterministic_kernels, synchronize
from bench.core.precision import tf32
from bench.evaluation.target import Target
from bench.records.specs import Spec
from bench.tools.doctor.context import CheckContext
from bench.tools.speed.samples import repeated
from bench.training.build import training_kernels, warm_up

# An eager batch, and a capture of each parity.
WARM_UP_BATCHES = 3
CPU_ATTACK_IMAGES = 32
STRETCHES = 5


@dataclass(frozen=True)
class Timed:
    seconds: float  # for one batch of a row, or one pass of one image in an attack
    peak_bytes: int
    loss: float | None = None  # of a row's first update
    refusal: str | None = None  # of graphs


def time_row(patient: CheckContext, spec: Spec, seconds: float) -> Timed:
    """Time a row's batches for at least `seconds`."""
    place = patient.place
    _forget_peak(place.device)
    trainer = patient.trainer(spec)
    trainer.position = trainer.usual_start

    def advance() -> None:
        trainer.position %= trainer.length
        trainer.advance()

    with training_kernels(place.execution):
        refusal = warm_up(trainer, patient.plan.registry[spec.row.method], graphs=place.execution.graphs)
        if place.device.type == "cuda" or not patient.is_warm:
            for _ in range(WARM_UP_BATCHES):
                advance()
        taken = _typical_seconds(advance, seconds, place.device)
    patient.is_warm = True
    losses, _ = trainer.drain()
    return Timed(taken, _peak_bytes(place.device), losses[0], refusal)


def time_search(patient: CheckContext, seconds: float) -> Timed:
    """Time the gradients of a shard for at least `seconds`, as attacks take them."""
    place = patient.place
    settings = patient.plan.protocol.settings.eval
    size = min(settings.shard, patient.plan.measurements[0].size)
    if place.device.type == "cpu":
        size = min(size, CPU_ATTACK_IMAGES)
    _forget_peak(place.device)
    images, labels = repeated(patient.dataset.test, size).floats(place.device)
    target = Target(patient.new_network(), images, settings.search, place)

    def gradient() -> None:
        # Through `forward`, which keeps the graphs of a whole shard, as APGD makes it do.
        leaf = images.clone().requires_grad_()
        torch.nn.functional.cross_entropy(target(leaf), labels).backward()

    with deterministic_kernels(), tf32(settings.search != "fp32"):
        target.within_memory(gradient, size)
        taken = target.within_memory(partial(_typical_seconds, gradient, seconds, place.device), size)
    return Timed(taken / (2 * size), _peak_bytes(place.device))


def _typical_seconds(work: Callable[[], None], at_least: float, device: torch.device) -> float:
    """Return the median over several stretches, so that one disturbance decides nothing."""
    start = perf_counter()
    means = [_mean_seconds(work, at_least / STRETCHES, device)]
    while perf_counter() - start < at_least:
        means.append(_mean_seconds(work, at_least / STRETCHES, device))
    return statistics.median(means)


def _mean_seconds(work: Callable[[], None], at_least: float, device: torch.device) -> float:
    synchronize(device)
    start = perf_counter()
    work()
    turns = 1
    while perf_counter() - start < at_least:
        work()
        turns += 1
    synchronize(device)
    return (perf_counter() - start) / turns


def _forget_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _peak_bytes(device: torch.device) -> int:
    """On a CPU it is the whole process's, since it began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # which Windows lacks. Elsewhere psutil gives no peak.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
