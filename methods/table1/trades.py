"""TRADES as in Table 1 of You & Lee, ICML 2025."""

from pydantic import NonNegativeFloat
from torch import Tensor

from methods import Step, register
from methods.trades import TRADES, divergence


@register("trades", variant="table1", title="TRADES", source="Zhang et al., ICML 2019", qub=False, graphs=True)
class Table1TRADES(TRADES):
    """TRADES with steps of eps/4, and the cross-entropy's forward pass before the attack."""

    step_size: NonNegativeFloat = 0.25

    def loss(self, step: Step) -> Tensor:
        natural = step.cross_entropy(step.logits(step.images))
        adversarial = step.logits(self.perturb(step))
        return natural + self.beta * divergence(step.logits(step.images), adversarial)
