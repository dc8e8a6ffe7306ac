"""AutoAttack (Croce and Hein, ICML 2020), from the pyautoattack package. Images are in [0, 1]."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pyautoattack import AutoAttack
from torch import Tensor

STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
SCREENING = ("apgd-ce", "apgd-t")
MAX_TARGETS = 9


@dataclass(frozen=True)
class Ensemble:
    attacks: Sequence[str]
    adjust: Callable[[AutoAttack], object] = lambda _: None  # only the speed benchmark cuts budgets

    def __call__(
        self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, eps: float, seed: int
    ) -> Tensor:
        """All images are one batch, since Square's results depend on where batches end."""
        ensemble = AutoAttack(model, norm="Linf", eps=eps, seed=seed, version="standard", device=images.device)
        ensemble.attacks_to_run = list(self.attacks)
        classes = model(images[:1]).shape[1]
        ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = min(MAX_TARGETS, classes - 1)
        self.adjust(ensemble)
        tracer = sys.gettrace()
        try:
            return ensemble.run_standard_evaluation(images, labels, batch_size=len(images))[0]
        finally:
            sys.settrace(tracer)  # the library clears it, which would end a debugging session


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """AutoAttack's warnings, less the counts that would differ from shard to shard."""
    warnings: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(f"AutoAttack warns: {_gist(record.getMessage())}")
        return False

    logger = logging.getLogger("auto-attack")
    logger.addFilter(collect)
    try:
        yield warnings
    finally:
        logger.removeFilter(collect)


def _gist(message: str) -> str:
    message = " ".join(message.partition("See flags_doc")[0].split())
    return re.sub(r" of [\d.]+%| \d+(?= points)", "", message)
