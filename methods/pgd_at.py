"""PGD-AT: Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", ICLR 2018.

As run by Rice, Wong and Kolter, ICML 2020, except that Table 1's version does not clip the start. Under L2, which
Table 1 lacks, it follows their code in that too. Their step there is 15/128 of eps.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from methods import Method, Step, register, to_pixel_range


@torch.no_grad()
def ascend(step: Step, images: Tensor, steps: int, step_size: float) -> Tensor:
    """Return where `steps` projected steps of `step_size` times eps lead from `images`, in train mode."""
    for _ in range(steps):
        ascent = step.ball.steepest(step.input_gradient(images, "train"))
        images = step.project(images + step_size * step.eps * ascent)
    # The reference code ranks its one restart with this pass, which moves BatchNorm's statistics.
    step.logits(images)
    return images


@register("pgd-at", title="PGD-AT", source="Madry et al., ICLR 2018", graphs=True, norms=("linf", "l2"))
class PGDAT(Method):
    """Several projected steepest steps from a random start."""

    steps: PositiveInt = 10
    step_size: NonNegativeFloat = 0.25

    def perturb(self, step: Step) -> Tensor:
        start = step.images + step.ball.draw(step.noise)
        if step.ball.norm == "l2":
            start = to_pixel_range(start)
        return ascend(step, start, self.steps, self.step_size)
