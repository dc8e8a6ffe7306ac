"""MultiGrad: Golgooni et al., "ZeroGrad: Mitigating and Explaining Catastrophic Overfitting in FGSM Adversarial
Training", 2021.

This follows the official code. The step starts from the clean image, so a pixel without agreement stays clean.
"""

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from methods import Method, Step, register, to_pixel_range


@register(
    "multigrad",
    title="MultiGrad",
    source="Golgooni et al., 2021",
    qub_is_extension=True,
    graphs=True,
    search={"step_size": (0.5, 2.5)},
)
class MultiGrad(Method):
    """FGSM on the pixels where the gradients at several random points agree in sign."""

    step_size: NonNegativeFloat = 2.0
    samples: PositiveInt = 3
    dissent: NonNegativeInt = 0  # how many samples may disagree: the authors' `samples` less their `agree`

    def perturb(self, step: Step) -> Tensor:
        votes = torch.zeros_like(step.images)
        for _ in range(self.samples):
            point = to_pixel_range(step.images + step.noise.uniform(step.eps))
            votes += step.input_gradient(point, "train").sign()
        ascent = votes.sign().masked_fill(votes.abs() < self.samples - 2 * self.dissent, 0)
        return step.project(step.images + self.step_size * step.eps * ascent)
