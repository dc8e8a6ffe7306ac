"""GAT: Sriramanan et al., "Guided Adversarial Attack for Evaluating and Enhancing Adversarial Defenses", NeurIPS 2020.

Table 1's version does not clip the start, raises the weight one epoch sooner than the official code, and does not
raise it in the attack.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Method, Step, register


def softmax_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean squared distance between the probabilities of two sets of (batch, classes) logits."""
    return (first.softmax(1) - second.softmax(1)).square().sum(1).mean()


@register("gat", title="GAT", source="Sriramanan et al., NeurIPS 2020", qub=False, graphs=True)
class GAT(Method):
    """Clean cross-entropy plus the squared change in the probabilities, which also guides every other attack."""

    noise: NonNegativeFloat = 0.5
    weight: NonNegativeFloat = 10.0
    attack_weight: NonNegativeFloat = 10.0
    late_factor: NonNegativeFloat = 4.0  # multiplies `weight` in the last 15% of the epochs

    def perturb(self, step: Step) -> Tensor:
        with torch.no_grad():
            reference = step.logits(step.images)

        def guided(logits: Tensor) -> Tensor:
            return step.attack_loss(logits) + self.attack_weight * softmax_distance(reference, logits)

        start = step.images + step.noise.signs(self.noise * step.eps)
        ascent = step.input_gradient(start, "eval", guided if step.batch_index % 2 else None).sign()
        return step.project(start + step.eps * ascent)

    def loss(self, step: Step) -> Tensor:
        late = step.epoch >= step.epochs * 85 // 100
        weight = self.weight * self.late_factor if late else self.weight
        clean = step.logits(step.images)
        adversarial = step.logits(self.perturb(step))
        return step.cross_entropy(clean) + weight * softmax_distance(clean, adversarial)
