"""AutoAttack (Croce and Hein, ICML 2020), from the pyautoattack package. Images are in [0, 1]."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pyautoattack import AutoAttack
from torch import Tensor

STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
SCREENING = ("apgd-ce", "apgd-t")
MAX_TARGETS = 9


def build_ensemble(
    model: Callable[[Tensor], Tensor], images: Tensor, eps: float, seed: int, attacks: Sequence[str]
) -> AutoAttack:
    ensemble = AutoAttack(model, norm="Linf", eps=eps, seed=seed, version="standard", device=images.device)
    ensemble.attacks_to_run = list(attacks)
    classes = model(images[:1]).shape[1]
    ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = min(MAX_TARGETS, classes - 1)
    return ensemble


def autoattack(
    model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, eps: float, seed: int, *, attacks: Sequence[str]
) -> Tensor:
    """All images are one batch, since Square's results depend on where batches end."""
    tracer = sys.gettrace()
    try:
        ensemble = build_ensemble(model, images, eps, seed, attacks)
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
