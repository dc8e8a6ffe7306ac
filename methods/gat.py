"""GAT: Sriramanan et al., "Guided Adversarial Attack for Evaluating and Enhancing Adversarial Defenses", NeurIPS 2020.

This follows the official code, whose weight rises late in training, in both the loss and the attack.
"""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register, to_pixel_range
from methods.core.method import Share


def softmax_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean squared distance between the probabilities of two sets of (batch, classes) logits."""
    return (first.softmax(1) - second.softmax(1)).square().sum(1).mean()


@register(
    "gat",
    title="GAT",
    source="Sriramanan et al., NeurIPS 2020",
    qub=False,
    graphs=True,
    defaults={
        "data=mnist": {"noise": 1.0, "weight": 15.0, "late_factor": 3.0, "late_from": 0.52, "always_guided": True},
        "data=imagenet100": {"weight": 20.0, "late_factor": 7.0, "late_from": 0.75},
    },
    search={"weight": (1, 30), "noise": (0.25, 1.5)},
)
class GAT(Method):
    """Clean cross-entropy plus the squared change in the probabilities, which also guides every other attack."""

    noise: NonNegativeFloat = 0.5
    weight: NonNegativeFloat = 10.0
    attack_weight: NonNegativeFloat | None = None  # a constant weight for the attack, in place of the loss's
    late_factor: NonNegativeFloat = 4.0  # multiplies `weight` once `late_from` of the epochs are done
    late_from: Share = 0.86
    always_guided: bool = False  # guide the attack on every batch

    def perturb(self, step: Step) -> Tensor:
        with torch.no_grad():
            reference = step.logits(step.images)
        weight = self.current_weight(step) if self.attack_weight is None else self.attack_weight

        def guided(logits: Tensor) -> Tensor:
            return step.attack_loss(logits) + weight * softmax_distance(reference, logits)

        start = self.random_start(step)
        is_guided = self.always_guided or step.batch_index % 2
        ascent = step.input_gradient(start, "eval", guided if is_guided else None).sign()
        return step.project(start + step.eps * ascent)

    def loss(self, step: Step) -> Tensor:
        adversarial = step.logits(self.perturb(step))
        clean = step.logits(step.images)
        return step.cross_entropy(clean) + self.current_weight(step) * softmax_distance(clean, adversarial)

    def random_start(self, step: Step) -> Tensor:
        return to_pixel_range(step.images + step.noise.signs(self.noise * step.eps))

    def current_weight(self, step: Step) -> float:
        # Rounded first, since a product such as 0.58 * 100 falls just short of its whole number.
        first_late_epoch = math.floor(round(self.late_from * step.epochs, 6))
        return self.weight * self.late_factor if step.epoch >= first_late_epoch else self.weight
