"""Comparing the way in which a file of weights was loaded with the other choices, on the same images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from bench.core.config import Threat
from bench.data.dataset import Images
from bench.evaluation.attacks.pgd import ball_of
from bench.evaluation.external.choices import BATCH, Choice

# Every other choice is tried on this many of the mistakes, and those that correct most go on to all the images.
SCREENED = 50
FINALISTS = 3
RUNNER_UP_POINTS = 3  # a choice that is further behind the best is not worth naming
ROBUST_GAIN_POINTS = 20
STANDARD_ERRORS = 3


class Comparison:
    """Each result is kept, so that a second question about a choice does not run it again."""

    def __init__(self, given: Choice, choices: Sequence[Choice], images: Images, threat: Threat) -> None:
        self.given = given
        self.choices = choices
        self.right = given.right(images)
        self._images = images
        self._mistakes = images[~self.right]
        self._successes = images[self.right]
        self._threat = threat
        self._screened: dict[Choice, int] = {}  # how many of the first mistakes it corrects
        self._accuracies: dict[Choice, float | None] = {}

    @property
    def other_standardisations(self) -> list[Choice]:
        """The choices that differ from the given one in nothing else."""
        given = self.given
        return [each for each in self.choices if replace(each, standardisation=given.standardisation) == given]

    def clearly_better(self, choices: Sequence[Choice]) -> list[tuple[float, Choice]]:
        """Return those that are clearly more accurate than the given one, best first and with their accuracies."""
        if not is_clear(len(self._mistakes), 0):
            return []
        for choice in choices:
            if choice not in self._screened:
                self._screened[choice] = int(choice.right(self._mistakes[:SCREENED]).sum())
        finalists = sorted(choices, key=lambda choice: -self._screened[choice])[:FINALISTS]
        for choice in finalists:
            if choice not in self._accuracies:
                self._accuracies[choice] = self._accuracy_if_better(choice)
        better = [(percent, choice) for choice in finalists if (percent := self._accuracies[choice])]
        better.sort(key=lambda found: -found[0])
        return [(percent, choice) for percent, choice in better if percent >= better[0][0] - RUNNER_UP_POINTS]

    def _accuracy_if_better(self, choice: Choice) -> float | None:
        corrected = int(choice.right(self._mistakes).sum())
        broken = 0
        for start in range(0, len(self._successes), BATCH):
            if is_clear(corrected, broken):
                broken += int((~choice.right(self._successes[start : start + BATCH])).sum())
        if not is_clear(corrected, broken):
            return None
        return 100 * (len(self._successes) + corrected - broken) / len(self._images)

    @cached_property
    def more_robust(self) -> str | None:
        """The evidence, if another standardisation is as accurate and far more robust, as can be so on MNIST."""
        images = self._images[:BATCH]
        floor = percent_right(self.right[:BATCH]) - RUNNER_UP_POINTS
        as_accurate = [each for each in self.other_standardisations if percent_right(each.right(images)) >= floor]
        if not as_accurate:
            return None
        ball = ball_of(self._threat)
        own = percent_right(self.given.robust(images, ball))
        if own >= 100 - ROBUST_GAIN_POINTS:
            return None
        robust = {choice: percent_right(choice.robust(images, ball)) for choice in as_accurate}
        best = max(robust, key=robust.__getitem__)
        if robust[best] - own < ROBUST_GAIN_POINTS:
            return None
        return (
            f"Under a short attack on {len(images)} images the weights keep {own:.0f}% as loaded, "
            f"but {robust[best]:.0f}% with {best.change_from(self.given)}"
        )


def is_clear(corrected: int, broken: int) -> bool:
    """Return whether McNemar's test for paired outcomes finds a gain."""
    return corrected - broken > STANDARD_ERRORS * math.sqrt(corrected + broken)


def percent_right(right: Tensor) -> float:
    return 100 * int(right.sum()) / len(right)
