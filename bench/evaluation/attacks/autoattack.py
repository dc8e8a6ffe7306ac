"""AutoAttack (Croce and Hein, ICML 2020), from the pyautoattack package. Images are in [0, 1]."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from pyautoattack import AutoAttack, checks
from torch import Tensor

from bench.core.config import LIBRARY_NORMS
from bench.evaluation.attacks.square import fitted_square
from methods.core.threat import Ball

STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
SCREENING = ("apgd-ce", "apgd-t")
FOR_RANDOM_MODELS = ("apgd-ce", "apgd-dlr")
LOGGER = logging.getLogger("auto-attack")


@dataclass(frozen=True)
class Budget:
    """The defaults are the standard version's. Only checks and timings reduce them, and those record no score."""

    iterations: int = 100  # of APGD and FAB
    targets: int = 9
    queries: int = 5000  # of Square

    def apply(self, ensemble: AutoAttack, classes: int) -> None:
        for attack in (ensemble.apgd, ensemble.apgd_targeted, ensemble.fab):
            attack.n_iter = self.iterations
        for attack in (ensemble.apgd_targeted, ensemble.fab):
            attack.n_target_classes = min(self.targets, classes - 1)
        ensemble.square.n_queries = self.queries


FULL = Budget()


@dataclass(frozen=True)
class Ensemble:
    attacks: Sequence[str]
    budget: Budget = FULL
    version: Literal["standard", "rand"] = "standard"

    def __call__(
        self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, ball: Ball, seed: int
    ) -> Tensor:
        """Return the adversarial images. All are one batch, since Square's results depend on where batches end."""
        ensemble = AutoAttack(
            model, norm=LIBRARY_NORMS[ball.norm], eps=ball.eps, seed=seed, version=self.version, device=images.device
        )
        ensemble.attacks_to_run = list(self.attacks)
        self.budget.apply(ensemble, classes=model(images[:1]).shape[1])
        ensemble.square = fitted_square(ensemble.square, images)
        tracer = sys.gettrace()
        try:
            return ensemble.run_standard_evaluation(images, labels, batch_size=len(images))[0]
        finally:
            sys.settrace(tracer)  # the library clears it, which would end a debugging session


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yield a list that gathers AutoAttack's warnings, less the counts that would differ from shard to shard."""
    warnings: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(f"AutoAttack warns: {_without_counts(record.getMessage())}")
        return False

    LOGGER.addFilter(collect)
    try:
        yield warnings
    finally:
        LOGGER.removeFilter(collect)


def square_warnings(accuracies: dict[str, float]) -> list[str]:
    """Return the library's warning if Square broke many, given the robust share of the images after each attack."""
    with collecting_warnings() as warnings:
        checks.check_square_sr(accuracies, logger=LOGGER)
    return warnings


def _without_counts(message: str) -> str:
    message = " ".join(message.partition("See flags_doc")[0].split())
    return re.sub(r" of [\d.]+%| \d+(?= points)", "", message)
