"""The quadratic upper bound (QUB) of You & Lee, ICML 2025, and the objectives that are made from it."""

import torch
from torch import Tensor

PLAIN = "plain"
QUB_STATIC = "qub-static"
QUB_DECREASING = "qub-decreasing"
OBJECTIVES = (PLAIN, QUB_STATIC, QUB_DECREASING)

# Lemma 2: the Hessian of cross-entropy in the logits has spectral norm at most 1/2.
CURVATURE_BOUND = 0.5


def smoothed_targets(labels: Tensor, like: Tensor, smoothing: float) -> Tensor:
    """Return one-hot rows shaped as the logits `like`, with `smoothing` of their mass spread over all classes."""
    one_hot = torch.zeros_like(like).scatter_(1, labels[:, None], 1.0)
    return one_hot * (1 - smoothing) + smoothing / like.shape[1]


def quadratic_upper_bound(clean: Tensor, adversarial: Tensor, targets: Tensor) -> Tensor:
    """Return a bound on each image's adversarial cross-entropy, shaped (batch,). Nothing is detached.

    Args:
        clean: The logits of the clean images, shaped (batch, classes).
        adversarial: The logits of the adversarial images, of the same shape.
        targets: The true class probabilities, of the same shape. Each row sums to 1.
    """
    shift = adversarial - clean
    value = -targets * clean.log_softmax(1)
    slope = clean.softmax(1) - targets
    return (value + slope * shift + CURVATURE_BOUND / 2 * shift.square()).sum(1)


def qub_share(objective: str, epoch: int, epochs: int) -> float:
    """Return the weight of the bound in the objective, from 0 to 1. The rest goes to the adversarial cross-entropy."""
    return {PLAIN: 0.0, QUB_STATIC: 1.0, QUB_DECREASING: 1 - epoch / epochs}[objective]
