"""95% intervals for a paired difference in accuracy, in points."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import ndtri, stdtrit

from bench.leaderboard.board import Entry

UPPER_QUANTILE = 0.975


@dataclass(frozen=True)
class Interval:
    difference: float
    low: float | None  # None where all seeds agree exactly, which says nothing about their spread
    high: float | None
    over: Literal["seeds", "images"]
    pairs: int

    @property
    def excludes_zero(self) -> bool:
        return (self.low or 0) > 0 or (self.high or 0) < 0


def over_seeds(differences: Sequence[float]) -> Interval:
    """Student's t."""
    pairs, mean = len(differences), statistics.fmean(differences)
    if math.isclose(min(differences), max(differences), abs_tol=1e-9):
        return Interval(mean, None, None, "seeds", pairs)
    margin = float(stdtrit(pairs - 1, UPPER_QUANTILE)) * statistics.stdev(differences) / math.sqrt(pairs)
    return Interval(mean, mean - margin, mean + margin, "seeds", pairs)


def over_images(before: str, after: str) -> Interval:
    """Bonett and Price (2012), which keeps its coverage when few images change sides."""
    images = len(before)
    gained = sum(old < new for old, new in zip(before, after, strict=True))
    lost = sum(old > new for old, new in zip(before, after, strict=True))
    up, down = (gained + 1) / (images + 2), (lost + 1) / (images + 2)
    margin = float(ndtri(UPPER_QUANTILE)) * math.sqrt((up + down - (up - down) ** 2) / (images + 2))
    low, high = max(-1, up - down - margin), min(1, up - down + margin)
    return Interval(100 * (gained - lost) / images, 100 * low, 100 * high, "images", images)


def paired_difference(base: Entry, variant: Entry, column: str) -> Interval | None:
    """The variant minus its base, on the seeds that both have."""
    before = {result.spec.seed: result.scores[column] for result in base.results if column in result.scores}
    pairs = [
        (before[result.spec.seed], result.scores[column])
        for result in variant.results
        if column in result.scores and result.spec.seed in before
    ]
    if len(pairs) > 1:
        return over_seeds([new.accuracy - old.accuracy for old, new in pairs])
    return over_images(pairs[0][0].robust, pairs[0][1].robust) if pairs else None
