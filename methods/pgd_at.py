"""PGD-AT: Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", ICLR 2018.

This follows the code of Rice, Wong and Kolter, ICML 2020, without its forward pass for logging.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from methods import Method, Step, register, to_pixel_range


@torch.no_grad()
def ascend(step: Step, images: Tensor, steps: int, step_size: float) -> Tensor:
    """Return the images after `steps` projected gradient steps of `step_size` times eps, in train mode."""
    for _ in range(steps):
        ascent = step.ball.steepest(step.input_gradient(images, "train"))
        images = step.project(images + step_size * step.eps * ascent)
    # The reference code ranks its one restart with this pass, which moves BatchNorm's statistics.
    step.logits(images)
    return images


@register(
    "pgd-at",
    title="PGD-AT",
    source="Madry et al., ICLR 2018",
    graphs=True,
    norms=("linf", "l2"),
    defaults={
        "data=svhn": {"step_size": 0.125},
        "data=mnist,norm=linf": {"steps": 40, "step_size": 1 / 30},  # 0.01 at eps 0.3
        "norm=l2": {"step_size": 15 / 128},
    },
    search={"step_size": (0.1, 0.5)},
)
class PGDAT(Method):
    """Projected gradient descent from a random start."""

    steps: PositiveInt = 10
    step_size: NonNegativeFloat = 0.25

    def perturb(self, step: Step) -> Tensor:
        start = to_pixel_range(step.images + step.ball.draw(step.noise))
        return ascend(step, start, self.steps, self.step_size)
