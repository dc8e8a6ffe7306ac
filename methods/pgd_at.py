"""PGD-AT: Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", ICLR 2018.

As run by Rice, Wong and Kolter, ICML 2020, except that Table 1's version does not clip the start.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from methods import Method, Step, register


@register("pgd-at", title="PGD-AT", source="Madry et al., ICLR 2018", graphs=True)
class PGDAT(Method):
    """Several projected sign steps from a random start."""

    steps: PositiveInt = 10
    step_size: NonNegativeFloat = 0.25

    @torch.no_grad()
    def perturb(self, step: Step) -> Tensor:
        images = step.images + step.noise.uniform(step.eps)
        for _ in range(self.steps):
            images = step.project(images + self.step_size * step.eps * step.input_gradient(images, "train").sign())
        # The reference code ranks its one restart with this pass, which moves BatchNorm's statistics.
        step.logits(images)
        return images
