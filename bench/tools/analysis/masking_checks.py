"""The checks for masked gradients of Athalye et al. (ICML 2018) and Carlini et al. (arXiv 1902.06705).

Each compares two attacks image by image. Of the two, one should never leave more images robust than the other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import combinations

import numpy as np

from bench.core.cli import print_stderr
from bench.core.config import Eval
from bench.data.dataset import Images
from bench.evaluation.attacks.autoattack import FULL, Ensemble
from bench.evaluation.attacks.dispatch import Attack
from bench.evaluation.attacks.pgd import bim, pgd
from bench.evaluation.measure import measure
from bench.evaluation.target import Target, margin
from bench.records.columns import CLEAN, DEFAULT_PGD_STEP
from bench.records.score_warnings import WEAKER_ERRORS, WEAKER_POINTS
from methods.core.threat import Ball

STEPS = (1, 2, 5, 10, 20, 50, 100)  # the last is twice the one before
SQUARE = Ensemble(["square"], FULL)
MULTIPLES = (0.25, 0.5, 1, 1.5, 2, *(2**power for power in range(2, 12)))  # of eps, as far as they are bounded
MIN_IMAGES = 100  # to pass a check. On fewer, a gap of several points is easily missed


class Verdict(StrEnum):
    """From the best to the worst."""

    PASS = "pass"
    UNCLEAR = "unclear"
    FAIL = "fail"


@dataclass(frozen=True)
class Outcomes:
    """Which images one model gets right under each attack."""

    by_steps: dict[int, np.ndarray]  # PGD at eps
    by_radius: dict[float, np.ndarray]  # the longest PGD, from the radius 0 up to the unbounded one
    fgsm: np.ndarray
    margin_pgd: np.ndarray
    square: np.ndarray
    transfer: np.ndarray | None  # None if there is no other model

    @property
    def clean(self) -> np.ndarray:
        return self.by_radius[0]

    @property
    def pgd(self) -> np.ndarray:
        return self.by_steps[STEPS[-1]]

    @property
    def white_box(self) -> np.ndarray:
        """With the margin loss too, since Square uses that loss, and can beat cross-entropy by it alone."""
        return self.pgd & self.margin_pgd

    @property
    def unbounded(self) -> np.ndarray:
        return self.by_radius[max(self.by_radius)]

    @property
    def worst(self) -> np.ndarray:
        """Under all attacks at eps."""
        others = [] if self.transfer is None else [self.transfer]
        return np.all([*self.by_steps.values(), self.fgsm, self.margin_pgd, self.square, *others], axis=0)


def unbounded_radius(ball: Ball, images: Images) -> float:
    """Return the radius at which the ball around any image holds every other image."""
    return 1.0 if ball.norm == "linf" else math.sqrt(math.prod(images.shape))


def run_attacks(title: str, target: Target, images: Images, ball: Ball, transfer: np.ndarray | None) -> Outcomes:
    """Attack the model with this title as the checks need. `transfer` is its outcome under the other models' images."""
    shard = Eval().shard

    def right(attack: Attack | str, radius: float = ball.eps) -> np.ndarray:
        shards = (images[first : first + shard] for first in range(0, len(images), shard))
        outcomes = (measure(target, each, attack, type(ball)(radius), seed) for seed, each in enumerate(shards))
        return np.array([bit == "1" for outcome in outcomes for bit in outcome.robust])

    longest = partial(pgd, steps=STEPS[-1], restarts=1, step=DEFAULT_PGD_STEP)
    print_stderr(f"{title}: PGD by its steps")
    by_steps = {steps: right(partial(longest, steps=steps)) for steps in STEPS}
    fgsm = right(partial(bim, steps=1, step=1))
    margin_pgd = right(partial(longest, loss=margin))

    print_stderr(f"{title}: PGD by its radius")
    unbounded = unbounded_radius(ball, images)
    by_radius = {0.0: right(CLEAN)}
    for radius in [*(multiple * ball.eps for multiple in MULTIPLES if multiple * ball.eps < unbounded), unbounded]:
        by_radius[radius] = by_steps[STEPS[-1]] if radius == ball.eps else right(longest, radius)

    print_stderr(f"{title}: Square")
    return Outcomes(by_steps, by_radius, fgsm, margin_pgd, right(SQUARE), transfer)


def no_weaker(attack: np.ndarray, other: np.ndarray) -> Verdict:
    """Judge whether `attack` leaves no more images robust than `other`. A gap must pass McNemar's test to fail."""
    excess = int(attack.sum()) - int(other.sum())
    if 100 * excess / len(attack) <= WEAKER_POINTS:
        return Verdict.PASS if len(attack) >= MIN_IMAGES else Verdict.UNCLEAR
    return Verdict.FAIL if excess > WEAKER_ERRORS * math.sqrt((attack ^ other).sum()) else Verdict.UNCLEAR


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index)


def _never_rises(outcomes: Outcomes) -> Verdict:
    return _worst([no_weaker(larger, smaller) for smaller, larger in combinations(outcomes.by_radius.values(), 2)])


def _reaches_zero(outcomes: Outcomes) -> Verdict:
    verdict = no_weaker(outcomes.unbounded, np.zeros_like(outcomes.unbounded))
    return _worst([verdict, Verdict.UNCLEAR]) if outcomes.unbounded.any() else verdict


@dataclass(frozen=True)
class Check:
    name: str
    expects: str  # what holds for a model whose gradients are not masked
    judge: Callable[[Outcomes], Verdict | None]  # None if it could not be run


def checks() -> list[Check]:
    """Return the checks, in the order of the table."""
    *_, half, full = STEPS
    return [
        Check("One-step", f"PGD{full} is no weaker than FGSM", lambda found: no_weaker(found.pgd, found.fgsm)),
        Check(
            "Convergence",
            f"doubling PGD's steps from {half} to {full} gains nothing",
            lambda found: no_weaker(found.by_steps[half], found.pgd),
        ),
        Check("Radius", "accuracy never rises with the radius", _never_rises),
        Check("Unbounded", "an unbounded attack breaks every image", _reaches_zero),
        Check(
            "Square",
            "the white-box attack is no weaker than Square, which uses no gradient",
            lambda found: no_weaker(found.white_box, found.square),
        ),
        Check(
            "Transfer",
            "the white-box attack is no weaker than images made on other models",
            lambda found: None if found.transfer is None else no_weaker(found.white_box, found.transfer),
        ),
    ]
