"""Timing cases in interleaved rounds, so that a drift in the machine's speed affects all of them alike."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from bench.core.cli import print_stderr
from bench.core.precision import Precision, tf32
from bench.tools.speed.timer import mean_seconds

# A turn that is shorter than this is repeated, or the clock and the launch of work would dominate it.
MIN_TURN_SECONDS = 0.5


@dataclass
class Case:
    """One implementation of a piece of work. `run_benchmark` fills in its last three fields."""

    work: str  # cases of the same work are compared with the first of them
    name: str
    turn: Callable[[], int | None]  # returns how many images stayed robust, if it is an attack
    steps: int = 1  # in a turn
    precision: Precision = "fp32"
    flops: Callable[[], float] | None = None  # of a step, once one has run
    warm_up: Callable[[], object] | None = None  # if a whole turn is too long for that
    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    warmup_seconds: float = 0
    robust_images: int | None = None

    def run(self) -> None:
        self.robust_images = self.turn()

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def run_benchmark(cases: Sequence[Case], rounds: int, device: torch.device) -> None:
    """Warm up every case, then time each once in every round. The figures are recorded in the cases."""
    print_stderr(f"Warming up {len(cases)} cases")
    for case in cases:
        case.warmup_seconds += mean_seconds(case.warm_up or case.turn, device)
    for number in range(rounds):
        print_stderr(f"Round {number + 1}/{rounds}")
        for case in cases:
            case.seconds.append(mean_seconds(case.run, device, MIN_TURN_SECONDS) / case.steps)


def matmul_rate(device: torch.device, precision: str) -> float:
    """Return the device's own ceiling in FLOP/s, from its fastest matrix product in that precision."""
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    # The same product as a 1x1 convolution goes to another library, which is twice as fast on some AMD CPUs.
    pixels = matrix.view(1, side, 1, side).permute(0, 3, 1, 2)
    filters = matrix.view(side, side, 1, 1)
    products = [partial(torch.mm, matrix, matrix), partial(torch.conv2d, pixels, filters)]
    with tf32(precision == "tf32"):
        return 2 * side**3 / min(mean_seconds(product, device) for product in products * 6)
