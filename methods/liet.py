"""LIET: Pan et al., "Mitigating Catastrophic Overfitting in Fast Adversarial Training via Label Information
Elimination", ICCV 2025.

This follows the official code. Its authors score a moving average, which here is the protocol's to choose:
theirs is train.weight_averaging=0.9995. As in that code, the patterns do not move with the crop and the flip.
"""

import math
from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register, to_pixel_range
from methods.core.method import Share

GREY = 0.5


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean Jensen-Shannon divergence of two sets of (batch, classes) logits, with gradient through both."""
    logs = torch.stack([first, second]).log_softmax(2)
    log_mixture = logs.logsumexp(0) - math.log(2)
    return (logs.exp() * (logs - log_mixture)).sum(2).mean()


@register(
    "liet",
    title="LIET",
    source="Pan et al., ICCV 2025",
    qub_is_extension=True,
    # The authors use the wide form at every eps above 8/255, and publish its settings at 12/255 and 16/255.
    defaults={
        "data=cifar100": {"weight": 200.0, "smoothing": 0.8},
        "eps=9/255..32/255": {"wide": True, "weight": 20.0, "smoothing": 0.4, "mask_min": 0.0, "mask_max": 1.0},
        "data=cifar10,eps=9/255..32/255": {"refresh_period": 10},
    },
    search={"weight": (5, 300), "smoothing": (0, 0.8)},
)
class LIET(Method):
    """Add or subtract each class's own pattern before the attack, so that a perturbation says nothing of the label."""

    weight: NonNegativeFloat = 100.0  # in the last epoch; it rises linearly to that
    smoothing: Share = 0.6
    mask_min: Share = 0.1  # the share of pixels that get noise in place of the pattern is drawn between these
    mask_max: Share = 0.5
    refresh_period: PositiveInt = 20  # in batches
    wide: bool = False  # twice the noise, and no projection

    def prepare(self, setup: Setup) -> None:
        if 1 - self.smoothing <= 1 / setup.classes:
            raise ValueError(f"with {setup.classes} classes LIET's targets would favour wrong ones: lower smoothing")
        self.patterns = setup.zeros(setup.classes, *setup.image_shape)

    def loss(self, step: Step) -> Tensor:
        if step.batch_index % self.refresh_period == 0:
            self.refresh_patterns(step)
        start = self.masked_start(step).requires_grad_()
        start_logits = step.logits(start)
        gradient = step.gradient(functional.cross_entropy(start_logits, self.targets(step, step.labels)), start)
        adversarial = start.detach() + step.eps * gradient.sign()
        logits = step.logits(to_pixel_range(adversarial) if self.wide else step.project(adversarial))
        divergence = jensen_shannon(start_logits, logits)
        step.log(divergence=divergence)
        weight = self.weight * (step.epoch + 1) / step.epochs
        return step.objective(logits, self.targets(step, step.labels)) + weight * divergence

    def refresh_patterns(self, step: Step) -> None:
        """Make each class's pattern the FGSM perturbation of a grey image with that label."""
        classes = torch.arange(len(self.patterns), device=self.patterns.device)
        loss = partial(functional.cross_entropy, target=self.targets(step, classes))
        self.patterns = step.eps * step.input_gradient(torch.full_like(self.patterns, GREY), "eval", loss).sign()

    def masked_start(self, step: Step) -> Tensor:
        """Return the images with a mix of noise and their class's pattern, all added or all subtracted."""
        mask = step.noise.unit()
        noise = step.noise.uniform(2 * step.eps if self.wide else step.eps)
        noisy_share = self.mask_min + (self.mask_max - self.mask_min) * step.noise.unit((1,))
        mixed = torch.where(mask < noisy_share, noise, self.patterns[step.labels])
        return to_pixel_range(step.images + step.noise.signs(1, (1,)) * mixed)

    def targets(self, step: Step, labels: Tensor) -> Tensor:
        """Return fresh class probabilities for the labels, with `smoothing` spread at random over the other classes."""
        shares = step.noise.unit((len(labels), len(self.patterns))).scatter_(1, labels[:, None], 0)
        others = self.smoothing * functional.normalize(shares, p=1)
        return others.scatter_(1, labels[:, None], 1 - self.smoothing)
