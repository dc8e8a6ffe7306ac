"""Timing rivals in turns, so that a machine's drift falls on all of them alike."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import torch

from bench.core.cli import say
from bench.core.device import synchronize
from bench.core.precision import Precision, tf32

# A turn that is shorter than this is repeated, or the clock and the launch of work would dominate it.
MIN_TURN_SECONDS = 0.5
MAX_REPEATS = 200


@dataclass
class Case:
    """One way to do a piece of work. `run_benchmark` fills in its last three fields."""

    work: str  # rivals at the same work are compared with the first of them
    name: str
    turn: Callable[[], int | None]  # returns how many images survived, if it is an attack
    steps: int = 1  # in a turn
    precision: Precision = "fp32"
    flops: Callable[[], float] | None = None  # of a step, once one has run
    warm_up: Callable[[], object] | None = None  # if a whole turn is too long for that
    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    warmup_seconds: float = 0
    survivors: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def run_benchmark(rivals: Sequence[Case], rounds: int, device: torch.device) -> None:
    """Warm up every rival, then time each once in every round. The figures are recorded in the rivals."""

    def timed(rival: Case, repeats: int) -> float:
        """Return the mean seconds of a turn."""
        synchronize(device)
        start = perf_counter()
        for _ in range(repeats):
            rival.survivors = rival.turn()
        synchronize(device)
        return (perf_counter() - start) / repeats

    say(f"Warming up {len(rivals)} rivals")
    repeats = []
    for rival in rivals:
        start = perf_counter()
        warm_up = rival.warm_up or rival.turn
        warm_up()
        synchronize(device)
        rival.warmup_seconds = perf_counter() - start
        # On a GPU the first turn is mostly compilation and kernel selection, and says nothing about the next.
        is_long = rival.warm_up or (device.type == "cpu" and rival.warmup_seconds > MIN_TURN_SECONDS)
        if is_long:
            repeats.append(1)
        else:
            needed = 1 + int(MIN_TURN_SECONDS / timed(rival, 1))
            repeats.append(min(MAX_REPEATS, needed))
    for number in range(rounds):
        say(f"Round {number + 1}/{rounds}")
        for rival, times in zip(rivals, repeats, strict=True):
            rival.seconds.append(timed(rival, times) / rival.steps)


def matmul_rate(device: torch.device, precision: str) -> float:
    """Return the device's own ceiling in FLOP/s, from its fastest matrix product in that precision."""
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    # The same product as a 1x1 convolution goes to another library, which is twice as fast on some AMD CPUs.
    pixels = matrix.view(1, side, 1, side).permute(0, 3, 1, 2)
    filters = matrix.view(side, side, 1, 1)
    best = float("inf")
    with tf32(precision == "tf32"):
        for product in [partial(torch.mm, matrix, matrix), partial(torch.conv2d, pixels, filters)] * 6:
            synchronize(device)
            start = perf_counter()
            product()
            synchronize(device)
            best = min(best, perf_counter() - start)
    return 2 * side**3 / best
