"""The quadratic upper bound (QUB) of You & Lee, ICML 2025, and the objectives that are made from it."""

import torch
from torch import Tensor

PLAIN, QUB_STATIC, QUB_DECREASING = "plain", "qub-static", "qub-decreasing"
OBJECTIVES = (PLAIN, QUB_STATIC, QUB_DECREASING)

# Lemma 2: the Hessian of cross-entropy in the logits has spectral norm at most 1/2.
CURVATURE_BOUND = 0.5


def smoothed_targets(labels: Tensor, like: Tensor, smoothing: float) -> Tensor:
    """One-hot rows shaped as the logits `like`, with `smoothing` of their mass spread over all classes."""
    one_hot = torch.zeros_like(like).scatter_(1, labels[:, None], 1.0)
    return one_hot * (1 - smoothing) + smoothing / like.shape[1]


def quadratic_upper_bound(clean: Tensor, adversarial: Tensor, targets: Tensor) -> Tensor:
    """Per image, a bound on the cross-entropy of the `adversarial` logits. Nothing is detached."""
    shift = adversarial - clean
    value = -targets * clean.log_softmax(1)
    slope = clean.softmax(1) - targets
    return (value + slope * shift + CURVATURE_BOUND / 2 * shift.square()).sum(1)


def qub_share(objective: str, epoch: int, epochs: int) -> float:
    """The weight of the bound in the objective. The rest goes to the adversarial cross-entropy."""
    return {PLAIN: 0.0, QUB_STATIC: 1.0, QUB_DECREASING: 1 - epoch / epochs}[objective]
