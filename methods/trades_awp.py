"""TRADES with AWP: Wu, Xia and Wang, "Adversarial Weight Perturbation Helps Robust Generalization", NeurIPS 2020.

This follows the official code, whose forward passes come in another order than those of `trades`. Its warm-up of 10
counts epochs from 1, and so is 9 here.
"""

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from methods import AWP, Step, register
from methods.trades import TRADES, divergence


@register(
    "trades-awp",
    title="TRADES-AWP",
    source="Wu et al., NeurIPS 2020",
    qub=False,
    graphs=True,
    search={"beta": (0.5, 10), "awp_size": (0.001, 0.02)},
)
class TRADESAWP(AWP, TRADES):
    """TRADES at adversarially shifted weights."""

    step_size: NonNegativeFloat = 0.25
    awp_size: NonNegativeFloat = 0.005
    awp_warmup: NonNegativeInt = 9

    def loss(self, step: Step) -> Tensor:
        adversarial = step.logits(self.perturb(step))
        robust = divergence(step.logits(step.images), adversarial)
        return step.cross_entropy(step.logits(step.images)) + self.beta * robust
