"""TRADES: Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy", ICML 2019.

This follows the official code, whose step is 0.007 at eps 0.031. The attack's clean logits are constant, so they are
computed once here.
"""

from functools import partial

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from methods import Method, Step, register, to_pixel_range

# In pixel units. The attack cannot start at the clean image, where the divergence's gradient is zero.
START_STD = 0.001


def divergence(clean: Tensor, adversarial: Tensor) -> Tensor:
    """Return the mean KL(clean || adversarial) of (batch, classes) logits, with gradient through both."""
    return functional.kl_div(adversarial.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True)


@register(
    "trades",
    title="TRADES",
    source="Zhang et al., ICML 2019",
    qub=False,
    graphs=True,
    norms=("linf", "l2"),
    defaults={
        "data=mnist,norm=linf": {"beta": 1.0, "steps": 40, "step_size": 1 / 30},  # 0.01 at eps 0.3
        "norm=l2": {"step_size": 0.2},  # 2 / steps
    },
    search={"beta": (0.5, 10)},
)
class TRADES(Method):
    """Clean cross-entropy plus beta times the worst divergence within the ball."""

    beta: NonNegativeFloat = 6.0
    steps: PositiveInt = 10
    step_size: NonNegativeFloat = 0.2258

    def perturb(self, step: Step) -> Tensor:
        with torch.no_grad():
            from_clean = partial(divergence, step.logits(step.images, "eval"))
        images = step.images + step.noise.normal(START_STD)
        for _ in range(self.steps):
            ascent = step.ball.steepest(step.input_gradient(images, "eval", from_clean))
            # The official code clips before it projects. The order matters only under L2.
            images = step.project(to_pixel_range(images + self.step_size * step.eps * ascent))
        return images

    def loss(self, step: Step) -> Tensor:
        attacked = self.perturb(step)
        natural = step.cross_entropy(step.logits(step.images))
        adversarial = step.logits(attacked)
        return natural + self.beta * divergence(step.logits(step.images), adversarial)
