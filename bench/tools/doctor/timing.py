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

from bench.core.device import deterministic_kernels
from bench.core.precision import tf32
from bench.evaluation.target import Target
from bench.records.specs import Spec
from bench.tools.doctor.context import CheckContext
from bench.tools.speed.timer import WARM_UP_BATCHES, WarmTrainer, mean_seconds

INTERVALS = 5


@dataclass(frozen=True)
class Timed:
    seconds: float  # for one batch of a row, or one pass of one image in an attack
    peak_bytes: int
    loss: float | None = None  # of a row's first update
    refusal: str | None = None  # why the row cannot use CUDA graphs


def time_row(context: CheckContext, spec: Spec, seconds: float) -> Timed:
    """Time a row's batches for at least `seconds`."""
    device = context.worker.device
    _reset_peak_memory(device)
    warm = WarmTrainer(context.plan, spec, context.dataset, context.worker)
    if device.type == "cpu" and not context.is_warm:  # a process's first batches are slow, while its memory grows
        warm.advance(WARM_UP_BATCHES)
    context.is_warm = True
    taken = _median_seconds(warm.advance, device, seconds)
    losses, _ = warm.trainer.drain()
    return Timed(taken, _peak_bytes(device), losses[0], warm.graphs_refusal)


def time_search(context: CheckContext, seconds: float) -> Timed:
    """Time the gradients of a shard for at least `seconds`, as attacks take them."""
    device = context.worker.device
    search = context.plan.protocol.settings.eval.search
    _reset_peak_memory(device)
    images, labels = context.attack_batch()
    target = Target(context.new_network(), images, search, context.worker)

    def gradient() -> None:
        # Through `forward`, which keeps the graphs of a whole shard, as APGD makes it do.
        leaf = images.clone().requires_grad_()
        torch.nn.functional.cross_entropy(target(leaf), labels).backward()

    with deterministic_kernels(), tf32(search != "fp32"):
        target.within_memory(gradient, len(images))
        taken = target.within_memory(partial(_median_seconds, gradient, device, seconds), len(images))
    return Timed(taken / (2 * len(images)), _peak_bytes(device))


def _median_seconds(work: Callable[[], None], device: torch.device, at_least: float) -> float:
    """Return the median of the means over several intervals, so that one disturbance does not change the result."""
    start = perf_counter()
    means: list[float] = []
    while not means or perf_counter() - start < at_least:
        means.append(mean_seconds(work, device, at_least / INTERVALS))
    return statistics.median(means)


def _reset_peak_memory(device: torch.device) -> None:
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
