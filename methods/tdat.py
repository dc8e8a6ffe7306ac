"""TDAT: Tong et al., "Taxonomy Driven Fast Adversarial Training", AAAI 2024.

This follows the official code where it differs from the paper: the labels' weight falls as a tangent, and the
regulariser compares with the start's logits. The weight is that of its README and log, and not its script's 0.65.
"""

import math

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional

from methods import Method, Setup, Step, register
from methods.core.method import Share


@register(
    "tdat",
    title="TDAT",
    source="Tong et al., AAAI 2024",
    qub_is_extension=True,
    graphs=True,
    defaults={
        "data=cifar100": {"gamma_min": 0.05, "weight": 0.05},
        "data=tiny-imagenet": {"gamma_min": 0.05, "weight": 0.025},
    },
    search={"weight": (0.025, 2), "step_size": (0.5, 1.5)},
)
class TDAT(Method):
    """Start from the last batch's perturbations, smooth labels more over time, and regularise hard images' logits."""

    step_size: NonNegativeFloat = 1.0
    weight: NonNegativeFloat = 0.6
    beta: NonNegativeFloat = 0.6  # the labels' weight is beta * tan(1 - epoch / epochs), and at least gamma_min
    gamma_min: Share = 0.15

    skips_short_batch = True

    def prepare(self, setup: Setup) -> None:
        if self.gamma_min <= 1 / setup.classes:
            raise ValueError(f"with {setup.classes} classes TDAT's targets would favour wrong ones: raise gamma_min")
        self.perturbation = setup.noise.signs(min(self.step_size, 1) * setup.eps)

    def loss(self, step: Step) -> Tensor:
        gamma = max(self.beta * math.tan(1 - step.epoch / step.epochs), self.gamma_min)
        step.log(gamma=gamma)
        start = (step.images + self.perturbation).requires_grad_()
        start_logits = step.logits(start)
        attack_loss = functional.cross_entropy(start_logits, step.soft_targets(start_logits, gamma))
        ascent = step.gradient(attack_loss, start).sign()
        adversarial = step.project(start.detach() + self.step_size * step.eps * ascent)
        self.perturbation = adversarial - step.images

        logits = step.logits(adversarial)
        # Unlike the attack's, these targets spread 1 - gamma over all classes, the label included.
        targets = step.soft_targets(logits, gamma + (1 - gamma) / logits.shape[1])
        confidence = start_logits.softmax(1).gather(1, step.labels[:, None])
        penalty = ((1.0000001 - confidence).tanh() * (start_logits - logits).square()).sum(1).mean()
        return step.objective(logits, targets) + self.weight * penalty
