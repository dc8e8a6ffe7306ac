"""95% intervals for a paired difference in accuracy, in points."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import ndtri, stdtrit

from bench.records.columns import CORRUPTION_KINDS, SEVERITIES
from bench.reporting.leaderboard.board import BoardRow

ERROR_RATE = 0.05
SCALE_POINTS = 100


@dataclass(frozen=True)
class Interval:
    """A difference in points with its 95% interval, taken over `pairs` pairs of seeds or of images."""

    difference: float
    low: float | None  # None where all seeds agree exactly, which says nothing about their spread
    high: float | None
    over: Literal["seeds", "images", "seeds and images"]
    pairs: int

    @property
    def excludes_zero(self) -> bool:
        return (self.low or 0) > 0 or (self.high or 0) < 0

    @property
    def is_wider_than_scale(self) -> bool:
        return (self.high or 0) - (self.low or 0) > SCALE_POINTS


def over_seeds(differences: Sequence[float], comparisons: int = 1) -> Interval:
    """Return Student's t interval for the mean of the differences, which are in points, one for each seed."""
    pairs = len(differences)
    mean = statistics.fmean(differences)
    if math.isclose(min(differences), max(differences), abs_tol=1e-9):
        return Interval(mean, None, None, "seeds", pairs)
    quantile = float(stdtrit(pairs - 1, _upper_quantile(comparisons)))
    margin = quantile * statistics.stdev(differences) / math.sqrt(pairs)
    return Interval(mean, mean - margin, mean + margin, "seeds", pairs)


def over_images(before: str, after: str, comparisons: int = 1) -> Interval:
    """Return the interval of Bonett and Price (2012), which keeps its coverage when few images change their outcome.

    `before` and `after` have a character for each image: "1" if it is classified correctly, and "0" if not.
    """
    images = len(before)
    gained = sum(old < new for old, new in zip(before, after, strict=True))
    lost = sum(old > new for old, new in zip(before, after, strict=True))
    up = (gained + 1) / (images + 2)
    down = (lost + 1) / (images + 2)
    centre = up - down
    standard_error = math.sqrt((up + down - centre**2) / (images + 2))
    margin = float(ndtri(_upper_quantile(comparisons))) * standard_error
    low = max(-1, centre - margin)
    high = min(1, centre + margin)
    return Interval(100 * (gained - lost) / images, 100 * low, 100 * high, "images", images)


def over_seeds_and_images(before: Mapping[int, str], after: Mapping[int, str]) -> Interval:
    """Return an interval that takes both the seeds and the images as samples. Each row has its outcomes by seed.

    The variance is the sum of those of the mean over seeds and of the mean over images, which errs on the high side,
    since both hold the noise of single outcomes. The degrees of freedom are Welch and Satterthwaite's.
    """
    if len(before) == len(after) == 1:
        return over_images(before[min(before)], after[min(after)])
    old, new = (np.array([_percentages(row[seed]) for seed in sorted(row)]) for row in (before, after))
    by_image = new.mean(0) - old.mean(0)
    by_seed = [new.mean(1) - old.mean(1)] if before.keys() == after.keys() else [new.mean(1), old.mean(1)]
    parts = [(sample.var(ddof=1) / len(sample), len(sample) - 1) for sample in [by_image, *by_seed] if len(sample) > 1]
    variance = sum(part for part, _ in parts)
    if math.isclose(variance, 0, abs_tol=1e-12):  # as when both rows get no image right; more images might differ
        return replace(over_images(before[min(before)], after[min(after)]), over="seeds and images")
    freedom = variance**2 / sum(part**2 / own for part, own in parts)
    margin = float(stdtrit(freedom, _upper_quantile(1))) * math.sqrt(variance)
    difference = float(by_image.mean())
    return Interval(difference, difference - margin, difference + margin, "seeds and images", len(by_image))


def _percentages(outcomes: str) -> np.ndarray:
    return 100.0 * (np.frombuffer(outcomes.encode(), np.uint8) == ord("1"))


def over_versions(before: str, after: str, comparisons: int = 1) -> Interval:
    """Return the interval for corrupted images. All versions of one test image count as one, since they are alike."""
    versions = len(CORRUPTION_KINDS) * SEVERITIES
    parts = [slice(start, start + versions) for start in range(0, len(before), versions)]
    differences = [100 * (after[part].count("1") - before[part].count("1")) / versions for part in parts]
    return replace(over_seeds(differences, comparisons), over="images")


def paired_difference(base: BoardRow, variant: BoardRow, column: str, comparisons: int = 1) -> Interval | None:
    """Return the variant's accuracy minus its base's, on the seeds that both have.

    The result is None if they share none, or if a network of either failed to train. The interval is over seeds if
    there are several, and otherwise over images. It is widened so that this many `comparisons` all hold together with
    95% confidence.
    """
    pairs = [
        (old.scores[column], new.scores[column])
        for new in variant.results
        for old in base.results
        if column in old.scores and column in new.scores
        # An external checkpoint has no seed, so it is paired with each of the other row's.
        if old.spec.seed == new.spec.seed or old.spec.external or new.spec.external
    ]
    if not pairs or base.has_failed_to_train or variant.has_failed_to_train:
        return None
    if len(pairs) > 1:
        return over_seeds([new.accuracy - old.accuracy for old, new in pairs], comparisons)
    old, new = pairs[0]
    if old.measurement.corrupted:
        return over_versions(old.robust, new.robust, comparisons)
    return over_images(old.robust, new.robust, comparisons)


def _upper_quantile(comparisons: int) -> float:
    """Return the quantile of a two-sided interval, with Bonferroni's correction."""
    return 1 - ERROR_RATE / comparisons / 2
